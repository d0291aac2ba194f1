"""The callers' side of a dispatcher: submitting to it, closing it, and replacing it in a forked child."""

import os
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

from sentkit_client.call import Call
from sentkit_client.dispatcher import CLOSED_MESSAGE, Dispatcher
from sentkit_client.errors import InvalidInputError
from sentkit_client.event_loop import wait_until
from sentkit_client.settings import ClientSettings
from sentkit_client.tracing import CallContext

_CLOSE_TIMEOUT_SECONDS, _FORK_TIMEOUT_SECONDS = 5.0, 1.0

_connections: "WeakSet[Connection]" = WeakSet()
_inherited_dispatchers: list[Dispatcher] = []  # kept alive, so that a child never runs their channels' destructors
_fork_errors: list[str] = []


class Connection:
    """Starts no thread and opens no channel before the first call. Any thread may use it."""

    def __init__(self, settings: ClientSettings, pem_files: list[bytes | None] | None) -> None:
        self._settings, self._pem_files, self._is_closed = settings, pem_files, False
        self._idle_rpc_count: int | None = None
        self.dispatcher = Dispatcher(settings, pem_files)
        _connections.add(self)

    def __del__(self) -> None:
        if hasattr(self, "dispatcher"):  # the constructor can be interrupted
            self.close(wait=False)

    def submit_call(self, method: Callable[..., None], call: Call, *arguments: Any) -> Call:
        """Pass `call` and `arguments` to `method` of the dispatcher, and return `call`."""
        self.check_usable()
        self.dispatcher.loop.post(method, self.dispatcher, call, *arguments)
        self.check_usable()  # after a concurrent `close`, nothing would resolve the call
        return call

    def cancel_calls(self, calls: list[Call]) -> None:
        """Cancel those of `calls` that are unresolved."""
        if (pending_calls := [call for call in calls if call.outcome is None]) and self.dispatcher.loop.is_started:
            self.dispatcher.loop.post(self.dispatcher.cancel_calls, pending_calls)

    def check_usable(self) -> None:
        """Raise InvalidInputError if the connection is closed, or if gRPC is unsafe in this process."""
        if _fork_errors:
            raise InvalidInputError(
                f"This process was forked while {_fork_errors[0]}, so gRPC could hang or crash here. "
                'Start workers with multiprocessing.get_context("spawn"), or fork before the first call.'
            )
        if self._is_closed:
            raise InvalidInputError(CLOSED_MESSAGE)

    def close(self, wait: bool = True) -> None:
        """Fail the pending calls, and close the channels. With `wait`, return when they are closed."""
        self._is_closed, loop = True, self.dispatcher.loop
        if loop.is_started and not loop.is_stopped:
            loop.post(self.dispatcher.close)
            if wait:
                wait_until(lambda: loop.is_stopped, _CLOSE_TIMEOUT_SECONDS)

    def prepare_fork(self) -> None:
        """If no call is pending, end the probes and other background work, so that the child can use gRPC."""
        dispatcher, loop = self.dispatcher, self.dispatcher.loop
        if not loop.is_started or loop.is_stopped:
            return
        loop.post(dispatcher.cancel_background_rpcs, acknowledgement := Call(CallContext()))

        def is_settled() -> bool:
            is_idle = not (dispatcher.transport.operation_count or dispatcher.pool.pending_urls)
            return loop.is_stopped or (acknowledgement.outcome is not None and (is_idle or bool(dispatcher.calls)))

        wait_until(is_settled, _FORK_TIMEOUT_SECONDS)
        # gRPC skips its fork handlers while a thread is inside it, so a call that ends just before the fork counts too.
        self._idle_rpc_count = None if _is_busy(dispatcher) else dispatcher.transport.rpc_count

    def reset_after_fork(self) -> None:
        """In a child, connect again at the next call or, if gRPC could hang or crash, reject every client's calls."""
        dispatcher = self.dispatcher
        if dispatcher.loop.is_started and not dispatcher.loop.is_stopped:
            if _is_busy(dispatcher) or dispatcher.transport.rpc_count != self._idle_rpc_count:
                _fork_errors.append("a client had a call in progress")
            if os.environ.get("GRPC_ENABLE_FORK_SUPPORT", "1").lower() in ("0", "false"):
                _fork_errors.append("a client was connected and GRPC_ENABLE_FORK_SUPPORT was off")
        _inherited_dispatchers.append(dispatcher)
        self.dispatcher = Dispatcher(self._settings, self._pem_files)


def _is_busy(dispatcher: Dispatcher) -> bool:
    return bool(dispatcher.calls or dispatcher.transport.operation_count)


def _prepare_fork() -> None:
    for connection in list(_connections):
        connection.prepare_fork()


def _reset_after_fork() -> None:
    for connection in list(_connections):
        connection.reset_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_prepare_fork, after_in_child=_reset_after_fork)
