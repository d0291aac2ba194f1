"""A gRPC proxy for what perf_analyzer lacks: it has no server name option, and takes a header only as an argument."""

import itertools
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import grpc

from sentkit.triton.access import ServerAccess

_MAX_PENDING_CALLS = 10_000  # above the highest concurrency; threads start on demand
_MAX_DIRECTORY_BYTES = 64  # a socket's path has at most 107
_MESSAGE_OPTIONS = [("grpc.max_receive_message_length", -1)]


def needs_proxy(access: ServerAccess) -> bool:
    """Return whether perf_analyzer cannot call the server of `access` itself, or only by exposing the token."""
    return bool(access.metadata or (access.tls and access.tls.server_name))


class _ForwardingHandler(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, access: ServerAccess, channels: list[grpc.Channel]) -> None:
        self._metadata, self._channels = tuple(access.metadata.items()), itertools.cycle(channels)

    def service(self, handler_call_details: Any) -> grpc.RpcMethodHandler:
        return grpc.unary_unary_rpc_method_handler(partial(self._forward_call, handler_call_details.method))

    def _forward_call(self, method: str, request: bytes, context: grpc.ServicerContext) -> Any:
        try:
            return next(self._channels).unary_unary(method)(request, metadata=self._metadata)
        except grpc.RpcError as error:
            context.abort(error.code(), error.details())


@contextmanager
def run_proxy(access: ServerAccess, connection_count: int) -> Iterator[str]:
    """Yield the address of a socket that only this user can open, and forward its calls with `access`."""
    with ExitStack() as stack:
        parent = None if len(tempfile.gettempdirb()) <= _MAX_DIRECTORY_BYTES else "/tmp"
        address = f"unix:{stack.enter_context(tempfile.TemporaryDirectory(dir=parent))}/proxy"
        executor = stack.enter_context(ThreadPoolExecutor(_MAX_PENDING_CALLS))
        options, credentials = [*access.list_channel_options(), *_MESSAGE_OPTIONS], access.create_credentials()
        channels = [
            stack.enter_context(
                grpc.secure_channel(access.url, credentials, options)
                if credentials
                else grpc.insecure_channel(access.url, options)
            )
            for _ in range(connection_count)
        ]
        server = grpc.server(executor, [_ForwardingHandler(access, channels)], options=_MESSAGE_OPTIONS)
        server.add_insecure_port(address)
        server.start()
        stack.callback(lambda: server.stop(0).wait())
        yield address
