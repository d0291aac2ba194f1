"""Admission control: the requests between the preprocess step and the end of the engine step.

A queue policy would do this in Triton, but with one, its batcher can miss a wake-up and sleep for 500 ms. Instead, the
steps share a table in a memory-mapped file. The preprocess step takes a slot for each request or rejects it, and the
engine step frees the slot and publishes its throughput. A slot expires with the caller's timeout or the queue
timeout. Some requests never reach the engine step: cancelled ones, those for no output of it, and those sent to the
preprocess step directly. Triton's queue is FIFO, so the engine step frees their slots once it has passed them.

Times are in microseconds of the system's monotonic clock, which all the steps share.
"""

import fcntl
import math
import mmap
import os
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from pathlib import Path

CLOCK_PERIOD_US = 2**31
"""A request carries its arrival time as an int32, modulo this."""

_MIN_TIMEOUT_SECONDS, _MAX_TIMEOUT_SECONDS = 3.0, 30.0  # half of the client's and the probe's timeout
_MIN_BACKLOG_TOKENS = 30_000  # the requests in flight of one call with long texts
_BACKLOG_FRACTION = 0.75  # of the queue timeout. The rest is a margin for the throughput's estimate.
_INITIAL_TOKENS_PER_SECOND = 10_000.0
_MAX_ENGINE_INSTANCES = 1024
_THROUGHPUT_SAMPLE_COUNT = 5
# The header has how many of the first throughputs and slots can be in use, and the earliest pending arrival.
_INSTANCE_COUNT, _SLOT_COUNT, _MIN_ARRIVAL, _HEADER_SIZE = range(4)


def get_time_us() -> int:
    """Return the time of the monotonic clock."""
    return time.monotonic_ns() // 1000


class ThroughputEstimate:
    """The median throughput of the last few batches, which one pause or one cached batch does not change."""

    def __init__(self) -> None:
        self.tokens_per_second = _INITIAL_TOKENS_PER_SECOND
        self._samples: deque[float] = deque(maxlen=_THROUGHPUT_SAMPLE_COUNT)

    def add_batch(self, token_count: int, seconds: float) -> None:
        """Update the estimate with a batch of `token_count` tokens that took `seconds`."""
        self._samples.append(token_count / seconds)
        self.tokens_per_second = sorted(self._samples)[len(self._samples) // 2]


class AdmissionTable:
    """The table in the file `path`, which is created if it is missing, and removed when its last user closes it.

    Args:
        path: A file on a memory file system.
        max_queue: The number of slots.
        max_wait: The queue timeout in seconds. By default, it follows the engine's throughput.
    """

    def __init__(self, path: Path, max_queue: int, max_wait: float | None = None) -> None:
        self._path, self._max_wait = path, max_wait
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        fcntl.lockf(self._descriptor, fcntl.LOCK_SH)  # marks a user. It is independent of `flock`, which guards slots.
        byte_count = 8 * (_HEADER_SIZE + _MAX_ENGINE_INSTANCES + 3 * max_queue)
        os.posix_fallocate(self._descriptor, 0, byte_count)
        # Few entries are in use when latency matters, and then Python is faster than numpy.
        values = memoryview(mmap.mmap(self._descriptor, byte_count)).cast("q")
        sizes = (_HEADER_SIZE, _MAX_ENGINE_INSTANCES, max_queue, max_queue, max_queue)
        self._header, self._throughputs, self._arrivals, self._expiries, self._token_counts = (
            values[start:end] for start, end in pairwise(accumulate(sizes, initial=0))
        )

    def close(self) -> None:
        """Stop using the table."""
        with suppress(OSError):  # another process still uses it
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._path.unlink()
        os.close(self._descriptor)

    def set_throughput(self, instance_index: int, tokens_per_second: float) -> None:
        """Publish the throughput of the engine instance `instance_index`."""
        index = instance_index % _MAX_ENGINE_INSTANCES
        self._throughputs[index] = math.ceil(tokens_per_second)
        if index >= self._header[_INSTANCE_COUNT]:  # a lost update is repeated after the next batch
            self._header[_INSTANCE_COUNT] = index + 1

    def compute_limits(self) -> tuple[float, float]:
        """Return the queue timeout in seconds, and the pending tokens beyond which requests are rejected."""
        throughput = sum(self._throughputs[: self._header[_INSTANCE_COUNT]]) or _INITIAL_TOKENS_PER_SECOND
        seconds = _MIN_BACKLOG_TOKENS / throughput / _BACKLOG_FRACTION
        timeout = self._max_wait or min(_MAX_TIMEOUT_SECONDS, max(_MIN_TIMEOUT_SECONDS, seconds))
        return timeout, _BACKLOG_FRACTION * timeout * throughput

    def is_full(self, now_us: int) -> bool:
        """Return whether a request that arrives at `now_us` would be rejected."""
        pending = self._find_pending_requests(now_us)
        return len(pending) == len(self._arrivals) or sum(pending.values()) >= self.compute_limits()[1]

    def acquire_slots(self, token_counts: Sequence[int], timeouts: Sequence[int], now_us: int) -> list[int]:
        """Admit the first requests, of `token_counts` tokens each, that the engine can reach in time.

        `timeouts` has each caller's timeout, or 0 for none.

        Returns:
            The slot of each admitted request. The remaining requests are to be rejected.
        """
        timeout_seconds, max_tokens = self.compute_limits()
        queue_timeout, slots = round(1e6 * timeout_seconds), []
        fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        try:
            pending = self._find_pending_requests(now_us)
            pending_tokens = sum(pending.values())
            free_slots = (slot for slot in range(len(self._arrivals)) if slot not in pending)
            for token_count, timeout, slot in zip(token_counts, timeouts, free_slots, strict=False):
                if pending_tokens >= max_tokens:
                    break
                self._arrivals[slot], self._token_counts[slot] = now_us, token_count
                self._expiries[slot] = now_us + min(timeout or queue_timeout, queue_timeout)
                pending_tokens += token_count
                slots.append(slot)
            self._header[_SLOT_COUNT] = 1 + max([-1, *pending, *slots])
        finally:
            fcntl.flock(self._descriptor, fcntl.LOCK_UN)
        return slots

    def release_slot(self, slot: int, arrival_us: int) -> None:
        """Free `slot`, unless it has expired and holds a request that did not arrive at `arrival_us`."""
        if 0 <= slot < len(self._arrivals) and (self._arrivals[slot] - arrival_us) % CLOCK_PERIOD_US == 0:
            self._expiries[slot] = 0

    def release_slots_before(self, arrival_us: int) -> None:
        """Free the slots of all requests that arrived before `arrival_us`."""
        self._header[_MIN_ARRIVAL] = max(self._header[_MIN_ARRIVAL], arrival_us)

    def _find_pending_requests(self, now_us: int) -> dict[int, int]:
        """Return the token count of each slot that is in use at `now_us`."""
        expiries, min_arrival = self._expiries[: self._header[_SLOT_COUNT]], self._header[_MIN_ARRIVAL]
        return {
            slot: self._token_counts[slot]
            for slot, expiry in enumerate(expiries)
            if expiry >= now_us and self._arrivals[slot] >= min_arrival
        }
