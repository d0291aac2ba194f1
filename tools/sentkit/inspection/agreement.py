"""Inter-annotator agreement between label columns: Cohen's and Fleiss' kappa."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np
from numpy.typing import NDArray
from sklearn.metrics import cohen_kappa_score

from sentkit.data.columns import LABEL_COLUMN
from sentkit.data.frames import open_frame
from sentkit.data.label_cells import LabelColumn, read_cells
from sentkit.data.label_tasks import infer_task, parse_column
from sentkit.data.labels import MAX_LABELS, collect_labels, count_set_labels, warn_about_spellings
from sentkit.data.table import open_table_by_column
from sentkit.data.table_columns import expand_columns
from sentkit.data.targets import encode_column
from sentkit.inspection.settings import AgreementSettings
from sentkit.io.progress import logger
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import ParameterError
from sentkit.runtime.manifest import Head
from sentkit.runtime.packing import FloatArray, IntArray
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tasks.labels import NO_LABEL
from sentkit.settings import PostsSource, convert_path

_MAX_CONFUSED_PAIRS = 5


@dataclass(frozen=True)
class PairAgreement:
    columns: tuple[str, str]
    rows: int
    """The number of rows that have a label in both columns."""
    agreed_share: float | None
    """The fraction of those rows whose labels, whole sets or scores are equal."""
    kappa: float | None
    """Cohen's kappa, or None if there are no rows or only one label."""
    pearson: float | None = None
    mae: float | None = None


@dataclass(frozen=True)
class ConfusedPair:
    labels: tuple[str, str]
    count: int


@dataclass(frozen=True)
class AgreementReport:
    """The field names, also those of the nested classes, are the keys of `sentkit data agreement --json`.

    A kappa of label sets is the mean over the labels, and one of scores has quadratic weights.
    """

    file: str
    method: str
    kappa: float | None
    rows: int
    left_out: dict[str, int]
    """The numbers of skipped rows, by reason."""
    pairs: list[PairAgreement]
    disagreements: list[ConfusedPair]
    """Empty unless the task is multiclass."""
    task: TaskName
    label_kappas: dict[str, float | None]
    """For label sets, the kappa of each label's presence."""


@dataclass(frozen=True)
class _Ratings:
    table_name: str
    column_names: list[str]
    task: TaskName
    labels: tuple[str, ...]
    values: Targets
    """[rows, raters, targets], with one target unless the task is multilabel."""
    is_rated: NDArray[np.bool_]
    """[rows, raters]."""


def measure_agreement(source: PostsSource, settings: AgreementSettings) -> AgreementReport:
    """Return Cohen's kappa for two `settings.label_columns` of the file or frame `source`, and Fleiss' for more."""
    ratings = _read_ratings(source, settings)
    is_usable = ratings.is_rated.sum(axis=1) >= 2
    if not is_usable.any():
        raise ParameterError(
            "label_columns",
            settings.label_columns,
            f"is invalid: no row of {ratings.table_name} has a label in two of these columns. Name other columns.",
        )
    if skipped_count := int((~is_usable).sum()):
        logger.warning("Skipped %d rows with fewer than two labels in %s", skipped_count, ratings.table_name)
    pairs, confusion_counts = [], Counter[tuple[int, int]]()
    for left, right in combinations(range(len(ratings.column_names)), 2):
        values = ratings.values[ratings.is_rated[:, [left, right]].all(axis=1)][:, [left, right]]
        pairs.append(_compare_pair((ratings.column_names[left], ratings.column_names[right]), values, ratings.task))
        if ratings.task == "multiclass":
            confusion_counts.update(map(tuple, np.sort(values[values[:, 0, 0] != values[:, 1, 0], :, 0]).tolist()))
    kappas = _compute_kappas(ratings.values[is_usable], ratings.task)
    return AgreementReport(
        file=ratings.table_name,
        method="Cohen" if len(pairs) == 1 else "Fleiss",
        kappa=_average_kappas(kappas),
        rows=int(is_usable.sum()),
        left_out={"fewer than two labels": skipped_count} if skipped_count else {},
        pairs=pairs,
        disagreements=[
            ConfusedPair((ratings.labels[left], ratings.labels[right]), count)
            for (left, right), count in confusion_counts.most_common(_MAX_CONFUSED_PAIRS)
        ],
        task=ratings.task,
        label_kappas=dict(zip(ratings.labels, kappas, strict=True)) if ratings.task == "multilabel" else {},
    )


def _compare_pair(column_names: tuple[str, str], values: Targets, task: TaskName) -> PairAgreement:
    """Return the agreement of the [rows, 2, targets] `values`, of which none is missing."""
    if not len(values):
        return PairAgreement(column_names, 0, None, None)
    left, right = values[:, 0], values[:, 1]
    kappa = _average_kappas(_compute_kappas(values, task))
    pair = PairAgreement(column_names, len(values), float((left == right).all(axis=1).mean()), kappa)
    if task != "regression":
        return pair
    pearson = float(np.corrcoef(left[:, 0], right[:, 0])[0, 1]) if np.ptp(left) and np.ptp(right) else None
    return replace(pair, pearson=pearson, mae=float(np.abs(left - right).mean()))


def _compute_kappas(values: Targets, task: TaskName) -> list[float | None]:
    """Return the kappa of each target of the [rows, raters, targets] `values`."""
    if task == "regression":
        return [compute_weighted_kappa(values[:, :, 0])]
    compute_kappa = _compute_cohen_kappa if values.shape[1] == 2 else compute_fleiss_kappa
    return [compute_kappa(values[:, :, index]) for index in range(values.shape[2])]


def _average_kappas(kappas: list[float | None]) -> float | None:
    defined_kappas = [kappa for kappa in kappas if kappa is not None]
    return float(np.mean(defined_kappas)) if defined_kappas else None


def _compute_cohen_kappa(ratings: IntArray) -> float | None:
    return float(cohen_kappa_score(*ratings.T)) if len(np.unique(ratings)) > 1 else None


def compute_weighted_kappa(scores: FloatArray) -> float | None:
    """Return the kappa with quadratic weights of [rows, raters] `scores`, or None if all are equal.

    It is Cohen's for two raters, and otherwise Fleiss'. Each row needs at least two scores other than NaN.
    """
    if np.nanmin(scores) == np.nanmax(scores):
        return None
    # Both terms are half of a mean squared difference: between raters of one row, and between any two scores.
    observed, row_means = np.nanvar(scores, axis=1, ddof=1).mean(), np.nanmean(scores, axis=1)
    if scores.shape[1] == 2:
        expected = (scores.var(axis=0).sum() + np.ptp(scores.mean(axis=0)) ** 2) / 2
    else:
        expected = np.nanvar(scores, axis=1).mean() + row_means.var()
    return float(1 - observed / expected)


def compute_fleiss_kappa(ratings: IntArray) -> float | None:
    """Return Fleiss' kappa of the [rows, raters] label ids `ratings`, or None if only one label occurs.

    Each row needs at least two ratings other than NO_LABEL. Rows have equal weight, however many they have.
    """
    is_rated = ratings != NO_LABEL
    if len(np.unique(ratings[is_rated])) < 2:
        return None
    rater_counts = is_rated.sum(axis=1)
    agreeing_pairs = sum((left == right) & (left != NO_LABEL) for left, right in combinations(ratings.T, 2))
    observed = np.mean(2 * agreeing_pairs / (rater_counts * (rater_counts - 1)))
    expected = np.sum((np.bincount(ratings[is_rated], np.repeat(1 / rater_counts, rater_counts)) / len(ratings)) ** 2)
    return float((observed - expected) / (1 - expected))


def _read_ratings(source: PostsSource, settings: AgreementSettings) -> _Ratings:
    """Return the ratings in the label columns of `source`. No text column is needed."""
    column_names = list(settings.label_columns or settings.tasks)
    specs = [LABEL_COLUMN.with_name(name) for name in column_names]
    too_few_error = ParameterError(
        "label_columns", settings.label_columns or ..., "must name at least two different columns, one per annotator."
    )
    if len(specs) < 2:
        raise too_few_error
    table = (
        open_table_by_column(convert_path("source", source), specs[0], settings.encoding, in_memory=True)
        if isinstance(source, str | os.PathLike)
        else open_frame(source, specs[0])
    )
    table = expand_columns(table, column_names)
    indices = [spec.require_index(table.name, table.columns) for spec in specs]
    if len(set(indices)) < len(indices):
        raise too_few_error
    names = [table.columns[index] for index in indices]
    cells = [LabelColumn(table.name, *pair) for pair in zip(names, read_cells(table, indices, indices), strict=True)]
    task = _get_task(settings, table.columns, indices) or infer_task(cells, settings.label_map)
    columns = [parse_column(column, task, settings.label_map, is_inferred=not settings.tasks) for column in cells]
    is_rated = np.array([list(map(bool, column)) for column in columns]).T
    if task == "regression":
        scores = np.array([[float(cell or "nan") for cell in column] for column in columns]).T
        return _Ratings(table.name, names, task, (), scores[:, :, None], is_rated)

    counts = [count_set_labels(column) if task == "multilabel" else Counter(column) for column in columns]
    labels = collect_labels(sum(counts, Counter[str]()))
    if len(labels) > MAX_LABELS:
        raise ParameterError(
            "label_columns",
            settings.label_columns,
            f"has {len(labels)} distinct values, and the limit is {MAX_LABELS} labels. Name other columns.",
        )
    for name, label_counts in zip(names[1:], counts[1:], strict=True):
        warn_about_spellings(f'the column "{names[0]}"', counts[0], f'the column "{name}"', label_counts)
    # A head that is only used to encode labels may have fewer than two.
    head = Head.model_construct(name=names[0], labels=labels, task=task)
    values = np.stack([encode_column(column, head, table.name) for column in columns], axis=1)
    return _Ratings(table.name, names, task, labels, np.atleast_3d(values), is_rated)


def _get_task(settings: AgreementSettings, columns: list[str], label_indices: list[int]) -> TaskName | None:
    """Return the one task that `settings` gives for any of the `columns` at `label_indices`."""
    for name, task in settings.tasks.items():
        if set(LABEL_COLUMN.with_name(name).find_indices(columns)).isdisjoint(label_indices):
            raise ParameterError("tasks", {name: task}, "names none of the label columns. Name one of them.")
    if len(set(settings.tasks.values())) > 1:
        raise ParameterError("tasks", settings.tasks, "is invalid, because all annotators have one task. Set one.")
    return next(iter(settings.tasks.values()), None)
