import random
import re
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.model_directory import TOKENIZER
from sentkit.runtime.phrases import PhraseReplacer
from sentkit.runtime.tokenizer import Tokenizer

WEIBO = Cleaner(version=2, plain_forms=True, lowercase=True, platform="weibo", simplified=True)
TWITTER = Cleaner(version=2, plain_forms=True, platform="twitter")
WORDS = st.text("abc", min_size=1, max_size=3)
# Text that is not markup, although much of it resembles markup.
CONTENT_FRAGMENTS = (
    *("太难吃了", "心情很好", "awful", "so good", "плохо", "😡", "♡", "🇫🇷", "[泪]", "<3", ":(", "-_-#", "5 < 6 > 2"),
    *("@_@", "(@_@)", "@.@so", "@o@困", "@-@晕", "@7pm", "lunch@home.Great", "@顺风快递三天都没到", "@小店真差"),
    *("别转发微博", "网页链接坏掉", "懒得展开全文", "...全文是废话", "没人回复", "&notbad;", "<i think = no>", "</s>"),
)
WEB_MARKUP = (
    *("http://t.cn/A6x1b2C3", "https://example.com/a/b.html?c=1&d=%20#e", "www.example.org", "pic.twitter.com/a1B2"),
    *("first.last@mail.example.com", "<br/>", '<a href="/n/x" data-hide>', "</span>", "&nbsp;"),
)
PLATFORM_MARKUP = {
    "weibo": ("//@一个很长的名字_2:", "回复@小红:", "@小红", "@some-name", "O网页链接", "展开全文c", "[超话]"),
    "twitter": ("RT @some_name:", "@some_name", "@_x1"),
}


@pytest.mark.parametrize(
    ("cleaner", "post", "expected"),
    [
        (WEIBO, "好難過[泪]//@小明:轉發微博", "好难过[泪]"),
        (WEIBO, "#春运#回家啦http://t.cn/A6x好开心", "春运 回家啦 好开心"),
        (WEIBO, "回复@小红:ＯＫ！！！！！！", "ok!!!"),
        (WEIBO, '<span><img alt="[怒]" src="a.png"></span>差&amp;慢', "[怒] 差&慢"),
        (WEIBO, "写信到 a.b@example.com 吧", "写信到 吧"),
        (WEIBO, "@客服这家店等了两个小时还没有送到太慢了", "@客服这家店等了两个小时还没有送到太慢了"),
        (TWITTER, "RT @bob: #BestDay ever 👍🏽 https://t.co/x1", "BestDay ever 👍"),
        (TWITTER, "I <3 it, we're #1 and 2 < 3 > 1", "I <3 it, we're #1 and 2 < 3 > 1"),
        (TWITTER.model_copy(update={"number": "0"}), "late 1,200.5 minutes on A320", "late 0 minutes on A320"),
        (WEIBO, "@小店 新品不错", "新品不错"),
        (WEIBO, "@小店难吃http://t.cn/A6x 再见", "@小店难吃 再见"),
        (WEIBO, "@小店难吃 ", "@小店难吃"),
        (WEIBO, "@小店外卖迟到两小时 差评", "@小店外卖迟到两小时 差评"),
        (WEIBO, "一直不回复@小店:差评", "一直不回复@小店:差评"),
        (WEIBO, "转发微博//<a href='/n/x'>@小明</a>:不错...全文", "不错..."),
        (WEIBO, "(#^.^#)", "(#^.^#)"),
        (TWITTER, "@bob太难吃了", "太难吃了"),
        (TWITTER, "@worstservicethisyear", "@worstservicethisyear"),
        (TWITTER, "https://t.co/a1B2c3D4e5awful#fail", "awful fail"),
        (TWITTER, "www.example.com...awful http://example.com/a.Never again", "...awful .Never again"),
        (TWITTER, "awful...help@example.com.Never again", "awful... .Never again"),
        (TWITTER, 'so<img alt="very angry">', "so very angry"),
        (TWITTER, "rock&amp;roll; &amp;lt;3 &#x21;", "rock&roll; <3 !"),
        (TWITTER.model_copy(update={"stop_words": ("и",)}), "сыр и вино", "сыр вино"),
        (Cleaner(), "@bob  Ｈi http://t.co/x", "@bob  Ｈi http://t.co/x"),
    ],
)
def test_cleaner_removes_markup_and_keeps_the_content(cleaner, post, expected):
    assert cleaner(post) == expected


@pytest.mark.parametrize("cleaner", [WEIBO, TWITTER], ids=["weibo", "twitter"])
def test_cleaner_keeps_every_character_that_is_not_markup(cleaner):
    rng, cleaner = random.Random(0), cleaner.model_copy(update={"lowercase": False})
    markup = [*WEB_MARKUP, *PLATFORM_MARKUP[cleaner.platform]]
    # Two signs around words are a Weibo topic, so a post has each fragment at most once.
    for _ in range(2000):
        fragments = [fragment + rng.choice((" ", "\n", ", ", "。")) for fragment in rng.sample(CONTENT_FRAGMENTS, 4)]
        post = "".join(rng.choice(("", f" {rng.choice(markup)} ")) + fragment for fragment in fragments)
        assert "".join(cleaner(post).split()) == "".join("".join(fragments).split()), post


@pytest.mark.parametrize(
    ("fields", "post", "expected"),
    [
        ({"platform": "weibo"}, "今天@小店真差", "今天"),
        ({"platform": "weibo"}, "困@_@别转发微博", "困"),
        ({"platform": "twitter"}, '<img alt="so sad"> &notbad; me@home.Great @7pm', "so ¬bad;"),
        ({"stop_words": ("и",)}, "сыр и вино", "сыр в но"),
    ],
)
def test_cleaner_without_a_version_keeps_the_rules_of_stored_models(fields, post, expected):
    assert Cleaner(plain_forms=True, **fields)(post) == expected


def test_replacements_match_in_any_form_and_only_whole_words():
    cleaner = Cleaner(**WEIBO.model_dump() | {"replacements": {"ＹＹＤＳ": "最好", "u": "you", "藍瘦": "难受"}})
    assert cleaner("yyds! U but 蓝瘦") == "最好! you but 难受"


def test_stop_word_removal_keeps_negations_intensifiers_and_emoticons():
    words = ("the", "not", "very", "don't", "的", "不", "常", "了")
    cleaner = Cleaner(plain_forms=True, stop_words=words)
    assert cleaner("The food: not very good, don't go") == "food: not very good, don't go"
    assert cleaner("真的非常不好[吐了]") == "真 非常不好[吐了]"


@given(st.lists(WORDS), st.dictionaries(WORDS, WORDS))
def test_phrase_replacer_replaces_each_word_once(words, replacements):
    assert PhraseReplacer(replacements)(" ".join(words)).split() == [replacements.get(word, word) for word in words]


@given(
    st.text(st.characters(exclude_categories=()) | st.sampled_from("@#<>&;/:.[] ")), st.sampled_from([WEIBO, TWITTER])
)
def test_cleaner_returns_valid_utf8_on_one_line_for_any_text(text, cleaner):
    cleaned = cleaner(text).encode().decode()
    assert cleaned == " ".join(cleaned.split())


def test_cleaner_patterns_do_not_backtrack_on_repetitive_text():
    """On 250,000 characters a quadratic pattern runs for many minutes, so the timeout does not measure speed."""
    code = """
from sentkit.runtime.cleaner import Cleaner
for version, platform in ((1, "weibo"), (1, "twitter"), (2, "weibo"), (2, "twitter")):
    stop_words = ("a a b",) if (version, platform) == (2, "weibo") else ()
    cleaner = Cleaner(version=version, plain_forms=True, platform=platform, number="0", stop_words=stop_words)
    for unit in ("a", "@", "a@", "a.", "<a b=", "&", "1,", "#1", "[a", "www.", "\\u0301", "a "):
        print(len(cleaner(unit * (250_000 // len(unit)))))
    print(len(cleaner("<a" + " b=c" * 60_000)), len(cleaner("http://" + "a.Bc/" * 50_000)))
"""
    process = subprocess.run([sys.executable, "-c", code], capture_output=True, check=True, timeout=300)
    assert len(process.stdout.split()) == 56


@given(st.lists(st.sampled_from("好吃不慢太"), max_size=40).map("".join), st.integers(3, 30))
def test_head_tail_truncation_keeps_80_percent_from_the_start(exported_model, text, max_length):
    def make_tokenizer(**overrides):
        return Tokenizer(
            exported_model.require_file(TOKENIZER).read_text("utf-8"),
            exported_model.manifest.text.model_copy(update=overrides),
        )

    cls_id, *content_ids, sep_id = make_tokenizer()([text]).flatten_ids()
    tokens, (truncated,) = make_tokenizer(max_length=max_length, truncation="head-tail").encode_texts([text])
    tail_length = (max_length - 2) // 5
    expected_ids = (
        content_ids[: max_length - 2 - tail_length] + content_ids[len(content_ids) - tail_length :]
        if truncated
        else content_ids
    )
    assert truncated == (len(content_ids) > max_length - 2)
    assert tokens.flatten_ids().tolist() == [cls_id, *expected_ids, sep_id]


@given(st.lists(st.sampled_from(["!", "?", "!!!", "??", "。。", "...", "~", "[[", "好"]), max_size=12).map("".join))
def test_cleaner_shortens_punctuation_runs_as_it_did_for_stored_models(text):
    assert Cleaner(platform="weibo")(text) == re.sub(r"([!?.~。])\1{3,}|([!?]{3})[!?]+", r"\1\1\1\2", text)
