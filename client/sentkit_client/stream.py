"""The readers of a stream's source. Each submits texts ahead of the consumer, up to a fixed count."""

import _thread
import asyncio
import sys
import time
from collections import deque
from collections.abc import AsyncIterable, Callable, Iterator
from contextvars import copy_context
from queue import SimpleQueue

from sentkit_client.call import Call
from sentkit_client.connection import Connection
from sentkit_client.errors import InvalidInputError
from sentkit_client.event_loop import wait_until
from sentkit_client.inputs import Input
from sentkit_client.tracing import CallContext

SubmitText = Callable[[Call, int, Input], object]
"""Takes an unsent call, and the index and the text to send with it."""

_SLOW_READ_SECONDS = 0.05
_STOP_TIMEOUT_SECONDS = 0.05


class StreamReader:
    """Holds a call for each text that was read, and one for the next text, so the consumer waits only for calls.

    The call after the last text has no results, or has the source's error.
    """

    def __init__(self, connection: Connection, context: CallContext, submit_text: SubmitText, capacity: int) -> None:
        self._connection, self._dispatcher, self._context = connection, connection.dispatcher, context
        self._submit_text, self._capacity = submit_text, capacity
        self._next_call, self._is_finished = Call(context), False
        self._calls = deque([self._next_call])
        self._current_call = self._next_call

    def take_call(self) -> Call:
        """Return the call for the next result."""
        if self._connection.dispatcher is not self._dispatcher:
            raise InvalidInputError("This stream was started before this process was forked. Start a new one.")
        self._request_texts()
        self._current_call = self._calls.popleft()
        return self._current_call

    def close(self) -> None:
        """Stop reading, and cancel the pending calls."""
        self._is_finished = True
        self._connection.cancel_calls([call for call in (self._current_call, *self._calls.copy()) if call.texts])

    def _request_texts(self) -> None:
        raise NotImplementedError

    def _add_text(self, index: int, text: Input) -> None:
        call, next_call = self._next_call, Call(self._context)
        self._calls.append(next_call)  # first, because the consumer takes it as soon as `call` is resolved
        self._submit_text(call, index, text)
        self._next_call = next_call

    def _finish(self, error: BaseException | None = None) -> None:
        self._is_finished = True
        self._next_call.resolve([] if error is None else error)


class InlineReader(StreamReader):
    """Reads on the consumer's thread, which cannot yield a result during a read."""

    def start(self, texts: Iterator[tuple[int, Input]]) -> None:
        """Read from `texts`, which has the index of each text."""
        self._texts, self._is_source_slow = texts, False

    def _request_texts(self) -> None:
        while not self._is_finished and self._calls[0].outcome is None:
            # After a slow read, the pending results are yielded before the next one.
            if len(self._calls) > (1 if self._is_source_slow else self._capacity):
                return
            try:
                start_time = time.monotonic()
                index, text = next(self._texts)
                self._is_source_slow = time.monotonic() - start_time > _SLOW_READ_SECONDS
                self._add_text(index, text)
            except StopIteration:
                self._finish()
            except Exception as error:
                self._finish(error)


class ThreadReader(StreamReader):
    """Reads on a thread of its own, with the consumer's context variables."""

    def start(self, texts: Iterator[tuple[int, Input]]) -> None:
        """Read from `texts`, which has the index of each text."""
        self._permits: SimpleQueue[None] = SimpleQueue()
        self._has_exited = False
        for _ in range(self._capacity - 1):
            self._permits.put(None)
        # Keeps `sys.stdin` alive: Python aborts at exit if it finalizes it while this thread reads its buffer.
        self._stdin = sys.stdin
        _thread.start_new_thread(copy_context().run, (self._read_texts, texts))

    def close(self) -> None:
        """Also wait briefly for a read in progress, so that the caller can go on using a source that is not idle."""
        super().close()
        self._permits.put(None)
        wait_until(lambda: self._has_exited, _STOP_TIMEOUT_SECONDS)

    def _request_texts(self) -> None:
        self._permits.put(None)

    def _read_texts(self, texts: Iterator[tuple[int, Input]]) -> None:
        error = None
        try:
            self._permits.get()
            while not self._is_finished and (item := next(texts, None)) and not self._is_finished:
                self._add_text(*item)
                self._permits.get()
        except BaseException as source_error:
            error = source_error
        self._has_exited = True
        self._finish(error)


class TaskReader(StreamReader):
    """Reads an async iterable in a task of its own."""

    def start(self, texts: AsyncIterable[Input]) -> None:
        """Read from `texts`."""
        self._permits = asyncio.Semaphore(self._capacity - 2)
        self._task = asyncio.create_task(self._read_texts(texts))

    def close(self) -> None:
        """Also cancel a read in progress."""
        super().close()
        self._task.cancel()

    def _request_texts(self) -> None:
        self._permits.release()

    async def _read_texts(self, texts: AsyncIterable[Input]) -> None:
        index = 0
        try:
            async for text in texts:
                self._add_text(index, text)
                index += 1
                await self._permits.acquire()
        except (Exception, asyncio.CancelledError) as error:
            self._finish(error)
        else:
            self._finish()
