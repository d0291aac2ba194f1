"""The results of `tune`."""

from sentkit.reporting.page import Page, Table
from sentkit.reporting.report import Report
from sentkit.runtime.errors import GateError, format_parameter
from sentkit.triton.bench_report import make_latency_plot
from sentkit.triton.perf_analyzer import MEASUREMENT_COLUMNS, MIN_P99_SAMPLES
from sentkit.triton.tune_search import MIN_GAIN, SearchResult

_MAX_PLOTTED_BUDGETS = 3  # an overloaded run would compress all the others onto the axis


class TuneReport(SearchResult, Report):
    engine: str
    cpus: int
    budget_ms: float
    batch_size: int
    search_text_count: int
    held_out_text_count: int
    request_rate: float | None
    """The rate that the whole deployment must serve."""
    replica_count: int | None
    """How many replicas `request_rate` needs."""
    page: str
    file: str | None
    """Where the settings are stored. None if no rate meets the budget."""

    def check_budget(self) -> None:
        """Raise GateError unless a request rate meets the budget."""
        if not self.confirmation:
            raise GateError(
                f"No request rate meets {format_parameter('budget_ms', self.budget_ms)}, so nothing was stored. Raise "
                "the budget, or use more cores, a faster engine (`sentkit build-engine`) or a student "
                "(`sentkit distill`).",
                self,
            )

    def to_page(self) -> Page:
        """Return the result, a table of every run, and the latency plot."""
        rows = [
            [
                *(str(number), trial.stage, trial.settings.describe_settings(), trial.load.describe_load()),
                *(trial.measurement.format_cells() if trial.measurement else ["-"] * len(MEASUREMENT_COLUMNS)),
            ]
            for number, trial in enumerate(self.trials, 1)
        ]
        tables = [Table("Runs", ["Run", "Stage", "Settings", "Load", *MEASUREMENT_COLUMNS], rows)]
        if errors := [[str(number), trial.error] for number, trial in enumerate(self.trials, 1) if trial.error]:
            tables.append(Table("Runs with errors", ["Run", "Error"], errors))
        runs = [(str(number), trial.measurement) for number, trial in enumerate(self.trials, 1) if trial.measurement]
        plotted_runs = [run for run in runs if 0 < (run[1].p99_ms or 0) <= _MAX_PLOTTED_BUDGETS * self.budget_ms]
        plot = make_latency_plot("Latency against throughput, by run", plotted_runs or runs, self.budget_ms)
        title = f"Tuning of {self.engine} on {self.cpus} {'core' if self.cpus == 1 else 'cores'}"
        return Page(title, self._list_lines(), tables, plot)

    def _list_lines(self) -> list[str]:
        lines = [
            f"Searched on {self.search_text_count} posts and held out {self.held_out_text_count}, "
            f"{self.batch_size} in each request"
        ]
        if self.skipped_candidate_count:
            lines.append(
                f"{self.skipped_candidate_count} candidates were not tried. Raise {format_parameter('time_budget')}"
            )
        if not (run := self.confirmation):
            lines.append(f"No request rate is confirmed with its p99 within {self.budget_ms:g} ms")
            if any(trial.load.request_rate and trial.meets_budget(self.budget_ms) for trial in self.trials):
                lines.append("Some rates met the budget, but not repeatedly. Stop any other work on this machine")
            if p99_values := [item.p99_ms for trial in self.trials if (item := trial.measurement) and item.p99_ms]:
                return [*lines, f"The lowest p99 of any run is {min(p99_values):.1f} ms"]
            return [*lines, f"No run had the {MIN_P99_SAMPLES} requests for a p99. Raise {format_parameter('seconds')}"]
        if self.gain is None:
            lines.append(f"Settings: the defaults. No candidate was at least {MIN_GAIN:.0%} faster in repeated runs")
        else:
            lines.append(f"Settings: {self.settings.describe_settings()}, {self.gain:.0%} faster than the defaults")
        lines += [
            f"One replica serves {run.describe_load()}: on the held-out posts, the p99 of {run.request_count} "
            f"requests is {run.p99_ms:.1f} ms",
            f"That leaves headroom below {self.max_request_rate:g} requests/s, the highest rate confirmed within "
            f"{self.budget_ms:g} ms",
        ]
        if self.replica_count:
            replicas = "replica" if self.replica_count == 1 else "replicas"
            lines.append(f"{self.request_rate:g} requests/s need {self.replica_count} {replicas}")
        return lines
