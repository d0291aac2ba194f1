"""Normalization of label names, and the sentinel targets."""

import json
import re
from collections.abc import Iterable

from ..cleaner import HALF_WIDTH

NO_LABEL = -1
"""The target of a post whose label cell is empty."""
UNKNOWN_LABEL = -2
"""The target of a post whose label the head does not have."""


def format_label_set(labels: Iterable[str]) -> str:
    """Return the cell for the set `labels` of a multilabel head: a JSON array. `json.loads` reverses it."""
    return json.dumps(list(labels), ensure_ascii=False)


def normalize_name(name: str) -> str:
    """Return the form in which names that differ only in letter case, width or spacing are equal."""
    return " ".join(name.translate(HALF_WIDTH).split()).casefold()


def make_label_key(label: str) -> str:
    """Return the form in which all spellings of `label` are equal."""
    # Spreadsheets and pandas turn the label 1 into 1.0, and a typed label may end with a full stop.
    return re.sub(r"(?<=\d)\.0+$|(?<=\w)[.。]$", "", normalize_name(label))


def make_class_key(label: str) -> str:
    """Return the form in which spellings of `label`, and notations of its value such as +1, 1 and true, are equal.

    A stored model can have both +1 and 1 as labels, so a match by `make_label_key` takes precedence.
    """
    key = make_label_key(label)
    if re.fullmatch(r"[-+−]\d+(\.\d+)?", key):
        key = key.replace("−", "-").removeprefix("+")
    return {"true": "1", "false": "0", "-0": "0"}.get(key, key)
