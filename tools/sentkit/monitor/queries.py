"""Aggregates of posts, computed in SQL. Every function reads the posts in a `Scope`.

A post with several aspects has a prediction for each, and counts once for each.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, Select, case, func, literal, null, select
from sqlalchemy.sql.elements import ColumnElement

from sentkit.monitor import schema
from sentkit.monitor.negative_rule import NegativeRule
from sentkit.monitor.rows import match_ids
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.scope import Scope
from sentkit.monitor.timezones import find_offset_transitions

_predictions, _links = schema.predictions.c, schema.post_topics.c


@dataclass(frozen=True)
class TopicCount:
    """`posts` and `negative` are counts. The attributes are named as the JSON keys that they become."""

    id: int
    topic: str
    posts: int
    negative: int
    mean_score: float | None = None

    @property
    def negative_share(self) -> float:
        return self.negative / self.posts


def count_posts(connection: Connection) -> int:
    """Return the number of all posts in the database at `connection`."""
    return connection.scalar(select(func.count()).select_from(schema.posts)) or 0


def count_distinct_posts(connection: Connection, scope: Scope) -> int:
    """Return the number of posts in `scope`, each once however many aspects it has."""
    return connection.scalar(select(func.count(_predictions.post_id.distinct())).where(*scope.build_conditions())) or 0


def count_mostly_unknown(connection: Connection, scope: Scope) -> int:
    """Return the number of posts that `scope` excludes only because they are mostly unknown tokens."""
    conditions = replace(scope, mostly_unknown=True).build_conditions()
    return connection.scalar(select(func.count()).select_from(schema.predictions).where(*conditions)) or 0


def find_time_range(connection: Connection, scope: Scope) -> tuple[int, int] | None:
    """Return the Unix times of the first and the last post in `scope`, or None if it is empty."""
    query = select(_predictions.posted_at).where(*scope.build_conditions()).limit(1)
    first, last = (
        connection.scalar(query.order_by(order)) for order in (_predictions.posted_at, _predictions.posted_at.desc())
    )
    return None if first is None or last is None else (first, last)


def _select_by_topic(scope: Scope, *columns: ColumnElement[Any]) -> Select[Any]:
    joined = schema.post_topics.join(schema.predictions, scope.join_links(schema.post_topics))
    query = select(_links.topic_id, *columns).select_from(joined).where(*scope.build_conditions())
    if scope.groups_by_aspect:
        query = query.where(_links.aspect_id != NO_ASPECT)
    topic_ids = scope.aspect_topic_ids if scope.groups_by_aspect else scope.topic_ids
    return query.where(match_ids(_links.topic_id, topic_ids)) if topic_ids else query


def _count_negative(rule: NegativeRule | None) -> ColumnElement[int]:
    return func.count(case((rule.build_condition(), 1))) if rule else literal(0)


def count_by_topic(
    connection: Connection, scope: Scope, rule: NegativeRule | None, limit: int | None = None
) -> list[TopicCount]:
    """Return up to `limit` topics in `scope`, in descending order of their posts that `rule` makes negative."""
    mean_score = func.avg(_predictions.score) if scope.has_scores else null()
    rows = _select_by_topic(
        scope, func.count().label("posts"), _count_negative(rule).label("negative"), mean_score.label("mean_score")
    )
    counts = rows.group_by(_links.topic_id).subquery()
    query = (
        select(counts.c.topic_id, schema.topics.c.name, counts.c.posts, counts.c.negative, counts.c.mean_score)
        .join_from(counts, schema.topics, schema.topics.c.id == counts.c.topic_id)
        .order_by(counts.c.negative.desc(), counts.c.posts.desc(), schema.topics.c.name)
    )
    return [TopicCount(*row) for row in connection.execute(query.limit(limit))]


def count_negative_total(connection: Connection, scope: Scope, rule: NegativeRule) -> tuple[int, int]:
    """Return the number of posts in `scope`, and of those that `rule` makes negative."""
    query = select(func.count(), _count_negative(rule)).select_from(schema.predictions)
    post_count, negative_count = connection.execute(query.where(*scope.build_conditions())).one()
    return post_count, negative_count


def count_negative_by_topic(
    connection: Connection, scope: Scope, rule: NegativeRule, topic_ids: Sequence[int]
) -> Sequence[Any]:
    """Return rows of a topic id and the counts of `count_negative_total`, for those `topic_ids` that have posts."""
    query = _select_by_topic(scope, func.count(), _count_negative(rule))
    condition = match_ids(_links.topic_id + 0, topic_ids)  # as in `count_by_topic_and_period`
    return connection.execute(query.where(condition).group_by(_links.topic_id)).all()


def build_period_column(scope: Scope, time_range: tuple[int, int], period_seconds: int) -> ColumnElement[int]:
    """Return the start of a post's period, in seconds since 1970 in `scope`'s local time. Valid within `time_range`."""
    (_, initial_offset), *transitions = find_offset_transitions(scope.zone, *time_range)
    cases = [(_predictions.posted_at >= start, offset) for start, offset in reversed(transitions)]
    local_time = _predictions.posted_at + (case(*cases, else_=initial_offset) if cases else literal(initial_offset))
    return (local_time - local_time % period_seconds).label("period")


def list_label_aggregates(scope: Scope, rule: NegativeRule | None) -> list[ColumnElement[Any]]:
    """Return the columns that follow the period in a row of `count_by_period`."""
    score = _predictions.score
    score_aggregates = [func.sum(score), _count_negative(rule), func.sum(score * score)] if scope.has_scores else []
    return [_predictions.label_id, func.count(), *score_aggregates]


def count_by_period(
    connection: Connection, scope: Scope, rule: NegativeRule | None, period: ColumnElement[int]
) -> Sequence[Any]:
    """Return rows of `period`, label id and post count, for the posts in `scope`.

    If `scope` has scores, a row ends in their sum, the number that `rule` makes negative, and the sum of squares.
    """
    query = select(period, *list_label_aggregates(scope, rule)).where(*scope.build_conditions())
    return connection.execute(query.group_by("period", _predictions.label_id)).all()


def count_by_topic_and_period(
    connection: Connection,
    scope: Scope,
    rule: NegativeRule | None,
    period: ColumnElement[int],
    topic_ids: Sequence[int],
) -> Sequence[Any]:
    """Return the rows of `count_by_period` for each of `topic_ids`, with that id as their first column."""
    query = _select_by_topic(scope, period, *list_label_aggregates(scope, rule)).where(match_linked_topics(topic_ids))
    return connection.execute(query.group_by(_links.topic_id, "period", _predictions.label_id)).all()


def match_linked_topics(topic_ids: Iterable[int]) -> ColumnElement[bool]:
    """Return the condition that a row of the table `post_topics` has one of `topic_ids`."""
    # "+ 0" makes SQLite filter a post's topics by the list, instead of one index lookup per post and listed id.
    return match_ids(_links.topic_id + 0, topic_ids)
