"""Writes that leave the complete result or nothing."""

import errno
import itertools
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sentkit.runtime.errors import InputError, SentkitError

# How a library that is written in Rust, such as safetensors, reports an errno in an exception of its own type.
_RUST_ERRNO = re.compile(r"(?:\(os error |Os \{ code: )(\d+)")


@contextmanager
def reserve_temporary_path(target: Path) -> Iterator[Path]:
    """Yield an unused path beside `target`, and afterwards delete whatever is there.

    A write that fails for lack of space raises an OSError that names `target`, whichever library made it.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = target.with_name(f".{uuid.uuid4().hex[:8]}.{target.name}")
    try:
        yield temporary_path
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            error.filename = str(target)
        raise
    except Exception as error:
        if isinstance(error, SentkitError) or not (match := _RUST_ERRNO.search(str(error))):
            raise
        raise OSError(int(match[1]), os.strerror(int(match[1])), str(target)) from error
    finally:
        if temporary_path.is_dir():
            shutil.rmtree(temporary_path)
        temporary_path.unlink(missing_ok=True)


@contextmanager
def write_atomically(target: Path) -> Iterator[Path]:
    """Yield a temporary path for a file, which replaces `target` if the block succeeds.

    This is for sentkit's own files. A path that a user chose is written through `check_destination`.
    """
    target = target.resolve()
    if target.exists() and not target.is_file():
        raise InputError(f"{target} is a directory, a device or a pipe. Give the path of a file.")
    with reserve_temporary_path(target) as temporary_path:
        yield temporary_path
        replace_file(temporary_path, target)


def replace_file(source: Path, target: Path) -> None:
    """Rename `source` to `target`, and keep the permissions of an existing `target`."""
    if target.exists():
        shutil.copymode(target, source)
    source.replace(target)


def move_beside(source: Path, target: Path) -> Path:
    """Rename `source` to an unused name beside `target`, such as `model.sentkit-1`, and return that path."""
    stem, suffix = (target.name, "") if source.is_dir() else (target.stem, target.suffix)
    paths = (target.with_name(f"{stem}.sentkit-{index}{suffix}") for index in itertools.count(1))
    return source.rename(next(path for path in paths if not os.path.lexists(path)))
