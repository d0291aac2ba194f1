import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.generated_aspects import AspectGenerator
from sentkit.data.posts import Posts
from sentkit.runtime.limits import MAX_ASPECT_BYTES
from sentkit.runtime.manifest import AspectSettings, TextSettings

SETTINGS = TextSettings(tokenizer_sha256="", max_length=64, aspect=AspectSettings(column="target", separator_id=3))
KNOWN_ASPECTS = ["wine", "wine list", "North Air", "tea", "服务", ""]
GENERATOR = AspectGenerator(SETTINGS, [Posts("known", ["text"] * len(KNOWN_ASPECTS), {}, aspects=KNOWN_ASPECTS)], 0)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("The WINE  list has no steak", {"wine list"}),
        ("wine, and @NorthAir", {"wine", "North Air"}),
        ("这家的服务不错tea也好", {"服务", "tea"}),
    ],
    ids=["longest-whole-words", "mention", "chinese"],
)
def test_add_aspects_finds_the_known_aspects_of_a_text(text, expected):
    posts = Posts("posts", [text], {})
    assert set(GENERATOR.add_aspects(posts, 5).aspects) == expected
    assert len(GENERATOR.add_aspects(posts)) == 1


@given(st.text("bcd 好吃😀,_", min_size=1, max_size=200).filter(str.strip))
def test_a_text_without_a_known_aspect_gets_a_span_that_does_not_depend_on_other_posts(text):
    [aspect] = GENERATOR.add_aspects(Posts("posts", [text], {})).aspects
    assert aspect.strip() and aspect in SETTINGS.cleaner(text)
    assert len(aspect.encode()) <= MAX_ASPECT_BYTES
    assert GENERATOR.add_aspects(Posts("posts", ["other words", text], {})).aspects[1] == aspect


def test_add_aspects_keeps_given_pairs_and_drops_the_labels_of_generated_ones():
    posts = GENERATOR.add_aspects(Posts("posts", ["bad tea"] * 2, {"label": ["up", "down"]}, aspects=["cup", ""]))
    assert (posts.aspects, posts.labels) == (["cup", "tea"], {"label": ["up", ""]})
