"""One RPC to one address: channels, credentials, headers and errors. It runs on the client's event loop."""

import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import grpc
from tritonclient.grpc import service_pb2_grpc

from sentkit_client import wire
from sentkit_client.errors import ClientError, InvalidInputError, translate_rpc_error
from sentkit_client.event_loop import EventLoop
from sentkit_client.settings import ClientSettings
from sentkit_client.tracing import CallContext

_CHANNEL_OPTIONS = (
    # Keepalive only replaces a dead connection. A stalled replica is found sooner, by the probes in health.py.
    ("grpc.keepalive_time_ms", 20_000),  # sentkit's servers allow one ping every 10 s
    ("grpc.keepalive_timeout_ms", 20_000),
    ("grpc.http2.ping_timeout_ms", 20_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.min_reconnect_backoff_ms", 5000),  # despite its name, the timeout of one connection attempt
    ("grpc.max_reconnect_backoff_ms", 1000),
    ("grpc.use_local_subchannel_pool", 1),  # a new client does not inherit another's backoff
    ("grpc.enable_http_proxy", 0),  # otherwise the texts would go to an `https_proxy` that is meant for the web
    ("grpc.max_receive_message_length", 64 << 20),
)


class Endpoint(NamedTuple):
    """One `address`, as IP:PORT, of the caller's `url`."""

    url: str
    address: str

    def __str__(self) -> str:
        return self.url if self.url == self.address else f"{self.url} ({self.address})"


@dataclass(eq=False, slots=True)
class Rpc:
    """`callback` gets the RPC and its response or ClientError. It is never called inline, or after `cancel`."""

    endpoint: Endpoint
    method: str
    deadline: float
    callback: "Callable[[Rpc, Any], None] | None"
    start_time: float
    future: grpc.Future | None = None

    def cancel(self) -> None:
        """Cancel the RPC, unless it has finished."""
        self.callback = None
        if self.future:
            self.future.cancel()


class Transport:
    """Opens an endpoint's channel at its first RPC.

    Attributes:
        operation_count: The operations that are inside gRPC. A fork is safe only while there are none.
        rpc_count: The RPCs so far.
    """

    def __init__(self, settings: ClientSettings, pem_files: list[bytes | None] | None, loop: EventLoop) -> None:
        self._settings, self._pem_files, self._loop = settings, pem_files, loop
        self.channels: dict[Endpoint, tuple[grpc.Channel, Any]] = {}
        self.operation_count = self.rpc_count = 0

    def start_rpc(
        self,
        endpoint: Endpoint,
        method: str,
        message: Any,
        deadline: float,
        context: CallContext,
        callback: Callable[[Rpc, Any], None],
    ) -> Rpc:
        """Send `message` to `method` at `endpoint`, with the headers of `context`. Call `callback` by `deadline`."""
        rpc, metadata = Rpc(endpoint, method, deadline, callback, time.monotonic()), self._settings.metadata
        if callable(metadata):
            function = partial(context.variables.copy().run, metadata) if context.variables else metadata
            self._loop.run_in_thread(function, partial(self._send_message, rpc, message, context))
        else:
            self._send_message(rpc, message, context, metadata)
        return rpc

    def close_channel(self, endpoint: Endpoint) -> None:
        """Close the channel to `endpoint`, if there is one."""
        if endpoint in self.channels:
            self.operation_count += 1
            self.channels.pop(endpoint)[0].close()
            self.operation_count -= 1

    def _send_message(
        self, rpc: Rpc, message: Any, context: CallContext, metadata: Mapping[str, str] | Exception
    ) -> None:
        if not rpc.callback:
            return
        self.operation_count += 1
        self.rpc_count += 1
        try:
            if isinstance(metadata, Exception):
                raise metadata
            headers = (context.trace_headers or {}) | _validate_metadata(metadata)
            stub, timeout = self._get_stub(rpc.endpoint), rpc.deadline - time.monotonic()
            if rpc.method == "ModelInfer":
                wire.set_timeout(message, timeout)
            rpc.future = future = getattr(stub, rpc.method).future(message, timeout, tuple(headers.items()))
        except Exception as error:
            self._loop.post(self._finish_rpc, rpc, error)
        else:
            future.add_done_callback(partial(self._loop.post, self._finish_rpc, rpc))

    def _finish_rpc(self, rpc: Rpc, source: grpc.Future | Exception) -> None:
        self.operation_count -= 1
        # Without these references there is no cycle, which would keep each response until a full collection.
        callback, future, rpc.callback, rpc.future = rpc.callback, rpc.future, None, None
        if not callback:
            return
        outcome: Any
        if future is None:
            outcome = source if isinstance(source, ClientError) else InvalidInputError(f"The call failed: {source!r}")
            outcome.__cause__ = source.__cause__ if outcome is source else source
        elif cause := future.exception():
            model, timeout = self._settings.model, self._settings.timeout
            outcome = translate_rpc_error(cause, str(rpc.endpoint), model, timeout, rpc.method == "ModelInfer")
            outcome.__cause__ = cause
        else:
            outcome = future.result()
        callback(rpc, outcome)

    def _get_stub(self, endpoint: Endpoint) -> Any:
        if endpoint not in self.channels:
            target = f"{'ipv6' if endpoint.address.startswith('[') else 'ipv4'}:{endpoint.address}"
            # The authority is also the name that the server's certificate must have.
            options = (*_CHANNEL_OPTIONS, ("grpc.default_authority", endpoint.url))
            if tls := self._settings.tls:
                self._pem_files = self._pem_files or tls.read_files()
                channel = grpc.secure_channel(target, grpc.ssl_channel_credentials(*self._pem_files), options)
            else:
                channel = grpc.insecure_channel(target, options)
            self.channels[endpoint] = channel, service_pb2_grpc.GRPCInferenceServiceStub(channel)
        return self.channels[endpoint][1]


def _validate_metadata(metadata: Mapping[str, str]) -> dict[str, str]:
    for key, value in metadata.items():
        if not (re.fullmatch(r"[\w.-]+", key, re.ASCII) and re.fullmatch(r"[ -~]*", value)):
            # The value is omitted, because it may be a secret.
            raise InvalidInputError(f"metadata[{key!r}] must be printable ASCII, with no line break.")
    return {key.lower(): value for key, value in metadata.items()}
