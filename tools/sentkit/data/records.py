"""Records as the rows of a table, and the fields of an object as columns with dotted names."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from sentkit.data.columns import ColumnSpec
from sentkit.data.formats import TableContent
from sentkit.runtime.errors import InputError

Record = dict[str, Any]
RecordFactory = Callable[[], Iterator[Record]]

# Every row has a cell for every key, so records with disjoint keys would take quadratic time.
MAX_SPARSE_KEYS = 1000
_MAX_CELLS_PER_VALUE = 10
_BATCH_SIZE = 1024


def scan_keys(source: Path | str, records: Iterable[Iterable[Any]]) -> tuple[list[Any], int, int]:
    """Return the distinct keys of `records`, and the numbers of records with and without keys. Errors cite `source`."""
    keys: dict[Any, None] = {}
    record_count = empty_count = value_count = 0
    key_tuples = map(tuple, records)
    while counts := Counter(islice(key_tuples, _BATCH_SIZE)):
        for record_keys, count in counts.items():
            keys.update(dict.fromkeys(record_keys))
            value_count += count * len(record_keys)
        record_count, empty_count = record_count + counts.total(), empty_count + counts[()]
        if (
            len(keys) > MAX_SPARSE_KEYS
            and len(keys) * (record_count - empty_count) > _MAX_CELLS_PER_VALUE * value_count
        ):
            raise InputError(
                f"The records of {source} are over the limit of {MAX_SPARSE_KEYS} distinct keys that most records "
                f'lack, such as "{str(next(reversed(keys)))[:100]}". Remove those keys, or move them into one object.'
            )
    return list(keys), record_count - empty_count, empty_count


def tabulate_records(source: Path | str, iter_records: RecordFactory) -> TableContent:
    """Return `iter_records()`, of `source`, as a table with a column for each key."""
    columns, row_count, empty_row_count = scan_keys(source, iter_records())
    return TableContent(
        columns,
        lambda: (list(map(record.get, columns)) for record in iter_records() if record),
        row_count,
        empty_row_count,
    )


def expand_column(source: Path | str, content: TableContent, index: int) -> TableContent:
    """Return `content`, of `source`, with the objects in the column `index` replaced by a column for each key.

    The new columns are named `column.key`. The column itself remains only if it also has other values.
    """

    def get_fields(row: list[Any]) -> dict[str | None, Any]:
        cell = row[index]
        return cell if isinstance(cell, dict) and cell else {} if cell is None else {None: cell}

    def iter_rows() -> Iterator[list[Any]]:
        return ([*row[:index], *map(get_fields(row).get, keys), *row[index + 1 :]] for row in content.iter_rows())

    keys = scan_keys(source, map(get_fields, content.iter_rows()))[0] or [None]
    columns = list(content.columns)
    columns[index : index + 1] = [columns[index] if key is None else f"{columns[index]}.{key}" for key in keys]
    return content._replace(columns=columns, iter_rows=iter_rows)


def expand_path(source: Path | str, content: TableContent, column: ColumnSpec) -> TableContent:
    """Return `content`, of `source`, with the objects expanded that contain `column`, if it has a dotted name."""
    for end in (index for index, character in enumerate(column.name) if character == "."):
        if not column.find_indices(content.columns) and column.name[:end] in content.columns:
            content = expand_column(source, content, content.columns.index(column.name[:end]))
    return content


def list_objects(value: Any) -> list[Record]:
    """Return the objects in `value`, which is a list, one object or any other JSON value."""
    return [item for item in (value if isinstance(value, list) else [value]) if isinstance(item, dict)]
