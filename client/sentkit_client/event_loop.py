"""The thread that owns a client's state.

Python raises KeyboardInterrupt only in the main thread. A caller changes shared state only by one atomic `post`,
so an interrupt cannot leave a slot, a lock or a gRPC channel half updated.
"""

import _thread
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

TICK_SECONDS = 0.02
_MAX_EVENTS_PER_STEP = 256


class EventLoop:
    """Runs posted functions in order, on a thread that starts with the first one.

    Args:
        run_step: Called after each group of events, and every TICK_SECONDS for as long as it returns True.
        handle_error: Called with any exception of an event or a step.
    """

    def __init__(self, run_step: Callable[[], bool], handle_error: Callable[[Exception], None]) -> None:
        self._run_step, self._handle_error = run_step, handle_error
        self._events: SimpleQueue[tuple[Callable[..., object], tuple[Any, ...]]] = SimpleQueue()
        self._owner_lock = threading.Lock()
        self.is_started = self._is_stopping = self.is_stopped = False

    def post(self, function: Callable[..., object], *arguments: Any) -> None:
        """Run `function(*arguments)` on the loop's thread. Any thread, signal handler or finalizer may call this."""
        self._events.put((function, arguments))
        if not self.is_started:
            _thread.start_new_thread(self._run, ())  # unlike `Thread.start`, it cannot be interrupted midway
            self.is_started = True

    def run_in_thread(self, function: Callable[[], Any], callback: Callable[[Any], None]) -> None:
        """Run `function`, which may block, on a new thread. Post `callback` with its result or its exception."""

        def run_function() -> None:
            try:
                outcome = function()
            except Exception as error:
                outcome = error
            self.post(callback, outcome)

        _thread.start_new_thread(run_function, ())

    def stop(self) -> None:
        """End the thread after the current events. Only the loop's thread may call this."""
        self._is_stopping = True

    def _run(self) -> None:
        if not self._owner_lock.acquire(blocking=False):  # concurrent first posts each start a thread
            return
        self.is_started, has_work = True, False
        while not self._is_stopping:
            try:
                self._run_events(TICK_SECONDS if has_work else None)
                has_work = self._run_step()
            except Exception as error:
                self._handle_error(error)
                has_work = True
        self.is_stopped = True

    def _run_events(self, timeout: float | None) -> None:
        try:
            function, arguments = self._events.get(timeout=timeout)
        except Empty:
            return
        function(*arguments)
        for _ in range(min(self._events.qsize(), _MAX_EVENTS_PER_STEP)):
            function, arguments = self._events.get()
            function(*arguments)


def wait_until(condition: Callable[[], object], timeout: float) -> None:
    """Poll `condition` until it is true, for at most `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.0005)
