from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.monitor.timestamps import TimeColumnParser, TimeError, parse_time
from sentkit.monitor.timezones import find_offset_transitions, parse_timezone
from sentkit.runtime.errors import InputError

SHANGHAI, NEW_YORK = ZoneInfo("Asia/Shanghai"), ZoneInfo("America/New_York")
TIMES = st.datetimes(datetime(2002, 1, 1), datetime(2032, 1, 1)).map(lambda time: time.replace(microsecond=0, fold=0))


def parse_column(texts, order=None, zone=SHANGHAI, year=None):
    column = TimeColumnParser(order, year)
    for text in texts:
        column.narrow_orders(text, "row 1")
    column.check_ambiguity()
    return [
        datetime.fromtimestamp(column.parse_cell(text).to_unix_time(zone), zone).replace(tzinfo=None) for text in texts
    ]


@pytest.mark.parametrize(
    "text",
    [
        *("2020-02-18 23:52", "2020/2/18 23:52", "2020.02.18 23:52:00", "2020-02-18T15:52:00.000Z", "20200218235200"),
        *(
            "2020年2月18日 23:52",
            "2020年02月18日23时52分",
            "20年2月18日 星期二 下午11:52",
            "２０２０－０２－１８　２３：５２",
        ),
        *("2020/2/18 下午11:52:00", "2/18/2020 11:52 PM", "2/18/20 23:52", "18.02.2020, 23:52", "18-Feb-2020 23:52"),
        *("Tue Feb 18 23:52:00 +0800 2020", "Tue, 18 Feb 2020 15:52:00 GMT", "February 18th, 2020 at 11:52 p.m."),
        *("2020-02-18 07:52:00 -0800", "2020-02-18 23:52 GMT+8", "2020-02-18 15:52:00 UTC", "2020-02-18 23:52 CST"),
        *("Tue Feb 18 2020 23:52:00 GMT+0800 (中国标准时间)", "11:52 PM · Feb 18, 2020", "'2020-02-18 23:52"),
        *("2020-02-18 23.52", "18.2.2020 23.52.00", "23:52 18.02.2020", "2020年2月18日晚上23:52"),
        *("1582041120", "1582041120000", "1582041120.0", "43879.9944444", "43879,9944444", "2020-02-18t15:52:00z"),
    ],
)
def test_every_supported_format_parses_to_the_same_time(text):
    assert parse_column([text]) == [datetime(2020, 2, 18, 23, 52)]


@given(
    TIMES, st.integers(-48, 56), st.sampled_from(["%a %b %d %H:%M:%S %z %Y", "%Y/%m/%d %I:%M:%S %p GMT%z", "%F %T%z"])
)
def test_explicit_offset_overrides_the_zone(time, quarters, time_format):
    time = time.replace(tzinfo=timezone(timedelta(minutes=15 * quarters)))
    assert {parsed.to_unix_time(NEW_YORK) for parsed in parse_time(time.strftime(time_format)).values()} == {
        time.timestamp()
    }


@given(
    st.lists(TIMES, min_size=1, max_size=4),
    st.sampled_from(
        [("dmy", "%d/%m/%Y"), ("mdy", "%m-%d-%Y"), ("dmy", "%d.%m.%y"), ("mdy", "%m/%d/%y"), ("ymd", "%y-%m-%d")]
    ),
)
def test_date_column_parses_correctly_or_requires_date_order(times, date_format):
    order, time_format = date_format
    texts = [time.strftime(f"{time_format} %T") for time in times]
    assert parse_column(texts, order) == times
    try:
        assert parse_column(texts) == times
    except InputError as error:
        assert "Set date_order" in str(error)


@given(TIMES, st.sampled_from(["%H:%M:%S", "%I:%M:%S", "%-I点%M分%S秒"]))
def test_chinese_day_period_determines_the_hour(time, time_format):
    day_period = (["凌晨"] * 6 + ["早上"] * 5 + ["中午"] * 3 + ["下午"] * 3 + ["傍晚"] * 2 + ["晚上"] * 5)[time.hour]
    for part in (day_period, "上午" if time.hour < 12 else "下午"):
        assert parse_column([time.strftime(f"%Y年%m月%d日{part}{time_format}")]) == [time]


def test_unambiguous_date_determines_the_column_order():
    assert parse_column(["01/02/2024", "24/02/2024"])[0] == datetime(2024, 2, 1)
    with pytest.raises(InputError, match=r"2024-02-01 \(dmy\) or 2024-01-02 \(mdy\)"):
        parse_column(["01/02/2024", "03/02/2024"])
    with pytest.raises(TimeError, match="one order"):
        parse_column(["24/02/2024", "02/24/2024"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "a year, a month and a day") for text in ("13月08日 23:52", "3分钟前", "23:52", "2020-13-02")),
        *((text, "a year, a month and a day") for text in ("2020-02-30", "Feb 2020", "2020-02-18 10:00 +99")),
        *((f"2024年3月1日 {hour}", "not in the") for hour in ("晚上12点", "晚上1:30", "上午13:00")),
        ("1970-01-01", "between the years"),
        ("1.58204E+12", "lost its last digits"),
        ("2020020823", "not a numeric date"),
        ("2024-11-03 01:30", "occurs twice"),
        ("2024-03-10 02:30", "does not exist"),
        ("2024-03-01 02:30 CST", "is in CST"),
    ],
)
def test_ambiguous_or_invalid_time_raises(text, cause):
    with pytest.raises(TimeError, match=cause):
        parse_column([text], zone=NEW_YORK)


def test_abbreviation_disambiguates_the_repeated_hour():
    summer, winter = (parse_time(f"2024-11-03 01:30 {name}")["ymd"].to_unix_time(NEW_YORK) for name in ("EDT", "EST"))
    assert winter - summer == 3600


@given(st.text("0123456789 :/-.,+年月日TZapmGMT²٣", max_size=24))
def test_parse_time_returns_a_time_or_raises_time_error(text):
    try:
        assert all(parsed.to_unix_time(UTC) > 0 for parsed in parse_time(text).values())
    except TimeError as error:
        assert ". " in str(error)


@pytest.mark.parametrize("name", ["asia/shanghai", "+08:00", "+8", "GMT+8", "utc+0800"])
def test_timezone_round_trips_through_str(name):
    assert datetime(2024, 1, 1, tzinfo=parse_timezone(str(parse_timezone(name)))).utcoffset() == timedelta(hours=8)


def test_offset_transitions_are_exact_to_the_second():
    moments = [(1, 1, 0), (3, 10, 7), (11, 3, 6), (12, 31, 0)]
    first, spring, autumn, last = (int(datetime(2024, *moment, tzinfo=UTC).timestamp()) for moment in moments)
    assert find_offset_transitions(NEW_YORK, first, last) == [(first, -18_000), (spring, -14_400), (autumn, -18_000)]


@pytest.mark.parametrize(
    ("text", "utc_hour"),
    [
        *((f"2023-06-20{zone}", -8) for zone in ("+08:00", "+0800", "+08", " +08:00", " GMT+8")),
        *((date + "+08:00", -8) for date in ("20230620", "2023/6/20", "20 Jun 2023 ", "2023年6月20日")),
        ("2023-06-20-05:00", 5),
        ("2023-06-20Z", 0),
    ],
)
def test_date_with_an_offset_is_the_start_of_that_day(text, utc_hour):
    assert parse_column([text], zone=UTC) == [datetime(2023, 6, 20) + timedelta(hours=utc_hour)]


def test_suffix_that_is_no_offset_makes_every_suffix_a_time_of_day():
    times = parse_column(["2023-06-20-05:00", "2023-06-20-17:23"])
    assert times == [datetime(2023, 6, 20, 5), datetime(2023, 6, 20, 17, 23)]


@pytest.mark.parametrize(
    ("text", "order"),
    [
        *((text, None) for text in ("05月06日 09:15", "5月6日09:15", "05-06 09:15", "May 6 9:15", "6 May 9:15 AM")),
        *(("06-05 09:15", "dmy"), ("5/6 09:15", "mdy")),
    ],
)
def test_year_completes_only_the_dates_without_one(text, order):
    with pytest.raises(TimeError, match=r"has no year\. Set year"):
        parse_column([text], order)
    assert parse_column([text, "2019-12-31"], order, year=2021) == [datetime(2021, 5, 6, 9, 15), datetime(2019, 12, 31)]
