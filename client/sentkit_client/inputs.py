"""A call's texts and aspects: their validation, pairing and encoding."""

from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator, KeysView, Mapping, Set, Sized
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from sentkit_client.errors import InvalidInputError, make_argument_error

MAX_ASPECT_BYTES = 256

Input = str | tuple[str, str]
"""A text, or a text and its aspect."""
Aspects = str | Iterable[str] | None
"""One aspect for all texts, or one for each."""

_END: Any = object()


@dataclass(frozen=True, slots=True)
class EncodedPair:
    """A text and its aspect in UTF-8. Its length is their byte count, as that of a text alone is."""

    text: bytes
    aspect: bytes

    def __len__(self) -> int:
        return len(self.text) + len(self.aspect)


EncodedInput = bytes | EncodedPair


def encode_input(index: int, item: Input, max_text_bytes: int) -> EncodedInput:
    """Return `item` as UTF-8, with "?" for a lone surrogate. Errors name its `index`."""
    if isinstance(item, tuple) and len(item) == 2:
        text = _encode_string("texts", index, item[0], max_text_bytes)
        aspect = _encode_string("aspects", index, item[1], MAX_ASPECT_BYTES)
        if not item[1].strip():
            raise InvalidInputError(f"aspects[{index}] is empty. Name the entity or topic to classify the text for.")
        return EncodedPair(text, aspect)
    return _encode_string("texts", index, item, max_text_bytes)


def encode_inputs(texts: Iterable[Input], aspects: Aspects, max_text_bytes: int) -> list[EncodedInput]:
    """Return each of `texts` as UTF-8, with its entry in `aspects`. A string `texts` is paired with every aspect."""
    if isinstance(texts, str):
        aspects = list(_iter_column("aspects", aspects))
        texts = [texts] * len(aspects)
    items = [encode_input(index, item, max_text_bytes) for index, item in enumerate_inputs(texts, aspects)]
    if len(set(map(type, items))) > 1:
        index = list(map(type, items)).index(bytes)
        raise InvalidInputError(f"texts[{index}] has no aspect, but other texts are pairs. Give each text an aspect.")
    return items


def make_single_input(texts: object, aspects: Aspects) -> Input | None:
    """Return the input of a call with `texts` and `aspects` that has one result, or None if it returns a list."""
    if isinstance(texts, str) and isinstance(aspects, str | None):
        return texts if aspects is None else (texts, aspects)
    return None


def enumerate_inputs(texts: Iterable[Input], aspects: Aspects) -> Iterator[tuple[int, Input]]:
    """Return each of `texts` with its index, paired with its entry in `aspects`. Neither is read ahead."""
    items = _iter_column("texts", texts)
    return enumerate(items if aspects is None else _AspectReader(texts, aspects).pair_texts(items))


def pair_async_texts(texts: AsyncIterable[Input], aspects: Aspects) -> AsyncIterable[Input]:
    """Return `texts`, each paired with its entry in `aspects`."""
    return texts if aspects is None else _AspectReader(texts, aspects).pair_async_texts(texts)


class _AspectReader:
    """Takes an entry of `aspects` for each text, and checks that the counts are equal."""

    def __init__(self, texts: object, aspects: str | Iterable[str]) -> None:
        if isinstance(aspects, AsyncIterable):
            raise InvalidInputError("aspects cannot be an async iterable. Yield (text, aspect) pairs from texts.")
        self._is_shared, self._text_count = isinstance(aspects, str), 0
        self._aspects: Iterator[Any] = repeat(aspects) if self._is_shared else _iter_column("aspects", aspects)
        lengths = [len(values) for values in (texts, aspects) if isinstance(values, Sized)]
        if not self._is_shared and len(set(lengths)) > 1:
            raise _make_count_error(f"texts has {lengths[0]} items, but aspects has {lengths[1]}")

    def pair_texts(self, texts: Iterable[Any]) -> Iterator[Input]:
        yield from map(self._pair_text, texts)
        self._check_exhausted()

    async def pair_async_texts(self, texts: AsyncIterable[Any]) -> AsyncIterator[Input]:
        async for text in texts:
            yield self._pair_text(text)
        self._check_exhausted()

    def _pair_text(self, text: str) -> Input:
        if (aspect := next(self._aspects, _END)) is _END:
            raise _make_count_error(f"aspects has {self._text_count} items, but texts has more")
        self._text_count += 1
        return text, aspect

    def _check_exhausted(self) -> None:
        if not self._is_shared and next(self._aspects, _END) is not _END:
            raise _make_count_error(f"texts has {self._text_count} items, but aspects has more")


def _make_count_error(problem: str) -> InvalidInputError:
    return InvalidInputError(f"{problem}. Pass one aspect for each text, or one string for all of them.")


def _encode_string(parameter: str, index: int, value: object, max_bytes: int) -> bytes:
    if not isinstance(value, str):
        raise make_argument_error(f"{parameter}[{index}]", value, f"a string, not {type(value).__name__}")
    encoded = value.encode("utf-8", "replace")
    if len(encoded) > max_bytes:
        raise InvalidInputError(
            f"{parameter}[{index}] has {len(encoded)} bytes, and the limit is {max_bytes}. Shorten it."
        )
    return encoded


def _iter_column(parameter: str, values: Any) -> Iterator[Any]:
    """Return an iterator over `values`, after checking that this argument of `parameter` is an ordered collection."""
    values_type, dimension_count = type(values), len(getattr(values, "shape", (0,)))
    expected = f"a list or another iterable of strings, not {values_type.__name__}"
    # Iterating a table yields its column names, its columns or its rows.
    if dimension_count > 1 or hasattr(values_type, "columns") or hasattr(values_type, "column_names"):
        column = parameter.removesuffix("s")
        raise InvalidInputError(f"{parameter} should be {expected}. Pass one column of it, such as table['{column}'].")
    if isinstance(values, Set) and not isinstance(values, KeysView):
        raise make_argument_error(parameter, values, f"{expected}, which has no order")
    is_scalar = isinstance(values, str | bytes | bytearray | memoryview) or not dimension_count
    if is_scalar or isinstance(values, Mapping) or not isinstance(values, Iterable):
        raise make_argument_error(parameter, values, expected)
    if hasattr(values_type, "to_pylist"):  # an Arrow array yields Arrow scalars
        return (scalar.as_py() for scalar in values)
    return iter(values)
