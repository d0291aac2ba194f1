"""A file's rows as posts."""

import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import tzinfo
from itertools import count, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from sentkit.data.aspects import find_aspect_column, select_aspect_column
from sentkit.data.columns import ColumnSpec
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import open_table
from sentkit.data.table import EmptyTableError, format_cell
from sentkit.data.table_columns import expand_columns
from sentkit.io.progress import logger
from sentkit.monitor.cells import NULL_VALUES, find_column, list_column_names, read_text
from sentkit.monitor.identity import Identity, IdentityColumns, OccurrenceCounter
from sentkit.monitor.schema import compute_digest
from sentkit.monitor.settings import IngestSettings
from sentkit.monitor.snapshot import open_snapshot
from sentkit.monitor.timestamps import OffsetTransitionError, ParsedTime, TimeColumnParser, TimeError, parse_time
from sentkit.monitor.timezones import SECONDS_PER_DAY
from sentkit.monitor.topics import (
    ASPECT_LIMITS,
    MAX_TOPIC_LENGTH,
    Aspect,
    deduplicate_topics,
    exceeds_aspect_limits,
    extract_hashtags,
    parse_topics,
    split_topics,
)
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.markup import decode_entities
from sentkit.runtime.tasks.labels import normalize_name
from sentkit.serving.bulk import find_unscored_reason

TOPIC_COLUMN = ColumnSpec("topic_column", "topic", ("topics", "话题", "主题"))
# The time is part of a post's key. With a new alias, a file that has that column would be stored again.
TIME_COLUMN = ColumnSpec(
    "time_columns",
    "created_at",
    (
        *("time", "date", "datetime", "timestamp", "created", "created at", "createdat", "posted_at", "published_at"),
        *("publish_time", "tweet_created", "时间", "日期", "发布时间", "创建时间", "评论时间", "微博发布时间"),
    ),
)
_DATE_AND_TIME_COLUMNS = (("date", "time"), ("日期", "时间"))
_WHOLE_TEXT_COLUMNS = {"extended_tweet", "note_tweet", "retweeted_status", "referenced_tweets"}
_MAX_ID_LENGTH = 500
_REPEATED_HEADER = "a repeated header"


@dataclass(frozen=True, slots=True)
class Post:
    key: bytes
    source_id: str | None
    posted_at: int
    time_is_assumed: bool
    text: str
    topics: tuple[str, ...]
    has_time: bool = True
    """If not, `posted_at` is the time of the run."""
    legacy_keys: tuple[bytes, ...] = ()
    """Other keys, under which a database may hold this post."""
    legacy_topics: tuple[str, ...] = ()
    """The unsplit topic cell and the topics with undecoded entities, to which a database may link this post."""
    is_tweet: bool = False
    """Whether the file has a truncated and a whole form of its texts. A database may hold the post in either."""
    brands: tuple[str, ...] = ()
    aspects: tuple[Aspect, ...] = ()
    """Empty unless the model takes aspects."""


class UnidentifiedRow(NamedTuple):
    """A row with neither an exact id nor a time."""

    digest: bytes
    """Of all its cells."""
    legacy_keys: tuple[bytes, ...]


class FileSeries(NamedTuple):
    """What identifies the unidentified rows of a file, together with their indices."""

    name: str
    legacy_row_count: int
    """The number of leading rows that are stored under their legacy keys."""

    def compute_key(self, index: int, legacy_key: bytes) -> bytes:
        """Return the key of the unidentified row at `index`, which has `legacy_key`."""
        if index < self.legacy_row_count:
            return legacy_key
        return compute_digest("file", self.name, index, legacy_key.hex())


class PostFile:
    """The posts in the file at `path`. The constructor parses every time, to infer the file's date order.

    With `spool`, an anonymous temporary file, the rows are copied there and later changes to `path` have no effect.
    `schema` is the model's, and gives the default aspect column.
    """

    def __init__(
        self,
        path: Path,
        settings: IngestSettings,
        read_options: ReadOptions,
        spool: IO[bytes] | None = None,
        schema: Schema | None = None,
    ) -> None:
        self._table = (
            open_snapshot(path, read_options, spool)
            if spool
            else open_table(path, read_options.text_column, read_options.encoding)
        )
        column_names = [settings.id_column, settings.user_column, settings.topic_column, *settings.time_columns]
        schema = schema or Schema()
        column_names.append(select_aspect_column(read_options.aspect_column, schema))
        self._table, self._settings = expand_columns(self._table, column_names), settings
        self._aspect_index = self._find_aspect_column(read_options.aspect_column, schema)
        self._topic_index = find_column(self._table, TOPIC_COLUMN, settings.topic_column)
        self._time_indices = self._find_time_columns(settings.time_columns)
        content_indices = (self._table.text_column_index, self._topic_index, self._aspect_index, *self._time_indices)
        self._identity_columns = IdentityColumns(self._table, settings, content_indices)
        if not self._time_indices and not settings.time_columns:
            self._reject_unnamed_time_column()
        self._time_parser, self._opened_at = TimeColumnParser(settings.date_order, settings.year), int(time.time())
        self.path, self.row_count = path, self._table.row_count
        self.skip_counts: Counter[str] = Counter()
        for location, row in self._iter_usable_rows(self.skip_counts):
            if time_text := self._read_time(row):
                with _add_error_context(location, time_text):
                    self._time_parser.narrow_orders(time_text, location)
        self._time_parser.check_ambiguity()
        if self.skip_counts[_REPEATED_HEADER] == self.row_count:
            raise EmptyTableError(f"{path} has no rows. Pass a file with at least one post.")
        if self.skip_counts.total() == self.row_count:
            raise InputError(
                f"No row of {path} has both a text and a time. "
                f"Check {format_parameter('text_column')} and {format_parameter('time_columns')}."
            )

    def validate_posts(self, zone: tzinfo) -> list[UnidentifiedRow]:
        """Read every post in `zone`, so that a bad row raises before any is stored. Warn of skips and assumptions.

        Returns:
            The rows with neither an exact id nor a time, for `register_file`.
        """
        counts: Counter[str] = Counter()
        unidentified_rows = []
        for location, row, _, parsed, identity in self._iter_identified_rows():
            if len(identity.source_id or "") > _MAX_ID_LENGTH:
                raise InputError(
                    f"{location}: the id is over {_MAX_ID_LENGTH} characters. Check {format_parameter('id_column')}."
                )
            if any(len(topic) > MAX_TOPIC_LENGTH for topic in self._read_topics(row, "")[0]):
                raise InputError(
                    f"{location}: the topic is over {MAX_TOPIC_LENGTH} characters. "
                    f"Check {format_parameter('topic_column')}."
                )
            if any(map(exceeds_aspect_limits, self._read_aspect_cell(row))):
                raise InputError(
                    f"{location}: the aspect is over {ASPECT_LIMITS}. Check {format_parameter('aspect_column')}."
                )
            counts["rounded"] += self._identity_columns.has_rounded_id(row)
            if parsed:
                with _add_error_context(location, self._read_time(row)):
                    unix_time, is_in_transition = _resolve_time(parsed, zone)
                counts["transition"] += is_in_transition
                counts["naive"] += parsed.is_naive and self._settings.timezone is None
                counts["future"] += self._settings.year is not None and unix_time > self._opened_at + SECONDS_PER_DAY
            if not identity.key:
                unidentified_rows.append(UnidentifiedRow(compute_digest(*map(read_text, row)), identity.legacy_keys))

        for reason, skip_count in self.skip_counts.items():
            logger.warning("%s: left out %d rows (%s)", self.path, skip_count, reason)
        if not self._time_indices:
            logger.warning("%s has no time column, so its posts get the time of this run", self.path)
        messages = {
            "naive": f"times have no zone, and are read as {zone}. "
            f"Run again with {format_parameter('timezone')} to confirm or correct that",
            "transition": f"times occur twice or do not exist in {zone}, and get the UTC offset before the change",
            "future": f"times are in the future. Check {format_parameter('year')}",
            "rounded": "ids have lost their last digits, so other columns identify their posts. "
            "Export the column as text",
        }
        for name, message in messages.items():
            if counts[name]:
                logger.warning("%s: %d %s", self.path, counts[name], message)
        if unidentified_rows:
            logger.warning(
                "%s: %d rows have no id and no time, so a post that another file also has is stored twice. "
                "If a column holds ids, set %s",
                *(self.path, len(unidentified_rows), format_parameter("id_column")),
            )
        return unidentified_rows

    def iter_posts(self, zone: tzinfo, series: FileSeries | None = None) -> Iterator[Post]:
        """Yield the post of each usable row.

        Args:
            zone: Applies to times without a UTC offset.
            series: The result of `register_file`, if the file has rows with neither an exact id nor a time.
        """
        series, unidentified_indices = series or FileSeries(str(self.path), 0), count()
        has_tweets = not _WHOLE_TEXT_COLUMNS.isdisjoint(self._table.columns)
        previous_key, previous_text, previous_aspects = b"", None, set[str]()
        for _, row, text, parsed, identity in self._iter_identified_rows():
            key = identity.key or series.compute_key(next(unidentified_indices), identity.legacy_keys[0])
            aspects = self._read_aspect_cell(row)
            if aspects and not identity.key:  # consecutive rows with one text and different aspects are one post
                if text != previous_text or not previous_aspects.isdisjoint(aspects):
                    previous_key, previous_text, previous_aspects = key, text, set()
                key = previous_key
                previous_aspects.update(aspects)
            may_be_legacy = identity.key is not None or key == identity.legacy_keys[0]
            topics, legacy_topics = self._read_topics(row, text)
            yield Post(
                key=key,
                source_id=identity.source_id,
                posted_at=_resolve_time(parsed, zone)[0] if parsed else self._opened_at,
                time_is_assumed=not parsed or (parsed.is_naive and self._settings.timezone is None),
                text=text,
                topics=topics,
                has_time=parsed is not None,
                legacy_keys=tuple(other for other in identity.legacy_keys if may_be_legacy and other != key),
                legacy_topics=legacy_topics,
                is_tweet=has_tweets,
                aspects=tuple(Aspect(name, name) for name in aspects),
            )

    def _iter_identified_rows(self) -> Iterator[tuple[str, list[Any], str, ParsedTime | None, Identity]]:
        """Yield the location, cells, text, time and identity of each usable row."""
        occurrences = OccurrenceCounter()
        for location, row in self._iter_usable_rows(Counter()):
            text, time_text = read_text(row[self._table.text_column_index]), self._read_time(row)
            with _add_error_context(location, time_text):
                parsed = self._time_parser.parse_cell(time_text) if time_text else None
            identity = self._identity_columns.identify_row(row, location, text, parsed, occurrences)
            yield location, row, text, parsed, identity

    def _read_topics(self, row: list[Any], text: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Return the topics in the topic column of `row`, or else the hashtags in `text`, and its `legacy_topics`."""
        if self._topic_index is None:
            topics = extract_hashtags(decode_entities(text))
            legacy_topics = extract_hashtags(text) if "&" in text else ()
        elif isinstance(cell := row[self._topic_index], list):
            names = list(map(read_text, cell))
            topics, legacy_topics = parse_topics(map(decode_entities, names)), parse_topics(names)
        else:
            # Decoded first, because the ";" of an entity is also a separator.
            topics = split_topics(decode_entities(cell := read_text(cell)))
            legacy_topics = (*parse_topics([cell]), *(split_topics(cell) if "&" in cell else ()))
        return topics, tuple(name for name in legacy_topics if name not in topics)

    def _find_aspect_column(self, name: str | None, schema: Schema) -> int | None:
        """Return the index of the column `name`, or by default of that of `schema`, which brands make optional."""
        has_default = ColumnSpec("aspect_column", schema.aspect_column or "").find_indices(self._table.columns)
        if self._settings.brands and (name == "" or (name is None and not has_default)):
            return None
        try:
            return find_aspect_column(self._table, name, schema)
        except InputError as error:
            if name is not None or has_default:
                raise
            raise InputError(f"{error} Or give {format_parameter('brands')}, to find aspects in the texts.") from error

    def _read_aspect_cell(self, row: list[Any]) -> tuple[str, ...]:
        """Return the aspects in the aspect column of `row`: one, or the items of a list."""
        if self._aspect_index is None:
            return ()
        cell = row[self._aspect_index]
        return deduplicate_topics(map(read_text, cell if isinstance(cell, list) else [cell]))

    def _find_time_columns(self, names: Sequence[str]) -> list[int]:
        if names:
            return [index for name in names if (index := find_column(self._table, TIME_COLUMN, name)) is not None]
        columns = list_column_names(self._table, TIME_COLUMN)
        candidates = {normalize_name(columns[index]): index for index in TIME_COLUMN.find_indices(columns)}
        for pair in _DATE_AND_TIME_COLUMNS:
            if candidates.keys() == set(pair):
                return [candidates[name] for name in pair]
        return [] if (index := find_column(self._table, TIME_COLUMN, None)) is None else [index]

    def _reject_unnamed_time_column(self) -> None:
        excluded = {self._table.text_column_index, *self._identity_columns.id_indices}
        for row in islice(self._table.iter_rows(), 20):
            for index, cell in enumerate(map(read_text, row)):
                if index not in excluded and _is_time_like(cell):
                    raise InputError(
                        f'{self._table.name} has no column "{TIME_COLUMN.name}", but "{self._table.columns[index]}" '
                        f"looks like a time. Name it with {format_parameter('time_columns')}, or give "
                        f"{format_parameter('time_columns', '')} for the time of this run."
                    )

    def _read_time(self, row: list[Any]) -> str:
        cells = [
            cell for index in self._time_indices if (cell := read_text(row[index]).strip()).lower() not in NULL_VALUES
        ]
        if len(cells) > 1:  # a workbook's date cell is read as a datetime at midnight
            cells[0] = cells[0].removesuffix(" 00:00:00")
        return " ".join(cells)

    def _iter_usable_rows(self, skip_counts: Counter[str]) -> Iterator[tuple[str, list[Any]]]:
        """Yield each usable row after its location, and count the others by reason in `skip_counts`."""
        header = [normalize_name(column) for column in self._table.columns]
        for row_index, row in enumerate(self._table.iter_rows()):
            reason = find_unscored_reason(format_cell(row[self._table.text_column_index]), MAX_TEXT_BYTES)
            if not reason and self._time_indices and not self._read_time(row):
                reason = "no time"
            elif len(row) > 1 and all(
                normalize_name(read_text(cell)) == name for cell, name in zip(row, header, strict=True)
            ):
                reason = _REPEATED_HEADER
            if reason:
                skip_counts[reason] += 1
            else:
                yield f"{self.path}, row {row_index + 1}", row


def _resolve_time(parsed: ParsedTime, zone: tzinfo) -> tuple[int, bool]:
    """Return the Unix time of `parsed` in `zone`, and whether a change of the UTC offset repeats or skips it."""
    try:
        return parsed.to_unix_time(zone), False
    except OffsetTransitionError as error:
        return error.unix_time, True


@contextmanager
def _add_error_context(location: str, time_text: str) -> Iterator[None]:
    try:
        yield
    except TimeError as error:
        raise InputError(f'{location}: "{time_text[:100]}" {error}.') from error


def _is_time_like(cell: str) -> bool:
    with suppress(TimeError):
        if len(cell) > 5 and parse_time(cell):
            return True
    return bool(re.fullmatch(r"\d+月\d+日", cell) or (5 < len(cell) < 30 and re.search(r"\d:\d\d", cell)))
