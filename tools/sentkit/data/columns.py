"""Finding a column by its name, its aliases or its number."""

import re
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from sentkit.runtime.errors import ParameterError, format_parameter
from sentkit.runtime.tasks.labels import normalize_name

_MAX_LISTING_LENGTH = 300


@dataclass(frozen=True)
class ColumnSpec:
    parameter: str
    """The API parameter with which a user names the column."""
    name: str
    aliases: tuple[str, ...] = ()
    """Normalised names that match if no column matches `name`."""

    def with_name(self, name: str | None) -> "ColumnSpec":
        """Return a spec that matches only `name`, or this spec if `name` is None."""
        return self if name is None else ColumnSpec(self.parameter, name)

    def without_alias(self, name: str | None) -> "ColumnSpec":
        """Return this spec without the alias `name`."""
        return replace(self, aliases=tuple(alias for alias in self.aliases if alias != normalize_name(name or "")))

    @property
    def number(self) -> int | None:
        """The position that `name` gives, counted from 1, or None if `name` is not a positive integer."""
        return int(self.name) if re.fullmatch(r"[1-9][0-9]{0,5}", self.name) else None

    def find_indices(self, columns: Sequence[str]) -> list[int]:
        """Return the indices of the `columns` that match best: exactly, after normalisation, by alias or by number."""
        normalized, name = [normalize_name(column) for column in columns], normalize_name(self.name)
        return (
            [index for index, column in enumerate(columns) if column == self.name]
            or [index for index, column in enumerate(normalized) if column == name]
            or [index for index, column in enumerate(normalized) if column in self.aliases]
            or ([self.number - 1] if self.number and self.number <= len(columns) else [])
        )

    def require_index(self, table_name: Path | str, columns: Sequence[str]) -> int:
        """Return the index of the only match in `columns`, or raise a ParameterError that cites `table_name`."""
        indices = self.find_indices(columns)
        if len(indices) == 1:
            return indices[0]
        if not indices:
            raise ParameterError(self.parameter, self.name, self.format_missing(table_name, columns))
        listing = ", ".join(columns[index] for index in indices)[:_MAX_LISTING_LENGTH]
        raise ParameterError(
            self.parameter,
            self.name,
            f"matches several columns of {table_name} ({listing}). "
            f"Set {format_parameter(self.parameter)} to one of these, or rename one.",
        )

    def format_missing(self, table_name: Path | str, columns: Sequence[str]) -> str:
        """Return the problem of a ParameterError for the table `table_name`, whose `columns` have no match."""
        listing = ", ".join(columns)[:_MAX_LISTING_LENGTH]
        return f"is not in {table_name} (columns: {listing}). Set {format_parameter(self.parameter)} to one of these."


def find_free_name(name: str, used_names: Container[str]) -> str:
    """Return `name`, prefixed with "sentkit_" until it is not in `used_names`. Tweets have a `truncated` field."""
    return find_free_name(f"sentkit_{name}", used_names) if name in used_names else name


TEXT_COLUMN = ColumnSpec(
    "text_column",
    "text",
    (
        *("content", "tweet", "tweet_text", "full_text", "post", "sentence", "review", "comment", "message"),
        *("文本", "内容", "正文", "评论", "评论内容", "微博内容", "微博正文", "微博中文内容"),
    ),
)
LABEL_COLUMN = ColumnSpec(
    "label_columns",
    "label",
    (
        *("labels", "sentiment", "polarity", "emotion", "class"),
        *("标签", "情绪", "情感", "情绪标签", "情感标签", "情感倾向", "类别"),
    ),
)
