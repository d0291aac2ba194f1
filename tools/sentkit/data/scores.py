"""Converting the cells of a label column to the scores of a regression head."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NoReturn

import numpy as np

from sentkit.data.label_cells import NULL_WORDS, LabelColumn
from sentkit.data.labels import create_label_matcher, format_label_map
from sentkit.runtime.errors import InputError

MAX_SCORE = 1e15
"""The limit on a score's magnitude, at which a squared error is still finite in FP32."""

_NULL_KEYS = frozenset(word.casefold() for word in (*NULL_WORDS, "None", "-", "–", "—", "?"))
_DIGIT_GROUP_SPACE = re.compile(r"(?<=\d)[ '’](?=\d{3}(?!\d))")
_DECIMALS = {mark: re.compile(rf"[+-]?(\d+[{mark}]?\d*|[{mark}]\d+)([eE][+-]?\d+)?") for mark in ".,"}
_GROUPED_DECIMALS = {
    mark: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{group_mark}]\d{{3}})+([{mark}]\d*)?") for mark, group_mark in (".,", ",.")
}


@dataclass(frozen=True)
class ScoreStatistics:
    """The field names are JSON keys of `sentkit data`."""

    count: int
    mean: float
    std: float
    min: float
    p25: float
    median: float
    p75: float
    max: float


def summarize_scores(column: Iterable[str]) -> ScoreStatistics | None:
    """Return the statistics of `column`, which is from `parse_scores`, or None if it has no score."""
    if not len(scores := np.array([float(cell) for cell in column if cell])):
        return None
    quartiles = np.percentile(scores, [0, 25, 50, 75, 100]).tolist()
    return ScoreStatistics(len(scores), float(scores.mean()), float(scores.std()), *quartiles)


def _normalize_number(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("−", "-").replace("–", "-")
    return _DIGIT_GROUP_SPACE.sub("", cell).strip() if " " in cell or "'" in cell or "’" in cell else cell.strip()


def _parse_notations(number: str) -> dict[str, float]:
    """Return the value of the normalised `number` for each decimal mark with which it is valid. "1,234" has two."""
    digits = number.removesuffix("%").rstrip()
    return {
        mark: float(digits.replace(group_mark, "").replace(mark, "."))
        for mark, group_mark in (".,", ",.")
        if _DECIMALS[mark].fullmatch(digits) or _GROUPED_DECIMALS[mark].fullmatch(digits)
    }


def parse_number(cell: str) -> float | None:
    """Return the value of `cell` if it is a number or a percentage with no comma, and otherwise None."""
    digits = _normalize_number(cell).removesuffix("%").rstrip()
    return float(digits) if _DECIMALS["."].fullmatch(digits) else None


def is_null_score(cell: str) -> bool:
    """Return whether `cell` is a word or a symbol that stands for a missing number."""
    return cell.strip().casefold() in _NULL_KEYS


def parse_scores(column: LabelColumn, label_map: Mapping[str, str]) -> list[str]:
    """Return each cell of `column` as a Python float literal, or as the empty string if it is missing.

    `label_map` applies to every label column, so an entry that renames a number to a word does not apply here.
    """
    match_renamed = create_label_matcher(label_map)
    scores, notations, null_counts = {"": ""}, dict[str, dict[str, float]](), Counter[str]()
    cells_by_unit: dict[bool, str] = {}
    for cell, count in column.counts.items():
        items = column.lists.get(cell, [cell])
        number = _normalize_number(cell if len(items) > 1 else "".join(items))
        values = _parse_notations(number)
        if label_map and (old_label := match_renamed(number)) is not None:
            new_label = label_map[old_label].strip()
            if (score := parse_number(new_label)) is not None or not new_label:
                scores[cell] = repr(score) if new_label else ""
                continue
        if not values and number and not is_null_score(number):
            _reject_cell(
                column,
                cell,
                "is not a finite number",
                f"Correct it, or count it as missing with {format_label_map({number[:100]: ''})}.",
            )
        if not values:
            scores[cell] = ""
            null_counts[number] += count
        elif max(map(abs, values.values())) > MAX_SCORE:
            _reject_cell(column, cell, f"is over the limit of {MAX_SCORE:g}", "Rescale the column.")
        else:
            notations[cell] = values
            if any(values.values()):
                cells_by_unit.setdefault(number.endswith("%"), cell)
    if len(cells_by_unit) > 1:
        problem = f'has no percent sign, unlike "{cells_by_unit[True]}"'
        _reject_cell(column, cells_by_unit[False], problem, "Write the whole column in one unit.")
    scores |= _select_notations(column, notations)
    column.warn_about_nulls(null_counts, can_be_class=False)
    return [scores[cell] for cell in column.cells]


def _select_notations(column: LabelColumn, notations: Mapping[str, dict[str, float]]) -> dict[str, str]:
    """Return the score of each cell. One with two values takes the decimal mark of the cells that have only one."""
    marks = {mark for values in notations.values() if len(values) == 1 for mark in values}
    column_mark, scores = next(iter(marks)) if len(marks) == 1 else None, {}
    for cell, values in notations.items():
        if len(values) == 1 or values["."] == values[","]:
            scores[cell] = repr(next(iter(values.values())))
        elif mark := column_mark or (None if marks or "," in _normalize_number(cell) else "."):
            scores[cell] = repr(values[mark])
        else:
            problem = f"can mean {values['.']:g} or {values[',']:g}"
            _reject_cell(column, cell, problem, "Write the column with decimal points and no thousands separators.")
    return scores


def _reject_cell(column: LabelColumn, cell: str, problem: str, advice: str) -> NoReturn:
    raise InputError(
        f'The score "{cell.strip()[:100]}" in row {column.cells.index(cell) + 1} of {column.location} {problem}. '
        f"{advice}"
    )
