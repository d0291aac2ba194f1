import hashlib
import random
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.partition import EXCLUDED, partition_posts
from sentkit.data.posts import Posts
from sentkit.data.sampling import split_posts
from sentkit.runtime.errors import InputError

RATIOS = st.sampled_from([(8, 1, 1), (6, 3, 1), (9, 1), (1, 1, 1, 1)])


def make_text(text_id):
    return hashlib.md5(str(text_id).encode()).hexdigest()


def collect_splits(keys, split_ids):
    splits_by_key = {}
    for key, split_id in zip(keys, split_ids, strict=True):
        if split_id != EXCLUDED:
            splits_by_key.setdefault(key, set()).add(split_id)
    return splits_by_key


def make_posts(text_ids):
    return Posts("", list(map(make_text, text_ids)), {})


def make_overlapping_text(start):
    """Texts whose `start` is close are near-duplicates, so one text can link two clusters."""
    return " ".join(make_text(index)[:6] for index in range(start, start + 12))


def check_binomial(count, total, fraction):
    assert abs(count - total * fraction) <= 4 * (total * fraction * (1 - fraction)) ** 0.5


@given(st.integers(0, 2**32), st.sampled_from([3, 10, 40, 150]), st.sampled_from([0, 8, 100]), RATIOS)
def test_adding_rows_never_raises_the_split_of_a_post(seed, row_count, group_count, ratios):
    rng = random.Random(seed)
    # Every third row may have near-duplicates: too few for the exception for templates.
    texts = [
        make_overlapping_text(rng.randrange(row_count)) if row % 3 == 2 else make_text((seed, row))
        for row in range(row_count)
    ]
    groups = [rng.choice(["", *map(str, range(group_count))]) for _ in texts] if group_count else None
    posts = Posts("", texts, {"label": rng.choices("xyz", [20, 5, 1], k=row_count)}, groups)
    new_split_ids = partition_posts(posts, ratios, seed)
    for prefix_size in rng.sample(range(1, row_count), 2):
        old_split_ids = partition_posts(posts.select_rows(range(prefix_size)), ratios, seed)
        assert (new_split_ids[:prefix_size] <= old_split_ids)[old_split_ids != EXCLUDED].all()
        assert not new_split_ids[:prefix_size][old_split_ids == 0].any()


@given(st.lists(st.integers(0, 200), min_size=1, max_size=60), st.booleans(), RATIOS, st.integers(0, 9))
def test_partition_ignores_the_row_order_labels_and_aspects(starts, has_groups, ratios, seed):
    groups = [str(row // 2) for row in range(len(starts))] if has_groups else None
    posts = Posts("a", list(map(make_overlapping_text, starts)), {"label": ["x"] * len(starts)}, groups)
    order = np.random.default_rng(seed).permutation(len(starts))
    changed = replace(posts, source="b", labels={"label": list(map(str, order))}, aspects=list(map(str, order)))
    expected = partition_posts(posts, ratios, seed)[order]
    assert partition_posts(changed.select_rows(order), ratios, seed).tolist() == expected.tolist()


def test_a_row_that_links_two_clusters_moves_only_the_held_out_one():
    pairs = [make_overlapping_text(100 * index + offset) for index in range(100) for offset in (0, 4)]
    links = [make_overlapping_text(100 * index + 2) for index in range(100)]
    others = list(map(make_text, range(400)))
    old, new = (partition_posts(Posts("", pairs + others + extra, {}), (2, 1, 1))[:600] for extra in ([], links))
    assert (new <= old).all()
    assert (new[200:] == old[200:]).all()
    assert (old[:200:2] == old[1:200:2]).mean() < 0.6 < 0.8 < (new[:200:2] == new[1:200:2]).mean()


def test_partition_is_the_same_in_every_release():
    posts = make_posts(range(30))
    assert "".join(map(str, partition_posts(posts, (8, 1, 1)))) == "000100001010000000000001020220"
    assert (
        "".join(map(str, partition_posts(replace(posts, groups=list("abcdefghij" * 3)), (1, 1), 7)[:10]))
        == "1100110010"
    )


@pytest.mark.parametrize("ratios", [(8, 1, 1), (6, 3, 1), (97, 3), (1, 1, 1, 1, 1)], ids=str)
def test_partition_splits_each_class_in_the_ratios(ratios):
    labels = np.repeat(range(3), [3000, 1500, 500])
    split_ids = partition_posts(replace(make_posts(range(5000)), labels={"label": list(map(str, labels))}), ratios)
    for label, size in enumerate(np.bincount(labels)):
        for split_id, ratio in enumerate(ratios):
            check_binomial((split_ids[labels == label] == split_id).sum(), size, ratio / sum(ratios))


def test_a_split_can_be_split_again_with_the_same_seed():
    remaining, held_out = split_posts(make_posts(range(5000)), 0.1)
    check_binomial(len(split_posts(remaining, 0.1)[1]), len(remaining), 0.1)
    check_binomial(len(split_posts(held_out, 0.5)[1]), len(held_out), 0.5)
    for fold_size in np.bincount(partition_posts(remaining, [0.1] * 10), minlength=10):
        check_binomial(fold_size, len(remaining), 0.1)


def test_a_fraction_that_falls_as_rows_are_added_holds_out_no_old_training_post():
    remaining, _ = split_posts(make_posts(range(1000)), 0.1)
    assert not set(remaining.texts) & set(split_posts(make_posts(range(2500)), 0.04)[1].texts)


def test_a_few_posts_fill_every_split_or_raise_an_error():
    split_counts = [len(set(partition_posts(make_posts(range(8)), (8, 1, 1), seed))) for seed in range(30)]
    assert split_counts == [3] * 30
    with pytest.raises(InputError, match=r"too few distinct texts.*add posts, or change seed"):
        split_posts(make_posts(range(2)), 0.9999)


@given(
    st.lists(st.tuples(st.integers(0, 60), st.integers(0, 30), st.sampled_from("xyz")), min_size=1, max_size=80),
    st.integers(0, 9),
)
def test_partition_keeps_each_text_and_user_in_one_split(rows, seed):
    text_ids, users, labels = zip(*rows, strict=True)
    texts = [f"RT @u{row}: {make_text(text_id)}" for row, text_id in enumerate(text_ids)]
    split_ids = partition_posts(Posts("", texts, {"label": list(labels)}, list(map(str, users))), (8, 1, 1), seed)
    assert all(len(splits) == 1 for keys in (text_ids, users) for splits in collect_splits(keys, split_ids).values())
    assert collect_splits(text_ids, split_ids).keys() == set(text_ids)


def test_split_posts_keeps_groups_together_and_depends_on_the_seed():
    posts = replace(make_posts(range(2000)), groups=[str(row // 5) for row in range(2000)])
    remaining, held_out = split_posts(posts, 0.1)
    assert not set(remaining.groups) & set(held_out.groups)
    check_binomial(len(held_out) / 5, 400, 0.1)
    assert set(held_out.groups) != set(split_posts(posts, 0.1, seed=1)[1].groups)


def test_partition_drops_leaked_rows_if_one_text_connects_all_groups(caplog):
    posts = replace(make_posts(range(400)), groups=[str(row % 20) for row in range(400)])
    expected = partition_posts(posts, (8, 1, 1))
    expected[:20][expected[:20] > 0] = EXCLUDED
    split_ids = partition_posts(replace(posts, texts=["thanks"] * 20 + posts.texts[20:]), (8, 1, 1))
    assert (split_ids.tolist(), set(split_ids)) == (expected.tolist(), {EXCLUDED, 0, 1, 2})
    assert f"Skipped {(expected == EXCLUDED).sum()} rows" in caplog.text


def test_partition_falls_back_to_equal_texts_for_templated_posts(caplog):
    texts = [f"{make_text('the same')} {make_text('long start')} {row % 100}" for row in range(200)]
    split_ids = partition_posts(Posts("", texts, {}), (8, 1, 1))
    assert split_ids[:100].tolist() == split_ids[100:].tolist()
    for split_id, fraction in enumerate((0.8, 0.1, 0.1)):
        check_binomial((split_ids[:100] == split_id).sum(), 100, fraction)
    assert (set(split_ids), "as if from templates" in caplog.text) == ({0, 1, 2}, True)
    assert (split_ids[:60] <= partition_posts(Posts("", texts[:60], {}), (8, 1, 1))).all()


@pytest.mark.parametrize(
    ("variant_count", "fraction", "warning"), [(2, 0.09, "are held out instead of"), (8, 0.3, "Each cluster stays")]
)
def test_partition_keeps_augmented_posts_together(caplog, variant_count, fraction, warning):
    texts = [f"{make_text(row)} {make_text(~row)} {index}" for row in range(300) for index in range(variant_count)]
    split_ids = partition_posts(Posts("", texts, {}), (7, 3)).reshape(300, variant_count)
    assert (split_ids == split_ids[:, :1]).all()
    check_binomial(split_ids[:, 0].sum(), 300, fraction)
    assert warning in caplog.text
