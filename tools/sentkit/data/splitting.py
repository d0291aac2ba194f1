"""Splitting posts into a directory of train, valid and test files."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from sentkit.data.label_cells import LabelColumn, format_label_cell
from sentkit.data.label_tasks import infer_task, parse_column
from sentkit.data.labels import EMPTY_SET, create_label_matcher
from sentkit.data.partition import EXCLUDED, make_empty_split_error, partition_posts
from sentkit.data.posts import ParseResult, Posts, parse_columns
from sentkit.data.rare_labels import find_rows_with_untrained_labels
from sentkit.data.schema import Schema
from sentkit.data.scores import ScoreStatistics, summarize_scores
from sentkit.data.settings import SplitSettings
from sentkit.data.sources import open_table
from sentkit.data.table_columns import ColumnReader
from sentkit.data.writer import check_writable, write_rows
from sentkit.io.destinations import DirectoryKind, check_destination
from sentkit.io.progress import logger
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.settings import PathLike, PostsSource, convert_path

REPORT_FILE = "sentkit-split.json"
_SILENT_LOGGER = logging.Logger(__name__, logging.CRITICAL)
_SPLITS = DirectoryKind(
    "split", REPORT_FILE, lambda report: [re.escape(part["file"]) for part in json.loads(report)["parts"].values()]
)


@dataclass(frozen=True)
class SplitSummary:
    file: str
    posts: int
    labels: dict[str, dict[str, int]]
    """The label counts of each column. A missing label is the empty string, and an empty set is "[]"."""
    scores: dict[str, ScoreStatistics | None]
    """The statistics of each regression column."""


@dataclass(frozen=True)
class SplitReport:
    """The field names, also those of `SplitSummary`, are the keys of REPORT_FILE."""

    source: str
    seed: int
    group_column: str | None
    parts: dict[str, SplitSummary]
    left_out: dict[str, int]
    """The numbers of skipped rows, by reason."""
    tasks: dict[str, TaskName]


def write_splits(
    source: PostsSource, output_directory: PathLike, settings: SplitSettings | None = None, *, overwrite: bool = False
) -> SplitReport:
    """Write splits that keep all columns, and return their sizes and label counts.

    Args:
        source: One path, frame, dataset or list of records.
        output_directory: The directory to create.
        settings: How to read and split the posts.
        overwrite: Whether to replace earlier splits in `output_directory`.
    """
    settings, output_directory = settings or SplitSettings(), convert_path("output_directory", output_directory)
    # CSV is not offered, because its escaping of formulas would change some texts.
    ratios, suffix = settings.parse_ratios(), ".parquet" if settings.parquet else ".jsonl"
    check_writable(output_directory / f"train{suffix}", ())
    destination = check_destination("output_directory", output_directory, [source], overwrite, kind=_SPLITS)
    table = open_table(
        source, settings.text_column, settings.encoding, aspect_column=settings.aspect_column, in_memory=True
    )
    (columns,) = ColumnReader(settings, Schema(), labels_required=False).read_tables([table])
    if not columns.labels:
        logger.warning(
            "There is no label column in %s, so the splits have no label counts. Set %s.",
            table.name,
            format_parameter("label_columns"),
        )
    (parsed,) = parse_columns([columns], settings, Schema(), labels_required=bool(columns.labels))
    table = parsed.table

    split_ids = partition_posts(parsed.posts, list(ratios.values()), settings.seed)
    leaked_count = int((split_ids == EXCLUDED).sum())
    # A model of the training split would reject a validation or test file with a label that it lacks.
    untrained_rows = find_rows_with_untrained_labels(parsed.posts, split_ids) if 0 in split_ids else []
    split_ids[untrained_rows] = EXCLUDED
    splits = {name: np.flatnonzero(split_ids == split_id).tolist() for split_id, name in enumerate(ratios)}
    _check_sizes(parsed.posts, ratios, list(map(len, splits.values())))
    posts = parsed.posts.unify_spellings()
    report = SplitReport(table.name, settings.seed, settings.group_column, {}, parsed.skipped_counts, dict(posts.tasks))
    if leaked_count:
        report.left_out["a near-duplicate in another part's group"] = leaked_count
    if untrained_rows:
        report.left_out["a label that no training post has"] = len(untrained_rows)
    rewritten_heads = [
        name for name, column in columns.labels.items() if not _can_keep_cells(parsed, name, column, splits.values())
    ]
    with destination.write_atomically() as temporary_path:
        for name, indices in splits.items():
            iter_rows = partial(_iter_selected_rows, parsed, indices, settings, rewritten_heads)
            write_rows(temporary_path / f"{name}{suffix}", _deduplicate_names(table.columns), iter_rows, table)
            report.parts[name] = _summarize_split(f"{name}{suffix}", posts.select_rows(indices))
        (temporary_path / REPORT_FILE).write_text(json.dumps(asdict(report), indent=2) + "\n", encoding="utf-8")
    # The training split alone may imply another task, as when it lacks the only posts that have several labels.
    if settings.tasks or any(
        infer_task([_select_cells(parsed, column, splits["train"])], settings.label_map) != posts.tasks[name]
        for name, column in columns.labels.items()
    ):
        tasks = {columns.labels[name].name: task for name, task in posts.tasks.items()}
        logger.info("To train on the splits, add %s", format_parameter("tasks", tasks))
    return report


def _check_sizes(posts: Posts, ratios: dict[str, float], sizes: list[int]) -> None:
    """Raise InputError if a split of `posts` is empty, and warn if its size is far from its ratio."""
    if not all(sizes):
        raise make_empty_split_error(posts, len(ratios))
    for (name, ratio), size in zip(ratios.items(), sizes, strict=True):
        expected_size = sum(sizes) * ratio / sum(ratios.values())
        # The square root bounds the standard deviation of a binomial size.
        if abs(size - expected_size) > max(3 * expected_size**0.5, expected_size / 4):
            logger.warning(
                "The %s split has %d posts instead of %.0f: there are too few distinct %s",
                name,
                size,
                expected_size,
                "texts or groups" if posts.groups else "texts",
            )


def _summarize_split(file_name: str, posts: Posts) -> SplitSummary:
    label_counts, scores = {}, {}
    for name, column in posts.labels.items():
        counts = posts.count_labels(name) + Counter({cell: column.count(cell) for cell in ("", EMPTY_SET)})
        label_counts[name] = dict(counts.most_common())
        if posts.tasks[name] == "regression":
            scores[name] = summarize_scores(column)
    return SplitSummary(file_name, len(posts), label_counts, scores)


def _select_cells(parsed: ParseResult, column: LabelColumn, post_indices: list[int]) -> LabelColumn:
    """Return the cells of `column` for `post_indices`, as a column that logs nothing when it is parsed again."""
    cells = [column.cells[row] for row in parsed.row_indices[post_indices].tolist()]
    return replace(column, cells=cells, logger=_SILENT_LOGGER)


def _can_keep_cells(parsed: ParseResult, name: str, column: LabelColumn, splits: Iterable[list[int]]) -> bool:
    """Return whether each of `splits`, read alone with no label map, has the labels that the head `name` has now.

    The meaning of a set or a score can depend on other cells of its `column`, as that of "1,250" does.
    """
    if (task := parsed.posts.tasks[name]) == "multiclass":
        return True
    for indices in splits:
        try:
            labels = parse_column(_select_cells(parsed, column, indices), task, {})
        except InputError:
            return False
        if labels != [parsed.posts.labels[name][index] for index in indices]:
            return False
    return True


def _iter_selected_rows(
    parsed: ParseResult, post_indices: list[int], settings: SplitSettings, rewritten_heads: Collection[str]
) -> Iterator[list[Any]]:
    """Yield the table's rows for `post_indices`, unchanged except for renamed classes and `rewritten_heads`."""
    posts, match_renamed = parsed.posts, create_label_matcher(settings.label_map)
    posts_by_row = dict(zip(parsed.row_indices[post_indices].tolist(), post_indices, strict=True))
    renamed_heads = [name for name, task in posts.tasks.items() if task == "multiclass" and settings.label_map]
    for row_index, row in enumerate(parsed.table.iter_rows()):
        if (post_index := posts_by_row.get(row_index)) is None:
            continue
        for name in renamed_heads:
            if match_renamed(format_label_cell(row[parsed.label_indices[name]])) is not None:
                row[parsed.label_indices[name]] = posts.labels[name][post_index]
        for name in rewritten_heads:
            # A Parquet column keeps its type unless it gets strings, and that type may not hold the new values.
            cell = posts.labels[name][post_index]
            row[parsed.label_indices[name]] = (cell or None) if settings.parquet else json.loads(cell or "null")
        yield row


def _deduplicate_names(columns: Sequence[str]) -> list[str]:
    """Add a suffix to repeated names. JSON and Parquet need unique ones, and a spreadsheet often has several blank."""
    names: list[str] = []
    for column in columns:
        name, suffix = column, 1
        while name in names or (suffix > 1 and name in columns):
            suffix += 1
            name = f"{column}_{suffix}"
        names.append(name)
    return names
