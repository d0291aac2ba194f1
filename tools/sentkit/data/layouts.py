"""Layouts of text files with no header: delimited ids, labels and texts, fastText lines, and crawlers' blocks."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from sentkit.runtime.errors import InputError

# A layout must fit this fraction of the sample. Every other line is then an error, rather than a post.
MIN_MATCHING_FRACTION = 2 / 3
PLAIN_TEXT_ADVICE = 'If each line is one post, add the line "text" above the first.'

_FIELD_ORDERS = (("id", "label", "text"), ("id", "text", "label"), ("label", "text"), ("text", "label"), ("id", "text"))
_ID = re.compile(r"\d+")
_NUMERIC_LABEL = re.compile(r" ?[-+]?\d{1,2}(\.\d+)? *")
_WORD_LABEL = re.compile(r"[^\W\d][\w-]{0,23}( \w+)? *")
_SENTIMENT_LABEL = re.compile(r"pos(itive)?|neg(ative)?|neu(tral)?|[正负負中][面向性]|积极|消极", re.IGNORECASE)
# A number with a thousands separator, or a first word with a comma and a space.
_PROSE_START = re.compile(r"\d{1,3},\d{3}\b|\w+[,;] [^\d-]")
_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__([^\s,]+)(?:\s*,(?=\s)|,)?\s*")
_FIELD_NAME = re.compile(r"\s*([^\W\d]{1,12})(?:：|: )")


@dataclass(frozen=True)
class Layout:
    """The fields of each line. Only the text may contain the delimiter."""

    delimiter: str
    fields: tuple[str, ...]
    label_pattern: re.Pattern[str]

    def match_row(self, cells: list[str]) -> list[str] | None:
        """Return `cells` as one value for each field, or None if they do not fit. A label may be empty."""
        if (extra_count := len(cells) - len(self.fields)) < 0:
            return None
        start = self.fields.index("text")
        end = start + extra_count + 1
        row = [*cells[:start], self.delimiter.join(cells[start:end]), *cells[end:]]
        for field, cell in zip(self.fields, row, strict=True):
            if (field == "id" and not _ID.fullmatch(cell)) or (
                field == "label" and cell and not self.label_pattern.fullmatch(cell)
            ):
                return None
        return row

    def normalize_row(self, cells: list[str]) -> list[str]:
        """Return the result of `match_row` for `cells`, or raise InputError."""
        if row := self.match_row(cells):
            return row
        raise InputError(
            f"expected {', '.join(self.fields)}, separated by {self.delimiter!r}, as in the other lines. "
            f"Correct that line. {PLAIN_TEXT_ADVICE}"
        )


def _split_line(line: str, delimiter: str) -> list[str]:
    """Split `line` for detection only, which must not depend on whether cells are quoted."""
    return line.replace('"', "").split(delimiter)


def starts_with_header(lines: Sequence[str], layout: Layout) -> bool:
    """Return whether the first of `lines` may be a header: it lacks the id or the label that `layout` expects."""
    if not (row := layout.match_row(_split_line(lines[0], layout.delimiter))):
        return layout.delimiter in lines[0]
    if layout.label_pattern is _NUMERIC_LABEL or "id" in layout.fields:
        return False
    label = row[index := layout.fields.index("label")]
    rows = filter(None, (layout.match_row(_split_line(other, layout.delimiter)) for other in lines[1:]))
    return bool(label) and not _SENTIMENT_LABEL.fullmatch(label) and all(other[index] != label for other in rows)


def detect_layout(lines: Sequence[str]) -> Layout | None:
    """Return the layout that most of the nonblank `lines` have, or None if they look like plain posts."""
    for delimiter in "\t,;|":
        for fields in _FIELD_ORDERS:
            split_lines = [
                _split_line(line, delimiter) for line in lines if fields[0] == "text" or not _PROSE_START.match(line)
            ]
            for label_pattern in (_NUMERIC_LABEL, _WORD_LABEL):
                layout = Layout(delimiter, fields, label_pattern)
                rows = list(filter(None, map(layout.match_row, split_lines)))
                if len(rows) >= max(2, MIN_MATCHING_FRACTION * len(lines)) and _has_plausible_columns(layout, rows):
                    return layout
    return None


def _has_plausible_columns(layout: Layout, rows: list[list[str]]) -> bool:
    """Whether `rows` have distinct ids, labels that recur or are usual ones, and texts that are not just numbers."""
    columns = dict(zip(layout.fields, zip(*rows, strict=True), strict=True))
    if "id" in columns and len(set(columns["id"])) <= len(rows) / 2:
        return False
    texts = columns["text"]
    # If every text has a tab, it spans several columns.
    if all("\t" in text for text in texts) or not any(character.isalpha() for text in texts for character in text):
        return False
    if "label" not in columns:
        return True
    labels = [label.strip() for label in columns["label"] if label]
    distinct_labels = set(labels)
    return len(labels) > len(rows) / 2 and (
        len(distinct_labels) <= len(labels) / 2
        or (layout.label_pattern is _NUMERIC_LABEL and len(distinct_labels) <= 10)
        or all(map(_SENTIMENT_LABEL.fullmatch, distinct_labels))
    )


def is_fasttext(lines: Sequence[str]) -> bool:
    """Return whether most of the nonblank `lines` have a fastText label."""
    return sum(1 for line in lines if _FASTTEXT_LABEL.search(line)) >= MIN_MATCHING_FRACTION * len(lines)


def parse_fasttext(line: str) -> list[str]:
    """Return the labels of the fastText `line`, joined by commas, and its text."""
    parts = _FASTTEXT_LABEL.split(line)
    return [",".join(parts[1::2]), "".join(parts[::2]).strip()]


def find_block_fields(lines: Sequence[str]) -> list[str]:
    """Return the names of the "name: value" lines that follow each post in `lines`, or an empty list."""
    counts = Counter(match[1] for line in lines if (match := _FIELD_NAME.match(line)))
    ranked = counts.most_common()
    # Each block has every field once, except for a block that the end of the sample cuts.
    names = [name for name, count in ranked if count >= max(2, ranked[0][1] - 1)]
    if len(names) >= 3 and sum(counts[name] for name in names) >= len(lines) / 3:
        return names
    return list(counts) if {"发布时间", "点赞数"} <= counts.keys() else []
