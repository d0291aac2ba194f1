"""The search for the settings of one replica, and for the request rate that it serves within a latency budget.

Settings are compared in a closed loop, whose throughput is far less noisy than an open loop's p99. Rates are measured
in an open loop, because a closed one slows down with the server and so hides queueing.
"""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from statistics import median
from typing import Literal, Protocol

from sentkit.io.progress import logger
from sentkit.runtime.errors import CheckError
from sentkit.runtime.manifest import Record
from sentkit.triton.perf_analyzer import MIN_P99_REQUEST_RATE, Load, LoadError, Measurement, extend_window
from sentkit.triton.settings import MAX_INSTANCES, TuneSettings
from sentkit.triton.tuned_settings import TunedSettings

Stage = Literal["concurrency", "screening", "comparison", "rate", "confirmation"]
DEFAULTS = TunedSettings()
MIN_GAIN = 0.05

_CONCURRENCIES = (1, 4, 16, 64, 256)
_QUEUE_DELAYS_MS = (1.0, 4.0)
_MIN_BATCH_TOKENS = 128
_COMPARISON_ROUNDS = 3  # with equal settings, all three runs of one beat all three of the other once in 20
_BISECTION_STEPS = 4
_CONFIRMATION_ATTEMPTS, _BACKOFF_FACTOR = 4, 0.85
_WINDOW_FACTORS: dict[Stage, float] = {"rate": 1.5, "confirmation": 3}


class Replica(Protocol):
    """A running server."""

    def measure_load(self, load: Load, seconds: float, held_out: bool) -> Measurement:
        """Measure `load` in windows of at least `seconds`, on the held-out posts if `held_out`, or raise LoadError."""

    def fetch_instance_counts(self) -> tuple[int, int]:
        """Return the instance counts of the engine step and of the preprocess step."""


@dataclass(frozen=True)
class Resources:
    """What one replica has: its cores, and an engine of this speed."""

    cpus: int
    on_gpu: bool
    tokens_per_second: float


class Trial(Record):
    """One run. It has either a `measurement` or an `error`."""

    stage: Stage
    settings: TunedSettings
    load: Load
    measurement: Measurement | None = None
    error: str | None = None

    def meets_budget(self, budget_ms: float) -> bool:
        """Return whether every request succeeded, with a p99 of at most `budget_ms`."""
        return self.measurement is not None and self.measurement.meets_budget(budget_ms)


class SearchResult(Record):
    settings: TunedSettings
    gain: float | None
    """The fraction by which the closed-loop score of `settings` exceeds the defaults'. None for the defaults."""
    replica_request_rate: float | None
    """What one replica serves, with headroom. None if no rate meets the budget."""
    max_request_rate: float | None
    """The rate without headroom."""
    confirmation: Measurement | None
    """The run at `replica_request_rate` on the held-out posts."""
    skipped_candidate_count: int
    """The candidates that the time budget left out."""
    trials: list[Trial]


def list_candidate_values(
    name: str, best: TunedSettings, instance_counts: tuple[int, int], resources: Resources, budget_ms: float
) -> list[float]:
    """Return the values to try for the setting `name`, given the `best` so far and the default `instance_counts`."""
    engine_count, front_count = instance_counts
    max_count = min(resources.cpus, MAX_INSTANCES)
    core_share = max(1, resources.cpus // (best.engine_instances or engine_count))
    budget_tokens = resources.tokens_per_second * budget_ms / 1000
    values: dict[str, list[float]] = {
        "engine_instances": [
            count for count in (2 * engine_count, 4 * engine_count, engine_count // 2) if count <= max_count
        ],
        # Fewer threads leave cores to the other steps.
        "threads": [] if resources.on_gpu else [core_share - max(1, core_share // 4), core_share // 2],
        "front_instances": [count for count in (2 * front_count, front_count // 2) if count <= max_count],
        "max_batch_tokens": [
            2 ** round(math.log2(max(_MIN_BATCH_TOKENS, budget_tokens / divisor))) for divisor in (4, 16)
        ],
        "queue_delay_ms": [delay for delay in _QUEUE_DELAYS_MS if delay <= budget_ms / 10],
    }
    return [value for value in dict.fromkeys(values[name]) if value > 0]


def _round_rate(request_rate: float) -> float:
    return float(f"{request_rate:.3g}")


class Search:
    """One search. `start_replica` returns the context manager of a server with the given settings."""

    def __init__(
        self,
        settings: TuneSettings,
        resources: Resources,
        start_replica: Callable[[TunedSettings], AbstractContextManager[Replica]],
    ) -> None:
        assert settings.budget_ms
        self._settings, self._budget_ms, self._resources = settings, settings.budget_ms, resources
        self._start_replica = start_replica
        self._deadline = time.monotonic() + 60 * settings.time_budget
        self._replicas: dict[TunedSettings, Replica] = {}
        self._trials: list[Trial] = []
        self._skipped_count = 0

    def run_search(self) -> SearchResult:
        """Return the best settings, which are the defaults unless a candidate beats them beyond noise."""
        with ExitStack() as servers:
            self._replicas[DEFAULTS] = servers.enter_context(self._start_replica(DEFAULTS))
            baseline = self._sweep_concurrency()
            best, gain = self._screen_candidates(baseline), None
            if best != DEFAULTS:
                self._replicas[best] = servers.enter_context(self._start_replica(best))
                gain = self._measure_gain(best, baseline.load)
            max_rate = self._find_max_rate(DEFAULTS)
            if gain is not None and (candidate_rate := self._find_max_rate(best)) >= max_rate and candidate_rate:
                max_rate = candidate_rate
            else:
                best, gain = DEFAULTS, None
            confirmed_rate, confirmation = self._confirm_rate(best, max_rate) or (None, None)
        return SearchResult(
            settings=best,
            gain=gain,
            replica_request_rate=confirmation.request_rate if confirmation else None,
            max_request_rate=confirmed_rate,
            confirmation=confirmation,
            skipped_candidate_count=self._skipped_count,
            trials=self._trials,
        )

    def _record_trial(self, trial: Trial) -> Trial:
        self._trials.append(trial)
        outcome = trial.error
        if measurement := trial.measurement:
            p99 = "no p99" if measurement.p99_ms is None else f"p99 {measurement.p99_ms:.1f} ms"
            outcome = f"{measurement.texts_per_second:.0f} texts/s, {p99} of {measurement.request_count} requests"
        settings, load = trial.settings.describe_settings(), trial.load.describe_load()
        logger.info("Run %d (%s), %s at %s: %s", len(self._trials), trial.stage, settings, load, outcome)
        return trial

    def _run_trial(self, stage: Stage, settings: TunedSettings, load: Load, replica: Replica | None = None) -> Trial:
        seconds = self._settings.seconds * _WINDOW_FACTORS.get(stage, 1)
        # An earlier run's throughput gives the window that a p99 needs, which saves a run that is too short.
        rates = [
            trial.measurement.requests_per_second
            for trial in self._trials
            if trial.measurement and trial.load.concurrency
        ]
        if rates and load.concurrency:
            seconds = extend_window(seconds, median(rates))
        try:
            measurement = (replica or self._replicas[settings]).measure_load(load, seconds, stage == "confirmation")
        except LoadError as error:
            if not self._trials:
                raise
            return self._record_trial(Trial(stage=stage, settings=settings, load=load, error=str(error)))
        return self._record_trial(Trial(stage=stage, settings=settings, load=load, measurement=measurement))

    def _compute_score(self, trial: Trial) -> float:
        """Return the throughput, divided by the factor by which the p99 exceeds the budget."""
        if not (measurement := trial.measurement) or measurement.p99_ms is None:
            return 0
        return measurement.texts_per_second / max(1, measurement.p99_ms / self._budget_ms)

    def _sweep_concurrency(self) -> Trial:
        """Return the best run of the defaults. The candidates are compared at its concurrency."""
        for concurrency in _CONCURRENCIES:
            trial = self._run_trial("concurrency", DEFAULTS, Load(concurrency=concurrency))
            if concurrency > 1 and not trial.meets_budget(self._budget_ms):
                self._run_trial("concurrency", DEFAULTS, Load(concurrency=concurrency // 2))
                break
        return max(self._trials, key=self._compute_score)

    def _screen_candidates(self, baseline: Trial) -> TunedSettings:
        """Vary one setting at a time, each on a new server, and keep a value that improves the score."""
        best, instance_counts = baseline, self._replicas[DEFAULTS].fetch_instance_counts()
        for name in TunedSettings.model_fields:
            for value in list_candidate_values(name, best.settings, instance_counts, self._resources, self._budget_ms):
                if time.monotonic() > self._deadline and self._trials[-1].stage == "screening":
                    self._skipped_count += 1
                    continue
                candidate = best.settings.model_copy(update={name: value})
                try:
                    with self._start_replica(candidate) as replica:
                        trial = self._run_trial("screening", candidate, baseline.load, replica)
                except CheckError as error:  # such as too many instances for the memory
                    self._record_trial(
                        Trial(stage="screening", settings=candidate, load=baseline.load, error=str(error))
                    )
                    continue
                if self._compute_score(trial) > (1 + MIN_GAIN) * self._compute_score(best):
                    best = trial
        return best.settings

    def _measure_gain(self, candidate: TunedSettings, load: Load) -> float | None:
        """Return the gain of `candidate` over the defaults in new, alternating runs, or None if noise explains it."""
        default_scores, scores = [], []
        for _ in range(_COMPARISON_ROUNDS):
            default_scores.append(self._compute_score(self._run_trial("comparison", DEFAULTS, load)))
            scores.append(self._compute_score(self._run_trial("comparison", candidate, load)))
            if min(scores) <= max(default_scores):
                return None
        gain = median(scores) / (median(default_scores) or math.inf) - 1
        return gain if gain >= MIN_GAIN else None

    def _find_max_rate(self, settings: TunedSettings) -> float:
        """Return the highest request rate that meets the budget, by bisection below the closed-loop peak, or 0."""
        if not any(trial.meets_budget(self._budget_ms) for trial in self._trials):
            return 0
        measurements = [trial.measurement for trial in self._trials if trial.settings == settings]
        low, high = 0.0, max(measurement.requests_per_second for measurement in measurements if measurement)
        for _ in range(_BISECTION_STEPS):
            if (rate := _round_rate((low + high) / 2)) < MIN_P99_REQUEST_RATE:
                break
            if self._run_trial("rate", settings, Load(request_rate=rate)).meets_budget(self._budget_ms):
                low = rate
            else:
                high = rate
        return low

    def _confirm_rate(self, settings: TunedSettings, max_rate: float) -> tuple[float, Measurement] | None:
        """Lower `max_rate` until it meets the budget on held-out posts, both as it is and with the headroom."""
        for attempt in range(_CONFIRMATION_ATTEMPTS if max_rate else 0):
            max_rate = _round_rate(max_rate * _BACKOFF_FACTOR**attempt)  # each step down is larger than the last
            for rate in dict.fromkeys([max_rate, _round_rate(max_rate * (1 - self._settings.headroom))]):
                trial = self._run_trial("confirmation", settings, Load(request_rate=rate))
                if not trial.meets_budget(self._budget_ms):
                    break
            else:
                assert trial.measurement
                return max_rate, trial.measurement
        return None
