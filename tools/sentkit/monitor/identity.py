"""The keys that identify a row's post in every later run.

A row's *legacy key* is the one that `compute_post_key` gives for the default columns alone. Databases hold posts under
it, although it does not separate all posts. A row whose key differs therefore has both.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection
from typing import Any, NamedTuple

from sentkit.data.columns import ColumnSpec
from sentkit.data.formulas import escape_formula
from sentkit.data.table import Table
from sentkit.monitor.cells import find_column, read_identifier, read_text
from sentkit.monitor.schema import compute_digest
from sentkit.monitor.settings import IngestSettings
from sentkit.monitor.timestamps import ParsedTime
from sentkit.runtime.tasks.labels import normalize_name

# These columns are part of a post's key. With a new alias, a file that has that column would be stored again.
ID_COLUMN = ColumnSpec("id_column", "id", ("post_id", "tweet_id", "status_id", "id_str", "mid", "微博id", "编号"))
USER_COLUMN = ColumnSpec(
    "user_column", "user", ("user_id", "username", "author", "screen_name", "用户", "用户昵称", "发布人账号")
)
# In a file of comments, an alias of ID_COLUMN is the id of the post that they reply to.
COMMENT_ID_COLUMN = ColumnSpec(
    "id_column", "comment_id", ("commentid", "reply_id", "review_id", "reviewid", "message_id", "rpid", "评论id")
)
# The id of a crawl, unlike that of a post, a thread or a user, differs between two rows of one post.
_ID_NAME = re.compile(r"(?!crawl|task|job|batch|run|query|search|keyword|topic).*(id(_?str)?|编号)")
_USER_NAME = re.compile(r".*((nick|user|screen|author)[ _.]?name|昵称|用户名)|nick|作者|评论者|评论人")

_SCIENTIFIC_NOTATION = re.compile(r"\d(?:[.,]\d+E\+?|E\+)\d\d?", re.IGNORECASE)
_SPREADSHEET_DIGITS = 15


class Identity(NamedTuple):
    key: bytes | None
    """None if the row has neither an exact id nor a time. `FileSeries` then gives its key."""
    legacy_keys: tuple[bytes, ...]
    """The legacy key and, if a CSV file would escape the text as a formula, that of the escaped text."""
    source_id: str | None


def compute_post_key(text: str, source_id: str | None, key_time: int | None, user: str | None) -> bytes:
    """Return the digest of `source_id` and `text`, or else of `key_time`, `user` and `text`.

    The text is included even with an id, so that files which each number their rows from 1 do not collide.
    """
    text = " ".join(unicodedata.normalize("NFC", text).split())
    return compute_digest("id", source_id, text) if source_id else compute_digest("time", key_time, user, text)


class OccurrenceCounter:
    """Separates the rows of one file that have the same key and different discriminators."""

    def __init__(self) -> None:
        self._counts: Counter[bytes] = Counter()
        self._ordinals: dict[bytes, int] = {}

    def derive_key(self, key: bytes, discriminator: object) -> bytes:
        """Return `key` for the first `discriminator` that occurs with it, and a numbered key for each other one."""
        variant = compute_digest(key.hex(), discriminator)
        if variant not in self._ordinals:
            self._ordinals[variant] = self._counts[key]
            self._counts[key] += 1
        return compute_digest("occurrence", key.hex(), ordinal) if (ordinal := self._ordinals[variant]) else key


class IdentityColumns:
    """The columns of `table` that identify a post. Those at `content_indices` hold its text, time and topics."""

    def __init__(self, table: Table, settings: IngestSettings, content_indices: Collection[int | None]) -> None:
        names = list(map(normalize_name, table.columns))
        self._legacy_id_index = self._id_index = find_column(table, ID_COLUMN, settings.id_column)
        self._is_id_inferred = settings.id_column is None and (self._id_index is None or names[self._id_index] != "id")
        if self._is_id_inferred and len(indices := COMMENT_ID_COLUMN.find_indices(table.columns)) == 1:
            self._id_index = indices[0]
        self.id_indices = {self._id_index, self._legacy_id_index}
        self._user_index = None
        if self._legacy_id_index is None and (
            self._id_index is None or settings.user_column or len(USER_COLUMN.find_indices(table.columns)) == 1
        ):
            self._user_index = find_column(table, USER_COLUMN, settings.user_column)

        excluded = {*content_indices, self._legacy_id_index, self._user_index}
        self._other_indices = [] if settings.id_column == "" else sorted(set(range(len(names))) - excluded)
        user_indices = set(USER_COLUMN.with_name(settings.user_column).find_indices(table.columns))
        if settings.user_column is None:
            user_indices.update(index for index, name in enumerate(names) if _USER_NAME.fullmatch(name))
        self._has_user = self._user_index is not None or bool(user_indices.intersection(self._other_indices))
        self._extra_indices = [
            index
            for index in self._other_indices
            if _ID_NAME.fullmatch(names[index]) or (index in user_indices and self._user_index is None)
        ]
        self._has_zeroed_digits = self._id_index is not None and _has_zeroed_digits(table, self._id_index)

    def has_rounded_id(self, row: list[Any]) -> bool:
        """Return whether the id in `row` has lost digits in a spreadsheet or as a float."""
        source_id = read_identifier(row, self._id_index) or ""
        return bool(_SCIENTIFIC_NOTATION.fullmatch(source_id)) or (self._has_zeroed_digits and _is_long(source_id))

    def identify_row(
        self, row: list[Any], location: str, text: str, time: ParsedTime | None, occurrences: OccurrenceCounter
    ) -> Identity:
        """Return the identity of `row`, which has `text` and `time`.

        `location` is unique to the row, and `occurrences` has seen the earlier rows of its file.
        """
        user, source_id = read_identifier(row, self._user_index), read_identifier(row, self._id_index)
        legacy_time = time.legacy_key_time if time else None
        legacy_id, legacy_texts = (
            read_identifier(row, self._legacy_id_index),
            dict.fromkeys((text, escape_formula(text))),
        )
        legacy_keys = tuple(compute_post_key(legacy_text, legacy_id, legacy_time, user) for legacy_text in legacy_texts)
        is_rounded = self.has_rounded_id(row)
        extra_values = sorted(filter(None, (read_identifier(row, index) for index in self._extra_indices)))
        if source_id and not is_rounded:
            key = compute_post_key(text, source_id, None, None)
            if self._is_id_inferred and self._id_index == self._legacy_id_index and self._extra_indices:
                key = occurrences.derive_key(key, extra_values)
            return Identity(key, legacy_keys, source_id)
        if not time:
            return Identity(None, legacy_keys, None)
        key = compute_post_key(text, None, time.key_time, user)
        if is_rounded or self._extra_indices:
            key = compute_digest("columns", key.hex(), source_id, extra_values)
        if not self._has_user and is_rounded:
            key = occurrences.derive_key(key, location)
        elif not self._has_user and self._other_indices:  # any of them may hold an id or a user
            key = occurrences.derive_key(key, [read_text(row[index]) for index in self._other_indices])
        return Identity(key, legacy_keys, None)


def _is_long(source_id: str) -> bool:
    return len(source_id) > _SPREADSHEET_DIGITS and source_id.isdigit()


def _has_zeroed_digits(table: Table, id_index: int) -> bool:
    """Whether the ids at `id_index` have only zeros after the digits that a spreadsheet keeps. One id may by chance."""
    long_id_count = 0
    for row in table.iter_rows():
        if _is_long(source_id := read_identifier(row, id_index) or ""):
            if source_id[_SPREADSHEET_DIGITS:].strip("0"):
                return False
            long_id_count += 1
    return long_id_count > 1
