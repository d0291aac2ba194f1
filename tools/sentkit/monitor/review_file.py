"""A review file after a person has edited it, in any format in which a spreadsheet saves it."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from sentkit.data.columns import TEXT_COLUMN
from sentkit.data.label_cells import LabelColumn, read_cells
from sentkit.data.label_files import KEY_COLUMN, ORIGINAL_PREFIX, PREDICTED_PREFIX, SCORE_TOLERANCE
from sentkit.data.label_sets import parse_label_sets
from sentkit.data.labels import create_label_matcher
from sentkit.data.scores import parse_scores
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.table import Table
from sentkit.monitor.cells import read_text
from sentkit.monitor.labels import NOT_APPLICABLE, SCORE_NAME, Label
from sentkit.runtime.errors import InputError
from sentkit.runtime.tasks.labels import format_label_set, make_label_key, normalize_name


class LabelValue(NamedTuple):
    """The content of a label cell."""

    label: Label
    score: float | None

    def is_equivalent(self, other: "LabelValue") -> bool:
        """Return whether `other` differs at most in the spelling and order of its labels, or by rounding."""
        if self.score is not None and other.score is not None:
            return math.isclose(self.score, other.score, rel_tol=SCORE_TOLERANCE)
        keys, other_keys = (set(map(make_label_key, value.label.members)) for value in (self, other))
        return self.score == other.score and keys == other_keys


class ReviewRow(NamedTuple):
    location: str
    key: str
    """Empty if the file has none, as one from an earlier sentkit."""
    text: str
    aspect: str
    values: dict[str, LabelValue]
    """By the normalised name of the head."""
    initial_values: dict[str, LabelValue]
    """The same for the labels when the file was written, as far as it still has their columns."""
    is_from_dataset: bool
    """Whether those were a dataset's labels, as in a file of errors. Otherwise they were the model's."""


@dataclass(frozen=True)
class HeadColumn:
    """A head whose column a review file may have."""

    label: Label
    """Any of its labels in its latest release."""
    known_labels: Sequence[str]

    def parse_column(self, column: LabelColumn) -> list[LabelValue]:
        """Return the value of each cell of `column`. A known label gets its stored spelling."""
        if self.label.is_score:
            return [
                LabelValue(
                    self.label._replace(name=SCORE_NAME if cell else NOT_APPLICABLE), float(cell) if cell else None
                )
                for cell in parse_scores(column, {})
            ]
        match_label = create_label_matcher(self.known_labels)
        if self.label.is_set:
            label_sets = (json.loads(cell or "[]") for cell in parse_label_sets(column, {}, self.known_labels))
            names = [format_label_set(match_label(name) or name for name in label_set) for label_set in label_sets]
        else:
            names = [match_label(cell) or " ".join(read_text(cell).split()) for cell in column.cells]
        return [LabelValue(self.label._replace(name=name), None) for name in names]


def read_review_file(
    path: Path, read_options: ReadOptions, heads: Mapping[str, HeadColumn], aspect_column: str | None
) -> list[ReviewRow]:
    """Return the rows of the file at `path`.

    Args:
        path: A file that `export_review` or `write_error_file` wrote, or any table of texts and labels.
        read_options: The text column and the encoding.
        heads: The heads of the database, by normalised name.
        aspect_column: The name of the database's column of aspects.
    """
    # `write_label_file` renames the text column if a head has its name.
    text_column = read_options.text_column or (f"sentkit_{TEXT_COLUMN.name}" if TEXT_COLUMN.name in heads else None)
    table = open_table(path, text_column, read_options.encoding, in_memory=True)
    label_indices, predicted_indices, original_indices = (
        {key: index for key in heads if (index := _find_column(table, prefix + key)) is not None}
        for prefix in ("", PREDICTED_PREFIX, ORIGINAL_PREFIX)
    )
    if not label_indices:
        raise InputError(
            f"{path} has no column that is named after a head (heads: "
            f"{', '.join(head.label.head for head in heads.values())}; columns: {', '.join(table.columns)[:300]}). "
            "Rename the column of corrected labels, or save the file again as UTF-8 or XLSX."
        )
    initial_indices = predicted_indices | original_indices
    values, initial_values = (_parse_columns(table, heads, indices) for indices in (label_indices, initial_indices))
    key_index, aspect_index = (_find_column(table, name) if name else None for name in (KEY_COLUMN, aspect_column))
    return [
        ReviewRow(
            f"{path}, row {row_index + 1}",
            "" if key_index is None else read_text(row[key_index]).strip(),
            read_text(row[table.text_column_index]),
            "" if aspect_index is None else read_text(row[aspect_index]).strip(),
            {key: column[row_index] for key, column in values.items()},
            {key: column[row_index] for key, column in initial_values.items()},
            bool(original_indices),
        )
        for row_index, row in enumerate(table.iter_rows())
    ]


def _find_column(table: Table, name: str) -> int | None:
    indices = [index for index, column in enumerate(table.columns) if normalize_name(column) == normalize_name(name)]
    if len(indices) > 1:
        raise InputError(f'{table.name} has {len(indices)} columns named "{name}". Rename or remove all but one.')
    return next(iter(indices), None)


def _parse_columns(
    table: Table, heads: Mapping[str, HeadColumn], indices: Mapping[str, int]
) -> dict[str, list[LabelValue]]:
    columns = read_cells(table, list(indices.values()), indices.values())
    return {
        key: heads[key].parse_column(LabelColumn(table.name, table.columns[index], cells))
        for (key, index), cells in zip(indices.items(), columns, strict=True)
    }
