"""Calls, from their submission to their outcome: batches, attempts, retries and deadlines."""

import itertools
import math
import os
import time
from dataclasses import replace
from typing import Any

from sentkit_client.batcher import MAX_QUEUE_SIZE, RequestBatcher
from sentkit_client.call import Call
from sentkit_client.errors import (
    ClientError,
    InvalidInputError,
    OverloadedError,
    copy_error,
    is_caused_by_other_request,
    make_deadline_error,
    parse_max_batch_size,
)
from sentkit_client.event_loop import TICK_SECONDS, EventLoop
from sentkit_client.health import HealthMonitor
from sentkit_client.replicas import DNS_REFRESH_SECONDS, DNS_RETRY_SECONDS, Replica, ReplicaPool
from sentkit_client.request import Request
from sentkit_client.results import MIN_IN_FLIGHT, ModelInfo
from sentkit_client.retry import RetryPolicy, is_replica_failure
from sentkit_client.settings import ClientSettings
from sentkit_client.tracing import CallContext
from sentkit_client.transport import Rpc, Transport

LIMITS_REFRESH_SECONDS = 30.0
CLOSED_MESSAGE = "This client is closed."


class Dispatcher:
    """A client's state in one process. Other threads may read its attributes, and must post its methods to `loop`.

    Attributes:
        calls: The unresolved calls.
        limits: The server's latest description, with the smallest batch size that a replica has enforced since.
    """

    def __init__(self, settings: ClientSettings, pem_files: list[bytes | None] | None) -> None:
        self._settings, self.loop = settings, EventLoop(self._run_step, self._handle_internal_error)
        self.transport = Transport(settings, pem_files, self.loop)
        self.pool = ReplicaPool(settings.urls, self.loop, self._send_due_requests)
        self._health = HealthMonitor(settings, self.pool, self.transport, self._start_attempt, self._move_request)
        self._retry_policy, self._batcher = RetryPolicy(settings.retries), RequestBatcher()
        self.calls: set[Call] = set()
        self._requests: dict[Request, None] = {}
        self.limits: ModelInfo | None = None
        self._limits_request: Request | None = None
        self._limits_time, self._next_tick_time, self._next_deadline = 0.0, 0.0, math.inf
        self._used_slot_count = 0
        self._id_prefix, self._id_counter = os.urandom(6).hex(), itertools.count(1)

    @property
    def slot_count(self) -> int:
        """How many requests of single texts may be pending."""
        return self._settings.in_flight or MIN_IN_FLIGHT * self.pool.active_count

    def submit_text(self, call: Call) -> None:
        """Send the one text of `call` at once if a slot is free, and otherwise in a batch. `limits` must be known."""
        if self._batcher.try_append(call):
            self._add_call(call)
        else:
            error = OverloadedError(f"This client's queue is full ({MAX_QUEUE_SIZE} texts). Send fewer at once.")
            self._fail_call(call, error)

    def submit_request(self, call: Call, method: str = "ModelInfer") -> None:
        """Send `call` to `method`, as a request of its own."""
        self._add_call(call)
        items = [(call, index) for index in range(call.missing_count)]
        self._start_request(Request(method, items, call.deadline, call.context))

    def submit_limits_request(self, call: Call) -> None:
        """Resolve `call` with `limits`. Concurrent first calls share one request."""
        if self.limits:
            call.resolve([self.limits])
            return
        self._add_call(call)
        if self._limits_request in self._requests:
            self._limits_request.items.append((call, 0))
        else:
            self._request_limits(call)

    def cancel_calls(self, calls: list[Call]) -> None:
        """Forget `calls`, for which nobody waits. The next tick cancels the requests that no other call needs."""
        for call in calls:
            self._fail_call(call, ClientError("The call was cancelled."))

    def cancel_background_rpcs(self, acknowledgement: Call) -> None:
        """Cancel every RPC if no call is pending, and then resolve `acknowledgement`."""
        if not self.calls:
            self._fail_all_calls(ClientError("The call was cancelled."))
        acknowledgement.resolve([])

    def close(self) -> None:
        """Fail the pending calls, close the channels and stop the loop."""
        self.loop.stop()
        self._fail_all_calls(InvalidInputError(CLOSED_MESSAGE))
        for endpoint in list(self.transport.channels):
            self.transport.close_channel(endpoint)

    def _run_step(self) -> bool:
        while self._batcher.queue and self._used_slot_count < self.slot_count:
            assert self.limits
            if calls := self._batcher.take_batch(self.limits.max_batch_size):
                # The latest deadline, because each call also expires on its own.
                items, deadline = [(call, 0) for call in calls], max([call.deadline for call in calls])
                self._start_request(Request("ModelInfer", items, deadline, calls[0].context, is_merged=True))
        if (self._requests or self.calls) and (now := time.monotonic()) >= self._next_tick_time:
            self._next_tick_time = now + TICK_SECONDS / 2
            self._run_tick(now)
        return bool(self._requests or self.calls)

    def _run_tick(self, now: float) -> None:
        if now >= self._next_deadline:
            error = make_deadline_error(",".join(self._settings.urls), self._settings.timeout)
            for call in [call for call in self.calls if call.deadline <= now]:
                self._fail_call(call, error)
            self._next_deadline = min((call.deadline for call in self.calls), default=math.inf)
        for request in [request for request in self._requests if request.is_abandoned or request.deadline <= now]:
            self._remove_request(request)
        self._send_due_requests()
        if self.calls:  # an idle client sends nothing
            context = next(iter(self.calls)).context
            self._health.check_replicas(now, context)
            if self.limits and now - self._limits_time > LIMITS_REFRESH_SECONDS:
                self._request_limits(Call(CallContext(variables=context.variables), now + self._settings.timeout))

    def _add_call(self, call: Call) -> None:
        self.calls.add(call)
        self._next_deadline = min(self._next_deadline, call.deadline)

    def _request_limits(self, call: Call) -> None:
        self._limits_time = time.monotonic()
        self._limits_request = Request("ModelConfig", [(call, 0)], call.deadline, call.context)
        self._start_request(self._limits_request)

    def _start_request(self, request: Request) -> None:
        if request.method == "ModelInfer":
            request.assign_id(f"{self._id_prefix}-{next(self._id_counter)}")
        self._requests[request] = None
        self._used_slot_count += request.is_merged
        self.pool.refresh_addresses(DNS_REFRESH_SECONDS)
        self._send_request(request)

    def _send_due_requests(self) -> None:
        now = time.monotonic()
        for request in [request for request in self._requests if not request.attempts and request.retry_time <= now]:
            self._send_request(request)

    def _send_request(self, request: Request) -> None:
        if replica := self.pool.select_replica(request, ()):
            self._start_attempt(request, replica)
        elif self.pool.lookup_error:  # otherwise it is sent after the first lookup
            self._end_round(request, self.pool.lookup_error)

    def _start_attempt(self, request: Request, replica: Replica) -> None:
        message = request.build_message(self._settings.model)
        rpc = self.transport.start_rpc(
            replica.endpoint, request.method, message, request.deadline, request.context, self._finish_attempt
        )
        request.attempts.append(rpc)
        replica.attempts[rpc] = request
        if replica.silent_since is None:
            replica.silent_since = rpc.start_time

    def _remove_attempt(self, request: Request, rpc: Rpc) -> None:
        rpc.cancel()
        request.attempts.remove(rpc)
        del self.pool.replicas[rpc.endpoint].attempts[rpc]

    def _move_request(self, request: Request, rpc: Rpc) -> None:
        self._remove_attempt(request, rpc)
        if not request.attempts:
            self._send_request(request)

    def _finish_attempt(self, rpc: Rpc, response: Any) -> None:
        replica = self.pool.replicas[rpc.endpoint]
        request = replica.attempts[rpc]
        self._remove_attempt(request, rpc)
        outcome = response if isinstance(response, ClientError) else request.parse_response(response, self._settings)
        if isinstance(outcome, ClientError):
            self._handle_failure(request, replica, outcome)
            return
        self._health.record_success(replica, rpc, request)
        self._retry_policy.record_success()
        self._remove_request(request)
        if request.method == "ModelConfig":
            self.limits, self._limits_time = outcome[0], time.monotonic()
        for (call, index), result in zip(request.items, outcome, strict=True):
            call.results[index] = result
            call.missing_count -= 1
            if not call.missing_count:
                self.calls.discard(call)
                call.resolve(call.results)

    def _handle_failure(self, request: Request, replica: Replica, error: ClientError) -> None:
        if (max_batch_size := parse_max_batch_size(error)) and max_batch_size < len(request.items):
            self._split_request(request, max_batch_size)
        elif is_caused_by_other_request(error):  # it does not count as a retry, and only the deadline limits it
            self._start_attempt(request, replica)
        elif not is_replica_failure(error):
            self._fail_request(request, error)
        else:
            if not isinstance(error, OverloadedError):
                self.pool.set_ejected(replica, True)
                self.pool.refresh_addresses(DNS_RETRY_SECONDS)
            request.failed_endpoints.add(replica.endpoint)
            if request.attempts:  # it is hedged, and the other attempt can still succeed
                return
            if other_replica := self.pool.select_replica(request, request.failed_endpoints):
                self._start_attempt(request, other_replica)
            else:
                self._end_round(request, error)

    def _end_round(self, request: Request, error: ClientError) -> None:
        request.failed_endpoints.clear()
        if self.pool.unresolved_urls:  # the round goes on, with the addresses that are still to come
            return
        request.round_count += 1
        if not self.pool.replicas:
            self.pool.refresh_addresses(DNS_RETRY_SECONDS)
        if (retry_time := self._retry_policy.compute_retry_time(request, error, time.monotonic())) is None:
            self._fail_request(request, error)
        else:
            request.retry_time = retry_time

    def _split_request(self, request: Request, max_batch_size: int) -> None:
        assert self.limits
        self.limits = replace(self.limits, max_batch_size=min(max_batch_size, self.limits.max_batch_size))
        self._limits_time = time.monotonic()
        self._remove_request(request)
        for start in range(0, len(request.items), max_batch_size):
            items = request.items[start : start + max_batch_size]
            self._start_request(Request(request.method, items, request.deadline, request.context, request.is_merged))

    def _remove_request(self, request: Request) -> None:
        del self._requests[request]
        self._used_slot_count -= request.is_merged
        for rpc in request.attempts[:]:
            self._remove_attempt(request, rpc)

    def _fail_request(self, request: Request, error: ClientError) -> None:
        self._remove_request(request)
        for call, _ in request.items:
            self._fail_call(call, error)

    def _fail_call(self, call: Call, error: ClientError) -> None:
        self.calls.discard(call)
        if call.outcome is None:
            call.resolve(copy_error(error, call.request_id))

    def _fail_all_calls(self, error: ClientError) -> None:
        for call in list(self.calls):
            self._fail_call(call, error)
        for request in list(self._requests):
            self._remove_request(request)
        self._batcher.queue.clear()
        self._health.cancel_probes()

    def _handle_internal_error(self, cause: Exception) -> None:
        error = ClientError(f"The client failed: {cause!r}")
        error.__cause__ = cause
        self._fail_all_calls(error)
