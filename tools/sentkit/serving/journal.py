"""The predictions for one input file, one line for each row, from which a killed run resumes."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Journal:
    path: Path
    job_key: str
    """The first line. It changes whenever the predictions could."""

    def recover_rows(self) -> int:
        """Return the count of complete rows, after discarding a partial write or the content of another job."""
        header = _encode_line([self.job_key])
        self.path.parent.mkdir(exist_ok=True)
        with self.path.open("a+b") as file:
            file.seek(0)
            row_count = valid_size = 0
            if file.readline() == header:
                valid_size = file.tell()
                for line in file:
                    if not line.endswith(b"]\n") or b"\0" in line:
                        break
                    row_count, valid_size = row_count + 1, valid_size + len(line)
            file.truncate(valid_size)
            file.write(b"" if valid_size else header)
        return row_count

    def append_rows(self, rows: Iterable[list[Any]]) -> None:
        """Append `rows` as they arrive. Call `recover_rows` first."""
        with self.path.open("ab") as file:
            file.writelines(map(_encode_line, rows))

    def iter_rows(self) -> Iterator[list[Any]]:
        """Yield each row's cells."""
        with self.path.open("rb") as file:
            yield from map(json.loads, islice(file, 1, None))


def _encode_line(cells: list[Any]) -> bytes:
    return json.dumps(cells).encode() + b"\n"
