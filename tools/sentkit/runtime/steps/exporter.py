"""Export of a step's counts through Triton's Prometheus endpoint.

Each update of a Triton metric is a round trip to the server. So a step only queues its observations, and a thread
counts and exports them periodically. For the same reason, a histogram is a set of counters.
"""

import os
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton_python_backend_utils as triton

from .errors import FAILURE_CAUSES, LOG_PREFIX
from .metrics import DESCRIPTIONS, Series, name_failure_series

_EXPORT_INTERVAL_SECONDS, _LOG_INTERVAL_SECONDS = 0.5, 10


def _drain_queue(queue: "deque[Any]") -> list[Any]:
    return [queue.popleft() for _ in range(len(queue))]


class MetricExporter:
    """Exports the failures and the other observations of one step instance, and logs the failures.

    Args:
        labels: Labels for every series. The process id is added, because Triton cannot share a series among instances.
        summarize: Returns the counters' increments for a list of observations, and every series even for none.
        gauges: Constant values.

    Attributes:
        observations: The step appends to this queue.
        failures: The step appends the cause of each failure to this queue.
    """

    def __init__(
        self,
        labels: Mapping[str, str],
        summarize: Callable[[Sequence[Any]], dict[Series, float]],
        gauges: Mapping[Series, float],
    ) -> None:
        self.observations: deque[Any] = deque()
        self.failures: deque[str] = deque()
        self._labels, self._summarize = {**labels, "process": str(os.getpid())}, summarize
        self._families: dict[str, Any] = {}
        self._metrics: dict[Series, Any] = {}
        for series in (*summarize([]), *map(name_failure_series, FAILURE_CAUSES)):
            self._create_metric(series, triton.MetricFamily.COUNTER)
        for series, value in gauges.items():
            self._create_metric(series, triton.MetricFamily.GAUGE).set(value)
        self._is_stopped = threading.Event()
        self._thread = threading.Thread(target=self._export_periodically, daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop exporting, and remove the series from Triton."""
        self._is_stopped.set()
        self._thread.join()
        self._metrics.clear()  # before their families
        self._families.clear()

    def _create_metric(self, series: Series, kind: Any) -> Any:
        name, labels = series
        if name not in self._families:
            description = next(text for prefix, text in DESCRIPTIONS.items() if name.startswith(prefix))
            self._families[name] = triton.MetricFamily(name=f"sentkit_{name}", description=description, kind=kind)
        metric = self._metrics[series] = self._families[name].Metric(labels=self._labels | dict(labels))
        return metric

    def _export_periodically(self) -> None:
        unlogged: Counter[str] = Counter()
        next_log_time = 0.0
        while not self._is_stopped.wait(_EXPORT_INTERVAL_SECONDS):
            failure_counts = Counter(_drain_queue(self.failures))
            increments = self._summarize(_drain_queue(self.observations)) if self.observations else {}
            for cause, count in failure_counts.items():
                increments[name_failure_series(cause)] = count
            for series, increment in increments.items():
                if increment:
                    self._metrics[series].increment(increment)
            unlogged += failure_counts
            if unlogged and time.monotonic() >= next_log_time:
                counts = ", ".join(f"{cause}={count}" for cause, count in unlogged.items())
                source = f"{self._labels['model']} (release {self._labels['release']})"
                triton.Logger.log_warn(f"{LOG_PREFIX}Requests to {source} failed: {counts}")
                unlogged, next_log_time = Counter(), time.monotonic() + _LOG_INTERVAL_SECONDS
