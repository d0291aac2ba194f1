"""The strata by which posts are sampled, for every task."""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np

from sentkit.data.labels import count_set_labels, parse_label_set
from sentkit.runtime.choices import TaskName
from sentkit.runtime.packing import IntArray
from sentkit.runtime.tasks.labels import make_class_key

# A small stratum may get no post in a sample, so label sets and scores must not make many of them.
_MIN_STRATUM_SIZE = 10
_MAX_SCORE_BINS = 10
_OTHER = -1

Stratum = tuple[str | int, ...]


def encode_values(values: Iterable[Hashable]) -> IntArray:
    """Return an id for each of `values`, in the order of first occurrence."""
    ids: dict[Hashable, int] = {}
    return np.array([ids.setdefault(value, len(ids)) for value in values], int)


def compute_strata(labels: Mapping[str, Sequence[str]], tasks: Mapping[str, TaskName], row_count: int) -> list[Stratum]:
    """Return the stratum of each of `row_count` posts, which have `labels` and `tasks` by head.

    The classes of the multiclass heads form the strata. Each other head divides those that are large enough: by the
    rarest label of each set, or by the quantile of each score.
    """
    columns: list[Sequence[str | int]] = []
    for name in (name for name, task in tasks.items() if task == "multiclass"):
        keys = {label: make_class_key(label) for label in set(labels[name])}
        columns.append([keys[label] for label in labels[name]])
    for task, divide_strata in (("multilabel", _divide_by_rarest_label), ("regression", _divide_by_quantile)):
        for name in (name for name in tasks if tasks[name] == task and row_count):
            stratum_ids = encode_values(zip(*columns, strict=True)) if columns else np.zeros(row_count, int)
            columns.append(divide_strata(labels[name], stratum_ids).tolist())
    return list(zip(*columns, strict=True)) if columns else [()] * row_count


def _divide_by_rarest_label(column: Sequence[str], stratum_ids: IntArray) -> IntArray:
    label_counts, counts = count_set_labels(column), Counter[str]()
    keys = {label: make_class_key(label) for label in label_counts}
    for label, count in label_counts.items():
        counts[keys[label]] += count
    ranks = {key: rank for rank, key in enumerate(sorted(counts, key=lambda key: (counts[key], key)))}
    # The empty set and a missing one have the two ranks after those of the labels.
    cell_ranks = {
        cell: min((ranks[keys[label]] for label in parse_label_set(cell)), default=len(ranks) + (not cell))
        for cell in set(column)
    }
    row_ranks = np.array([cell_ranks[cell] for cell in column])
    _, inverse, sizes = np.unique(stratum_ids * (len(ranks) + 2) + row_ranks, return_inverse=True, return_counts=True)
    return np.where(sizes[inverse] >= _MIN_STRATUM_SIZE, row_ranks, _OTHER)


def _divide_by_quantile(column: Sequence[str], stratum_ids: IntArray) -> IntArray:
    scores = np.array([float(cell or "nan") for cell in column])
    rows = np.flatnonzero(~np.isnan(scores))
    rows = rows[np.lexsort((scores[rows], stratum_ids[rows]))]
    sorted_ids, bins = stratum_ids[rows], np.full(len(column), _OTHER)
    ranks, sizes = np.arange(len(rows)) - np.searchsorted(sorted_ids, sorted_ids), np.bincount(sorted_ids)[sorted_ids]
    bins[rows] = ranks * np.clip(sizes // _MIN_STRATUM_SIZE, 1, _MAX_SCORE_BINS) // sizes
    return bins
