"""How many requests of one list are in flight."""

from collections import deque

# The queueing that the additional requests may cause. It is far below the server's queue timeout.
TARGET_LATENCY_SECONDS = 0.5


class RequestWindow:
    """Admits `min_count` requests, and up to `max_count` if the server can complete them within the target latency.

    A fast engine merges the additional requests into larger batches. A slow or shared one would only queue them.
    Both counts can change between requests. Times are in seconds, on one monotonic clock.
    """

    def __init__(self, min_count: int, max_count: int) -> None:
        self.min_count, self.max_count = min_count, max_count
        self._pending_bytes, self._max_pending_bytes = 0, 0.0
        # For each pending request: its size, the bytes that were pending with it, and when it was sent.
        self._requests: deque[tuple[int, int, float]] = deque()

    def try_acquire(self, byte_count: int, now: float) -> bool:
        """Return whether a request of `byte_count` bytes may be sent at the time `now`. If so, count it as pending."""
        pending_count, pending_bytes = len(self._requests), self._pending_bytes + byte_count
        if pending_count >= (self.max_count if pending_bytes <= self._max_pending_bytes else self.min_count):
            return False
        self._pending_bytes = pending_bytes
        self._requests.append((byte_count, pending_bytes, now))
        return True

    def release_oldest(self, now: float) -> None:
        """Count the oldest request as completed at the time `now`, and update the estimate of the throughput."""
        byte_count, completed_bytes, send_time = self._requests.popleft()
        self._pending_bytes -= byte_count
        self._max_pending_bytes = completed_bytes * TARGET_LATENCY_SECONDS / max(now - send_time, 1e-3)
