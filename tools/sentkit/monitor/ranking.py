"""Lists of posts in a `Scope`, ranked by confidence or by score."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from sqlalchemy import Connection, Select, select
from sqlalchemy.sql.elements import ColumnElement

from sentkit.monitor import schema
from sentkit.monitor.corrections import normalize_text
from sentkit.monitor.labels import NOT_APPLICABLE
from sentkit.monitor.links import load_linked_topics, load_links
from sentkit.monitor.migration import select_readable_columns
from sentkit.monitor.negative_rule import NegativeRule
from sentkit.monitor.predictions import StoredPrediction, load_predictions
from sentkit.monitor.queries import match_linked_topics
from sentkit.monitor.rows import match_ids
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.scope import Scope
from sentkit.monitor.timezones import format_iso_time

_MAX_SKIPPED_DUPLICATES = 25_000
_JOINT_PAGE_SIZE = 20_000
_MAX_BATCH_SIZE = 500
_ROWS_PER_INPUT = 4
# Multiplicative hashing of the post id, with a product that fits 64 bits.
_SHUFFLE_MULTIPLIER, _SHUFFLE_MODULUS = 1_327_217_885, 2**31 - 1
_predictions = schema.predictions.c


@dataclass(frozen=True)
class RankedPost:
    """The fields are JSON keys of `monitor report`."""

    id: str | None
    """The id in the source file."""
    time: str
    text: str
    label: str
    confidence: float | None
    """The model's confidence in its own prediction. None for a regression head."""
    release: str
    topics: list[str]
    heads: dict[str, str]
    """The label of every head."""
    aspect: str | None
    labels: list[str]
    score: float | None
    corrected: bool
    """Whether `label` is a person's. Otherwise the post is model-labelled."""


@dataclass(frozen=True)
class RankedInput:
    """A post, or one of its aspects, with what is stored for it."""

    post_id: int
    post: RankedPost
    predictions: list[StoredPrediction]


@dataclass(frozen=True)
class Ranking:
    """An order of those predictions in `scope` that meet `conditions`."""

    scope: Scope
    conditions: Sequence[ColumnElement[bool]]
    ordering: Sequence[ColumnElement[Any]]
    skips_corrected: bool = False
    """Whether an input is skipped if any of its heads has a correction."""

    def build_query(self, connection: Connection) -> Select[Any]:
        """Return the query for the post id, aspect id and label id of each prediction, in a total order."""
        columns = (_predictions.post_id, _predictions.aspect_id, _predictions.label_id)
        query = select(*select_readable_columns(connection, *columns))
        query = query.where(*self.conditions, *self.scope.build_conditions())
        return query.order_by(*self.ordering, _predictions.post_id, _predictions.head_number)


def rank_by_uncertainty(scope: Scope) -> Ranking:
    """Return the ranking of the uncorrected posts in `scope` by ascending confidence.

    A score has no confidence, so a regression head gives a pseudo-random order.
    """
    scope = replace(scope, labels={key: label for key, label in scope.labels.items() if not label.is_correction})
    shuffled_id = _predictions.post_id * _SHUFFLE_MULTIPLIER % _SHUFFLE_MODULUS
    ordering = [_predictions.confidence, *([shuffled_id] if scope.has_scores else [])]
    return Ranking(scope, [], ordering, skips_corrected=True)


def rank_by_negativity(scope: Scope, rule: NegativeRule) -> Ranking:
    """Return the ranking of the posts in `scope` that `rule` makes negative, by confidence or most extreme score."""
    return Ranking(scope, [rule.build_condition()], rule.build_ordering())


def rank_by_score(scope: Scope, *, descending: bool) -> Ranking:
    """Return the ranking of the posts in `scope` from the lowest score, or if `descending` from the highest."""
    ordering = [_predictions.score.desc() if descending else _predictions.score.asc()]
    return Ranking(scope, [_predictions.score.is_not(None)], ordering)


def find_top_inputs(connection: Connection, ranking: Ranking, limit: int) -> list[RankedInput]:
    """Return the first `limit` distinct inputs of `ranking`."""
    query, collector = ranking.build_query(connection), _InputCollector(connection, ranking, limit)
    # Every page scans the whole window, so there are at most two.
    for page_size in (_ROWS_PER_INPUT * limit, _MAX_SKIPPED_DUPLICATES):
        rows = connection.execute(query.offset(collector.row_count).limit(page_size)).all()
        collector.add_rows(rows)
        if collector.is_full or len(rows) < page_size:
            break
    return collector.inputs


def find_least_certain(connection: Connection, scope: Scope, limit: int) -> list[RankedInput]:
    """Return the `limit` posts in `scope` with the lowest confidence and no correction."""
    return find_top_inputs(connection, rank_by_uncertainty(scope), limit)


def find_top_inputs_by_topic(
    connection: Connection,
    ranking: Ranking,
    limit: int,
    topic_ids: Collection[int],
    link_conditions: Sequence[ColumnElement[bool]],
) -> dict[int, list[RankedInput]]:
    """Return the first `limit` distinct inputs of `ranking` for each of `topic_ids`, within `link_conditions`.

    One scan reads a page of the joint ranking, which fills the large topics. The next scan has only the others.
    """
    links = schema.post_topics
    query = ranking.build_query(connection).add_columns(links.c.topic_id).order_by(links.c.topic_id)
    query = query.select_from(links.join(schema.predictions, ranking.scope.join_links(links)))
    collectors = {topic_id: _InputCollector(connection, ranking, limit) for topic_id in topic_ids}
    pending = collectors
    while pending:
        # The rows that the pending topics have consumed are exactly the first rows of their joint ranking.
        offset = sum(collector.row_count for collector in pending.values())
        page_query = query.where(match_linked_topics(pending), *link_conditions).offset(offset)
        rows_by_topic = defaultdict(list)
        for row in (rows := connection.execute(page_query.limit(_JOINT_PAGE_SIZE)).all()):
            rows_by_topic[row.topic_id].append(row)
        for topic_id, topic_rows in rows_by_topic.items():
            pending[topic_id].add_rows(topic_rows)
        pending = {
            topic_id: collector
            for topic_id, collector in pending.items()
            if len(rows) == _JOINT_PAGE_SIZE and not collector.is_full and collector.row_count < _MAX_SKIPPED_DUPLICATES
        }
    return {topic_id: collector.inputs for topic_id, collector in collectors.items()}


class _InputCollector:
    """Keeps the first `limit` distinct texts, or texts with aspects, since reposts of one text could fill a list."""

    def __init__(self, connection: Connection, ranking: Ranking, limit: int) -> None:
        self._connection, self._ranking, self._limit = connection, ranking, limit
        self._seen_inputs: set[tuple[str, int]] = set()
        self.inputs: list[RankedInput] = []
        self.row_count = 0

    @property
    def is_full(self) -> bool:
        return len(self.inputs) == self._limit

    def add_rows(self, rows: Sequence[Any]) -> None:
        """Consume the next `rows` of the ranking."""
        self.row_count += len(rows)
        # The first batch is small, since it suffices unless there are many reposts.
        start, batch_size = 0, min(_ROWS_PER_INPUT * self._limit, _MAX_BATCH_SIZE)
        while start < len(rows) and not self.is_full:
            self._add_batch(rows[start : start + batch_size])
            start, batch_size = start + batch_size, _MAX_BATCH_SIZE

    def _add_batch(self, rows: Sequence[Any]) -> None:
        posts_query = select(schema.posts).where(match_ids(schema.posts.c.id, {row.post_id for row in rows}))
        posts, new_rows = {post.id: post for post in self._connection.execute(posts_query)}, []
        for row in rows:
            if (identity := (normalize_text(posts[row.post_id].text), row.aspect_id)) not in self._seen_inputs:
                self._seen_inputs.add(identity)
                new_rows.append((posts[row.post_id], row))
        inputs = (
            ranked
            for ranked in (_load_inputs(self._connection, self._ranking.scope, new_rows) if new_rows else ())
            if not (self._ranking.skips_corrected and any(stored.label.is_correction for stored in ranked.predictions))
        )
        self.inputs += islice(inputs, self._limit - len(self.inputs))


def _load_inputs(connection: Connection, scope: Scope, rows: Sequence[tuple[Any, Any]]) -> Iterator[RankedInput]:
    """Yield the input for each of `rows`: a row of the table of posts, and one of a ranking."""
    post_ids = {post.id for post, _ in rows}
    predictions_by_post, links = load_predictions(connection, post_ids), load_links(connection, post_ids)
    topics = load_linked_topics(connection, links)
    for post, row in rows:
        predictions = [stored for stored in predictions_by_post[post.id] if stored.aspect_id == row.aspect_id]
        prediction = next(stored for stored in predictions if stored.label == scope.labels[row.label_id])
        ranked_post = RankedPost(
            id=post.source_id,
            time=format_iso_time(post.posted_at, scope.zone),
            text=post.text,
            label=prediction.format_label(),
            confidence=None if prediction.label.is_score else round(prediction.confidence, 6),
            release=prediction.label.model_release,
            topics=sorted(
                topics[topic_id].name
                for topic_id, aspect_id in links[post.id].items()
                if aspect_id in (NO_ASPECT, row.aspect_id)
            ),
            heads={
                stored.label.head: stored.format_label()
                for stored in predictions
                if stored.label.name != NOT_APPLICABLE
            },
            aspect=None if row.aspect_id == NO_ASPECT else topics[row.aspect_id].name,
            labels=prediction.label.members,
            score=prediction.score,
            corrected=prediction.label.is_correction,
        )
        yield RankedInput(post.id, ranked_post, predictions)
