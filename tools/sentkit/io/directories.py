"""Replacing a directory, so that a kill at any moment loses neither the old one nor the new."""

import ctypes
import os
import shutil
import sys
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from sentkit.io.atomic import move_beside
from sentkit.io.progress import logger
from sentkit.runtime.model_directory import BACKUP_SUFFIX

FileState = tuple[int, int, int]
"""The inode, size and modification time of a file."""

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def get_file_state(path: Path) -> FileState | None:
    """Return the state of the file or symlink `path`, or None if it does not exist."""
    try:
        status = path.lstat()
    except (FileNotFoundError, NotADirectoryError):
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def list_entries(directory: Path) -> dict[str, FileState | None]:
    """Return, by relative path, the state of each file, symlink and empty directory. Mounts are not entered."""
    entries: dict[str, FileState | None] = {}
    for parent, directory_names, file_names in os.walk(directory):
        link_names = [name for name in directory_names if Path(parent, name).is_symlink()]
        paths = [Path(parent, name) for name in (*file_names, *link_names)]
        if not paths and not directory_names and Path(parent) != directory:
            paths = [Path(parent)]
        entries |= {path.relative_to(directory).as_posix(): get_file_state(path) for path in paths}
        directory_names[:] = [name for name in directory_names if not Path(parent, name).is_mount()]
    return entries


def replace_directory(
    source: Path, target: Path, entries: Mapping[str, FileState | None], kept_names: Collection[str]
) -> None:
    """Replace the directory `target` with `source`. At every step both are complete, under one name or the other.

    Args:
        source: The new directory, beside `target`.
        target: The existing directory.
        entries: The result of `list_entries(target)`. Any file that has appeared or changed since is not deleted.
        kept_names: The entries to carry over into the new directory.
    """
    try:
        for name in kept_names:
            _link_entry(target, source, Path(name))
        shutil.copymode(target, source)
        if not _exchange_atomically(source, target):
            backup_path = target.rename(f"{target}{BACKUP_SUFFIX}")
            source.rename(target)
            backup_path.rename(source)
        for name, state in list_entries(source).items():
            # The second state matches a kept file that is still being written through its hard link, such as a log.
            if state in (entries.get(name), get_file_state(target / name)):
                with suppress(OSError):
                    (source / name).unlink()
        for directory, _, _ in os.walk(source, topdown=False):
            with suppress(OSError):
                Path(directory).rmdir()
    finally:
        recover_directory(target)
        if source.exists():
            logger.warning("%s was kept, because it may hold files that are not in %s", source, target)


def recover_directory(target: Path) -> None:
    """Restore `target` if a process was killed between the renames of `replace_directory`."""
    backup_path = Path(f"{target}{BACKUP_SUFFIX}")
    with suppress(FileNotFoundError, NotADirectoryError):  # there is no backup, or another process has restored it
        path = move_beside(backup_path, target) if target.exists() else backup_path.rename(target)
        logger.warning("A replacement of %s was interrupted. Its earlier content is in %s", target, path)


def _link_entry(old_directory: Path, new_directory: Path, name: Path) -> None:
    """Make the entry `name` of `old_directory` also appear in `new_directory`, with the modes of its parents."""
    old_path = old_directory / name
    is_directory = old_path.is_dir() and not old_path.is_symlink()
    for parent in [*reversed(name.parents), *([name] if is_directory else [])]:
        (new_directory / parent).mkdir((old_directory / parent).stat().st_mode | 0o700, exist_ok=True)
    if not is_directory:
        try:
            os.link(old_path, new_directory / name, follow_symlinks=False)
        except OSError:  # the file system has no hard links
            shutil.copy2(old_path, new_directory / name, follow_symlinks=False)


def _exchange_atomically(first: Path, second: Path) -> bool:
    """Swap two paths in one system call. Return False if the OS or the file system, such as NFS, cannot."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    return bool(rename and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0)
