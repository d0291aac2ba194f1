"""Malformed inference requests, of each kind that a caller can send to a model on a sentkit server's port."""

from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import numpy as np
from tritonclient.grpc import service_pb2, service_pb2_grpc

from sentkit.runtime.steps.admission import CLOCK_PERIOD_US, get_time_us

Request = Any
"""A `ModelInferRequest`."""


def build_request(model: str, name: str, datatype: str, shape: list[int], content: bytes, **fields: Any) -> Request:
    """Return a request to `model` with the one input `name`, whether or not `content` matches `shape`."""
    inputs = [{"name": name, "datatype": datatype, "shape": shape}]
    # An older protobuf takes no dict as the value of a map.
    fields["parameters"] = {
        key: service_pb2.InferParameter(**value) for key, value in fields.get("parameters", {}).items()
    }
    return service_pb2.ModelInferRequest(model_name=model, inputs=inputs, raw_input_contents=[content], **fields)


def add_length_prefix(text: bytes) -> bytes:
    """Return `text` as one element of a BYTES tensor."""
    return len(text).to_bytes(4, "little") + text


def _build_text_requests(model: str) -> dict[str, Request]:
    def build(content: bytes, shape: tuple[int, ...] = (1, 1), **fields: Any) -> Request:
        return build_request(model, "TEXT", "BYTES", list(shape), content, **fields)

    valid = add_length_prefix(b"fine")
    return {
        "no length prefix": build(b"the food was great"),
        "no length prefix in the last text": build(valid + b"the food was great", (2, 1)),
        "too few texts": build(valid, (2, 1)),
        "no texts": build(b"", (0, 1)),
        "wrong rank": build(valid, (1,)),
        "not UTF-8": build(add_length_prefix(b"caf\xe9")),
        "text too long": build(add_length_prefix(b"x" * 70_000)),
        "wrong type": build_request(model, "TEXT", "INT32", [1, 1], bytes(4)),
        "unknown output": build(valid, outputs=[{"name": "LOGITS"}]),
        "unusual parameters": build(valid, parameters={"a": {"double_param": 0.5}, 'b"\\': {"string_param": '"\0\n'}}),
    }


def _build_token_requests(model: str) -> dict[str, Request]:
    def build(*values: int, slot: int = 0) -> Request:
        row = np.array([4, slot, get_time_us() % CLOCK_PERIOD_US, *values], np.int32)
        return build_request(model, "tokens", "INT32", [1, len(row)], row.tobytes())

    return {
        "length beyond the row": build(16, 2, 5, 3),
        "negative length": build(-3, 2, 5, 3),
        "zero length": build(0, 2, 5, 3),
        "length beyond the model": build(9000, *[5] * 9000),
        "id beyond the vocabulary": build(3, 2, 2**31 - 1, 3),
        "negative id": build(3, 2, -1, 3),
        "no special tokens, and an unknown slot": build(3, 5, 5, 5, *[0] * 13, slot=-(2**31)),
        "no ids": build(3),
        "no columns": build_request(model, "tokens", "INT32", [1, 0], b""),
        "no rows": build_request(model, "tokens", "INT32", [0, 8], b""),
    }


def _build_logit_requests(model: str, label_count: int) -> dict[str, Request]:
    def build(value: float, row_count: int = 1, column_count: int = label_count) -> Request:
        logits = np.full((row_count, column_count), value, np.float32)
        return build_request(model, "logits", "FP32", list(logits.shape), logits.tobytes())

    return {
        "NaN": build(np.nan),
        "infinity": build(np.inf),
        "no rows": build(0, row_count=0),
        "wrong width": build(0, column_count=label_count + 1),
    }


def build_malformed_requests(name: str, release: str, label_count: int) -> dict[tuple[str, str], Request]:
    """Return a request for each model of `release` in the ensemble `name` and each kind, keyed by both."""
    requests = {
        "ensemble": _build_text_requests(name),
        "preprocess": _build_text_requests(f"preprocess-{release}"),
        "engine": _build_token_requests(f"engine-{release}"),
        "postprocess": _build_logit_requests(f"postprocess-{release}", label_count),
    }
    return {(model, kind): request for model, kinds in requests.items() for kind, request in kinds.items()}


def send_malformed_requests(
    url: str, name: str, release: str, label_count: int, count: int
) -> Iterator[tuple[tuple[str, str], Counter[str]]]:
    """Send `count` requests of each kind to `url`, 4 at a time. Yield each model and kind with its status codes."""
    with grpc.insecure_channel(url, [("grpc.enable_http_proxy", 0)]) as channel, ThreadPoolExecutor(4) as pool:
        infer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        for key in build_malformed_requests(name, release, label_count):
            statuses: Counter[str] = Counter()
            for start in range(0, count, 100):  # rebuilt, so that the engine step does not drop them as expired
                requests = [build_malformed_requests(name, release, label_count)[key]] * min(100, count - start)
                statuses.update(pool.map(lambda request: infer.future(request, 60).code().name, requests))
            yield key, statuses
