"""The throughput and latency of a runner, without the tokenizer and the server."""

import time
from collections.abc import Callable
from itertools import cycle
from statistics import median

from sentkit.runtime.packing import PackedBatch
from sentkit.runtime.runner import Runner

_THROUGHPUT_TEXT_COUNT, _LATENCY_TEXT_COUNT = 128, 16
# A fast runner stops at this multiple of the minimum number of runs, before the minimum duration.
_MAX_RUN_FACTOR = 25


def _measure_median_seconds(function: Callable[[], object], min_runs: int, min_seconds: float) -> float:
    durations: list[float] = []
    max_runs = _MAX_RUN_FACTOR * min_runs
    while len(durations) < min_runs or (sum(durations) < min_seconds and len(durations) < max_runs):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return median(durations)


def measure_speed(runner: Runner, tokens: PackedBatch) -> tuple[float, float]:
    """Return a warm `runner`'s texts per second on a sample of `tokens`, and its median milliseconds for one text."""
    sample = tokens[:: max(1, len(tokens) // _THROUGHPUT_TEXT_COUNT)]
    rows = cycle(range(0, len(sample), max(1, len(sample) // _LATENCY_TEXT_COUNT)))
    batch_seconds = _measure_median_seconds(lambda: runner.compute_logits(sample), 1, 1.5)
    latency_seconds = _measure_median_seconds(
        lambda: runner.compute_logits(sample[(row := next(rows)) : row + 1]), _LATENCY_TEXT_COUNT, 0.2
    )
    return len(sample) / batch_seconds, 1000 * latency_seconds
