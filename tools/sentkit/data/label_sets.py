"""Converting the cells of a label column to the label sets of a multilabel head."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import cache
from itertools import pairwise

from sentkit.data.label_cells import INTEGER, NULL_WORDS, LabelColumn
from sentkit.data.labels import create_label_matcher, format_label_map
from sentkit.runtime.errors import InputError
from sentkit.runtime.tasks.labels import format_label_set, make_class_key

_BAR_OR_SEMICOLON = re.compile(r"[|｜;；\t\n]")
_COMMA = re.compile(r"[,，、]")
# Labels often contain these, as "customer service" and "food#price" do.
_AMBIGUOUS_SEPARATORS = tuple(map(re.compile, (r"\s+", "#", "/", r"\+")))

_ItemsByCell = dict[str, list[str]]


def parse_label_sets(
    column: LabelColumn, label_map: Mapping[str, str], known_labels: Collection[str] = ()
) -> list[str]:
    """Return each cell of `column` as a JSON array of labels, or as the empty string if it is missing.

    An empty cell is the empty set among joined labels. It is missing among lists, or if no cell has a label.

    Args:
        column: The cells.
        label_map: The labels to rename or remove. Its keys and values are never split.
        known_labels: The labels of a model or of an earlier file, which are never split or read as nulls.
    """
    match_renamed = cache(create_label_matcher(label_map))
    match_known = cache(create_label_matcher([*known_labels, *label_map, *label_map.values()]))
    make_key = cache(make_class_key)

    def is_null(item: str) -> bool:
        return item in NULL_WORDS and match_known(item) is None

    null_counts, joined_cells = Counter[str](), []
    for cell, count in column.counts.items():
        if is_null(cell.strip()):
            null_counts[cell.strip()] += count
        elif cell.strip() and cell not in column.lists:
            joined_cells.append(cell)
    column.warn_about_nulls(null_counts)
    items_by_cell = _decode_indicators(column)
    whole_labels = {*known_labels, *label_map, *(item for items in items_by_cell.values() for item in items)}
    items_by_cell |= _JoinedCells(joined_cells, whole_labels, make_key).split_cells(column)
    if joined_cells and not column.lists:
        empty_cells = [cell for cell in column.counts if not cell.strip()]
        items_by_cell |= {cell: [] for cell in empty_cells}
        if empty_count := sum(column.counts[cell] for cell in empty_cells):
            column.logger.info(
                "Read %d empty cells in %s as posts to which no label applies", empty_count, column.location
            )

    label_sets = {}
    for cell, items in items_by_cell.items():
        labels = (item if (old := match_renamed(item)) is None else " ".join(label_map[old].split()) for item in items)
        labels_by_key = {make_key(label): label for label in labels if label and not is_null(label)}
        label_sets[cell] = format_label_set(labels_by_key[key] for key in sorted(labels_by_key))
    return [label_sets.get(cell, "") for cell in column.cells]


def _decode_indicators(column: LabelColumn) -> _ItemsByCell:
    """Return the lists of `column`. If all are vectors of 0 and 1, the labels of each are the indices of its ones."""
    lists = column.lists
    keys = {item: make_class_key(item) for item in {item for items in lists.values() for item in items}}
    lengths = set(map(len, lists.values()))
    if len(lengths) == 1 and max(lengths) > 1:
        if set(keys.values()) <= {"0", "1"}:
            column.logger.info(
                "Reading each vector of 0 and 1 in %s as the indices of its ones, from 0", column.location
            )
            return {
                cell: [str(index) for index, item in enumerate(items) if keys[item] == "1"]
                for cell, items in lists.items()
            }
        if all(re.fullmatch(r"[01]|0\.\d+|[\d.]+e-\d+", key) for key in keys.values()):
            raise InputError(
                f'There are lists of probabilities in {column.location}, such as "{next(iter(lists))[:100]}". Write '
                "the labels that apply, or give each probability a column of its own for a regression head."
            )
    return dict(lists)


class _JoinedCells:
    """The `cells` of a column that are not lists. `whole_labels` are labels that no separator splits."""

    def __init__(self, cells: list[str], whole_labels: Iterable[str], make_key: Callable[[str], str]) -> None:
        self._items_by_cell = {cell: [cell.strip()] for cell in cells}
        self._make_key, self._whole_keys = make_key, set(map(make_key, whole_labels))

    def split_cells(self, column: LabelColumn) -> _ItemsByCell:
        """Return the labels of each cell."""
        has_bars = self._split_items(_BAR_OR_SEMICOLON)
        # In "food, drink|service", the comma is part of a label, unless "food" or "drink" is a label elsewhere.
        label_keys = self._collect_label_keys() if has_bars else None
        if not (self._split_items(_COMMA, label_keys) or has_bars):
            self._split_ambiguous_items(column)
        return {cell: [" ".join(item.split()) for item in items] for cell, items in self._items_by_cell.items()}

    def _collect_label_keys(self) -> set[str]:
        return self._whole_keys | {self._make_key(item) for items in self._items_by_cell.values() for item in items}

    def _split_item(self, item: str, separator: re.Pattern[str]) -> list[str]:
        if not separator.search(item) or (self._whole_keys and self._make_key(item) in self._whole_keys):
            return [item]
        return list(filter(None, map(str.strip, separator.split(item))))

    def _split_items(self, separator: re.Pattern[str], label_keys: Collection[str] | None = None) -> bool:
        """Split each item, or each of which a part has one of `label_keys`. Return whether any item changed."""

        @cache
        def split_item(item: str) -> list[str]:
            parts = self._split_item(item, separator)
            return parts if label_keys is None or any(self._make_key(part) in label_keys for part in parts) else [item]

        previous = self._items_by_cell
        self._items_by_cell = {
            cell: [part for item in items for part in split_item(item)] for cell, items in previous.items()
        }
        return self._items_by_cell != previous

    def _split_ambiguous_items(self, column: LabelColumn) -> None:
        """Split at the first of _AMBIGUOUS_SEPARATORS that joins, in some cell, only integers or labels."""
        label_keys = self._collect_label_keys()
        for separator in _AMBIGUOUS_SEPARATORS:
            if any(
                len(parts := self._split_item(cell.strip(), separator)) > 1
                and (all(map(INTEGER.fullmatch, parts)) or label_keys.issuperset(map(self._make_key, parts)))
                for cell in self._items_by_cell
            ):
                self._split_items(separator)
                self._reject_phrases(column)
                return
        if self._items_by_cell and not self._whole_keys:
            column.logger.warning(
                "No cell of %s has several labels. If some do, join them with commas, semicolons or bars.",
                column.location,
            )

    def _reject_phrases(self, column: LabelColumn) -> None:
        """Raise InputError if two words occur repeatedly and only side by side, and so may be one label."""
        word_counts, pair_counts = Counter[str](), Counter[tuple[str, str]]()
        for cell, words in self._items_by_cell.items():
            for _ in range(min(column.counts[cell], 2)):
                word_counts.update(words)
                pair_counts.update(pairwise(words))
        for pair, count in pair_counts.items():
            if count > 1 and all(
                word_counts[word] == count
                and not INTEGER.fullmatch(word)
                and self._make_key(word) not in self._whole_keys
                for word in pair
            ):
                raise InputError(
                    f'"{pair[0]}" and "{pair[1]}" occur only side by side in {column.location}, so they can be one '
                    "label or two. Join the labels with commas, semicolons or bars. If they are two, you can add "
                    f"{format_label_map({pair[0]: pair[0]})} instead."
                )
