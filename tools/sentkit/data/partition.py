"""Partitioning by a hash of each post's content or group, with each cluster of near-duplicates in one split.

Invariant: adding rows, reordering them or changing labels never raises the split index of a post. Labels and row counts
therefore cannot be inputs of the hash, and a cluster must take the lowest split of its posts.
"""

from collections.abc import Sequence

import numpy as np

from sentkit.data.duplicates import Fingerprints, compute_stable_hashes, find_connected_components
from sentkit.data.posts import Posts
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.packing import FloatArray, IntArray

EXCLUDED = -1
# A held-out split is depleted if near-duplicates leave it with less than both of these.
_MIN_RETAINED_FRACTION = 0.1
_MIN_RETAINED_ROWS = 10
# The value is arbitrary, but another would move the training posts of existing models into held-out splits.
_BASE_SALT = 2251
# Lower fractions share one salt, so a fraction that falls as the data grows selects a subset of the earlier posts.
_MIN_SALT_FRACTION = 0.1


def partition_posts(posts: Posts, ratios: Sequence[float], seed: int = 0) -> IntArray:
    """Return the split of each of `posts`, as an index into `ratios` or EXCLUDED. Split 0 is the training split.

    A split of a few posts can be empty. The module's invariant has one exception, which logs a warning: most posts are
    near-duplicates, and they deplete a held-out split.
    """
    fingerprints = Fingerprints.from_texts(posts.texts)
    groups = posts.groups or [""] * len(posts)
    has_group, keys = np.fromiter(map(bool, groups), bool), fingerprints.original.copy()
    keys[has_group] = compute_stable_hashes(filter(None, groups))
    hashed_split_ids, cluster_ids = _assign_splits(keys, ratios, seed), fingerprints.find_duplicate_clusters()
    split_ids = _merge_clusters(hashed_split_ids, cluster_ids, has_group)

    hashed_sizes, sizes = (_count_rows(ids, len(ratios)) for ids in (hashed_split_ids, split_ids))
    is_depleted = (sizes < np.minimum(hashed_sizes * _MIN_RETAINED_FRACTION, _MIN_RETAINED_ROWS)).any()
    is_near_duplicate = fingerprints.original != _compute_cluster_minima(fingerprints.original, cluster_ids)
    if is_depleted and np.isin(cluster_ids, cluster_ids[is_near_duplicate]).mean() > 0.5:
        split_ids = _partition_near_duplicates(posts, fingerprints, hashed_split_ids, cluster_ids, has_group)
    elif (hashed_sizes - sizes > np.maximum(hashed_sizes / 2, _MIN_RETAINED_ROWS)).any():
        logger.warning(
            "Only %d posts of %s are held out instead of %d, because the others have a near-duplicate in training",
            sizes[1:].sum(),
            posts.source,
            hashed_sizes[1:].sum(),
        )
    if excluded_count := (split_ids == EXCLUDED).sum():
        logger.warning("Skipped %d rows with a near-duplicate in another split of %s", excluded_count, posts.source)
    return split_ids


def make_empty_split_error(posts: Posts, split_count: int) -> InputError:
    """Return the error for a partition of `posts` in which one of `split_count` splits is empty."""
    has_groups = any(posts.groups or ())
    units, parameter = ("texts or groups", "group_column") if has_groups else ("texts", "text_column")
    return InputError(
        f"There are too few distinct {units} in {posts.source} for {split_count} splits. "
        f"Check {format_parameter(parameter)}, add posts, or change {format_parameter('seed')}."
    )


def _assign_splits(keys: IntArray, ratios: Sequence[float], seed: int) -> IntArray:
    """Return a split for each of `keys`. From the last split down, each draws its fraction of the unassigned keys.

    A draw that selects no key is repeated, as for a few posts or for the training file of an earlier split. More keys
    can only end the draws sooner, at one that selects none of the old keys, so the invariant holds.
    """
    split_ids = np.zeros(len(keys), int)
    for split_id in range(len(ratios) - 1, 0, -1):
        fraction, rows = ratios[split_id] / sum(ratios[: split_id + 1]), np.flatnonzero(split_ids == 0)
        # The salt makes the folds of a training split, or the halves of a validation split, independent of that split.
        salt = f"{_BASE_SALT} {seed} {len(ratios)} {split_id} {max(fraction, _MIN_SALT_FRACTION):.6f}"
        # The index of the first draw that selects a key has a geometric distribution.
        draw_indices = np.floor(np.log1p(-_hash_to_unit_interval(keys[rows], salt)) / np.log1p(-fraction))
        split_ids[rows[draw_indices == draw_indices.min(initial=np.inf)]] = split_id
    return split_ids


def _hash_to_unit_interval(keys: IntArray, salt: str) -> FloatArray:
    """Return a uniform value in [0, 1) for each of `keys`, with the finalizer of SplitMix64."""
    values = (keys ^ compute_stable_hashes([salt])).view(np.uint64)
    for shift, multiplier in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(multiplier)
    return np.asarray((values >> np.uint64(11)) / 2**53)


def _merge_clusters(split_ids: IntArray, cluster_ids: IntArray, has_group: IntArray) -> IntArray:
    """Return `split_ids` with each cluster in its lowest split. A row that would leave its group is EXCLUDED.

    Moving the whole group would deplete the held-out splits, because common texts such as "thanks" connect most groups.
    """
    lowest_split_ids = _compute_cluster_minima(split_ids, cluster_ids)
    return np.where(has_group & (split_ids != lowest_split_ids), EXCLUDED, lowest_split_ids)


def _partition_near_duplicates(
    posts: Posts, fingerprints: Fingerprints, hashed_split_ids: IntArray, cluster_ids: IntArray, has_group: IntArray
) -> IntArray:
    """Return the splits of `posts` whose clusters would deplete a held-out split.

    No post gets a lower split than `_merge_clusters` gives it, so a later partition that does not come here still
    keeps the invariant.
    """
    # Many small clusters, as of augmented posts, each take the split of the post with the lowest key.
    is_representative = fingerprints.original == _compute_cluster_minima(fingerprints.original, cluster_ids)
    hashed_sizes = np.bincount(hashed_split_ids)
    split_ids = _compute_cluster_minima(np.where(is_representative, hashed_split_ids, len(hashed_sizes)), cluster_ids)
    sizes = _count_rows(split_ids, len(hashed_sizes))
    if not has_group.any() and ((hashed_sizes <= 3 * sizes) & (sizes <= 3 * hashed_sizes)).all():
        logger.warning(
            "Most posts of %s have a near-duplicate. Each cluster stays in one split, but adding a near-duplicate of "
            "a training post can move its cluster to a held-out split.",
            posts.source,
        )
        return split_ids
    logger.warning(
        "Most posts of %s are near-duplicates of a few, as if from templates. Only equal texts stay in one split, so "
        "scores on the held-out posts will be too high, and a split of fewer rows may have trained on some of them.",
        posts.source,
    )
    copy_ids = find_connected_components(fingerprints.content, fingerprints.original)
    return _merge_clusters(hashed_split_ids, copy_ids, has_group)


def _compute_cluster_minima(values: IntArray, cluster_ids: IntArray) -> IntArray:
    """Return, for each row, the minimum of `values` in its cluster."""
    minima = np.full(len(values), np.iinfo(np.int64).max)
    np.minimum.at(minima, cluster_ids, values)
    return minima[cluster_ids]


def _count_rows(split_ids: IntArray, split_count: int) -> IntArray:
    return np.bincount(split_ids[split_ids != EXCLUDED], minlength=split_count)
