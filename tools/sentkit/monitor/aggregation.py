"""Totals of the rows that `queries.count_by_period` returns, by label name and across releases and label sets."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sentkit.monitor.negative_rule import NegativeRule
from sentkit.monitor.scope import Scope


@dataclass(frozen=True)
class PeriodCounts:
    """The fields are JSON keys of `monitor report`."""

    start: str
    """In the local time of the report's time zone."""
    posts: int
    negative: int | None
    labels: dict[str, int]
    mean_score: float | None


class Totals(NamedTuple):
    posts: int
    negative: int | None
    labels: dict[str, int]
    score_count: int
    score_sum: float
    score_square_sum: float

    @property
    def mean_score(self) -> float | None:
        return self.score_sum / self.score_count if self.score_count else None


def format_period_start(local_seconds: int) -> str:
    """Return `local_seconds`, a value of `queries.build_period_column`, as an ISO time with no offset."""
    return f"{datetime.fromtimestamp(local_seconds, UTC):%Y-%m-%dT%H:%M}"


def group_rows(rows: Iterable[Sequence[Any]]) -> dict[int, list[Sequence[Any]]]:
    """Return `rows` without their first column, grouped by it."""
    groups = defaultdict(list)
    for row in rows:
        groups[row[0]].append(row[1:])
    return dict(groups)


class Aggregator:
    """Sums rows of the labels in `scope`. Without a `rule`, the number of negative posts is None."""

    def __init__(self, scope: Scope, rule: NegativeRule | None) -> None:
        self._members = {label_id: label.members for label_id, label in scope.labels.items()}
        self._rule = rule

    def sum_rows(self, rows: Iterable[Sequence[Any]]) -> Totals:
        """Return the totals of `rows`."""
        label_counts: dict[str, int] = defaultdict(int)
        post_count = negative_count = score_count = score_sum = score_square_sum = 0
        for _, label_id, count, *score_aggregates in rows:
            post_count += count
            for name in self._members[label_id]:
                label_counts[name] += count
            if score_aggregates and score_aggregates[0] is not None:
                score_count += count
                score_sum += score_aggregates[0]
                negative_count += score_aggregates[1]
                score_square_sum += score_aggregates[2]
            elif self._rule and label_id in self._rule.label_ids:
                negative_count += count
        negative = negative_count if self._rule else None
        return Totals(post_count, negative, dict(label_counts), score_count, score_sum, score_square_sum)

    def complete_label_counts(self, totals: Totals) -> dict[str, int]:
        """Return the count in `totals` of every label of the head, in order."""
        return {name: totals.labels.get(name, 0) for names in self._members.values() for name in names}

    def build_timeline(self, rows: Iterable[Sequence[Any]]) -> list[PeriodCounts]:
        """Return the totals of each period in `rows`, in order."""
        periods = defaultdict(list)
        for row in rows:
            periods[row[0]].append(row)
        totals_by_start = {start: self.sum_rows(periods[start]) for start in sorted(periods)}
        return [
            PeriodCounts(format_period_start(start), totals.posts, totals.negative, totals.labels, totals.mean_score)
            for start, totals in totals_by_start.items()
        ]
