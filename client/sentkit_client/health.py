"""Telling a stalled replica from a slow one, and readmitting it. Nothing here acts on a single replica.

A frozen process or a lost connection does not answer a liveness probe. A replica with a frozen step does, so one of
its requests is hedged, and the replica is ejected if another completes that request in a fraction of the time.
The probes are RPCs and not HTTP/2 pings, so no server's ping policy limits them.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from tritonclient.grpc import service_pb2

from sentkit_client import wire
from sentkit_client.errors import ClientError, DeadlineError
from sentkit_client.inputs import EncodedPair
from sentkit_client.replicas import DNS_RETRY_SECONDS, Replica, ReplicaPool
from sentkit_client.request import Request
from sentkit_client.settings import ClientSettings
from sentkit_client.tracing import CallContext
from sentkit_client.transport import Rpc, Transport

PROBE_INTERVAL_SECONDS = 0.5
LIVENESS_TIMEOUT_SECONDS = 1.0
MIN_STALL_SECONDS = 1.0
PROBE_REQUEST_ID = "sentkit-probe"

_MIN_INFERENCE_PROBE_TIMEOUT_SECONDS = 10.0
_MIN_HEDGE_SPEEDUP = 3
_SILENCE_WINDOW_SECONDS = 600.0


class HealthMonitor:
    """Ejects and readmits the replicas of `pool`.

    Args:
        hedge_request: Starts a second attempt of a request, at a replica.
        move_request: Cancels an attempt, and sends its request elsewhere.
    """

    def __init__(
        self,
        settings: ClientSettings,
        pool: ReplicaPool,
        transport: Transport,
        hedge_request: Callable[[Request, Replica], None],
        move_request: Callable[[Request, Rpc], None],
    ) -> None:
        self._settings, self._pool, self._transport = settings, pool, transport
        self._hedge_request, self._move_request = hedge_request, move_request
        # The longest recent wait for a healthy replica's next result, and when it was seen.
        self._max_silence, self._max_silence_time = 0.0, 0.0
        self._takes_aspects = False

    def record_success(self, replica: Replica, rpc: Rpc, request: Request) -> None:
        """Record that `replica` has completed the attempt `rpc` of `request`, which is no longer outstanding."""
        now = time.monotonic()
        if request.method != "ModelInfer":  # Triton answers these without its steps
            replica.silent_since = replica.silent_since if replica.attempts else None
            return
        self._takes_aspects = request.has_aspects
        silence = now - max(rpc.start_time, replica.silent_since or 0.0)
        is_expired = now - self._max_silence_time > _SILENCE_WINDOW_SECONDS
        if not replica.is_ejected and (silence > self._max_silence or is_expired):
            self._max_silence, self._max_silence_time = silence, now
        self._mark_healthy(replica, now)
        for other_rpc in request.attempts:
            other_replica = self._pool.replicas[other_rpc.endpoint]
            if other_replica.measure_silence(now) > max(MIN_STALL_SECONDS, _MIN_HEDGE_SPEEDUP * (now - rpc.start_time)):
                self._pool.set_ejected(other_replica, True)

    def check_replicas(self, now: float, context: CallContext) -> None:
        """Probe, hedge and move requests as needed at the time `now`. Probes have the metadata of `context`."""
        for replica in list(self._pool.replicas.values()):
            silence = replica.measure_silence(now)
            if silence > PROBE_INTERVAL_SECONDS:
                self._pool.refresh_addresses(4 * DNS_RETRY_SECONDS)
            if not (replica.is_listed or replica.attempts):
                self._cancel_probe(replica)
                self._transport.close_channel(replica.endpoint)
                del self._pool.replicas[replica.endpoint]
            elif len(self._pool.replicas) > 1:
                if replica.probe and now > replica.probe.deadline + PROBE_INTERVAL_SECONDS:
                    self._cancel_probe(replica)  # its metadata function has not returned
                is_suspect = replica.is_ejected or silence > PROBE_INTERVAL_SECONDS
                if is_suspect and not replica.probe and now >= replica.next_probe_time:
                    self._start_probe(replica, now, CallContext(variables=context.variables))
                if silence > MIN_STALL_SECONDS and self._pool.healthy_replicas:
                    self._reroute_requests(replica, now)

    def cancel_probes(self) -> None:
        """Cancel every pending probe."""
        for replica in self._pool.replicas.values():
            self._cancel_probe(replica)

    def _reroute_requests(self, replica: Replica, now: float) -> None:
        if replica.is_ejected:
            for rpc, request in list(replica.attempts.items()):
                self._move_request(request, rpc)
            return
        stall_seconds, requests = max(MIN_STALL_SECONDS, 2 * self._max_silence), replica.attempts.values()
        if replica.measure_silence(now) <= stall_seconds or any(len(request.attempts) > 1 for request in requests):
            return
        if oldest_request := next((request for request in requests if request.method == "ModelInfer"), None):
            peers = [
                peer
                for peer in self._pool.healthy_replicas
                if peer.measure_silence(now) < stall_seconds / 2
                and peer.endpoint not in oldest_request.failed_endpoints
            ]
            if peers:
                self._hedge_request(oldest_request, min(peers, key=lambda peer: len(peer.attempts)))

    def _start_probe(self, replica: Replica, now: float, context: CallContext) -> None:
        if replica.is_ejected:  # only a prediction shows that every step works
            text = EncodedPair(b"ok", b"ok") if self._takes_aspects else b"ok"
            method, message = "ModelInfer", wire.build_request(self._settings.model, [text], PROBE_REQUEST_ID)
            timeout = max(self._settings.timeout, _MIN_INFERENCE_PROBE_TIMEOUT_SECONDS)
        else:
            method, message, timeout = "ServerLive", service_pb2.ServerLiveRequest(), LIVENESS_TIMEOUT_SECONDS
        callback = partial(self._finish_probe, replica)
        replica.probe = self._transport.start_rpc(replica.endpoint, method, message, now + timeout, context, callback)

    def _finish_probe(self, replica: Replica, rpc: Rpc, outcome: Any) -> None:
        now = time.monotonic()
        replica.probe, replica.next_probe_time = None, now + PROBE_INTERVAL_SECONDS
        if rpc.method == "ModelInfer" and not isinstance(outcome, ClientError):
            self._mark_healthy(replica, now)
        # Any other error is an answer too, such as a proxy's for a method that it does not forward.
        elif rpc.method == "ServerLive" and isinstance(outcome, DeadlineError):
            self._pool.set_ejected(replica, True)

    def _mark_healthy(self, replica: Replica, now: float) -> None:
        replica.silent_since = now if replica.attempts else None
        self._cancel_probe(replica)
        self._pool.set_ejected(replica, False)

    def _cancel_probe(self, replica: Replica) -> None:
        if replica.probe:
            replica.probe.cancel()
            replica.probe = None
