"""The check of every output path, made before the work that fills it and again before it is replaced."""

import glob
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from sentkit.io.atomic import move_beside, replace_file, reserve_temporary_path
from sentkit.io.directories import FileState, get_file_state, list_entries, recover_directory, replace_directory
from sentkit.runtime.errors import ParameterError, format_parameter

# Every page that sentkit has written starts with these lines, in one of `_PAGE_LANGUAGE_TAGS`.
_PAGE_LANGUAGE_TAGS = (b"en", b"zh-CN")
_PAGE_HEAD = b"""<!doctype html>
<html lang="%b">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'"""


def has_prefix(path: Path, prefix: bytes) -> bool:
    """Return whether the file `path` starts with `prefix`, after any whitespace and with either line ending."""
    with path.open("rb") as file:
        return file.read(1024).replace(b"\r\n", b"\n").lstrip().startswith(prefix)


def is_sentkit_page(path: Path) -> bool:
    """Return whether the file `path` is an HTML report that sentkit wrote."""
    return any(has_prefix(path, _PAGE_HEAD % language_tag) for language_tag in _PAGE_LANGUAGE_TAGS)


@dataclass(frozen=True)
class DirectoryKind:
    """A kind of directory that sentkit writes as a whole."""

    name: str
    marker_file: str
    """The file that identifies such a directory, so no other program may have a file of this name."""
    list_patterns: Callable[[bytes], Iterable[str]]
    """Takes the content of `marker_file`, and returns regular expressions for the other paths that sentkit wrote."""

    def select_generated_entries(self, path: Path, entries: dict[str, FileState | None]) -> dict[str, FileState | None]:
        """Return those `entries` of the directory `path` that sentkit wrote."""
        if not (marker_path := path / self.marker_file).is_file():
            return {}
        try:
            patterns = list(self.list_patterns(marker_path.read_bytes()))
        except (ValueError, LookupError, TypeError, AttributeError):  # a damaged marker identifies no other file
            patterns = []
        pattern = re.compile("|".join([re.escape(self.marker_file), *patterns]))
        return {name: state for name, state in entries.items() if pattern.fullmatch(name)}


class Destination:
    """An output that passed `check_destination`.

    Attributes:
        parameter: The name of the parameter that holds `path`.
        path: The path as the caller gave it.
    """

    def __init__(self, parameter: str, path: Path) -> None:
        self.parameter, self.path, self._target = parameter, path, path.resolve()

    @contextmanager
    def write_atomically(self) -> Iterator[Path]:
        """Yield a temporary path with the same suffix, which replaces `path` if the block succeeds.

        Raises:
            ParameterError: `path` became occupied after the check. The output is kept beside it, under the name
                that the message gives.
        """
        with reserve_temporary_path(self._target) as temporary_path:
            if self.path.suffix != self._target.suffix:  # a symlink's own name selects the format
                temporary_path.mkdir()
                temporary_path /= self.path.name
            yield temporary_path
            self._commit_output(temporary_path)

    def write_text(self, text: str) -> None:
        """Write `text` as UTF-8, through `write_atomically`. A lone surrogate becomes "?"."""
        with self.write_atomically() as temporary_path:
            temporary_path.write_text(text, encoding="utf-8", errors="replace")

    def _commit_output(self, temporary_path: Path) -> None:
        raise NotImplementedError

    def _raise_error(self, problem: str) -> NoReturn:
        raise ParameterError(self.parameter, self.path, problem)

    def _raise_overwrite_error(self, problem: str) -> NoReturn:
        self._raise_error(f"{problem}. Choose another path, or add {format_parameter('overwrite', True)}.")

    def _raise_occupied_error(self, problem: str, output_path: Path) -> NoReturn:
        self._raise_error(f"{problem}, so it was not replaced. The complete output is in {output_path}.")


class _FileDestination(Destination):
    def __init__(
        self,
        parameter: str,
        path: Path,
        inputs: list[Path],
        overwrite: bool,
        is_earlier_output: Callable[[Path], bool] | None,
    ) -> None:
        super().__init__(parameter, path)
        self._is_earlier_output, self._initial_state = is_earlier_output, get_file_state(self._target)
        if not path.exists():
            return
        if not path.is_file():
            self._raise_error("is a directory, a device or a pipe. Give the path of a file.")
        if not self._is_replaceable():
            for input_path in inputs:
                if _contains_path(input_path, path):
                    self._raise_error(f"would replace a file of {input_path}, which is an input. Choose another path.")
            if not overwrite:
                self._raise_overwrite_error("already exists")

    def _is_replaceable(self) -> bool:
        if not self._target.is_file():
            return not self._target.exists()
        return not self._target.stat().st_size or bool(
            self._is_earlier_output and self._is_earlier_output(self._target)
        )

    def _commit_output(self, temporary_path: Path) -> None:
        if get_file_state(self._target) != self._initial_state and not self._is_replaceable():
            self._raise_occupied_error("changed during the run", move_beside(temporary_path, self._target))
        replace_file(temporary_path, self._target)


class _DirectoryDestination(Destination):
    def __init__(self, parameter: str, path: Path, inputs: list[Path], overwrite: bool, kind: DirectoryKind) -> None:
        super().__init__(parameter, path)
        target, self._kind = self._target, kind
        is_occupied = any(target.iterdir()) if target.is_dir() else target.exists()
        if is_occupied and not (target / kind.marker_file).is_file():
            self._raise_error(f"exists and is not a {kind.name}. Choose another path.")
        if target.is_mount() or _contains_path(target, Path.cwd()):
            self._raise_error(
                "is a mount point or the working directory, and cannot be replaced. Name a directory in it."
            )
        self._initial_entries = kind.select_generated_entries(target, list_entries(target))
        for name in self._initial_entries:
            _check_inputs(parameter, path, target / name, inputs)
        if self._initial_entries and not overwrite:
            self._raise_overwrite_error(f"already is a {kind.name}")

    def _commit_output(self, temporary_path: Path) -> None:
        target = self._target
        if not os.path.lexists(target):
            with suppress(OSError):  # another process has just created it
                temporary_path.rename(target)
                return
        output_path = move_beside(temporary_path, target)  # from here on, no failure deletes the output
        entries = list_entries(target)
        generated_entries = self._kind.select_generated_entries(target, entries)
        if not target.is_dir() or target.is_symlink() or generated_entries.items() - self._initial_entries.items():
            self._raise_occupied_error("changed during the run", output_path)
        kept_names = sorted(entries.keys() - generated_entries.keys())
        for name in kept_names:
            if _is_conflict(target / name, output_path / name):
                self._raise_occupied_error(f"has a file {name} that sentkit did not write", output_path)
        replace_directory(output_path, target, entries, kept_names)


def check_destination(
    parameter: str,
    path: Path,
    inputs: Iterable[object] = (),
    overwrite: bool = False,
    *,
    is_earlier_output: Callable[[Path], bool] | None = is_sentkit_page,
    kind: DirectoryKind | None = None,
) -> Destination:
    """Raise ParameterError unless `path` can be written without destroying data. Call it before any slow work.

    An input is never replaced, under any spelling or link, nor is a directory that contains one. Any other file needs
    `overwrite`, unless it is empty or an earlier output. A directory must be empty or, with `overwrite`, an earlier
    output, in which the files that sentkit did not write are kept. For example:

        destination = check_destination("output_path", output_path, [input_path, model_path], overwrite)
        ...
        with destination.write_atomically() as temporary_path:
            write_rows(temporary_path, ...)

    Args:
        parameter: The name of the parameter that holds `path`, for messages.
        path: The file or directory to write.
        inputs: What the command reads: paths of files or directories, globs, or lists of them. Other values, such as
            None or a frame, are ignored. A file in an input directory is an input, unless it is an earlier output.
        overwrite: The command's `overwrite` argument.
        is_earlier_output: Recognises a file that a rerun may replace without `overwrite`. By default, an HTML report.
        kind: The kind of directory that `path` is. By default, it is a file.

    Returns:
        The destination. Its `write_atomically` does not replace what has appeared or changed since this call.
    """
    input_paths = list(_iter_paths(inputs))
    if kind:
        recover_directory(path.resolve())
    _check_inputs(parameter, path, path.resolve(), input_paths)
    destination = (
        _DirectoryDestination(parameter, path, input_paths, overwrite, kind)
        if kind
        else _FileDestination(parameter, path, input_paths, overwrite, is_earlier_output)
    )
    first_new_path = next(part for part in (path.resolve(), *path.resolve().parents) if part.parent.exists())
    with reserve_temporary_path(first_new_path) as temporary_path:
        temporary_path.touch()
    return destination


def _check_inputs(parameter: str, path: Path, replaced_path: Path, inputs: list[Path]) -> None:
    for input_path in inputs if replaced_path.exists() else ():
        if _contains_path(replaced_path, input_path):
            raise ParameterError(
                parameter, path, f"would replace {input_path}, which is an input. Choose another path."
            )


def _iter_paths(inputs: Iterable[object]) -> Iterator[Path]:
    for item in inputs:
        if isinstance(item, list | tuple):
            yield from _iter_paths(item)
        elif isinstance(item, str | os.PathLike):
            name = os.path.expanduser(item)  # noqa: PTH111 (pathlib raises on an unknown user, or a long name)
            yield from map(Path, [name] if os.path.exists(name) else glob.glob(name, recursive=True))  # noqa: PTH110, PTH207


def _contains_path(container: Path, path: Path) -> bool:
    """Whether `path` is `container` or lies in it. Inodes are compared, so links and letter case do not matter."""
    candidates = (path, *path.resolve().parents, *([path.parent] if path.is_symlink() else []))
    return container.exists() and any(candidate.exists() and candidate.samefile(container) for candidate in candidates)


def _is_conflict(old_path: Path, new_path: Path) -> bool:
    """Whether the entry `old_path` cannot be carried over to `new_path`. An empty directory merges with another."""
    if old_path.is_dir() and not old_path.is_symlink() and new_path.is_dir():
        return False
    return os.path.lexists(new_path) or any(parent.is_file() for parent in new_path.parents)
