"""The first step: admission, cleaning and tokenization."""

import os
from collections.abc import Iterator, Sequence
from itertools import starmap
from typing import Any

import numpy as np
import triton_python_backend_utils as triton
from numpy.typing import NDArray

from ..aspects import ModelInput, TextPair, join_inputs
from ..engine import check_golden_tokens
from ..errors import InputError
from ..limits import MAX_ASPECT_BYTES, MAX_TEXT_BYTES
from ..packing import split_rows
from ..tokenizer import Tokenizer
from .admission import CLOCK_PERIOD_US, get_time_us
from .base import Outcome, Step, get_discrete_tensor
from .errors import OverloadError
from .metrics import Series, summarize_texts
from .token_matrix import TOKEN_MATRIX, build_matrix

_CHUNK_TEXT_COUNT = 256
# No response leaves before its batch ends, so this bounds how long a rejection takes when tokenizing is the bottleneck.
_MAX_BATCH_US = 1_000_000
_QUEUE_FULL = OverloadError("The request exceeds the maximum queue size. Retry later, or add replicas.")

_Tensors = tuple[NDArray[Any], NDArray[Any] | None]
"""A request's TEXT, and its ASPECT if the model takes aspects."""
_Input = tuple[_Tensors, int]
"""A request's tensors, and its caller's timeout in microseconds."""


def _decode_strings(tensor: NDArray[Any], noun: str, max_bytes: int) -> list[str]:
    strings = []
    for index, (string,) in enumerate(tensor.tolist()):
        if len(string) > max_bytes:
            raise InputError(f"{noun} {index} has {len(string)} bytes, and the limit is {max_bytes}. Shorten it.")
        try:
            strings.append(string.decode("utf-8"))
        except UnicodeDecodeError as error:
            raise InputError(f"{noun} {index} is not UTF-8 at byte {error.start}. Encode it as UTF-8.") from error
    return strings


def _decode_inputs(text_tensor: NDArray[Any], aspect_tensor: NDArray[Any] | None) -> Sequence[ModelInput]:
    if not (texts := _decode_strings(text_tensor, "Item", MAX_TEXT_BYTES)):
        raise InputError("The request has no texts. Send at least one.")
    if aspect_tensor is None:
        return texts
    aspects = _decode_strings(aspect_tensor, "The aspect of item", MAX_ASPECT_BYTES)
    for index in (index for index, aspect in enumerate(aspects) if not aspect.strip()):
        raise InputError(f"The aspect of item {index} is empty. Name the entity or topic to classify the text for.")
    return join_inputs(texts, aspects)


def _split_into_chunks(inputs: list[_Input]) -> Iterator[list[_Input]]:
    start = text_count = 0
    for end, ((texts, _), _) in enumerate(inputs, 1):
        text_count += len(texts)
        if text_count >= _CHUNK_TEXT_COUNT or end == len(inputs):
            yield inputs[start:end]
            start, text_count = end, 0


class PreprocessStep(Step):
    """Converts TEXT and any ASPECT to the input of the engine step, TRUNCATED and UNKNOWN_FRACTION.

    Each batch has every request that is waiting for this step, so that rejecting the excess also bounds this queue.
    """

    def initialize(self, args: dict[str, str]) -> None:
        os.environ["RAYON_NUM_THREADS"] = "1"  # this step is parallelized by instances, not by threads
        super().initialize(args)
        self._tokenizer = Tokenizer.from_directory(self._model_directory)
        check_golden_tokens(self._model_directory, self._model_directory.manifest.engines[-1], self._tokenizer)
        self._takes_aspects = self._model_directory.manifest.text.aspect is not None
        self._tokenizer.compute_unknown_fractions(
            self._tokenizer([TextPair("", "ok")])
        )  # the first call builds a table
        self._admission, self._was_full, self._arrival_us = self._open_admission_table(), False, 0

    def finalize(self) -> None:
        self._admission.close()
        super().finalize()

    def _read_input(self, request: Any) -> _Tensors:
        if not self._takes_aspects:
            return super()._read_input(request), None
        # Triton lists a request's inputs in no fixed order. It has checked that they have the same shape.
        tensors = {tensor.name(): tensor.as_numpy() for tensor in request.inputs()}
        return tensors["TEXT"], tensors["ASPECT"]

    def _process_requests(self, requests: list[Any], inputs: list[_Tensors]) -> list[Any]:
        self._arrival_us = get_time_us()
        outcomes: list[Outcome] = []
        timeouts = (request.timeout() for request in requests)
        for chunk in _split_into_chunks(list(zip(inputs, timeouts, strict=True))):
            now_us = get_time_us()
            if now_us - self._arrival_us > _MAX_BATCH_US or (self._was_full and self._admission.is_full(now_us)):
                break
            outcomes += self._compute_isolated(chunk)
        outcomes += [_QUEUE_FULL] * (len(inputs) - len(outcomes))
        return list(map(self._create_response, outcomes))

    def _compute_outcomes(self, inputs: list[_Input]) -> list[Outcome]:
        tensors, timeouts = zip(*inputs, strict=True)
        decoded = list(starmap(_decode_inputs, tensors))
        text_counts = list(map(len, decoded))
        tokens, truncated = self._tokenizer.encode_texts([text for texts in decoded for text in texts])
        token_counts = list(map(sum, split_rows(tokens.lengths.tolist(), text_counts)))
        slots = self._admission.acquire_slots(token_counts, timeouts, self._arrival_us)
        self._was_full = len(slots) < len(inputs)
        outcomes: list[Outcome] = [_QUEUE_FULL] * len(inputs)
        if slots:
            text_counts, arrival_us = text_counts[: len(slots)], self._arrival_us % CLOCK_PERIOD_US
            tickets = [(count, slot, arrival_us) for count, slot in zip(token_counts, slots, strict=False)]
            tokens = tokens[: sum(text_counts)]
            truncated, fractions = truncated[: len(tokens)], self._tokenizer.compute_unknown_fractions(tokens)
            self._record_observation((truncated, fractions))
            columns: tuple[Any, ...] = (build_matrix(tokens, tickets, text_counts), truncated, fractions.tolist())
            outcomes[: len(slots)] = (
                [
                    triton.Tensor(TOKEN_MATRIX, matrix),
                    get_discrete_tensor("TRUNCATED", flag_rows, bool),
                    get_discrete_tensor("UNKNOWN_FRACTION", fraction_rows, np.float32),
                ]
                for matrix, flag_rows, fraction_rows in zip(
                    *(split_rows(rows, text_counts) for rows in columns), strict=True
                )
            )
        return outcomes

    def _summarize_observations(self, observations: Sequence[Any]) -> dict[Series, float]:
        return summarize_texts(observations)
