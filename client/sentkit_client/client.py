"""The synchronous and the asyncio client."""

import asyncio
from collections import deque
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from contextlib import closing
from typing import Any, Self, cast, overload

from sentkit_client.base_client import BaseClient
from sentkit_client.call import Call
from sentkit_client.errors import ClientError
from sentkit_client.inputs import Aspects, Input, make_single_input
from sentkit_client.results import ModelInfo, Result


class Client(BaseClient):
    __doc__ = BaseClient.__doc__

    @overload
    def classify(  # type: ignore[overload-overlap]
        self, texts: str, *, aspects: str | None = None, request_id: str | None = None
    ) -> Result: ...
    @overload
    def classify(
        self, texts: Iterable[Input], *, aspects: Aspects = None, request_id: str | None = None
    ) -> list[Result]: ...
    def classify(
        self, texts: Iterable[Input], *, aspects: Aspects = None, request_id: str | None = None
    ) -> Result | list[Result]:
        """Return one result if `texts` is a string, and otherwise a list of results in the order of `texts`.

        Args:
            texts: A text, or any number of them. Without `aspects`, each can be a (text, aspect) tuple.
            aspects: For a model that takes aspects: one for all texts, or one for each. One text with a list of
                aspects gives a list, with a result for each aspect.
            request_id: Identifies the call in errors, and in Triton's logs and traces. By default one is generated.
        """
        with self._create_context("classify", request_id) as context:
            deadline = self._compute_deadline()
            limits = self._get_limits() or self._wait_for_result(self._request_limits(context, deadline))
            if (item := make_single_input(texts, aspects)) is not None:
                return cast(Result, self._wait_for_result(self._submit_text(Call(context), 0, item, limits, deadline)))
            pending: deque[Call] = deque()
            results: list[Result] = []
            try:
                for call in self._submit_batches(texts, aspects, limits, context, pending, results):
                    call.wait()
            finally:
                self._connection.cancel_calls(list(pending))
            return results

    def stream(
        self,
        texts: Iterable[Input],
        *,
        aspects: Aspects = None,
        request_id: str | None = None,
        read_in_thread: bool | None = None,
    ) -> Iterator[Result]:
        """Yield a result for each of `texts`, in order and in constant memory, as soon as it arrives.

        Args:
            texts: It may be infinite. If it raises, the results of its earlier texts are yielded first.
            aspects: As for `classify`. An iterable is read in step with `texts`.
            request_id: As for `classify`.
            read_in_thread: Whether to read `texts` on another thread, so that it delays no result while it is idle.
                By default that is done unless it has a length, or refers to a database or to thread-local state.
        """
        with self._create_context("stream", request_id) as context:
            deadline = self._compute_deadline()
            limits = self._get_limits() or self._wait_for_result(self._request_limits(context, deadline))
            with closing(self._start_reader(texts, aspects, limits, context, read_in_thread)) as reader:
                while results := reader.take_call().wait():
                    yield results[0]

    def info(self) -> ModelInfo:
        """Return the server's current heads, labels, limits and release."""
        return cast(ModelInfo, self._wait_for_result(self._request_method("ModelConfig")))

    def ready(self) -> bool:
        """Return whether a replica responds and has the model loaded."""
        try:
            return bool(self._wait_for_result(self._request_method("ModelReady")))
        except ClientError:
            return False

    def close(self) -> None:
        """Close the connections. Pending and later calls raise InvalidInputError."""
        self._connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _wait_for_result(self, call: Call) -> Any:
        try:
            return call.wait()[0]
        except BaseException:
            self._connection.cancel_calls([call])
            raise


class AsyncClient(BaseClient):
    """`Client` for asyncio, with the same arguments. It is not bound to one event loop."""

    @overload
    async def classify(  # type: ignore[overload-overlap]
        self, texts: str, *, aspects: str | None = None, request_id: str | None = None
    ) -> Result: ...
    @overload
    async def classify(
        self, texts: Iterable[Input], *, aspects: Aspects = None, request_id: str | None = None
    ) -> list[Result]: ...
    async def classify(
        self, texts: Iterable[Input], *, aspects: Aspects = None, request_id: str | None = None
    ) -> Result | list[Result]:
        """As `Client.classify`."""
        with self._create_context("classify", request_id) as context:
            deadline = self._compute_deadline()
            limits = self._get_limits() or await self._wait_for_result(self._request_limits(context, deadline))
            if (item := make_single_input(texts, aspects)) is not None:
                call = self._submit_text(Call(context), 0, item, limits, deadline)
                return cast(Result, await self._wait_for_result(call))
            pending: deque[Call] = deque()
            results: list[Result] = []
            try:
                for call in self._submit_batches(texts, aspects, limits, context, pending, results):
                    await call.wait_async()
            finally:
                self._connection.cancel_calls(list(pending))
            return results

    async def stream(
        self,
        texts: Iterable[Input] | AsyncIterable[Input],
        *,
        aspects: Aspects = None,
        request_id: str | None = None,
        read_in_thread: bool | None = None,
    ) -> AsyncIterator[Result]:
        """As `Client.stream`. An async iterable is read in another task, whatever `read_in_thread` is."""
        with self._create_context("stream", request_id) as context:
            deadline = self._compute_deadline()
            limits = self._get_limits() or await self._wait_for_result(self._request_limits(context, deadline))
            with closing(self._start_reader(texts, aspects, limits, context, read_in_thread)) as reader:
                while results := await reader.take_call().wait_async():
                    yield results[0]

    async def info(self) -> ModelInfo:
        """Return the server's current heads, labels, limits and release."""
        return cast(ModelInfo, await self._wait_for_result(self._request_method("ModelConfig")))

    async def ready(self) -> bool:
        """Return whether a replica responds and has the model loaded."""
        try:
            return bool(await self._wait_for_result(self._request_method("ModelReady")))
        except ClientError:
            return False

    async def close(self) -> None:
        """Close the connections. Pending and later calls raise InvalidInputError."""
        await asyncio.to_thread(self._connection.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _wait_for_result(self, call: Call) -> Any:
        try:
            return (await call.wait_async())[0]
        except BaseException:
            self._connection.cancel_calls([call])
            raise
