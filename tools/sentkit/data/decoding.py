"""Detecting the encoding of a text file, and decoding it strictly."""

import codecs
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TextIO

import chardetng_py

from sentkit.data.compression import open_decompressed
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, ParameterError, format_parameter

_BLOCK_SIZE = 1 << 20
_SAMPLE_SIZE = 1 << 16
# UTF-32 comes first, because its little-endian mark starts with that of UTF-16.
_BYTE_ORDER_MARKS = {
    "utf-8-sig": (codecs.BOM_UTF8,),
    "utf-32": (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE),
    "utf-16": (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE),
}
# chardetng returns WHATWG names. These mean the Windows code page, which is a superset of Python's codec of that name.
_CODECS = {"big5": "cp950", "shift_jis": "cp932", "euc-kr": "cp949"}
# Whole lines with 32 non-ASCII bytes in all, which chardetng classifies reliably.
_CHUNK = re.compile(rb"(?:[\x00-\x7f]*+[\x80-\xff]){1,32}[^\n]*")
_ASCII_BYTES = bytes(range(128))
_GB2312_CHARACTER = re.compile(rb"(?<![A-Za-z])[\xb0-\xd7][\xa1-\xfe]")
# Characters whose UTF-8 sequences seldom occur by chance in another encoding.
_UTF8_EVIDENCE = re.compile("[\u00a0-\u00ff\u2000-\ufffc\U0001f000-\U0001faff]")
_QUOTED_SPAN = re.compile(r'"[^"]*"')
_ERROR_MARKER = "\udfff"


class DecodingError(InputError):
    """A file is not valid in its detected encoding. The message is the `cause`, followed by the `advice`."""

    def __init__(self, cause: str, advice: str = "") -> None:
        super().__init__(f"{cause}. {advice}" if advice else cause)
        self.cause = cause


def _decode_euro_sign(error: UnicodeError) -> tuple[str, int]:
    """Decode the byte 0x80 as Chinese Windows does, which Python's GBK codecs reject. Raise any other `error`."""
    if isinstance(error, UnicodeDecodeError) and error.encoding.startswith("gb") and error.object[error.start] == 0x80:
        return "€", error.start + 1
    raise error


def _mark_error(error: UnicodeError) -> tuple[str, int]:
    try:
        return _decode_euro_sign(error)
    except UnicodeDecodeError as decode_error:
        return _ERROR_MARKER, decode_error.end


codecs.register_error("sentkit.strict", _decode_euro_sign)
codecs.register_error("sentkit.mark", _mark_error)


def _sample_non_ascii_lines(paths: Iterable[Path]) -> bytes:
    """Return the first lines of the files `paths` that are not ASCII, wherever they are."""
    sample = bytearray()
    for path in paths:
        with open_decompressed(path) as file:
            while block := file.read(_BLOCK_SIZE) + file.readline(_BLOCK_SIZE):
                for line in () if block.isascii() else block.split(b"\n"):
                    if not line.isascii():
                        sample += line + b"\n"
                        if len(sample) > _SAMPLE_SIZE:
                            return bytes(sample)
    return bytes(sample)


def _resembles_utf8(line: bytes) -> bool:
    """Whether `line` has no more invalid UTF-8 sequences than characters that are evidence of UTF-8."""
    text = line.decode("utf-8", "replace")
    return text.count("\ufffd") - line.count("\ufffd".encode()) <= len(_UTF8_EVIDENCE.findall(text))


def detect_encoding(paths: Iterable[Path]) -> str:
    """Return the name of the likeliest codec for the files `paths`, which share an encoding.

    chardetng rules out an encoding at its first invalid byte, and then returns one in which any byte is valid. So the
    majority of the sample decides, and strict decoding reports the invalid byte.
    """
    sample = _sample_non_ascii_lines(paths)
    lines = sample.split(b"\n")[:-1]
    if 2 * sum(map(_resembles_utf8, lines)) >= len(lines):
        return "utf-8"
    byte_counts: Counter[str] = Counter()
    for chunk in _CHUNK.findall(sample):
        byte_count = len(chunk.translate(None, _ASCII_BYTES))
        # The domain is a prior. Without it, "£5" is read as Polish, and two Chinese characters as Korean.
        domain = b"cn" if byte_count < 12 and _GB2312_CHARACTER.search(chunk) else b"uk"
        byte_counts[chardetng_py.detect(chunk + b"\n", allow_utf8=True, tld=domain).lower()] += byte_count
    name = byte_counts.most_common(1)[0][0]
    return _CODECS.get(name, name)


def _find_marked_encoding(prefix: bytes) -> str | None:
    return next((name for name, marks in _BYTE_ORDER_MARKS.items() if prefix.startswith(marks)), None)


@dataclass(frozen=True)
class TextFile:
    """A text file, which may be compressed."""

    path: Path
    encoding: str
    newline: str
    """The `newline` argument of `open`: a line feed, or the empty string if lines end with a carriage return."""
    is_encoding_explicit: bool

    @classmethod
    def from_path(cls, path: Path, encoding: str | None = None, default_encoding: str | None = None) -> "TextFile":
        """Inspect the file `path`.

        Its encoding is the user's `encoding`, that of its byte-order mark, `default_encoding`, or else detected.
        """
        with open_decompressed(path) as file:
            prefix = file.read(_SAMPLE_SIZE)
        codec = encoding or _find_marked_encoding(prefix)
        if not codec and prefix[:4096].count(0) > max(1, len(prefix[:4096]) // 500):
            raise DecodingError(
                f"{path} has NUL bytes, so it is binary, or UTF-16 with no byte-order mark",
                f"Save it as UTF-8, or set {format_parameter('encoding', 'utf-16-le')}.",
            )
        codec = codec or default_encoding
        if not codec:
            codec = detect_encoding([path])
            if codec != "utf-8":
                logger.info("Reading %s as %s", path, codec)
        try:
            # Empty bytes would decode without a lookup of the codec.
            unquoted = _QUOTED_SPAN.sub("", (prefix or b" ").decode(codec, "ignore"))
        except (LookupError, UnicodeError) as error:
            problem = f"is invalid: {path} cannot be read as text with it. Name an encoding such as utf-8 or gb18030."
            raise ParameterError("encoding", encoding, problem) from error
        # If lines end with a carriage return, a line feed remains only in a quoted cell that the prefix cuts.
        newline = "" if unquoted.count("\r") > 20 * unquoted.count("\n") else "\n"
        return cls(path, codec, newline, bool(encoding))

    @contextmanager
    def open(self, errors: str = "sentkit.strict") -> Iterator[TextIO]:
        """Yield the text, with line endings unchanged. With the default `errors`, invalid bytes raise InputError."""
        codec = "utf-8-sig" if codecs.lookup(self.encoding).name == "utf-8" else self.encoding
        try:
            with open_decompressed(self.path) as file, io.TextIOWrapper(file, codec, errors, self.newline) as text_file:
                yield text_file
        except UnicodeError as error:
            line_number = self._find_invalid_line() if isinstance(error, UnicodeDecodeError) else 1
            cause = f"{self.path}, line {line_number}: not valid {self.encoding.upper().removesuffix('-SIG')}"
            advice = f"Correct that line, or set {format_parameter('encoding')} if the file has another encoding."
            if self.is_encoding_explicit:
                raise ParameterError("encoding", self.encoding, f"does not fit {cause}. {advice}") from error
            raise DecodingError(cause, advice) from error

    def _find_invalid_line(self) -> int:
        line_number = 1
        with self.open("sentkit.mark") as file:
            while block := file.read(_BLOCK_SIZE):
                valid_text, marker, _ = block.partition(_ERROR_MARKER)
                line_number += valid_text.count(self.newline or "\r")
                if marker:
                    break
        return line_number
