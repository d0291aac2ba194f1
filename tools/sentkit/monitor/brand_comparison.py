"""Brands side by side. Here a brand is a topic that `BrandMatcher` found, or any aspect."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, count
from typing import Any, NamedTuple

from sqlalchemy import Connection, Select, false, func, select
from sqlalchemy.sql.elements import ColumnElement

from sentkit.monitor import schema
from sentkit.monitor.aggregation import Aggregator, PeriodCounts, Totals, format_period_start, group_rows
from sentkit.monitor.intervals import Interval, compute_mean_interval, compute_share_interval
from sentkit.monitor.migration import has_schema_item
from sentkit.monitor.negative_rule import NegativeRule
from sentkit.monitor.queries import list_label_aggregates, match_linked_topics
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.scope import Scope
from sentkit.monitor.timezones import SECONDS_PER_DAY

_MAX_TREND_POINTS = 16
_TREND_HOURS = (1, 2, 3, 6, 12, 24, 48, 96)
_links, _topics = schema.post_topics.c, schema.topics.c


@dataclass(frozen=True)
class Estimate:
    """The fields, here and in the subclasses, are JSON keys of `monitor report`. An interval has 95% confidence."""

    posts: int
    negative: int | None
    negative_share: float | None
    negative_share_interval: Interval | None
    mean_score: float | None
    mean_score_interval: Interval | None


@dataclass(frozen=True)
class TrendPoint(Estimate):
    """The periods from `start` to before `end`, merged so that a share rests on more posts."""

    start: str
    end: str


@dataclass(frozen=True)
class BrandSummary(Estimate):
    brand: str
    share_of_voice: float
    """`posts` as a fraction of the sum over all brands in the selection."""
    labels: dict[str, int]
    label_shares: dict[str, float]
    label_share_intervals: dict[str, Interval]
    trend: list[TrendPoint]
    """Every brand has the same points, including those without posts."""
    timeline: list[PeriodCounts]


class BrandSelection(NamedTuple):
    names: dict[int, str]
    """The brands to compare, in order and by topic id."""
    link_condition: ColumnElement[bool]
    """Excludes the links of a hashtag that has the name of an aspect."""
    total_count: int
    total_posts: int


def _select_by_brand(scope: Scope, link_condition: ColumnElement[bool], *columns: ColumnElement[Any]) -> Select[Any]:
    joined = schema.post_topics.join(schema.predictions, scope.join_links(schema.post_topics))
    return select(_links.topic_id, *columns).select_from(joined).where(link_condition, *scope.build_conditions())


def find_brands(connection: Connection, scope: Scope, limit: int) -> BrandSelection:
    """Return up to `limit` brands in `scope`: declared brands before other aspects, each by descending post count.

    If `scope` selects brands as topics or aspects, the other brands that their posts name are left out.
    """
    has_brands = has_schema_item(connection, _topics.is_brand)
    declared_ids = set(connection.scalars(select(_topics.id).where(_topics.is_brand))) if has_brands else set()
    if not declared_ids and not scope.aspect_column:
        return BrandSelection({}, false(), 0, 0)
    link_condition = _links.aspect_id != NO_ASPECT if scope.aspect_column else false()
    if not scope.groups_by_aspect:
        link_condition |= match_linked_topics(declared_ids)
    counts = _select_by_brand(scope, link_condition, func.count().label("posts")).group_by(_links.topic_id).subquery()
    query = select(_topics.id, _topics.name, counts.c.posts).join(counts, counts.c.topic_id == _topics.id)
    rows = connection.execute(query).all()
    selected_ids = {*scope.topic_ids, *scope.aspect_topic_ids}
    rows = [row for row in rows if row.id in selected_ids] or rows
    ranked_rows = sorted(rows, key=lambda row: (row.id not in declared_ids, -row.posts, row.name))
    names = {row.id: row.name for row in ranked_rows[:limit]}
    return BrandSelection(names, link_condition, len(rows), sum(row.posts for row in rows))


def count_by_brand_and_period(
    connection: Connection, scope: Scope, rule: NegativeRule | None, period: ColumnElement[int], brands: BrandSelection
) -> dict[int, list[Sequence[Any]]]:
    """Return the rows of `queries.count_by_period` for each of `brands`, by topic id."""
    if not brands.names:
        return {}
    query = _select_by_brand(scope, brands.link_condition, period, *list_label_aggregates(scope, rule))
    query = query.where(match_linked_topics(brands.names))
    return group_rows(connection.execute(query.group_by(_links.topic_id, "period", schema.predictions.c.label_id)))


def choose_trend_periods(period_starts: Sequence[int], period_seconds: int) -> range:
    """Return the starts of at most `_MAX_TREND_POINTS` equal periods that cover those at `period_starts`."""
    if not period_starts:
        return range(0)
    first, last = min(period_starts), max(period_starts)
    steps = chain((3600 * hours for hours in _TREND_HOURS), (7 * SECONDS_PER_DAY * weeks for weeks in count(1)))
    candidates = (
        range(first - first % min(step, SECONDS_PER_DAY), last + 1, step) for step in steps if step >= period_seconds
    )
    return next(starts for starts in candidates if len(starts) <= _MAX_TREND_POINTS)


def summarize_brands(
    brands: BrandSelection, rows: dict[int, list[Sequence[Any]]], aggregator: Aggregator, trend_periods: range
) -> list[BrandSummary]:
    """Return the summary of each of `brands`, whose `rows` are from `count_by_brand_and_period`."""
    summaries = []
    for topic_id, name in brands.names.items():
        totals = aggregator.sum_rows(rows[topic_id])
        labels = aggregator.complete_label_counts(totals)
        summaries.append(
            BrandSummary(
                **vars(_compute_estimate(totals)),
                brand=name,
                share_of_voice=totals.posts / brands.total_posts,
                labels=labels,
                label_shares={label: posts / totals.posts for label, posts in labels.items()},
                label_share_intervals={
                    label: compute_share_interval(posts, totals.posts) for label, posts in labels.items()
                },
                trend=_build_trend(rows[topic_id], aggregator, trend_periods),
                timeline=aggregator.build_timeline(rows[topic_id]),
            )
        )
    return summaries


def _build_trend(rows: Sequence[Sequence[Any]], aggregator: Aggregator, periods: range) -> list[TrendPoint]:
    rows_by_index = defaultdict(list)
    for row in rows:
        rows_by_index[(row[0] - periods.start) // periods.step].append(row)
    return [
        TrendPoint(
            **vars(_compute_estimate(aggregator.sum_rows(rows_by_index[index]))),
            start=format_period_start(start),
            end=format_period_start(start + periods.step),
        )
        for index, start in enumerate(periods)
    ]


def _compute_estimate(totals: Totals) -> Estimate:
    share, share_interval = None, None
    if totals.posts and totals.negative is not None:
        share, share_interval = totals.negative / totals.posts, compute_share_interval(totals.negative, totals.posts)
    score_interval = compute_mean_interval(totals.score_count, totals.score_sum, totals.score_square_sum)
    return Estimate(totals.posts, totals.negative, share, share_interval, totals.mean_score, score_interval)
