from collections import deque

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit_client.window import TARGET_LATENCY_SECONDS, RequestWindow


def simulate_call(request_sizes, bytes_per_second, window):
    """Return the pending count and the latency of each request, at a server that processes them in order."""
    unsent, completion_times, outcomes, now = deque(request_sizes), deque(), [], 0.0
    while unsent or completion_times:
        while unsent and window.try_acquire(unsent[0], now):
            start_time = completion_times[-1] if completion_times else now
            completion_times.append(start_time + unsent.popleft() / bytes_per_second)
            outcomes.append((len(completion_times), completion_times[-1] - now))
        now = completion_times.popleft()
        window.release_oldest(now)
    return outcomes


@given(st.lists(st.integers(0, 32_000), max_size=50), st.floats(100, 1e7), st.integers(1, 4), st.integers(0, 8))
def test_additional_requests_complete_within_the_target_latency(request_sizes, bytes_per_second, min_count, extra):
    outcomes = simulate_call(request_sizes, bytes_per_second, RequestWindow(min_count, min_count + extra))
    assert len(outcomes) == len(request_sizes)
    for pending_count, latency in outcomes:
        assert pending_count <= min_count + extra
        assert pending_count <= min_count or latency <= TARGET_LATENCY_SECONDS + 1e-6


@pytest.mark.parametrize(("bytes_per_second", "expected"), [(4000, 3), (100_000, 6), (1e6, 9)])
def test_window_follows_the_throughput(bytes_per_second, expected):
    outcomes = simulate_call([8000] * 30, bytes_per_second, RequestWindow(3, 9))
    assert outcomes[-1][0] == expected
