"""The results of a sweep of concurrency or request rate."""

from collections.abc import Iterable

from sentkit.reporting.page import Page, Plot, Table, compute_axis_limit
from sentkit.reporting.report import Report
from sentkit.runtime.errors import CheckError, format_parameter
from sentkit.runtime.manifest import Record
from sentkit.triton.bench_counters import StepTime
from sentkit.triton.perf_analyzer import MEASUREMENT_COLUMNS, MIN_P99_SAMPLES, Load, Measurement


class Level(Measurement):
    """`steps` and `batch_sizes` are empty unless one server's counters include every request."""

    command: str
    steps: dict[str, StepTime]
    batch_sizes: dict[int, int]
    """How often the engine ran a batch of each size."""

    @property
    def label(self) -> str:
        return f"{self.concurrency or self.request_rate:g}"

    def describe_batches(self) -> str:
        """Return the engine's mean batch size, and the range of its batch sizes."""
        sizes, batch_count = self.batch_sizes, sum(self.batch_sizes.values())
        if not batch_count:
            return "-"
        return f"{sum(size * count for size, count in sizes.items()) / batch_count:.1f} ({min(sizes)} to {max(sizes)})"


class FailedLevel(Load):
    error: str


def make_latency_plot(title: str, measurements: Iterable[tuple[str, Measurement]], budget_ms: float) -> Plot | None:
    """Return the plot of p99 against throughput for labelled `measurements`, or None if none has a p99."""
    points = [(item.texts_per_second, item.p99_ms, label) for label, item in measurements if item.p99_ms is not None]
    if not points:
        return None
    y_range = (0, compute_axis_limit(max(p99_ms for _, p99_ms, _ in points)))
    return Plot(title, "Texts per second", "p99, ms", y_range, points, (budget_ms, "budget"))


class BenchReport(Record, Report):
    url: str
    release: str
    texts: int
    batch_size: int
    load_balanced: bool
    """Whether several replicas responded at `url`."""
    budget_ms: float
    best_concurrency: int | None
    """The fastest level whose p99 is within the budget, in a sweep of concurrency."""
    best_request_rate: float | None
    """The same, in a sweep of request rate."""
    overloaded_at: int | float | None
    """The concurrency or request rate of `failed_level`, if its requests were rejected."""
    failed_level: FailedLevel | None
    """The level that ended the sweep, because a request was rejected or failed."""
    levels: list[Level]

    def check_budget(self) -> None:
        """Raise CheckError unless a level meets the budget."""
        if not (self.best_concurrency or self.best_request_rate):
            raise CheckError(f"No level meets {format_parameter('budget_ms', self.budget_ms)}.")

    def to_page(self) -> Page:
        """Return the tables and the latency plot."""
        title = f"perf_analyzer on {self.url}"
        if not self.levels:
            return Page(title, self._list_lines(), [])
        load_column = "Concurrency" if self.levels[0].concurrency else "Requests/s"
        tables = [
            Table(
                "Throughput and latency",
                [load_column, *MEASUREMENT_COLUMNS, "Engine batch: mean (range)"],
                [[level.label, *level.format_cells(), level.describe_batches()] for level in self.levels],
            )
        ]
        if counted_levels := [level for level in self.levels if level.steps]:
            rows = [
                [level.label, *(f"{step.queue_ms:.2f} + {step.compute_ms:.2f}" for step in level.steps.values())]
                for level in counted_levels
            ]
            columns = [load_column, *counted_levels[0].steps]
            tables.append(Table("Milliseconds in each step: queue + compute", columns, rows))
        plot_title = f"Latency against throughput, by {load_column.lower()}"
        plot = make_latency_plot(plot_title, ((level.label, level) for level in self.levels), self.budget_ms)
        return Page(title, self._list_lines(), tables, plot)

    def _list_lines(self) -> list[str]:
        lines = [f"Release {self.release}, on {self.texts} real texts, {self.batch_size} in each request"]
        best_load = (self.best_concurrency, self.best_request_rate)
        if best := next((level for level in self.levels if (level.concurrency, level.request_rate) == best_load), None):
            lines.append(
                f"Best with p99 within {self.budget_ms:g} ms: {best.describe_load()}, "
                f"{best.texts_per_second:.0f} texts/s"
            )
        else:
            lines.append(f"No level has its p99 within {self.budget_ms:g} ms")
        if any(level.p99_ms is None for level in self.levels):
            lines.append(
                f"A level with fewer than {MIN_P99_SAMPLES} requests has no p99, and cannot meet the budget. "
                f"Raise {format_parameter('seconds')}"
            )
        lines += [
            f"At {level.describe_load()}, only {level.requests_per_second:.0f} completed per second, "
            "so that level does not meet the budget"
            for level in self.levels
            if not level.is_sustained
        ]
        if self.failed_level:
            lines.append(f"The sweep ended at {self.failed_level.describe_load()}. {self.failed_level.error}")
        if self.load_balanced:
            lines.append(
                "Several replicas serve this address. Step times and batch sizes are omitted, because each replica "
                "counts only its own"
            )
        elif not all(level.steps for level in self.levels):
            lines.append("Step times and batch sizes are omitted where the server's counters miss some requests")
        return lines
