"""The format of the files in which a person corrects labels. `sentkit train` reads them as labelled posts."""

import hashlib
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sentkit.data.columns import TEXT_COLUMN, find_free_name
from sentkit.data.table import Table
from sentkit.data.writer import check_writable, write_rows
from sentkit.io.destinations import Destination, check_destination
from sentkit.runtime.aspects import ModelInput, get_aspect, get_text
from sentkit.runtime.tasks.labels import normalize_name

KEY_COLUMN = "review_key"
CONFIDENCE_COLUMN = "model_confidence"
PREDICTED_PREFIX = "predicted_"
"""With a head's name, the column that keeps the model's label. An edit is detected against it."""
ORIGINAL_PREFIX = "original_"
"""With a head's name, the column that keeps a dataset's label. If a file has it, an edit is detected against it."""
SCORE_TOLERANCE = 1e-5
"""The relative difference up to which two scores are equal. A label file has 6 significant digits."""

_INPUT_KEY = re.compile(r"t([0-9a-f]{16})(-[0-9a-f]{16})?")


@dataclass(frozen=True)
class LabelFile:
    """What `sentkit train` needs to know of a file that was written."""

    row_count: int
    tasks: Mapping[str, str]
    """By label column. Each has the name of a head."""
    aspect_column: str | None
    text_column: str


def hash_text(text: str) -> str:
    """Return the hash of `text` that an input key contains. It ignores spacing."""
    return hashlib.blake2b(" ".join(text.split()).encode("utf-8", "replace"), digest_size=8).hexdigest()


def format_input_key(model_input: ModelInput) -> str:
    """Return the KEY_COLUMN cell of a post from a dataset. A spreadsheet keeps it intact, unlike an emoji."""
    aspect = get_aspect(model_input)
    return f"t{hash_text(get_text(model_input))}" + (f"-{hash_text(normalize_name(aspect))}" if aspect else "")


def parse_text_hash(key: str) -> str | None:
    """Return the `hash_text` in `key`, or None if `key` is not from `format_input_key`."""
    return match[1] if (match := _INPUT_KEY.fullmatch(key)) else None


def decode_label_cell(cell: str, task: str) -> Any:
    """Return the name, the list of names or the number in `cell` of `Posts.labels`, or None if it is empty."""
    if not cell:
        return None
    return float(cell) if task == "regression" else json.loads(cell) if task == "multilabel" else cell


def check_label_file_destination(parameter: str, path: Path, inputs: Iterable[object], overwrite: bool) -> Destination:
    """Return the destination of a label file. The arguments are those of `check_destination`."""
    check_writable(path, (), parameter)
    # An earlier file may hold corrections, so it needs `overwrite` too.
    return check_destination(parameter, path, inputs, overwrite, is_earlier_output=None)


def write_label_file(
    destination: Destination,
    texts: Sequence[str],
    aspects: Sequence[str | None],
    aspect_column: str | None,
    tasks: Mapping[str, str],
    columns: Sequence[tuple[str, Sequence[Any]]],
) -> LabelFile:
    """Write `texts`, `aspects` if there are any, and `columns` to `destination`.

    Args:
        destination: From `check_label_file_destination`.
        texts: One for each row.
        aspects: One for each row, or None for a row that has none.
        aspect_column: The name for the column of `aspects`.
        tasks: The task of each head.
        columns: Each name with its cells: first one for each of `tasks`, then metadata.
    """
    aspect_columns = [(aspect_column, aspects)] if aspect_column and any(aspects) else []
    names: list[str] = []
    for name, _ in [(TEXT_COLUMN.name, texts), *aspect_columns]:
        names.append(find_free_name(name, {*names, *tasks}))
    for name, _ in columns:
        names.append(find_free_name(name, names))
    cells = [texts, *(values for _, values in [*aspect_columns, *columns])]
    rows = list(map(list, zip(*cells, strict=True)))
    # The file is edited in a spreadsheet, and Excel decodes UTF-8 only after a byte-order mark.
    table = Table(str(destination.path), names, lambda: iter(rows), len(rows), 0, "utf-8-sig")
    with destination.write_atomically() as temporary_path:
        write_rows(temporary_path, names, table.iter_rows, table)
    return LabelFile(len(rows), tasks, names[1] if aspect_columns else None, names[0])
