"""Private copies of input files, so that a crawler can replace a file while its posts are being classified."""

import hashlib
import os
import pickle
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import IO, Any

from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.table import Table
from sentkit.runtime.errors import InputError

_CHUNK_ROWS = 512
_CHUNK_BYTES = 1 << 20


def open_snapshot(path: Path, read_options: ReadOptions, spool: IO[bytes]) -> Table:
    """Return the table in the file at `path`, with its rows copied to `spool`.

    Args:
        path: The file. Rows may be appended to it during the copy. Any other change then raises InputError.
        read_options: The text column and the encoding.
        spool: An anonymous temporary file. Several snapshots can share it.
    """
    size = path.stat().st_size if path.is_file() else 0
    digest = _hash_prefix(path, size)
    try:
        table = open_table(path, read_options.text_column, read_options.encoding)
        rows, offsets, row_count = islice(table.iter_rows(), table.row_count), [], 0
        while chunk := list(islice(rows, _CHUNK_ROWS)):
            offsets.append(spool.seek(0, os.SEEK_END))
            pickle.dump(chunk, spool)
            row_count += len(chunk)
    finally:  # a change is also the cause of any error in the block
        if _hash_prefix(path, size) != digest:
            raise InputError(f"{path} changed while it was being read, so nothing was stored. Run the command again.")

    def iter_rows() -> Iterator[list[Any]]:
        for offset in offsets:
            spool.seek(offset)
            yield from pickle.load(spool)

    return replace(table, iter_rows=iter_rows, row_count=row_count)


def _hash_prefix(path: Path, size: int) -> bytes | None:
    """Return the digest of the first `size` bytes of `path`, or None if it is not a file."""
    if not path.is_file():
        return None
    digest = hashlib.sha256()
    with path.open("rb") as file:
        for start in range(0, size, _CHUNK_BYTES):
            digest.update(file.read(min(_CHUNK_BYTES, size - start)))
    return digest.digest()
