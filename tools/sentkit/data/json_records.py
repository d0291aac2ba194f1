"""JSON and JSON Lines as a table."""

import json
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from sentkit.data.columns import ColumnSpec
from sentkit.data.formats import MAX_BYTES_IN_MEMORY, FileOpener, TableContent, check_fits_in_memory
from sentkit.data.json_layouts import convert_frame_layout, tabulate_documents
from sentkit.data.records import Record
from sentkit.runtime.errors import InputError

# A Twitter archive is JavaScript that assigns JSON to a variable: `window.YTD.tweets.part0 = [...]`.
_ASSIGNMENT = re.compile(r"\s*(?:(?:var|let|const) )?[\w$.]+\s*=\s*(?=[\[{])", re.ASCII)
_JSON_START = re.compile(rf'(?:{_ASSIGNMENT.pattern}|\s*)(\[\s*)?\{{\s*"', re.ASCII)
# Concatenated files have byte-order marks between their values.
_SEPARATOR = re.compile(r"[\s;\ufeff]*")
_decode_value = json.JSONDecoder(strict=False).raw_decode


def is_json(prefix: str, suffix: str) -> bool:
    """Return whether a file is JSON, from its first 4,096 characters and its `suffix` without any compression's."""
    return bool(_JSON_START.match(prefix)) or suffix.lower() in (".json", ".jsonl", ".ndjson", ".js")


def read_json(path: Path, open_file: FileOpener, key_column: ColumnSpec) -> TableContent:
    """Return the records that have `key_column` in the JSON or JSON Lines file `path`, which `open_file` opens."""

    def iter_lines() -> Iterator[Record]:
        with open_file() as file:
            for line_index, line in enumerate(file):
                yield from _parse_objects(path, line.rstrip(), line_index)

    iter_documents: Callable[[], Iterator[Record]] = iter_lines
    is_single_object = False
    if not _is_json_lines(open_file):
        check_fits_in_memory(path)
        with open_file() as file:
            text = file.read()
        start = match.end() if (match := _ASSIGNMENT.match(text)) else _skip_separator(text, 0)
        documents = _parse_objects(path, text, 0, start)
        if is_single_object := len(documents) == 1 and text[start] == "{":
            records = convert_frame_layout(path, documents[0], key_column)
            documents, is_single_object = (documents, True) if records is None else (records, False)
        iter_documents = documents.__iter__
    return tabulate_documents(path, iter_documents, key_column, is_single_object)


def _is_json_lines(open_file: FileOpener) -> bool:
    """Return whether the first of several lines is a whole JSON object, so that the file can be streamed."""
    with open_file() as file:
        if not file.read(4096).lstrip().startswith("{"):
            return False
    with open_file() as file:
        lines = list(islice(filter(str.strip, iter(partial(file.readline, MAX_BYTES_IN_MEMORY), "")), 2))
    try:
        return len(lines) == 2 and bool(_decode_value(lines[0].lstrip()))
    except (ValueError, RecursionError):
        return False


def _skip_separator(text: str, index: int) -> int:
    return match.end() if (match := _SEPARATOR.match(text, index)) else index


def _parse_objects(path: Path, text: str, line_offset: int, start: int = 0) -> list[Record]:
    """Return the objects of the JSON objects and arrays in `text[start:]`, which is at `line_offset` of `path`."""
    objects: list[Any] = []
    while start < len(text) and (text[start] == "{" or (start := _skip_separator(text, start)) < len(text)):
        try:
            value, start = _decode_value(text, start)
        except json.JSONDecodeError as error:
            location = f"{path}, line {line_offset + error.lineno}"
            raise InputError(f"{location}: not valid JSON ({error.msg}). Correct that line.") from error
        except (ValueError, RecursionError) as error:
            raise InputError(
                f"{path} has a JSON value that is too deeply nested or too long a number, from line {line_offset + 1}. "
                "Remove that value."
            ) from error
        if isinstance(value, dict):
            objects.append(value)
        elif isinstance(value, list) and all(isinstance(item, dict) for item in value):
            objects += value
        else:
            raise InputError(
                f'{path} must contain JSON objects, such as {{"text": "...", "label": "..."}}. '
                'In pandas, write it with orient="records".'
            )
    return objects
