"""The logic of `Client` and `AsyncClient`, as calls to wait for. The two differ only in how they wait."""

import time
from collections import deque
from collections.abc import AsyncIterable, Iterable, Iterator, Sequence
from contextvars import copy_context
from numbers import Integral, Real
from typing import Any

from sentkit_client import wire
from sentkit_client.call import Call
from sentkit_client.connection import Connection
from sentkit_client.diagnosis import ParameterNames
from sentkit_client.dispatcher import Dispatcher
from sentkit_client.errors import make_argument_error
from sentkit_client.inputs import Aspects, Input, encode_input, encode_inputs, enumerate_inputs, pair_async_texts
from sentkit_client.results import ModelInfo, Result
from sentkit_client.settings import TLS, ClientSettings, Metadata, parse_urls
from sentkit_client.sources import should_read_in_thread
from sentkit_client.stream import InlineReader, StreamReader, TaskReader, ThreadReader
from sentkit_client.tracing import CallContext
from sentkit_client.window import RequestWindow


class BaseClient:
    """A client of one model on one or more replicas. Threads and tasks can share it.

    It connects at its first call. A pickled client holds its settings only, and each copy connects separately.
    In a process that was forked during a call of any client, calls raise InvalidInputError.

    Args:
        url: HOST:PORT, or several as a list or with commas, each with one or more addresses. Each address is a replica.
        model: The ensemble's name on the server.
        timeout: Seconds for one request, including its retries. A long list is sent as many requests.
        retries: How often each replica is retried while it is unavailable or overloaded, or a step has failed.
        min_confidence: A prediction with a lower confidence is marked as uncertain.
        in_flight: The maximum number of pending requests of one call. By default, three for each replica,
            and for a list up to nine while the server responds quickly.
        tls: True for the public certificate authorities, or the paths of PEM files.
        metadata: Headers for every request, or a function that returns them, for tokens that expire.
        parameter_names: How errors refer to these arguments, for a program that has its own options for them.

    Attributes:
        url: The addresses, joined with commas.
    """

    def __init__(
        self,
        url: str | Sequence[str] = "127.0.0.1:8001",
        *,
        model: str = "sentiment",
        timeout: float = 60.0,
        retries: int = 4,
        min_confidence: float = 0.0,
        in_flight: int | None = None,
        tls: TLS | bool = False,
        metadata: Metadata | None = None,
        parameter_names: ParameterNames | None = None,
    ) -> None:
        _check_range("timeout", timeout, Real, 1e-6, 1e6)
        _check_range("retries", retries, Real, 0)
        _check_range("min_confidence", min_confidence, Real, 0, 1)
        _check_range("in_flight", in_flight or 0, Integral, 0)
        if not isinstance(tls, TLS | bool | None):
            raise make_argument_error("tls", tls, "True, False or a TLS object")
        urls, tls_paths = parse_urls(url), (TLS() if tls is True else tls).to_absolute() if tls else None
        self.url = ",".join(urls)
        names = parameter_names or ParameterNames()
        self._settings = ClientSettings(
            urls, model, timeout, retries, min_confidence, in_flight, tls_paths, metadata or {}, names
        )
        self._connection = Connection(self._settings, tls_paths.read_files() if tls_paths else None)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_connection": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._connection = Connection(self._settings, None)

    def _create_context(self, operation: str | None = None, request_id: str | None = None) -> CallContext:
        context = CallContext(request_id, copy_context() if callable(self._settings.metadata) else None)
        if operation:
            context.start_span(operation, self._settings.model, self.url)
        return context

    def _compute_deadline(self) -> float:
        return time.monotonic() + self._settings.timeout

    def _request_method(self, method: str) -> Call:
        call = Call(self._create_context(), self._compute_deadline())
        return self._connection.submit_call(Dispatcher.submit_request, call, method)

    def _get_limits(self) -> ModelInfo | None:
        """Return the cached limits, or None before the first call. Labels are read from each response instead."""
        return self._connection.dispatcher.limits

    def _request_limits(self, context: CallContext, deadline: float) -> Call:
        return self._connection.submit_call(Dispatcher.submit_limits_request, Call(context, deadline))

    def _submit_text(self, call: Call, index: int, text: Input, limits: ModelInfo, deadline: float) -> Call:
        call.texts, call.deadline = (encode_input(index, text, limits.max_text_bytes),), deadline
        return self._connection.submit_call(Dispatcher.submit_text, call)

    def _submit_batches(
        self,
        texts: Iterable[Input],
        aspects: Aspects,
        limits: ModelInfo,
        context: CallContext,
        pending: deque[Call],
        results: list[Result],
    ) -> Iterator[Call]:
        """Fill `results`, in the order of `texts`. The caller must wait for each call that this yields."""
        encoded_texts = encode_inputs(texts, aspects, limits.max_text_bytes)
        self._connection.check_usable()
        batches = list(wire.batch_by_length(encoded_texts, limits.max_batch_size))
        unsent = deque([encoded_texts[index] for index in indices] for indices in batches)
        dispatcher, window = self._connection.dispatcher, RequestWindow(1, 1)
        results_by_index: dict[int, Result] = {}
        for indices in batches:
            window.min_count = dispatcher.slot_count
            window.max_count = self._settings.in_flight or limits.max_in_flight * dispatcher.pool.active_count
            while unsent and window.try_acquire(sum(map(len, unsent[0])), time.monotonic()):
                pending.append(Call(context, self._compute_deadline(), unsent.popleft()))
                self._connection.submit_call(Dispatcher.submit_request, pending[-1])
            yield pending[0]
            window.release_oldest(time.monotonic())
            results_by_index.update(zip(indices, pending.popleft().wait(), strict=True))
        results += (results_by_index[index] for index in range(len(encoded_texts)))

    def _start_reader(
        self,
        texts: Iterable[Input] | AsyncIterable[Input],
        aspects: Aspects,
        limits: ModelInfo,
        context: CallContext,
        read_in_thread: bool | None,
    ) -> StreamReader:
        def submit_text(call: Call, index: int, text: Input) -> None:
            self._submit_text(call, index, text, limits, self._compute_deadline())

        capacity = (self._connection.dispatcher.slot_count + 1) * limits.max_batch_size
        if isinstance(texts, AsyncIterable):
            task_reader = TaskReader(self._connection, context, submit_text, capacity)
            task_reader.start(pair_async_texts(texts, aspects))
            return task_reader
        indexed_texts = enumerate_inputs(texts, aspects)
        if read_in_thread is None:
            read_in_thread = should_read_in_thread(texts, aspects)
        reader = (ThreadReader if read_in_thread else InlineReader)(self._connection, context, submit_text, capacity)
        reader.start(indexed_texts)
        return reader


def _check_range(parameter: str, value: Any, value_type: type, minimum: float, maximum: float = float("inf")) -> None:
    if not (isinstance(value, value_type) and minimum <= value <= maximum):  # type: ignore[operator]
        noun = "an integer" if value_type is Integral else "a number"
        raise make_argument_error(parameter, value, f"{noun} from {minimum:g} to {maximum:g}")
