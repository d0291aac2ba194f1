"""The window that a check reads, and whether the database is recent enough for it."""

import time
from dataclasses import dataclass
from datetime import tzinfo

from sqlalchemy import Connection, func, select

from sentkit.monitor import schema
from sentkit.monitor.database import LAST_INGEST_SETTING, load_setting
from sentkit.monitor.scope import Window, parse_duration
from sentkit.monitor.settings import CheckSettings
from sentkit.monitor.timezones import SECONDS_PER_DAY, format_iso_time
from sentkit.runtime.errors import ParameterError, format_parameter

_DEFAULT_WINDOW_SECONDS = SECONDS_PER_DAY
_DEFAULT_MAX_AGE_SECONDS = SECONDS_PER_DAY
_CURRENT_TIME_TOLERANCE_SECONDS = 3600


@dataclass(frozen=True)
class CheckWindow:
    zone: tzinfo
    since: int
    until: int
    """Never after the time of the check."""
    until_key: tuple[str, int] | None
    """What separates the incidents of this window from those of one that ends now. None if it ends now."""
    staleness: str | None
    """Why the data is stale, or None if it is not."""
    staleness_key: tuple[object, ...] | None
    """Equal for checks that judge `staleness` alike. None for a replay of the past, which is never stale."""


def resolve_check_window(connection: Connection, requested: Window, settings: CheckSettings) -> CheckWindow:
    """Return `requested`, the times of `settings`, with a default for each bound and without future times."""
    now = int(time.time()) + 1  # `until` is exclusive, and a post can have the current second
    max_age = parse_duration(settings.max_age)
    if settings.max_age is not None and not max_age:
        raise ParameterError("max_age", settings.max_age, "is not a positive duration like 90m, 24h or 7d.")
    if requested.since is not None and requested.since >= now:
        raise ParameterError("since", settings.since, f"is in the future. Check it and {format_parameter('timezone')}.")
    since_duration, until_duration = parse_duration(settings.since), parse_duration(settings.until)
    posted_at = schema.predictions.c.posted_at
    last_post_at = connection.scalar(select(func.max(posted_at)).where(posted_at < now))

    until = end = now if requested.until is None else min(requested.until, now)
    # Hours that are not ingested yet would lower the volume against that of complete windows.
    if requested.until is None and since_duration is None and (last_post_at or -1) >= (requested.since or 0):
        until = (last_post_at or 0) + 1
    since = until - _DEFAULT_WINDOW_SECONDS if requested.since is None else requested.since

    until_key = None
    if until_duration is not None:
        until_key = ("duration", until_duration)
    elif end < now - _CURRENT_TIME_TOLERANCE_SECONDS:  # a script may give the current time, which differs in each run
        until_key = ("time", end)
    if until_duration is None and end < now - _DEFAULT_MAX_AGE_SECONDS:
        return CheckWindow(requested.zone, since, until, until_key, None, None)

    max_post_age = max_age or _DEFAULT_MAX_AGE_SECONDS
    max_ingest_age = max_age or min(max_post_age, max_post_age if since_duration is None else until - since)
    has_start_date = requested.since is not None and since_duration is None
    min_post_at = min(since, end - max_post_age) if has_start_date and not max_age else end - max_post_age
    staleness = _describe_staleness(connection, requested.zone, last_post_at, min_post_at, end - max_ingest_age)
    staleness_key = (max_age, since_duration, until_duration, has_start_date, until_key is None)
    return CheckWindow(requested.zone, since, until, until_key, staleness, staleness_key)


def _describe_staleness(
    connection: Connection, zone: tzinfo, last_post_at: int | None, min_post_at: int, min_ingest_at: int
) -> str | None:
    """Return why the data is stale, or None. A database of an earlier version has no time of its last ingest."""
    last_ingest_at = load_setting(connection, LAST_INGEST_SETTING)
    if last_ingest_at is not None and int(last_ingest_at) < min_ingest_at:
        return f"no ingest has succeeded since {format_iso_time(int(last_ingest_at), zone)}"
    if last_post_at is None:
        return "every post is dated in the future"
    return f"the newest post is from {format_iso_time(last_post_at, zone)}" if last_post_at < min_post_at else None


def count_future_posts(connection: Connection) -> int:
    """Return the number of posts at `connection` that are dated after now."""
    predictions = schema.predictions.c
    query = select(func.count(predictions.post_id.distinct())).where(predictions.posted_at > int(time.time()))
    return connection.scalar(query) or 0
