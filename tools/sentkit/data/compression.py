"""Streaming decompression of gzip, bzip2, xz and Zstandard files, which are detected by content."""

import bz2
import gzip
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from sentkit.runtime.errors import InputError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".bz2", ".xz", ".zst", ".zstd")
_DECOMPRESSORS: dict[bytes, Callable[[BinaryIO], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\xfd7zXZ\x00": lzma.open,
    # pzstd starts with a skippable frame, and `zstd --long=31` needs more than the default window.
    rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18": lambda file: zstd.open(
        file, options={zstd.DecompressionParameter.window_log_max: 31}
    ),
}


def strip_compression_suffix(path: Path) -> Path:
    """Return `path` without a suffix such as .gz, so that its remaining suffix names the format."""
    return path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path


def _find_decompressor(path: Path) -> Callable[[BinaryIO], Any] | None:
    with path.open("rb") as file:
        prefix = file.read(10)
    return next((function for signature, function in _DECOMPRESSORS.items() if re.match(signature, prefix)), None)


def is_compressed(path: Path) -> bool:
    """Return whether the file `path` starts with the signature of a supported compression."""
    return _find_decompressor(path) is not None


@contextmanager
def open_decompressed(path: Path) -> Iterator[BinaryIO]:
    """Yield the bytes of the file `path`, decompressed if necessary. Reading corrupt data raises InputError."""
    decompress = _find_decompressor(path)
    with path.open("rb") as file:
        if not decompress:
            yield file
            return
        try:
            with decompress(file) as stream:
                yield stream
        except (EOFError, OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
            raise InputError(f"{path} is truncated or corrupt ({error}). Download or compress it again.") from error


def measure_decompressed_size(path: Path, limit: int) -> int:
    """Return the decompressed size of the file `path` in bytes, or any value above `limit` if it exceeds that."""
    if not is_compressed(path):
        return path.stat().st_size
    size = 0
    with open_decompressed(path) as file:
        while size <= limit and (block := file.read(1 << 20)):
            size += len(block)
    return size
