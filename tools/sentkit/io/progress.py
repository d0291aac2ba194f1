"""Progress as log records and, in a notebook, as a bar. The library never prints."""

import logging
import sys
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import partial
from html import escape
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from sentkit.runtime.runner import BatchTracker

T = TypeVar("T")

logger = logging.getLogger("sentkit")

_REPORT_INTERVAL_SECONDS = 1.0


def create_progress_reporter(description: str) -> Callable[[float], None]:
    """Return a function that takes the completed fraction, and once a second reports it under `description`."""
    start_time = last_report_time = time.monotonic()
    display_id = None

    def report_progress(fraction: float) -> None:
        nonlocal last_report_time, display_id
        if (now := time.monotonic()) - last_report_time >= _REPORT_INTERVAL_SECONDS or (display_id and fraction == 1):
            last_report_time, remaining = now, timedelta(seconds=round((now - start_time) * (1 - fraction) / fraction))
            message = f"{description}: {fraction:.0%}, {remaining} left"
            logger.info("%s", message, extra={"fraction": fraction})
            display_id = _show_notebook_bar(display_id, fraction, message)

    return report_progress


def track_progress(steps: Sequence[T], description: str) -> Iterator[T]:
    """Yield `steps`, and report the completed fraction and the remaining time under `description`."""
    report_progress = create_progress_reporter(description)
    for completed_count, step in enumerate(steps, 1):
        yield step
        report_progress(completed_count / len(steps))


def _show_notebook_bar(display_id: str | None, fraction: float, message: str) -> str | None:
    """Create a progress bar, or update the bar `display_id`, and return its id. Outside a notebook, return None."""
    ipython: Any = sys.modules.get("IPython")
    if not (ipython and hasattr(ipython.get_ipython(), "kernel")):
        return None
    bundle = {"text/html": f'<progress value="{fraction:.3f}"></progress> {escape(message)}', "text/plain": message}
    bar_id = display_id or uuid.uuid4().hex
    ipython.display.display(bundle, raw=True, display_id=bar_id, update=bool(display_id))
    return bar_id


def make_tracker(description: str) -> "BatchTracker":
    """Return the `tracker` argument of `Runner.compute_logits` that reports progress under `description`."""
    return partial(track_progress, description=description)
