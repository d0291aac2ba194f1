"""Parsing of dates and times in the formats of common exports. An ambiguous time is an error."""

import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from itertools import combinations
from typing import get_args

from dateutil import parser

from sentkit.monitor.settings import DateOrder
from sentkit.monitor.timezones import SECONDS_PER_DAY, parse_fixed_offset
from sentkit.runtime.errors import InputError, format_parameter

DATE_ORDERS: tuple[DateOrder, ...] = get_args(DateOrder)

_YEARS = range(1990, 2100)
_LEAP_YEAR = 2000
_MAX_LENGTH = 100
_EXCEL_EPOCH = datetime(1899, 12, 30)
_FORMAT_HINT = "Write it like 2024-03-01 14:30"
_REWRITES = (
    (r"^'|\(.*\)$|(星期|周)[一二三四五六日天]|·", " "),
    (r"^(\d\d) ?年", r"20\1年"),
    (r"(\d+) ?年 ?(\d+) ?月 ?(\d+) ?[日号]?", r"\1-\2-\3 "),
    (r"(\d+)[时点](\d+)分(\d+)秒", r"\1:\2:\3"),
    (r"(\d+)[时点](\d+)分?", r"\1:\2"),
    (r"(\d+)点半", r"\1:30"),
    (r"(\d+)[时点]", r"\1:00"),
    (r"(?i)\b([ap])\.m\.", r"\1m"),
    (r"\s+", " "),
    (r"^([^:]*\d,?[ T]\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3"),
    (r"^([^:]*\d,?[ T]\d\d?)\.(\d\d)$", r"\1:\2"),
)
# Spreadsheets write 上午 and 下午 for AM and PM. 晚上 ends at midnight, after which the date is ambiguous.
_HOURS_BY_DAY_PERIOD = {
    **dict.fromkeys(("凌晨", "清晨", "早上", "上午"), range(12)),
    "中午": range(10, 15),
    "下午": range(12, 24),
    **dict.fromkeys(("傍晚", "晚上"), range(16, 24)),
}
_DAY_PERIOD = re.compile(rf"({'|'.join(_HOURS_BY_DAY_PERIOD)}) ?(\d\d?)(?=:)")
# After a time of day: a UTC offset, or an abbreviation like CST that is not a month or a weekday.
_ZONE = re.compile(
    r"(?P<clock>\d:\d\d(?:[.,]\d+)?(?: ?[AaPp][Mm])?) ?"
    r"(?P<zone>(?i:(?:UTC|GMT)? ?[+-]\d[\d:]*|UTC|GMT|Z)|(?!OCT|SAT|SEPT)[A-Z]{2,3}T)(?= |$)"
)
_NUMERIC_DATE = re.compile(r"(?<![\d:./-])(\d\d?)([./-]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?![\d:])")
_YEAR_FIRST = re.compile(r"(?<!\d)(\d{4})([./-]) ?(\d\d?)\2 ?(\d\d?)(?!\d)")

# A date and a UTC offset with no time of day, as in XML Schema. Python reads the sign as a separator.
_DATE_WITH_OFFSET = re.compile(
    r"(?P<date>[^:]*?[\d日]) ?(?P<zone>(?:UTC|GMT) ?[+-]\d[\d:]*|\+\d[\d:]*|-\d\d:?\d\d|UTC|GMT|Z)", re.IGNORECASE
)
_DATE_WITHOUT_YEAR = re.compile(
    r"(?:(?P<month_first>\d\d? ?月 ?\d\d?|\d\d?-\d\d?(?= |$))|\d\d?(?P<separator>[./])\d\d?(?= |$)"
    r"|(?:\d\d? )?[A-Za-z]{3,9}(?: \d\d?(?![\d:]))?)(?!.*(?<![+\d-])\d{4})"
)


class TimeError(ValueError):
    """An invalid time. The message is a predicate and a hint, to which the caller prepends the time."""


class OffsetTransitionError(TimeError):
    """A local time that occurs twice or never. `unix_time` is its value at the UTC offset before the transition."""

    def __init__(self, message: str, unix_time: int) -> None:
        super().__init__(message)
        self.unix_time = unix_time


@dataclass(frozen=True)
class ParsedTime:
    """A time as it is written, before a default time zone is applied."""

    time: datetime
    abbreviation: str | None = None
    naive_time: datetime | None = None
    """For a text like 2024-03-01-05:00, the time if its suffix is a time of day. It may be a UTC offset instead."""

    @property
    def key_time(self) -> int:
        """The time in a post's key. It is independent of the default zone, so a run with another finds the post."""
        return int(self.time.replace(tzinfo=self.time.tzinfo or UTC).timestamp())

    @property
    def legacy_key_time(self) -> int:
        return (ParsedTime(self.naive_time) if self.naive_time else self).key_time

    @property
    def is_naive(self) -> bool:
        return self.time.tzinfo is None

    def to_unix_time(self, zone: tzinfo) -> int:
        """Return the seconds since 1970. `zone` applies if the time is naive."""
        if not self.is_naive:
            return int(self.time.timestamp())
        folds = [self.time.replace(tzinfo=zone, fold=fold) for fold in (0, 1)]
        candidates = {int(time.timestamp()) for time in folds if self.abbreviation in (None, time.tzname())}
        if not candidates:
            raise TimeError(
                f"is in {self.abbreviation}, which {zone} does not use on that day. "
                f"Set {format_parameter('timezone')} to the intended zone, like Asia/Shanghai or America/Chicago"
            )
        if len(candidates) > 1:
            problem = "occurs twice" if folds[0].timestamp() < folds[1].timestamp() else "does not exist"
            raise OffsetTransitionError(
                f"{problem} in {zone}, because the UTC offset changes. "
                f"Append its offset, or set {format_parameter('timezone')} to a fixed one, like {folds[0]:%z}",
                int(folds[0].timestamp()),
            )
        return candidates.pop()


@lru_cache(maxsize=4096)
def parse_time(text: str) -> dict[DateOrder, ParsedTime]:
    """Return the time in `text` for each date order under which it is valid. Raise TimeError if there is none."""
    if len(text) > _MAX_LENGTH:
        raise TimeError(f"is not a time. {_FORMAT_HINT}")
    text = unicodedata.normalize("NFKC", text).replace("−", "-").strip()
    if not (candidates := _apply_date_offset(text, _parse_any_format(text))):
        raise TimeError(f"is not a time with a year, a month and a day. {_FORMAT_HINT}")
    if not (candidates := {order: parsed for order, parsed in candidates.items() if parsed.time.year in _YEARS}):
        raise TimeError(f"is not between the years {_YEARS[0]} and {_YEARS[-1]}. {_FORMAT_HINT}")
    return candidates


def _parse_any_format(text: str) -> dict[DateOrder, ParsedTime]:
    time = _parse_number(text) or _parse_iso(text)
    return dict.fromkeys(DATE_ORDERS, ParsedTime(time)) if time else _parse_free_form(text)


def _apply_date_offset(text: str, candidates: dict[DateOrder, ParsedTime]) -> dict[DateOrder, ParsedTime]:
    """Return `candidates`, or the start of the day if `text` is a date with a UTC offset."""
    match = _DATE_WITH_OFFSET.fullmatch(text)
    if not match or not all(parsed.is_naive for parsed in candidates.values()):
        return candidates
    try:
        dates = {order: parsed for order, parsed in _parse_any_format(match["date"]).items() if parsed.is_naive}
    except TimeError:
        dates = {}
    if not dates:
        return candidates
    zone = parse_fixed_offset(match["zone"])
    offset = zone.utcoffset(None) if zone else None
    if offset is None or offset < timedelta(hours=-12) or offset % timedelta(minutes=15):
        return {order: replace(parsed, naive_time=parsed.time) for order, parsed in candidates.items()}
    return {
        order: ParsedTime(
            parsed.time.replace(tzinfo=zone), naive_time=candidates[order].time if order in candidates else None
        )
        for order, parsed in dates.items()
    }


def _insert_year(text: str, year: int, date_order: DateOrder | None) -> str | None:
    """Return `text` with `year`, or None unless it starts with a date that has no year."""
    text = unicodedata.normalize("NFKC", text).strip()
    if not (match := _DATE_WITHOUT_YEAR.match(text)):
        return None
    if "月" in match[0]:
        return f"{year}年{text}"
    if match["month_first"] and date_order != "dmy":  # Weibo's 03-01
        return f"{year}-{text}"
    return f"{match[0]}{'-' if match['month_first'] else match['separator'] or ' '}{year}{text[match.end() :]}"


def _parse_number(text: str) -> datetime | None:
    if re.fullmatch(r"\d([.,]\d{1,7})?E\+?\d+", text, re.IGNORECASE):
        raise TimeError("has lost its last digits in a spreadsheet. Export the column again, as text")
    if not (match := re.fullmatch(r"([0-9]+)(?:[.,]([0-9]+))?", text)):
        return None
    digits, value = match[1], float(text.replace(",", "."))
    if len(digits) == 5:  # a spreadsheet's serial date
        return _EXCEL_EPOCH + timedelta(seconds=round(value * SECONDS_PER_DAY))
    if len(digits) in (10, 13, 16, 19) and digits < "2":  # Unix time in s, ms, µs or ns, unlike 2020020823
        return datetime.fromtimestamp(int(digits[:10]), UTC)
    if len(digits) in (8, 12, 14):
        with suppress(ValueError):
            return datetime.strptime(digits.ljust(14, "0"), "%Y%m%d%H%M%S")
    raise TimeError(f"is not a numeric date or a Unix time. {_FORMAT_HINT}, or as seconds since 1970")


def _parse_iso(text: str) -> datetime | None:
    if not re.search(r"[ T]\d\d\.", text):  # Python would read 14.30 as 14:00:00.30
        with suppress(ValueError):
            return datetime.fromisoformat(text)
    return None


def _convert_to_24_hours(match: re.Match[str]) -> str:
    day_period, written_hour = match[1], int(match[2])
    for hour in _HOURS_BY_DAY_PERIOD[day_period]:
        if written_hour in (hour, hour % 12, hour % 12 or 12):
            return f" {hour}"
    raise TimeError(f"has an hour that is not in the {day_period} of that day. {_FORMAT_HINT}")


def _parse_free_form(text: str) -> dict[DateOrder, ParsedTime]:
    for pattern, replacement in _REWRITES:
        text = re.sub(pattern, replacement, text).strip()
    text = _DAY_PERIOD.sub(_convert_to_24_hours, text)
    zone = abbreviation = None
    if match := _ZONE.search(text):
        text, zone = text[: match.end("clock")] + text[match.end() :], parse_fixed_offset(match["zone"])
        if not zone and not match["zone"].isalpha():
            return {}
        abbreviation = None if zone else match["zone"]
    variants = _expand_date_orders(text)
    times = {variant: _parse_complete_date(variant) for variant in set(variants.values())}
    return {
        order: ParsedTime(time.replace(tzinfo=zone), abbreviation)
        for order, variant in variants.items()
        if (time := times[variant])
    }


def _expand_date_orders(text: str) -> dict[DateOrder, str]:
    """Rewrite `text` for each date order with a month name and a full year, or dateutil would reorder the numbers."""
    if match := _YEAR_FIRST.search(text):
        dates = dict.fromkeys(DATE_ORDERS, match.group(1, 3, 4))
    elif match := _NUMERIC_DATE.search(text):
        dates = {"dmy": match.group(4, 3, 1), "mdy": match.group(4, 1, 3), "ymd": match.group(1, 3, 4)}
    else:
        return dict.fromkeys(DATE_ORDERS, text)
    return {
        order: f"{day} {parser.parserinfo.MONTHS[int(month) - 1][0]} {f'20{year}'[-4:]} "
        f"{text[: match.start()]} {text[match.end() :]}"
        for order, (year, month, day) in dates.items()
        if len(year) > 1 and 1 <= int(month) <= 12 and len(day) <= 2
    }


def _parse_complete_date(text: str) -> datetime | None:
    """Return None unless `text` has a full date. dateutil fills gaps from a default, so two defaults must agree."""

    def reject_zone(name: str | None, offset: int | None) -> None:
        if name or offset is not None:
            raise ValueError("unexpected time zone")

    try:
        first, second = (
            parser.parse(text, default=default, tzinfos=reject_zone)
            for default in (datetime(2000, 1, 1), datetime(2004, 3, 2))
        )
    except (ValueError, OverflowError):
        return None
    return first if first == second else None


class TimeColumnParser:
    """Parses the times of one file. They have one date order, so a date like 24/02/2024 disambiguates the others.

    Likewise, 2024-03-01-17:23 shows that the suffix of 2024-03-01-05:00 is a time of day and not a UTC offset.
    `year` completes the dates that have none.
    """

    def __init__(self, date_order: DateOrder | None, year: int | None = None) -> None:
        self._date_order, self._year, self._has_time_suffixes = date_order, year, False
        self._orders = [date_order] if date_order else list(DATE_ORDERS)
        self._ambiguities: dict[frozenset[DateOrder], tuple[str, str]] = {}

    def narrow_orders(self, text: str, location: str) -> None:
        """Discard the date orders under which `text` is invalid. `location` is for `check_ambiguity`'s error."""
        candidates = self._parse_with_year(text)
        self._has_time_suffixes |= any(parsed.is_naive and parsed.naive_time for parsed in candidates.values())
        if not (orders := [order for order in self._orders if order in candidates]):
            raise TimeError(
                f"is not a date in the order {' or '.join(self._orders)}, "
                f"which {format_parameter('date_order')} or an earlier row has set. Write all dates in one order"
            )
        self._orders = orders
        for first, second in combinations(orders, 2):
            if candidates[first] != candidates[second]:
                self._ambiguities.setdefault(frozenset((first, second)), (text, location))

    def check_ambiguity(self) -> None:
        """Raise InputError if the remaining orders disagree on a time. Call it after `narrow_orders` has seen all."""
        for orders, (text, location) in self._ambiguities.items():
            if orders <= set(self._orders):
                candidates = self._parse_with_year(text)
                dates = " or ".join(f"{candidates[order].time:%Y-%m-%d} ({order})" for order in self._orders)
                raise InputError(f'{location}: "{text}" could be {dates}. Set {format_parameter("date_order")}.')

    def parse_cell(self, text: str) -> ParsedTime:
        """Return the time in `text` under the column's date order."""
        self.narrow_orders(text, "")
        parsed = self._parse_with_year(text)[self._orders[0]]
        return ParsedTime(parsed.naive_time) if self._has_time_suffixes and parsed.naive_time else parsed

    def _parse_with_year(self, text: str) -> dict[DateOrder, ParsedTime]:
        try:
            return parse_time(text)
        except TimeError as error:
            if not (completed := _insert_year(text, self._year or _LEAP_YEAR, self._date_order)):
                raise
            try:
                candidates = parse_time(completed)
            except TimeError:
                raise error from None
            if self._year is None:
                raise TimeError(
                    f"has no year. Set {format_parameter('year')} to the year in which the posts were collected"
                ) from None
            return candidates
