"""The earlier windows with which a checked window is compared, and their counts."""

import math
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime, timedelta

import numpy as np
from sqlalchemy import Connection

from sentkit.monitor.check_window import CheckWindow
from sentkit.monitor.detection import WindowCounts
from sentkit.monitor.negative_rule import NegativeRule
from sentkit.monitor.queries import TopicCount, count_negative_by_topic, count_negative_total
from sentkit.monitor.scope import Scope
from sentkit.monitor.timezones import SECONDS_PER_DAY

_BASELINE_DAYS = 14
_MIN_BASELINE_WINDOWS = 4
_MAX_INCIDENT_DAYS = 7
_DAYLIGHT_SAVING_SECONDS = 3600


def list_windows(window: CheckWindow) -> tuple[list[tuple[int, int]], int]:
    """Return the bounds of `window` and of the earlier ones, newest first, and the number of windows in a baseline.

    They are whole days apart in local time, so each covers the same hours of the daily cycle.
    """
    duration = window.until - window.since
    stride_days = max(1, math.ceil((duration - _DAYLIGHT_SAVING_SECONDS) / SECONDS_PER_DAY))
    baseline_length = max(_BASELINE_DAYS // stride_days, _MIN_BASELINE_WINDOWS)
    bounds = [(window.since, window.until)]
    for _ in range(baseline_length + max(_MAX_INCIDENT_DAYS // stride_days, 1) - 1):
        next_since = bounds[-1][0]
        if next_since <= stride_days * SECONDS_PER_DAY:  # before 1970, which no post is
            bounds.append((0, 0))
            continue
        local_since = datetime.fromtimestamp(window.since, window.zone) - timedelta(days=stride_days * len(bounds))
        since = int(local_since.timestamp())
        bounds.append((since, min(since + duration, next_since)))
    return bounds, baseline_length


def load_window_counts(
    connection: Connection, scope: Scope, rule: NegativeRule, window: CheckWindow, topics: Sequence[TopicCount]
) -> WindowCounts:
    """Return the counts of `topics`, which are those of `window`, in each of `list_windows`."""
    bounds, baseline_length = list_windows(window)
    indices = {topic.id: index for index, topic in enumerate(topics)}
    counts, totals = np.zeros((2, len(topics), len(bounds))), np.zeros((2, 1, len(bounds)))
    counts[:, :, 0] = [[topic.posts for topic in topics], [topic.negative for topic in topics]]
    for column, (since, until) in enumerate(bounds if topics else []):
        window_scope = replace(scope, since=since, until=until)
        # The totals ignore the selection, so that a selected topic has the same baseline as in a check of all.
        total_scope = replace(window_scope, topic_ids=[], aspect_topic_ids=[])
        totals[:, 0, column] = count_negative_total(connection, total_scope, rule)
        if column and totals[0, 0, column]:
            for topic_id, *topic_counts in count_negative_by_topic(connection, window_scope, rule, list(indices)):
                counts[:, indices[topic_id], column] = topic_counts
    return WindowCounts(counts[0], counts[1], totals[0], totals[1], baseline_length)
