"""A `Selection`, resolved to the times, label ids and topic ids of a database."""

import html
import re
import time
from dataclasses import dataclass
from datetime import tzinfo

from sqlalchemy import Connection, FromClause, exists, false, select
from sqlalchemy.sql.elements import ColumnElement

from sentkit.monitor import schema
from sentkit.monitor.database import ASPECT_COLUMN_SETTING, format_ingest_hint, load_setting, load_timezone
from sentkit.monitor.labels import NOT_APPLICABLE, Label, load_labels
from sentkit.monitor.migration import has_schema_item
from sentkit.monitor.rows import match_ids
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.settings import Selection, SentimentSelection, TimeWindow
from sentkit.monitor.timestamps import TimeError, parse_time
from sentkit.monitor.timezones import SECONDS_PER_DAY, parse_timezone
from sentkit.monitor.topics import compute_topic_key, parse_topics, split_topics
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.markup import decode_entities
from sentkit.runtime.tasks.labels import normalize_name

_SECONDS_BY_UNIT = {
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
    "d": SECONDS_PER_DAY,
    "day": SECONDS_PER_DAY,
    "w": 7 * SECONDS_PER_DAY,
    "week": 7 * SECONDS_PER_DAY,
}
_DURATION = re.compile(rf"(\d{{1,4}}(?:\.\d+)?) ?({'|'.join(_SECONDS_BY_UNIT)})s?(?: ago)?")


@dataclass(frozen=True)
class Window:
    zone: tzinfo
    since: int | None
    until: int | None

    def build_time_conditions(self, posted_at: ColumnElement[int]) -> list[ColumnElement[bool]]:
        """Return the WHERE conditions that restrict the column `posted_at` to this window."""
        return [
            *([] if self.since is None else [posted_at >= self.since]),
            *([] if self.until is None else [posted_at < self.until]),
        ]


@dataclass(frozen=True)
class Scope(Window):
    labels: dict[int, Label]
    """The labels of the selected head in every release, by id."""
    topic_ids: list[int]
    """Empty for all topics."""
    aspect_topic_ids: list[int]
    """The topics of the selected aspects. Empty for all predictions, with or without an aspect."""
    aspect_column: str | None
    """None if the database has no aspects. Queries then read no `aspect_id`, which an earlier schema version lacks."""
    groups_by_aspect: bool
    mostly_unknown_column: ColumnElement[bool]
    """The column `mostly_unknown`, or its default in a database of schema version 1."""
    mostly_unknown: bool | None = False
    """Whether the posts are those that are mostly unknown tokens, or the others. None selects both."""

    @property
    def has_scores(self) -> bool:
        """Whether the head is a regression head in any release. If not, queries read no `score`."""
        return any(label.is_score for label in self.labels.values())

    def build_conditions(self) -> list[ColumnElement[bool]]:
        """Return the WHERE conditions that restrict the table of predictions to this scope."""
        columns = schema.predictions.c
        conditions = [match_ids(columns.label_id, self.labels), *self.build_time_conditions(columns.posted_at)]
        if self.mostly_unknown is not None:
            conditions.append(self.mostly_unknown_column if self.mostly_unknown else ~self.mostly_unknown_column)
        if self.topic_ids:
            links = schema.post_topics.alias()
            conditions.append(exists().where(self.join_links(links), match_ids(links.c.topic_id, self.topic_ids)))
        if self.aspect_topic_ids:
            links = schema.post_topics.alias()
            is_selected = match_ids(links.c.topic_id, self.aspect_topic_ids) & (links.c.aspect_id != NO_ASPECT)
            conditions.append(exists().where(self.join_links(links), is_selected))
        return conditions

    def join_links(self, links: FromClause) -> ColumnElement[bool]:
        """Return the condition that joins `links`, the table `post_topics` or an alias of it, to the predictions."""
        columns = schema.predictions.c
        condition = (links.c.posted_at == columns.posted_at) & (links.c.post_id == columns.post_id)
        if self.aspect_column:
            condition &= (links.c.aspect_id == NO_ASPECT) | (links.c.aspect_id == columns.aspect_id)
        return condition


def resolve_window(connection: Connection, window: TimeWindow) -> Window:
    """Return the Unix times of `window`, by default in the time zone of the database at `connection`."""
    zone = load_timezone(connection) if window.timezone is None else parse_timezone(window.timezone)
    since, until = _parse_time_bound("since", window.since, zone), _parse_time_bound("until", window.until, zone)
    if since is not None and until is not None and since >= until:
        problem = f"is not before {format_parameter('until', window.until)}. Swap them."
        raise ParameterError("since", window.since, problem)
    return Window(zone, since, until)


def resolve_scope(connection: Connection, selection: Selection) -> Scope:
    """Return the scope of `selection` in the database at `connection`."""
    window, names = resolve_window(connection, selection), parse_topics(selection.topics)
    topic_ids = list(dict.fromkeys(topic_id for name in names for topic_id in _find_topic_ids(connection, name)))
    labels, column = _select_labels(load_labels(connection), selection.head), schema.predictions.c.mostly_unknown
    aspect_column = load_setting(connection, ASPECT_COLUMN_SETTING)
    groups_by_aspect = isinstance(selection, SentimentSelection) and selection.group_by == "aspect"
    if not aspect_column and (selection.aspects or groups_by_aspect):
        parameter, value = ("aspects", selection.aspects) if selection.aspects else ("group_by", "aspect")
        problem = (
            "needs posts that were labelled by a model that takes aspects, and the database has none. "
            f"To select a brand, use {format_parameter('topics')}."
        )
        raise ParameterError(parameter, value, problem)
    return Scope(
        **vars(window),
        labels=labels,
        topic_ids=topic_ids,
        aspect_topic_ids=sorted({_find_aspect_topic_id(connection, name) for name in selection.aspects}),
        aspect_column=aspect_column,
        groups_by_aspect=groups_by_aspect,
        mostly_unknown_column=column if has_schema_item(connection, column) else false(),
    )


def parse_duration(text: str | None) -> int | None:
    """Return the seconds in `text` if it is a duration like 24h, and None otherwise."""
    match = _DURATION.fullmatch(normalize_name(text or ""))
    return round(float(match[1]) * _SECONDS_BY_UNIT[match[2]]) if match else None


def _parse_time_bound(parameter: str, text: str | None, zone: tzinfo) -> int | None:
    if text is None:
        return None
    if (seconds := parse_duration(text)) is not None:
        return int(time.time()) - seconds
    try:
        candidates = {parsed.to_unix_time(zone) for parsed in parse_time(text).values()}
    except TimeError as error:
        problem = f"{error}. A duration like 90m, 24h or 7d counts back from now."
        raise ParameterError(parameter, text, problem) from error
    if len(candidates) > 1:
        raise ParameterError(parameter, text, "is ambiguous. Write the year first, like 2024-03-01.")
    return candidates.pop()


def _select_labels(labels: dict[int, Label], head: str | None) -> dict[int, Label]:
    if not labels:
        raise InputError(f"The database has no posts yet. {format_ingest_hint()}")
    head_labels = {
        label_id: label
        for label_id, label in labels.items()
        if (label.head_number == 0 if head is None else normalize_name(label.head) == normalize_name(head))
        and label.name != NOT_APPLICABLE
    }
    if not head_labels:
        heads = ", ".join(dict.fromkeys(label.head for label in labels.values()))
        raise ParameterError("head", head, f"is not a head of any stored post (heads: {heads}).")
    return head_labels


def _match_topic_name(name: str) -> ColumnElement[bool]:
    """Return the condition that a topic is `name`, which a database may hold with or without HTML entities."""
    spellings = {name, decode_entities(name), html.escape(name, quote=False)}
    return schema.topics.c.digest.in_(sorted(map(compute_topic_key, spellings)))


def _find_aspect_topic_id(connection: Connection, name: str) -> int:
    links, topics = schema.post_topics.c, schema.topics.c
    is_aspect = exists().where(links.topic_id == topics.id, links.aspect_id != NO_ASPECT)
    topic_id = connection.scalar(select(topics.id).where(_match_topic_name(name), is_aspect))
    if topic_id is None:
        problem = "is not an aspect of any stored post. `sentkit monitor report --group-by aspect` lists them."
        raise ParameterError("aspects", name, problem)
    return int(topic_id)


def _find_topic_ids(connection: Connection, name: str) -> list[int]:
    """Return the id of the topic `name`, and the ids of the topics that `ingest` splits it into, if all are stored."""
    whole_ids, *part_ids = (
        connection.scalars(select(schema.topics.c.id).where(_match_topic_name(topic))).all()
        for topic in (name, *split_topics(decode_entities(name)))
    )
    if not (topic_ids := [*whole_ids, *(topic_id for ids in part_ids if all(part_ids) for topic_id in ids)]):
        raise ParameterError("topics", name, "is not a topic of any stored post. `sentkit monitor report` lists them.")
    return topic_ids
