"""Conversion of texts to Triton's messages, and of its messages to results. Nothing here does I/O."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from tritonclient.grpc import service_pb2

from sentkit_client.diagnosis import ParameterNames
from sentkit_client.errors import ModelNotFoundError
from sentkit_client.inputs import EncodedInput, EncodedPair
from sentkit_client.results import MIN_IN_FLIGHT, ModelInfo, Result

# Bounds the work in one request, so that a batch of long texts does not exceed the timeout.
MAX_REQUEST_BYTES = 32 * 1024


@lru_cache(maxsize=16)
def _parse_description(description: str | bytes) -> ModelInfo:
    fields = json.loads(description)
    heads = {head["name"]: tuple(head["labels"]) for head in fields["heads"]}
    max_in_flight = fields.get("max_in_flight", MIN_IN_FLIGHT)  # a stored package may not have this key
    return ModelInfo(
        heads,
        fields["release"],
        fields["max_batch_size"],
        fields["max_text_bytes"],
        max_in_flight,
        tasks={head["name"]: head["task"] for head in fields["heads"] if "task" in head},
        aspect_column=fields.get("aspect_column"),
    )


def parse_model_info(response: service_pb2.ModelConfigResponse, names: ParameterNames | None = None) -> ModelInfo:
    """Return the description in the ensemble's config `response`, with the batch size that Triton enforces."""
    config = response.config
    if config.platform != "ensemble" or "sentkit" not in config.parameters:
        model = (names or ParameterNames()).format_model(config.name)
        raise ModelNotFoundError(f"{model} is not a sentkit ensemble. Use the name that `sentkit serve` printed.")
    info = _parse_description(config.parameters["sentkit"].string_value)
    return replace(info, max_batch_size=config.max_batch_size or info.max_batch_size)


def compute_batch_size(texts: Iterable[EncodedInput], max_batch_size: int) -> int:
    """Return how many of the first `texts`, up to `max_batch_size`, fit in one request."""
    text_count = byte_count = 0
    for text in texts:
        byte_count += len(text)
        if text_count == max_batch_size or (text_count and byte_count > MAX_REQUEST_BYTES):
            break
        text_count += 1
    return text_count


def batch_by_length(texts: Sequence[EncodedInput], max_batch_size: int) -> Iterator[list[int]]:
    """Yield the indices into `texts` of each request. The engine is fastest on texts of similar length."""
    indices = sorted(range(len(texts)), key=lambda index: len(texts[index]))
    start = 0
    while candidates := indices[start : start + max_batch_size]:
        batch_size = compute_batch_size((texts[index] for index in candidates), max_batch_size)
        yield candidates[:batch_size]
        start += batch_size


def build_request(model: str, texts: Sequence[Any], request_id: str = "") -> service_pb2.ModelInferRequest:
    """Return the request that sends `texts`, which are all bytes or all pairs, to `model` with the id `request_id`."""
    columns = {"TEXT": texts}
    if texts and isinstance(texts[0], EncodedPair):
        columns = {"TEXT": [pair.text for pair in texts], "ASPECT": [pair.aspect for pair in texts]}
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for name, strings in columns.items():
        request.inputs.add(name=name, datatype="BYTES", shape=(len(strings), 1))
        request.raw_input_contents.append(b"".join([len(string).to_bytes(4, "little") + string for string in strings]))
    return request


def set_timeout(request: service_pb2.ModelInferRequest, seconds: float) -> None:
    """Tell the server to drop `request` after `seconds`. Triton takes microseconds, and 0 for no timeout."""
    request.parameters["timeout"].int64_param = max(1, round(seconds * 1e6))


def _iter_strings(tensor: bytes) -> Iterator[bytes]:
    start = 0
    while start < len(tensor):
        end = start + 4 + int.from_bytes(tensor[start : start + 4], "little")
        yield tensor[start + 4 : end]
        start = end


def parse_results(response: service_pb2.ModelInferResponse, min_confidence: float) -> list[Result]:
    """Return the results in `response`. It names its labels, so those of two releases are never mixed."""
    tensors = dict(zip((output.name for output in response.outputs), response.raw_output_contents, strict=True))
    info = _parse_description(next(_iter_strings(tensors["RELEASE"])))
    truncated = np.frombuffer(tensors["TRUNCATED"], bool)
    labels = [label.decode() for label in _iter_strings(tensors["LABEL"])]
    return info.build_results(
        (labels[start : start + len(info.heads)] for start in range(0, len(labels), len(info.heads))),
        np.frombuffer(tensors["PROBS"], "<f4").reshape(len(truncated), -1).tolist(),
        truncated.tolist(),
        min_confidence,
        # A stored package may not have this output.
        np.frombuffer(tensors["UNKNOWN_FRACTION"], "<f4").tolist() if "UNKNOWN_FRACTION" in tensors else None,
    )
