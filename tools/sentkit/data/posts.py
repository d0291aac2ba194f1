"""Posts and their labels, and how they are parsed from tables."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from sentkit.data.aspects import select_aspect_column
from sentkit.data.columns import TEXT_COLUMN
from sentkit.data.label_tasks import infer_task, parse_column
from sentkit.data.labels import count_set_labels, unify_set_spellings, unify_spellings, warn_about_spellings
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import list_sources, open_table
from sentkit.data.strata import Stratum, compute_strata
from sentkit.data.table import EmptyTableError, Table
from sentkit.data.table_columns import ColumnReader, TableColumns
from sentkit.data.targets import encode_column
from sentkit.data.writer import write_rows
from sentkit.io.progress import logger
from sentkit.runtime.aspects import ModelInput, get_aspect, get_text, join_inputs
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.manifest import Head
from sentkit.runtime.packing import IntArray
from sentkit.runtime.tasks import join_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.settings import PostsSource

if TYPE_CHECKING:
    from sentkit.data.schema import ModelDescription

_REQUIRED_VALUES = {"no label": ("a label", "label_columns"), "no aspect": ("an aspect", "aspect_column")}


@dataclass(frozen=True)
class Posts:
    source: str
    texts: list[str]
    labels: dict[str, list[str]]
    """By head. A missing label is the empty string. A set of labels is a JSON array, and a score is a number."""
    groups: list[str] | None = None
    """Each post's value in the group column. A post with the empty string is in no group."""
    aspects: list[str] | None = None
    """Each post's value in the aspect column."""
    tasks: Mapping[str, TaskName] = field(default_factory=dict)
    """By head. The constructor adds "multiclass" for a head that is not in it."""
    aspect_column: str | None = field(default=None, compare=False)
    """The name of the column that had `aspects`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tasks", {name: self.tasks.get(name, "multiclass") for name in self.labels})

    @classmethod
    def from_inputs(cls, source: str, inputs: Sequence[ModelInput]) -> "Posts":
        """Return unlabelled posts for `inputs`, of which all or none have an aspect."""
        aspects = [aspect for aspect in map(get_aspect, inputs) if aspect is not None]
        return cls(source, list(map(get_text, inputs)), {}, aspects=aspects or None)

    @classmethod
    def from_parts(cls, parts: Sequence["Posts"]) -> "Posts":
        """Concatenate `parts`. A head that a part lacks gets missing labels there."""
        head_names = dict.fromkeys(name for part in parts for name in part.labels)
        return cls(
            source=", ".join(part.source for part in parts),
            texts=[text for part in parts for text in part.texts],
            labels={
                name: [label for part in parts for label in part.labels.get(name, [""] * len(part))]
                for name in head_names
            },
            groups=parts[0].groups and [group for part in parts for group in part.groups or ()],
            aspects=[aspect for part in parts for aspect in part.aspects or ()] or parts[0].aspects,
            tasks={name: task for part in parts for name, task in part.tasks.items()},
            aspect_column=next((part.aspect_column for part in parts if part.aspect_column), None),
        )

    def __len__(self) -> int:
        return len(self.texts)

    @property
    def inputs(self) -> list[ModelInput]:
        """What a tokenizer takes for each post: its text, with its aspect if the posts have aspects."""
        return join_inputs(self.texts, self.aspects)

    def select_rows(self, rows: Iterable[int]) -> "Posts":
        """Return the posts at the indices `rows`, in that order."""
        rows = list(rows)
        labels = {name: [column[row] for row in rows] for name, column in self.labels.items()}
        groups = None if self.groups is None else [self.groups[row] for row in rows]
        aspects = None if self.aspects is None else [self.aspects[row] for row in rows]
        return replace(self, texts=[self.texts[row] for row in rows], labels=labels, groups=groups, aspects=aspects)

    def select_labelled_rows(self) -> "Posts":
        """Return the posts that have a label for any head."""
        return self.select_rows(row for row, cells in enumerate(zip(*self.labels.values(), strict=True)) if any(cells))

    def count_labels(self, name: str) -> Counter[str]:
        """Return the number of posts that have each spelling of a label of the head `name`. A score is no label."""
        if self.tasks[name] == "multilabel":
            return count_set_labels(self.labels[name])
        return Counter(filter(None, self.labels[name] if self.tasks[name] == "multiclass" else ()))

    def unify_spellings(self) -> "Posts":
        """Return the posts with each label in its most frequent spelling."""
        functions = {"multiclass": unify_spellings, "multilabel": unify_set_spellings}
        labels = {
            name: functions[task](self.labels[name]) if task in functions else self.labels[name]
            for name, task in self.tasks.items()
        }
        return replace(self, labels=labels)

    def get_strata(self) -> list[Stratum]:
        """Return each post's stratum, which depends on its labels in all heads."""
        return compute_strata(self.labels, self.tasks, len(self))

    def encode_targets(self, heads: Sequence[Head]) -> Targets:
        """Return the targets of `heads`, in the form of `join_targets`."""
        return join_targets(
            [encode_column(self.labels.get(head.name) or [""] * len(self), head, self.source) for head in heads]
        )

    def write_file(self, path: Path) -> None:
        """Write the texts, any aspects and the labels to `path`, in that order and in the format of its suffix."""
        columns = dict(self.labels)
        for name, cells in ((self.aspect_column or "aspect", self.aspects), (TEXT_COLUMN.name, self.texts)):
            while name in columns:  # a head can have any name
                name = f"_{name}"
            columns = columns if cells is None else {name: cells, **columns}
        write_rows(path, list(columns), lambda: map(list, zip(*columns.values(), strict=True)))


@dataclass(frozen=True)
class ParseResult:
    """The posts of a table, and their positions in it."""

    table: Table
    """After `expand_columns`."""
    posts: Posts
    row_indices: IntArray
    """Each post's index in the table's `iter_rows`."""
    label_indices: dict[str, int]
    """The index of each head's column."""
    skipped_counts: dict[str, int]
    """The numbers of skipped rows. The keys complete "rows with ...", and are JSON keys of `sentkit data`."""


def read_posts(
    source: PostsSource,
    options: ReadOptions,
    model: "ModelDescription | Posts | Schema" = (),
    labels_required: bool = True,
) -> Posts:
    """Return the posts of `source` that have a text, and an aspect if there is an aspect column.

    Args:
        source: A path, a frame, a list of either, or a list of records.
        options: The columns, their tasks, the label map and the encoding.
        model: What supplies the heads, their labels and tasks, and the default aspect column: a `Manifest`, a
            `ModelInfo`, a `Schema` or the training posts. By default, the heads are the label columns of `source`.
        labels_required: Whether to require a label column, and to skip the rows without a label.
    """
    schema = _make_schema(model)
    parts = [
        result.posts for result in parse_tables(open_tables(source, options, schema), options, schema, labels_required)
    ]
    for part in parts[1:]:
        for name in parts[0].labels.keys() & part.labels.keys():
            warn_about_spellings(parts[0].source, parts[0].count_labels(name), part.source, part.count_labels(name))
    return Posts.from_parts(parts)


def read_posts_leniently(source: PostsSource, options: ReadOptions, model: "ModelDescription | Posts" = ()) -> Posts:
    """Return the inputs of `source` whatever its other columns contain, with the labels of `model` if they parse."""
    schema = _make_schema(model)
    return Posts.from_parts(
        [parse_table_leniently(table, options, schema) for table in open_tables(source, options, schema)]
    )


def _make_schema(model: "ModelDescription | Posts | Schema") -> Schema:
    if isinstance(model, Schema):
        return model
    if not isinstance(model, Posts):
        return Schema.from_model(model)
    return Schema({name: list(model.count_labels(name)) for name in model.labels}, model.tasks, model.aspect_column)


def open_tables(source: PostsSource, options: ReadOptions, schema: Schema | None = None) -> Iterator[Table]:
    """Yield a table for each file or frame of `source`, for a caller that loads it into memory.

    A file with no rows is skipped with a warning, unless no other has any.
    """
    items, empty_count = list_sources(source), 0
    aspect_column = select_aspect_column(options.aspect_column, schema or Schema())
    for item in items:
        try:
            yield open_table(item, options.text_column, options.encoding, aspect_column=aspect_column, in_memory=True)
        except EmptyTableError:
            if (empty_count := empty_count + 1) == len(items):
                raise
            logger.warning("Skipped %s, which has no rows", item)


def parse_table_leniently(table: Table, options: ReadOptions, schema: Schema) -> Posts:
    """Return what `read_posts_leniently` does for one `table`."""
    if schema.labels:
        with suppress(InputError):
            return parse_table(table, options, schema, labels_required=False).posts
    reader = ColumnReader(ReadOptions(aspect_column=options.aspect_column), schema, labels_required=False)
    return _select_posts(reader.read_columns(table, with_labels=False), {}, {}, labels_required=False).posts


def parse_table(
    table: Table, options: ReadOptions, schema: Schema | None = None, labels_required: bool = True
) -> ParseResult:
    """Return the result of `parse_tables` for one `table`."""
    return parse_tables([table], options, schema or Schema(), labels_required)[0]


def parse_tables(
    tables: Iterable[Table], options: ReadOptions, schema: Schema, labels_required: bool
) -> list[ParseResult]:
    """Return the posts of each of `tables`, and log the skipped rows. A head has the same task in all of them."""
    parts = ColumnReader(options, schema, labels_required).read_tables(tables)
    return parse_columns(parts, options, schema, labels_required)


def parse_columns(
    parts: Sequence[TableColumns], options: ReadOptions, schema: Schema, labels_required: bool
) -> list[ParseResult]:
    """Return the posts for the cells `parts`, of several tables. See `parse_tables`."""
    given_tasks = {name: task for part in parts for name, task in part.tasks.items()} | dict(schema.tasks)
    tasks, labels = dict(given_tasks), [dict[str, list[str]]() for _ in parts]
    for name in dict.fromkeys(name for part in parts for name in part.labels):
        columns = {index: part.labels[name] for index, part in enumerate(parts) if name in part.labels}
        if is_inferred := name not in given_tasks:
            tasks[name] = infer_task(list(columns.values()), options.label_map)
        known_labels = set(schema.labels.get(name, ()))
        for index, column in columns.items():
            cells = parse_column(column, tasks[name], options.label_map, known_labels, is_inferred=is_inferred)
            labels[index][name] = cells
            if tasks[name] == "multilabel" and len(columns) > 1:
                known_labels.update(count_set_labels(cells))
    return [_select_posts(*pair, tasks, labels_required) for pair in zip(parts, labels, strict=True)]


def _select_posts(
    columns: TableColumns, labels: dict[str, list[str]], tasks: Mapping[str, TaskName], labels_required: bool
) -> ParseResult:
    """Return the rows of `columns`, with their parsed `labels`, that are posts. Log the others."""
    table, skip_masks = columns.table, dict(columns.skip_masks)
    posts = Posts(table.name, columns.texts, labels, columns.groups, columns.aspects, tasks, columns.aspect_column)
    if labels_required:
        skip_masks["no label"] = ~np.fromiter(map(any, zip(*labels.values(), strict=True)), bool)
    is_valid = np.ones(len(posts), bool)
    skipped_counts = {"nothing in them": table.empty_row_count} if table.empty_row_count else {}
    for reason, mask in skip_masks.items():
        if count := int((is_valid & mask).sum()):
            is_valid, skipped_counts[reason] = is_valid & ~mask, count
            if not is_valid.any():
                value, parameter = _REQUIRED_VALUES.get(reason, ("a text", "text_column"))
                raise InputError(f"No row of {table.name} has {value}. Check {format_parameter(parameter)}.")
            logger.warning("Skipped %d rows with %s in %s", count, reason, table.name)
    rows = np.flatnonzero(is_valid)
    posts = posts if is_valid.all() else posts.select_rows(rows.tolist())
    return ParseResult(table, posts, rows, columns.label_indices, skipped_counts)


def get_bundled_sample_path(language: str) -> Path:
    """Return the path of the model-written, model-labelled posts in `language`, which is "en" or "zh"."""
    return Path(__file__).with_name("samples") / f"{language}.tsv"
