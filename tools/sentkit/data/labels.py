"""Collecting, unifying and renaming the spellings of labels."""

import difflib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from sentkit.io.progress import logger
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.tasks.labels import format_label_set, make_class_key, make_label_key

MAX_LABELS = 200
EMPTY_SET = format_label_set([])


def parse_label_set(cell: str) -> list[str]:
    """Return the labels in `cell`, which is from `format_label_set`, or is empty if they are missing."""
    return list(json.loads(cell)) if cell else []


def count_set_labels(column: Iterable[str]) -> Counter[str]:
    """Return the number of the label sets of `column` that have each label."""
    counts = Counter[str]()
    for cell, count in Counter(column).items():
        for label in parse_label_set(cell):
            counts[label] += count
    return counts


def rename_set_labels(column: Sequence[str], renames: Mapping[str, str]) -> list[str]:
    """Return the label sets of `column` after `renames`, which has an entry for each of their labels."""
    if all(old == new for old, new in renames.items()):
        return list(column)
    cells = {cell: cell and format_label_set(map(renames.__getitem__, parse_label_set(cell))) for cell in set(column)}
    return [cells[cell] for cell in column]


def _index_labels(column: Iterable[str]) -> dict[str, str]:
    """Return the most frequent spelling of each label in `column`, which may be a Counter, sorted, by its class key."""
    spellings: dict[str, str] = {}
    for label, _ in sorted(Counter(column).items(), key=lambda item: (-item[1], len(item[0]))):
        spellings.setdefault(make_class_key(label), label)
    return {key: label for key, label in sorted(spellings.items(), key=lambda item: make_label_key(item[1])) if key}


def collect_labels(column: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct labels of `column`, sorted, each in its most frequent spelling."""
    return tuple(_index_labels(column).values())


def unify_spellings(column: Sequence[str]) -> list[str]:
    """Return `column` with each label in its most frequent spelling."""
    labels_by_key = _index_labels(column)
    replacements = {label: labels_by_key.get(make_class_key(label), "") for label in set(column)}
    return [replacements[label] for label in column]


def unify_set_spellings(column: Sequence[str]) -> list[str]:
    """Return the label sets of `column` with each label in its most frequent spelling."""
    labels_by_key = _index_labels(counts := count_set_labels(column))
    return rename_set_labels(column, {label: labels_by_key[make_class_key(label)] for label in counts})


def create_label_matcher(labels: Iterable[str]) -> Callable[[str], str | None]:
    """Return a function that finds a label among `labels`: by its spelling, or else by its value, or else None."""
    labels_by_key = {make_label_key(label): label for label in labels}
    labels_by_class = {make_class_key(label): label for label in labels_by_key.values()}
    return lambda label: labels_by_key.get(make_label_key(label), labels_by_class.get(make_class_key(label)))


def decode_class_ids(value: Any, names: Sequence[str]) -> Any:
    """Return the name of the ClassLabel id `value`, or a list for a list. -1 is None, and any other value is kept."""
    if isinstance(value, list):
        return [decode_class_ids(item, names) for item in value]
    if not isinstance(value, int) or value >= len(names):
        return value
    return None if value < 0 else names[value]


def suggest_renames(labels: Iterable[str], known_labels: Iterable[str]) -> dict[str, str]:
    """Return a label map from each of `labels` that is not in `known_labels` to an unused known one that is similar."""
    labels_by_key, known_by_key = _index_labels(labels), _index_labels(known_labels)
    if max(len(labels_by_key), len(known_by_key)) > MAX_LABELS:
        return {}
    unused_keys, renames = [key for key in known_by_key if key not in labels_by_key], {}
    for key in (key for key in labels_by_key if key not in known_by_key):
        matches = [
            unused for unused in unused_keys if key.isalpha() and (unused.startswith(key) or key.startswith(unused))
        ] or difflib.get_close_matches(key, unused_keys, n=1, cutoff=0.75)
        if len(matches) == 1:
            renames[labels_by_key[key]] = known_by_key[matches[0]]
    return renames


def format_label_map(renames: Mapping[str, str]) -> str:
    """Return the argument that applies `renames`."""
    return format_parameter("label_map", dict(renames))


def warn_about_spellings(source: str, labels: Iterable[str], other_source: str, other_labels: Iterable[str]) -> None:
    """Log a warning for each of the `labels` of `source` that resembles one of `other_labels`, of `other_source`."""
    for old, new in suggest_renames(labels, other_labels).items():
        logger.warning(
            'The label "%s" in %s resembles "%s" in %s. If they are the same label, add %s or %s.',
            *(old, source, new, other_source, format_label_map({old: new}), format_label_map({new: old})),
        )
