"""Time zone names and UTC offsets."""

import re
from bisect import bisect_left
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from sentkit.runtime.errors import ParameterError

SECONDS_PER_DAY = 86_400
_OFFSET = re.compile(r"(?:UTC|GMT)? ?([+-])(0?\d|1[0-4])(?::?([0-5]\d))?", re.IGNORECASE)


def parse_fixed_offset(name: str) -> tzinfo | None:
    """Return the zone for `name` if it is UTC or an offset. GMT+8 is east of Greenwich, unlike in POSIX."""
    if name.upper() in ("Z", "UTC", "GMT"):
        return UTC
    if not (match := _OFFSET.fullmatch(name)):
        return None
    sign, hours, minutes = match.groups("0")
    return timezone(int(f"{sign}1") * timedelta(hours=int(hours), minutes=int(minutes)))


def parse_timezone(name: str) -> tzinfo:
    """Return the zone for `name`, an IANA name or an offset. The result's `str` parses to the same zone."""
    if zone := parse_fixed_offset(name.strip()):
        return zone
    iana_names = {iana_name.lower(): iana_name for iana_name in available_timezones()}
    if iana_name := iana_names.get(name.strip().lower().replace(" ", "_")):
        return ZoneInfo(iana_name)
    raise ParameterError("timezone", name, "is not a time zone. Use one like Asia/Shanghai, UTC or +08:00.")


def format_iso_time(unix_time: int, zone: tzinfo) -> str:
    """Return `unix_time` in ISO 8601, with the offset of `zone`."""
    return datetime.fromtimestamp(unix_time, zone).isoformat()


def find_offset_transitions(zone: tzinfo, first: int, last: int) -> list[tuple[int, int]]:
    """Return the Unix time and the UTC offset in seconds of `zone`, at `first` and at each change up to `last`."""

    def get_offset(unix_time: int) -> int:
        return int((datetime.fromtimestamp(unix_time, zone).utcoffset() or timedelta()).total_seconds())

    transitions = [(first, get_offset(first))]
    for start in range(first, last, SECONDS_PER_DAY):
        if (offset := get_offset(start + SECONDS_PER_DAY)) != transitions[-1][1]:
            seconds = range(start, start + SECONDS_PER_DAY)
            index = bisect_left(seconds, True, key=lambda second: get_offset(second) != get_offset(start))
            transitions.append((start + index, offset))
    return transitions
