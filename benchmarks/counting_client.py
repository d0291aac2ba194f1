"""A gRPC client that counts its responses as the server's metrics should. It neither merges nor retries requests."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import grpc
import numpy as np
from malformed_requests import add_length_prefix, build_request
from numpy.typing import NDArray
from prometheus_server import Prometheus
from tritonclient.grpc import InferResult, service_pb2_grpc

from sentkit.runtime.distributions import CONFIDENCE_BOUNDS
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.triton.admin import wait_until
from sentkit_client.errors import is_overload_message

Series = tuple[str, ...]
"""A metric's name after "sentkit_", and the values of those of `_LABEL_NAMES` that it has."""

_LABEL_NAMES = ("cause", "head", "label", "le")
_TIMEOUT_SECONDS = 60


def fetch_counts(prometheus: Prometheus) -> dict[Series, float]:
    """Return the counters that a client can verify, summed over the step instances. It cannot measure durations."""
    query = f"""sum by (__name__, {", ".join(_LABEL_NAMES)}) (
        {{__name__=~"sentkit_.+", __name__!~"sentkit_(reference_.+|request_duration_seconds_(sum|bucket))"}}
    )"""
    return {
        (labels["__name__"].removeprefix("sentkit_"), *(labels[name] for name in _LABEL_NAMES if name in labels)): value
        for labels, value in prometheus.run_query(query)
    }


class CountingClient:
    """Calls the ensemble `name` on `channel`, which serves `model_directory`.

    Attributes:
        counts: The expected value of each series, for the responses that `collect_responses` has received.
    """

    def __init__(self, channel: grpc.Channel, name: str, model_directory: ModelDirectory) -> None:
        self.counts: dict[Series, float] = defaultdict(float)
        self._stub, self._name = service_pb2_grpc.GRPCInferenceServiceStub(channel), name
        self._manifest, self._tokenizer = model_directory.manifest, Tokenizer.from_directory(model_directory)
        self._pending: list[tuple[Sequence[str], Any]] = []

    def send_texts(self, texts: Sequence[str], **fields: Any) -> None:
        """Start a request for `texts`, with the other `fields` of a `ModelInferRequest`."""
        self._pending.append((texts, self._start_request(texts, **fields)))

    def send_uncounted(self, texts: Sequence[str], **fields: Any) -> grpc.StatusCode:
        """Send `texts` like `send_texts`, but return the status and count nothing."""
        return self._start_request(texts, **fields).code()

    def _start_request(self, texts: Sequence[str], has_length_prefix: bool = True, **fields: Any) -> Any:
        elements = [text.encode(errors="surrogateescape") for text in texts]
        content = b"".join(map(add_length_prefix, elements) if has_length_prefix else elements)
        request = build_request(self._name, "TEXT", "BYTES", [len(texts), 1], content, **fields)
        return self._stub.ModelInfer.future(request, timeout=_TIMEOUT_SECONDS)

    def collect_responses(self) -> None:
        """Wait for the pending requests, and count their responses."""
        for texts, future in self._pending:
            if future.code() == grpc.StatusCode.OK:
                self._count_result(InferResult(future.result()))
            elif future.code() == grpc.StatusCode.INVALID_ARGUMENT:
                self.counts["request_failures_total", "invalid_input"] += 1
            elif is_overload_message(message := future.details()):
                self.counts["request_failures_total", "deadline" if "request's timeout" in message else "overload"] += 1
                if "timeout expired" in message:  # it was admitted, but its response has no outputs
                    tokens, truncated = self._tokenizer.encode_texts(texts)
                    self._count_texts(np.array(truncated), self._tokenizer.compute_unknown_fractions(tokens))
            else:
                raise future.exception()
        self._pending.clear()

    def find_mismatches(self, prometheus: Prometheus, timeout: float) -> dict[Series, tuple[float, float]]:
        """Return the client's and the server's value of each series that still differs after `timeout` seconds."""

        def compare_counts() -> dict[Series, tuple[float, float]]:
            actual = fetch_counts(prometheus)
            pairs = {series: (self.counts.get(series, 0), actual.get(series, 0)) for series in {*self.counts, *actual}}
            return {series: pair for series, pair in pairs.items() if not math.isclose(*pair, abs_tol=0.001)}

        return {} if wait_until(lambda: not compare_counts(), timeout) else compare_counts()

    def _count_texts(self, truncated: NDArray[Any], unknown_fractions: NDArray[Any]) -> None:
        self.counts["texts_total",] += len(truncated)
        self.counts["truncated_texts_total",] += int(truncated.sum())
        self.counts["mostly_unknown_texts_total",] += int((unknown_fractions > 0.5).sum())
        self.counts["unknown_token_fraction_sum",] += float(unknown_fractions.sum(dtype=float))

    def _count_result(self, result: InferResult) -> None:
        self.counts["request_duration_seconds_count",] += 1
        self._count_texts(result.as_numpy("TRUNCATED"), result.as_numpy("UNKNOWN_FRACTION"))
        for labels, probabilities in zip(result.as_numpy("LABEL"), result.as_numpy("PROBS"), strict=True):
            for head, columns, label in zip(self._manifest.heads, self._manifest.head_slices, labels, strict=True):
                confidence = probabilities[columns][head.labels.index(label.decode())]
                self.counts["predictions_total", head.name, label.decode()] += 1
                self.counts["confidence_count", head.name] += 1
                self.counts["confidence_sum", head.name] += float(confidence)
                self.counts["confidence_bucket", head.name, "+Inf"] += 1
                for bound in CONFIDENCE_BOUNDS:
                    self.counts["confidence_bucket", head.name, str(bound)] += int(confidence <= np.float32(bound))
