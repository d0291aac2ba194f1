"""A caller's pending result.

`concurrent.futures.Future` is not used: a KeyboardInterrupt can leave its condition locked, and the thread that
sets the result would then block forever. A `Call` shares no lock that the resolving thread must acquire.
"""

import asyncio
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any

from sentkit_client.inputs import EncodedInput
from sentkit_client.tracing import CallContext


class Call:
    """One thread resolves it, and one thread or task waits for it. Its outcome is a list of results or an error.

    Attributes:
        texts: The encoded texts or pairs, if it is an inference.
        deadline: When it expires, on the monotonic clock.
        results: The results so far, by index. They can come from several requests.
        request_id: The id of its latest request, or else the caller's.
    """

    __slots__ = ("_wake", "context", "deadline", "missing_count", "outcome", "request_id", "results", "texts")

    def __init__(self, context: CallContext, deadline: float = 0.0, texts: Sequence[EncodedInput] = ()) -> None:
        self.context, self.deadline, self.texts, self.request_id = context, deadline, texts, context.request_id
        self.missing_count = len(texts) or 1
        self.results: list[Any] = [None] * self.missing_count
        self.outcome: list[Any] | BaseException | None = None
        self._wake: Callable[[], object] | None = None

    def resolve(self, outcome: list[Any] | BaseException) -> None:
        """Set `outcome`, unless there is one, and wake the waiter."""
        if self.outcome is None:
            self.outcome = outcome
            if self._wake:
                with suppress(RuntimeError):  # the waiter's event loop is closed
                    self._wake()

    def wait(self) -> list[Any]:
        """Block until the call is resolved. Return its results, or raise its error."""
        if self.outcome is None:
            lock = threading.Lock()
            lock.acquire()
            self._wake = lock.release
            if self.outcome is None:
                lock.acquire()
        return self._get_results()

    async def wait_async(self) -> list[Any]:
        """`wait`, for asyncio."""
        if self.outcome is None:
            loop = asyncio.get_running_loop()
            future = loop.create_future()
            self._wake = partial(loop.call_soon_threadsafe, _complete_future, future, context=Context())
            if self.outcome is None:
                await future
        return self._get_results()

    def _get_results(self) -> list[Any]:
        if isinstance(self.outcome, BaseException):
            raise self.outcome
        assert self.outcome is not None
        return self.outcome


def _complete_future(future: "asyncio.Future[None]") -> None:
    if not future.done():
        future.set_result(None)
