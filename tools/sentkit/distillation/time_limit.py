"""A limit on wall-clock time that also counts the time of work restored from an earlier run."""

import time
from collections.abc import Iterator

from sentkit.io.progress import create_progress_reporter


class TimeLimit:
    """Expires `seconds` after its construction. Time that is added to it is also added to `parent`."""

    def __init__(self, seconds: float, parent: "TimeLimit | None" = None) -> None:
        self.seconds, self._parent, self._start_time = seconds, parent, time.monotonic()

    def get_elapsed_seconds(self) -> float:
        """Return the time since the construction, including the added time."""
        return time.monotonic() - self._start_time

    def add_seconds(self, seconds: float) -> None:
        """Count `seconds` that an earlier run spent."""
        self._start_time -= seconds
        if self._parent:
            self._parent.add_seconds(seconds)

    def track_steps(self, steps: range, description: str) -> Iterator[tuple[int, float]]:
        """Yield each of `steps` with the fraction completed before it, and report progress under `description`.

        The fraction is that of the steps up to `steps.stop` or that of the time, whichever is higher. The iteration
        ends when it reaches 1, but not before one step.
        """
        report_progress = create_progress_reporter(description)
        fraction = self._compute_fraction(steps.start / steps.stop) if steps.start else 0.0
        for step in steps:
            yield step, fraction
            report_progress(fraction := self._compute_fraction((step + 1) / steps.stop))
            if fraction == 1:
                break

    def _compute_fraction(self, step_fraction: float) -> float:
        return min(1.0, max(step_fraction, self.get_elapsed_seconds() / max(self.seconds, 1e-9)))
