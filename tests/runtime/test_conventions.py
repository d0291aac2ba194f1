import pytest
import transformers
from hypothesis import example, given
from hypothesis import strategies as st

from sentkit.runtime.aspects import TextPair, clean_pair
from sentkit.runtime.cleaner import Cleaner

TWEET_PARTS = [
    *("@Ann", "@", "#tag", "#", "http://t.co/a1", "www.a.com", "a.io/(b)", "me@a.org", "can't", "cannot", "I'm"),
    *("he’s", "p.m.", "a.m", "5", "3.5", "555", "1234", "&amp;", "&#147;", "&#x1F602;", "&bad;", ":-)", "D:", "<3"),
    *("<b>", "->", "😂", "❤️", "👍🏽", "é", "好", "well", "…", ". .", "!!!!", *" \n.,-_'()/:+"),
]


@pytest.fixture(scope="module")
def bertweet_tokenizer(tmp_path_factory):
    (path := tmp_path_factory.mktemp("bertweet") / "empty").touch()
    return transformers.BertweetTokenizer(str(path), str(path))


@given(parts=st.lists(st.sampled_from(TWEET_PARTS), max_size=12))
@example(parts=[f"{part} " for part in TWEET_PARTS])
def test_bertweet_convention_matches_transformers(bertweet_tokenizer, parts):
    text = "".join(parts)
    assert Cleaner.from_preset("bertweet")(text) == bertweet_tokenizer.normalizeTweet(text)


def test_cardiffnlp_convention_replaces_only_mentions_and_links():
    text = "@Ann: meet @ 5,  me@a.org https://t.co/a1\nGreat #day @bob"
    assert Cleaner.from_preset("cardiffnlp")(text) == "@user meet @ 5,  me@a.org http\nGreat #day @user"


@pytest.mark.parametrize(("preset", "placeholder"), [("cardiffnlp", "@user"), ("bertweet", "@USER")])
def test_convention_keeps_the_mention_that_is_the_aspect(preset, placeholder):
    cleaned = clean_pair(TextPair("@Acme beats @Rival and @Acme", "@Acme"), Cleaner.from_preset(preset))
    assert cleaned == (f"Acme beats {placeholder} and Acme", "Acme")


def test_only_the_tokens_that_a_rule_would_change_are_protected():
    cleaner = Cleaner.from_preset("twitter", lowercase=True).protect_tokens(["[BRAND]", "plain", "  "])
    assert (cleaner.protected_tokens, cleaner("@Ann  LOVE [BRAND]")) == (("[BRAND]",), "love [BRAND]")
