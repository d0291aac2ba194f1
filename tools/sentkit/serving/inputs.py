"""The input files of a bulk prediction: found from paths, directories and globs, and opened one at a time."""

import logging
import os
import re
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from sentkit.data.label_directory import IGNORED_NAME
from sentkit.data.table import EmptyTableError, Table
from sentkit.io.progress import logger, track_progress
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.hashing import compute_sha256
from sentkit.serving.aspects import AspectSource
from sentkit.serving.receipts import is_prediction_output
from sentkit.settings import PathLike, convert_path

_WILDCARD = re.compile(r"[*?[]")


@dataclass(frozen=True)
class InputListing:
    paths: list[Path]
    root: Path
    """The absolute directory that contains every argument. It does not depend on which files match."""
    is_collection: bool
    """False if the only argument is a file."""


def get_file_id(path: Path) -> object:
    """Return a value that is equal for all paths and links to the file `path`."""
    status = path.stat() if path.exists() else None
    return (status.st_dev, status.st_ino) if status and status.st_ino else os.path.realpath(path)


def expand_inputs(input_path: PathLike | Iterable[PathLike]) -> InputListing:
    """Return the files of `input_path`: a file, a directory, a glob pattern, or several of those.

    Each file is listed once, in the order of the arguments and then by name. Directories are searched recursively.
    A directory or a pattern must match a file that is not hidden, an earlier output, or named like README.
    """
    items = input_path if isinstance(input_path, Iterable) and not isinstance(input_path, str) else [input_path]
    if not (arguments := [convert_path("input_path", item) for item in items]):
        raise ParameterError("input_path", input_path, "is empty. Pass at least one path.")
    paths_by_id: dict[object, Path] = {}
    roots, is_collection = [], len(arguments) > 1
    for argument in arguments:
        if argument.is_dir() or (not os.path.lexists(argument) and _WILDCARD.search(str(argument))):
            root = next(path for path in (argument, *argument.parents) if path.is_dir())
            paths, is_collection = _find_files(argument, root), True
        else:
            root, paths = argument.parent, [argument]
        roots.append(os.path.abspath(root))  # noqa: PTH100  # unlike Path.resolve, it keeps the names of links
        for path in paths:
            if (first_path := paths_by_id.setdefault(get_file_id(path), path)) is not path:
                logger.info("Skipped %s, which is already listed as %s", path, first_path)
    return InputListing(list(paths_by_id.values()), Path(os.path.commonpath(roots)), is_collection)


def _find_files(argument: Path, root: Path) -> list[Path]:
    matches = _match_pattern(root, argument.relative_to(root).parts)
    paths = {path for match in matches for path in _walk_tree(match) if not path.is_dir()}
    for path in sorted(path for path in paths if IGNORED_NAME.match(path.name)):
        logger.warning("Skipped %s, whose name is not that of a data file. To read it, name it.", path)
        paths.remove(path)
    if outputs := set(filter(is_prediction_output, paths)):
        logger.info("Skipped %d earlier outputs in %s, such as %s", len(outputs), argument, min(outputs))
    if paths == outputs:
        problem = "has only earlier outputs. To read one, name it." if paths else "has no files. Check the path."
        raise ParameterError("input_path", argument, problem)
    return sorted(paths - outputs)


def _list_directory(path: Path) -> list[Path]:
    return [child for child in path.iterdir() if not child.name.startswith(".")] if path.is_dir() else []


def _walk_tree(path: Path, ancestors: frozenset[object] = frozenset()) -> Iterator[Path]:
    """Yield `path` and all below it. Links are followed, except those to `ancestors`."""
    if (file_id := get_file_id(path)) not in ancestors:
        yield path
        for child in _list_directory(path):
            yield from _walk_tree(child, ancestors | {file_id})


def _match_pattern(path: Path, parts: Sequence[str]) -> Iterator[Path]:
    """Yield the matches of `parts` below `path`. Unlike `glob`, this raises on a directory that it cannot list."""
    if not parts:
        yield path
    elif parts[0] == "**":
        for descendant in _walk_tree(path):
            yield from _match_pattern(descendant, parts[1:])
    else:
        for child in _list_directory(path):
            if fnmatch(child.name, parts[0]):
                yield from _match_pattern(child, parts[1:])


@dataclass(frozen=True)
class InputFile:
    """A validated file. It holds no rows, because the table of a workbook or a JSON array keeps them in memory."""

    path: Path
    digest: str
    metadata: Table
    """The table with an empty `iter_rows`."""

    def check_unchanged(self) -> None:
        """Raise InputError if the file no longer has the content that was validated."""
        if compute_sha256(self.path) != self.digest:
            raise InputError(f"{self.path} changed while it was read. Run again once it is complete.")


class InputReader:
    """Opens files with the arguments `settings` of `open_table` and with `aspects`. Only the latest one stays open."""

    def __init__(self, settings: Mapping[str, Any], aspects: AspectSource | None = None) -> None:
        self.settings, self.aspects = settings, aspects or AspectSource()
        self._table: Table | None = None
        self._path: Path | None = None

    def scan_files(self, listing: InputListing) -> list[InputFile]:
        """Validate every file of `listing`, and return those that have rows. Raise InputError if none has."""
        input_files = []
        for path in track_progress(listing.paths, "Checking the input files"):
            digest = compute_sha256(path) if path.is_file() else ""  # open_table rejects anything else
            try:
                input_files.append(InputFile(path, digest, replace(self._open_path(path), iter_rows=lambda: iter(()))))
            except EmptyTableError:
                if len(listing.paths) == 1:
                    raise
                logger.warning("Skipped %s, which has no rows", path)
        if not input_files:
            raise InputError(f"None of the {len(listing.paths)} input files has rows. Pass at least one post.")
        return input_files

    def open_file(self, input_file: InputFile) -> Table:
        """Return the table of `input_file`, without repeating the messages that `scan_files` logged for it."""
        if self._table and self._path == input_file.path:
            return self._table
        thread_id = threading.get_ident()

        def is_from_other_thread(record: logging.LogRecord) -> bool:
            return record.thread != thread_id

        logger.addFilter(is_from_other_thread)
        try:
            return self._open_path(input_file.path)
        finally:
            logger.removeFilter(is_from_other_thread)
            input_file.check_unchanged()

    def _open_path(self, path: Path) -> Table:
        self._table = None
        self._table, self._path = self.aspects.open_table(path, **self.settings), path
        return self._table
