import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.duplicates import Fingerprints, find_connected_components
from sentkit.data.posts import get_bundled_sample_path, read_posts
from sentkit.data.settings import ReadOptions

EN = "The ferry was two hours late and nobody at the desk could tell us why or when it would leave"
ZH = "等了两个小时外卖还没送到，打电话给商家也一直没有人接，以后再也不点这家了"


def find_duplicate_clusters(texts):
    return Fingerprints.from_texts(texts).find_duplicate_clusters().tolist()


@pytest.mark.parametrize(
    ("text", "variant"),
    [
        (EN, f"RT @someone: {EN} https://t.co/a1B2c3"),
        (EN, EN.upper() + "!!! 😡"),
        (EN, EN.replace("two", "three")),
        (EN, f"same here, every single week this summer RT @someone: {EN}"),
        (ZH, f"转发微博//@小明:{ZH}"),
        (ZH, f"我上个星期也遇到过这种事情真的是太气人了啊//@小红:同感//@小明:{ZH} http://t.cn/A6vd7"),
        (ZH, ZH.replace("两个", "三个").replace("，", " ")),
        ("@united thanks!", "@JetBlue Thanks"),
        ("fish &amp; chips", "fish & chips"),
        ("RT @someone thanks @united", "thanks @JetBlue"),
        ("@a 😂", "@b 😂"),
    ],
)
def test_repost_or_small_edit_is_a_near_duplicate(text, variant):
    assert find_duplicate_clusters([text, "something else", variant]) == [0, 1, 0]


def test_distinct_posts_are_in_separate_clusters():
    texts = read_posts([get_bundled_sample_path("en"), get_bundled_sample_path("zh")], ReadOptions()).texts
    texts += ["😂", "😭", "", "好", "差", "\ud83d", f"{ZH}//@a:好", f"{EN}//@a:好"]
    assert find_duplicate_clusters(texts) == list(range(len(texts)))


@pytest.mark.parametrize(
    "texts",
    [
        ["@小店外卖迟到", "@小店老板热情"],
        ["今天@小李请客", "今天@物业又停水"],
        ["唉@_@明天加班", "唉@_@钱包丢失"],
        ["http://t.cn/A6x1b2C3", "https://example.com/menu", "@someone", "转发微博", ""],
        ["ดี", "ดู"],
        ["好吃", "好吗"],
    ],
)
def test_posts_that_differ_beside_markup_or_in_one_final_character_are_distinct(texts):
    assert find_duplicate_clusters(texts) == list(range(len(texts)))


def test_single_character_edits_are_detected_among_6000_posts():
    rng, characters = random.Random(0), [chr(code) for code in range(0x4E00, 0x5200)]
    texts = ["".join(rng.choices(characters, k=40)) for _ in range(3000)]
    edits = [f"{text[:index]}错{text[index + 1 :]}" for text in texts for index in [rng.randrange(40)]]
    assert find_duplicate_clusters(texts + edits) == list(range(3000)) * 2


@given(st.integers(0, 2**32))
def test_adding_or_reordering_rows_never_divides_a_cluster(seed):
    rng, words = random.Random(seed), EN.split()
    # The similarities are around the threshold, so a bucket has both similar and dissimilar pairs.
    texts = [" ".join(word if rng.random() < 0.7 else str(rng.random())[2:7] for word in words) for _ in range(60)]
    old_ids, new_ids = find_duplicate_clusters(texts[:30]), find_duplicate_clusters(texts[::-1])[::-1]
    assert len(set(zip(old_ids, new_ids[:30], strict=True))) == len(set(old_ids))


@given(st.lists(st.text(), min_size=1, max_size=8))
def test_fingerprint_does_not_depend_on_the_batch(texts):
    unbatched = Fingerprints.from_parts([Fingerprints.from_texts([text]) for text in texts])
    assert unbatched.minhash.tolist() == Fingerprints.from_texts(texts).minhash.tolist()
    cluster_ids = find_duplicate_clusters([*texts, *(f" {text} " for text in texts)])
    assert cluster_ids[: len(texts)] == cluster_ids[len(texts) :]


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=12))
def test_connected_components_equal_the_transitive_closure_of_equal_keys(rows):
    expected = list(range(len(rows)))
    for _ in rows:
        expected = [
            min(
                component_id
                for component_id, other_row in zip(expected, rows, strict=True)
                if row[0] == other_row[0] or row[1] == other_row[1]
            )
            for row in rows
        ]
    assert find_connected_components(*zip(*rows, strict=True)).tolist() == [
        sorted(set(expected)).index(component_id) for component_id in expected
    ]
