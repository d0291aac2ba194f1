"""Finding the records in parsed JSON: at its top level, in a nested list, or in one of pandas' orients."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from sentkit.data.columns import ColumnSpec
from sentkit.data.formats import TableContent
from sentkit.data.label_studio import add_task_labels, is_task
from sentkit.data.records import Record, RecordFactory, expand_column, expand_path, tabulate_records
from sentkit.data.tweets import complete_page, complete_tweets
from sentkit.runtime.errors import InputError, ParameterError, format_parameter

KeyPath = tuple[str, ...]

# The keys under which Twitter and Label Studio wrap the fields of one post.
_ENVELOPE_KEYS = ("data", "tweet")
_SAMPLE_SIZE = 1000
_MAX_DEPTH = 8
_MAX_LISTING_LENGTH = 300


def convert_frame_layout(path: Path, document: Record, key_column: ColumnSpec) -> list[Record] | None:
    """Return the rows of `document`, of `path`, in pandas' orient columns, index, split or list, or else None."""
    values = list(document.values())
    if document.keys() - {"index"} == {"columns", "data"} and all(isinstance(value, list) for value in values):
        names, rows = list(map(str, document["columns"])), document["data"]
        if any(isinstance(row, dict) for row in rows):
            return None
        index = document.get("index", range(len(rows)))
        if len({*names}) < len(names) or len(index) != len(rows) or _get_lengths(rows) - {len(names)}:
            raise InputError(f'{path} needs distinct "columns", and a value for each in every row of "data".')
        return _add_index([dict(zip(names, row, strict=True)) for row in rows], index)
    if len(lengths := _get_lengths(values)) == 1 and None not in lengths:
        if any(map(_is_record_list, values)):
            return None
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    if not values or not all(isinstance(value, dict) for value in values):
        return None
    outer_keys, inner_keys = list(document), list(values[0])
    is_dotted_path = key_column.name not in document and key_column.name.partition(".")[0] in document
    if is_dotted_path or _find_envelope([f"{outer_keys[0]}.{key}" for key in inner_keys], key_column):
        return None
    has_inner_index = all(map(str.isdecimal, inner_keys))
    if not has_inner_index and key_column.find_indices(inner_keys):
        return _add_index(values, outer_keys)
    if not has_inner_index and not key_column.find_indices(outer_keys):
        # Without a match, the orient decides only which names the error lists.
        return _add_index(values, outer_keys) if all(map(str.isdecimal, outer_keys)) else None
    index = list(dict.fromkeys(key for cells in values for key in cells))
    if any(len(cells) < len(index) for cells in values):
        return None
    return _add_index([{name: cells[key] for name, cells in document.items()} for key in index], index)


def _get_lengths(values: Iterable[Any]) -> set[int | None]:
    return {len(value) if isinstance(value, list) else None for value in values}


def _add_index(records: list[Record], index: Sequence[Any]) -> list[Record]:
    """Return `records` with `index` as their first column, unless it only numbers them from 0."""
    if all(str(key) == str(row_index) for row_index, key in enumerate(index)):
        return records
    name = "index"
    while any(name in record for record in records):
        name = f"_{name}"
    return [{name: key, **record} for key, record in zip(index, records, strict=True)]


def tabulate_documents(
    path: Path, iter_documents: RecordFactory, key_column: ColumnSpec, is_single_object: bool
) -> TableContent:
    """Return the table of the records that have `key_column`.

    Args:
        path: The file, for error messages.
        iter_documents: Yields the file's top-level objects.
        key_column: The column that identifies the records. Its name may be a dotted path.
        is_single_object: Whether the file is one object. Its other fields then describe the file, not a record.
    """
    if has_tasks := any(map(is_task, islice(iter_documents(), _SAMPLE_SIZE))):
        iter_documents = add_task_labels(iter_documents)
    names_by_list = _collect_names(islice(iter_documents(), _SAMPLE_SIZE), key_column, is_single_object)
    list_path, prefix = _select_list(path, names_by_list, key_column)

    def iter_records() -> Iterator[Record]:
        for document in map(complete_page, iter_documents()):
            yield from _list_records(path, document, list_path, prefix, is_single_object) if list_path else [document]

    content = expand_path(path, tabulate_records(path, iter_records), key_column)
    envelope_key = _find_envelope(names_by_list[list_path], key_column)
    if envelope_key and envelope_key in content.columns:
        content = _unwrap_envelope(path, content, envelope_key, key_column if has_tasks else None)
    if content.row_count and not key_column.find_indices(content.columns):
        names = [".".join((*keys, name)) for keys, names in names_by_list.items() for name in names]
        similar_names = [name for name in names if key_column.find_indices([name.rpartition(".")[2]])]
        key_column.require_index(path, similar_names or names)
    return complete_tweets(content)


def _is_record_list(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value[:_SAMPLE_SIZE])


def _iter_leaves(record: Record, parent_keys: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Yield the path and the value of each field of `record`, and of its nested objects, that is not an object."""
    for key, value in record.items():
        if not isinstance(value, dict):
            yield (*parent_keys, key), value
        elif len(parent_keys) < _MAX_DEPTH:
            yield from _iter_leaves(value, (*parent_keys, key))


def _collect_names(
    documents: Iterable[Record], key_column: ColumnSpec, is_single_object: bool
) -> dict[KeyPath, list[str]]:
    """Return the dotted field names of each list of records, by its path. The empty path stands for `documents`."""
    names: dict[KeyPath, dict[str, None]] = {(): {}}
    for document in documents:
        for keys, value in _iter_leaves(document):
            if not _is_record_list(value):
                names[()][".".join(keys)] = None
                continue
            for record in (item for item in value[:_SAMPLE_SIZE] if isinstance(item, dict)):
                names.setdefault(keys, {}).update((".".join(leaf), None) for leaf, _ in _iter_leaves(record))
        # In a single object, an alias such as "message" can be the status of a response that has a list of posts.
        if key_column.name in names[()] or (not is_single_object and _has_field(document, key_column)):
            return {(): list(names[()])}
    return {keys: list(field_names) for keys, field_names in names.items()}


def _has_field(record: Record, column: ColumnSpec) -> bool:
    return bool(column.find_indices([key for key, value in record.items() if isinstance(value, str)]))


def _find_envelope(names: list[str], key_column: ColumnSpec) -> str | None:
    """Return the envelope key under which the dotted `names` have `key_column`, if they do not have it otherwise."""
    for key in () if key_column.find_indices(names) else _ENVELOPE_KEYS:
        if key_column.find_indices([name.removeprefix(f"{key}.") for name in names]):
            return key
    return None


def _select_list(path: Path, names_by_list: dict[KeyPath, list[str]], key_column: ColumnSpec) -> tuple[KeyPath, str]:
    """Return the path of the list that has `key_column`, and the prefix of its columns if `key_column` names it."""
    matches = {}
    for keys, names in names_by_list.items():
        prefix = "".join(f"{key}." for key in keys)
        if key_column.name in (prefix + name for name in names):
            return keys, prefix
        envelope_prefix = f"{_find_envelope(names, key_column)}."
        indices = key_column.find_indices([name.removeprefix(envelope_prefix) for name in names])
        # The "includes" of a Twitter API v2 response are the tweets that its "data" refer to.
        if indices and keys[:1] != ("includes",):
            matches[keys] = prefix + names[indices[0]]
    if len(matches) > 1:
        listing = ", ".join(matches.values())[:_MAX_LISTING_LENGTH]
        hint = f"Set {format_parameter(key_column.parameter)} to one of these."
        raise ParameterError(
            key_column.parameter, key_column.name, f"matches several fields of {path} ({listing}). {hint}"
        )
    return next(iter(matches), ()), ""


def _list_records(
    path: Path, document: Record, list_path: KeyPath, prefix: str, is_single_object: bool
) -> list[Record]:
    """Return the records at `list_path` of `document`. With several documents, each has its document's other fields."""
    leaves = dict(_iter_leaves(document))
    records = leaves.pop(list_path, None) or [{}]
    if not isinstance(records, list) or not all(isinstance(record, dict | None) for record in records):
        raise InputError(f'"{".".join(list_path)}" in {path} must be a list of JSON objects. Remove its other values.')
    # A list of objects, such as the users of a page, would be repeated for every record: quadratic output.
    parent_fields = {
        ".".join(("parent", *keys)): value
        for keys, value in leaves.items()
        if not is_single_object and not _is_record_list(value)
    }
    return [{prefix + key: value for key, value in (record or {}).items()} | parent_fields for record in records]


def _unwrap_envelope(path: Path, content: TableContent, key: str, only_column: ColumnSpec | None) -> TableContent:
    """Return `content` with the fields under `key`, or just `only_column` of them, as columns of their own names.

    A field whose name another column has keeps its dotted name.
    """
    content = expand_column(path, content, content.columns.index(key))
    taken_names, names = set(content.columns), [name.removeprefix(f"{key}.") for name in content.columns]
    indices = only_column.find_indices(names) if only_column else range(len(names))
    renames = {index: names[index] for index in indices if names[index] not in taken_names}
    return content._replace(columns=[renames.get(index, name) for index, name in enumerate(content.columns)])
