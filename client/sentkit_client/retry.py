"""Which failures are retried, and when."""

import random

from sentkit_client.errors import (
    ClientError,
    ModelNotFoundError,
    OverloadedError,
    UnavailableError,
    is_connection_timeout,
    is_instance_failure,
)
from sentkit_client.request import Request

RESTART_TIMEOUT_SECONDS = 10.0
_INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS = 0.1, 2.0


def is_replica_failure(error: ClientError) -> bool:
    """Return whether another replica could succeed where one failed with `error`."""
    return isinstance(error, UnavailableError | ModelNotFoundError) or is_instance_failure(error)


class RetryPolicy:
    """Allows `retries` more rounds over the replicas, and more while a server that has worked restarts or pauses."""

    def __init__(self, retries: float) -> None:
        self._retries, self._has_succeeded = retries, False
        self._outage_start_time: float | None = None

    def record_success(self) -> None:
        """Record that a request has succeeded, which ends an outage."""
        self._has_succeeded, self._outage_start_time = True, None

    def compute_retry_time(self, request: Request, error: ClientError, now: float) -> float | None:
        """Return when to retry `request`, whose round has ended with `error` at the time `now`, or else None."""
        if isinstance(error, ModelNotFoundError) or not self._retries:
            return None
        may_retry = request.round_count <= self._retries
        is_outage = isinstance(error, UnavailableError) and not isinstance(error, OverloadedError)
        if is_outage and self._has_succeeded and request.method != "ModelReady":
            if self._outage_start_time is None or is_connection_timeout(error):
                self._outage_start_time = now
            may_retry = may_retry or now - self._outage_start_time < RESTART_TIMEOUT_SECONDS
        backoff = min(_MAX_BACKOFF_SECONDS, _INITIAL_BACKOFF_SECONDS * 2.0 ** min(request.round_count - 1, 10))
        retry_time = now + random.uniform(0.5, 1) * backoff
        return retry_time if may_retry and retry_time < request.deadline else None
