"""The settings of the monitor's commands. The CLI imports this module without the extra `monitor`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from sentkit.settings import Settings, declare_setting

DateOrder = Literal["dmy", "mdy", "ymd"]
Period = Literal["hour", "day"]
Language = Literal["en", "zh"]
Grouping = Literal["topic", "aspect"]
WebhookFormat = Literal["json", "slack", "dingtalk", "feishu", "wecom"]

# The database URL and the webhook URL are not settings: they hold secrets, and a ParameterError shows its value.


@dataclass(frozen=True)
class TimezoneSettings(Settings):
    timezone: str | None = declare_setting(
        None, "Such as Asia/Shanghai or +08:00. By default, the last one given to ingest, or UTC.", metavar="ZONE"
    )


@dataclass(frozen=True)
class BrandSettings(Settings):
    brands: Sequence[str] = declare_setting(
        (),
        "A brand and the words that name it, or a file of such lines. It is a topic of each post that has one of the "
        "words, and gets its own label from a model that takes aspects.",
        option="--brand",
        metavar="NAME=WORD,WORD",
    )


@dataclass(frozen=True)
class IngestSettings(BrandSettings, TimezoneSettings):
    """How to read the metadata of posts. A column that is None is found by name, and one that is "" is not used."""

    id_column: str | None = declare_setting(
        None, "The column of post ids. By default, found by name; '' for none.", metavar="COLUMN"
    )
    user_column: str | None = declare_setting(
        None, "The column of users, which distinguishes posts that have no id.", metavar="COLUMN"
    )
    time_columns: Sequence[str] = declare_setting(
        (), "The column of times, or that of dates and then of times of day.", option="--time-column", metavar="COLUMN"
    )
    topic_column: str | None = declare_setting(
        None, "The column of topics. Without one, a post's hashtags are its topics.", metavar="COLUMN"
    )
    date_order: DateOrder | None = declare_setting(None, "The order of day, month and year in dates like 01/02/2024.")
    year: int | None = declare_setting(
        None, "The year of dates that have none, like 03月01日.", metavar="YEAR", ge=1990, le=2099
    )


@dataclass(frozen=True)
class TimeWindow(TimezoneSettings):
    since: str | None = declare_setting(
        None, "Only posts from this time on: a date and time, or a duration before now like 24h or 7d.", metavar="TIME"
    )
    until: str | None = declare_setting(None, "Only posts before this time.", metavar="TIME")


@dataclass(frozen=True)
class Selection(TimeWindow):
    """Which stored posts to read, and which head's predictions."""

    topics: Sequence[str] = declare_setting((), "Only posts with this topic.", option="--topic", metavar="NAME")
    head: str | None = declare_setting(
        None, "The head to read. By default, the first head of the model that classified each post.", metavar="NAME"
    )
    aspects: Sequence[str] = declare_setting(
        (), "Only the labels toward this aspect or brand.", option="--aspect", metavar="NAME"
    )


@dataclass(frozen=True)
class SentimentSelection(Selection):
    negative: Sequence[str] = declare_setting(
        (), "A label that counts as negative. By default, inferred from the labels' names.", metavar="LABEL"
    )
    negative_below: float | None = declare_setting(None, "A regression head's score under this counts as negative.")
    negative_above: float | None = declare_setting(None, "A regression head's score over this counts as negative.")
    group_by: Grouping = declare_setting("topic", "Whether to group by all topics, or only by those that are aspects.")


@dataclass(frozen=True)
class ReportSettings(SentimentSelection):
    by: Period | None = declare_setting(None, "The timeline's period. By default, hour for up to 14 days of posts.")
    top: int = declare_setting(20, "The number of topics to rank.", ge=1, le=1000)
    language: Language = declare_setting("en", "The language of the page and the summary.", option="--lang")


@dataclass(frozen=True)
class CheckSettings(SentimentSelection):
    since: str | None = declare_setting(
        None,
        "The start of the window: a date and time, or a duration before now like 2h or 7d. By default, the window is "
        "the last 24 hours of posts.",
        metavar="TIME",
    )
    threshold: float | None = declare_setting(
        None,
        "The highest fraction of negative posts that passes. For 15%, write 0.15. By default, each topic is compared "
        "with its own recent history.",
        metavar="FRACTION",
        ge=0,
        lt=1,
    )
    min_posts: int = declare_setting(20, "A topic with fewer posts passes.", ge=1)
    max_age: str | None = declare_setting(
        None,
        "The check fails if the newest post or the last successful ingest is older than this. By default, 24h.",
        metavar="DURATION",
    )


@dataclass(frozen=True)
class WebhookSettings(Settings):
    webhook_format: WebhookFormat | None = declare_setting(
        None, "The format of the webhook's messages. By default, inferred from the URL's host."
    )


@dataclass(frozen=True)
class ReviewSettings(Selection):
    limit: int = declare_setting(200, "The number of posts to export.", ge=1, le=10_000)


@dataclass(frozen=True)
class ApplySettings(Settings):
    confirm_unchanged: bool = declare_setting(
        False, "Store the labels that nobody changed as correct, too.", option="--confirm-unchanged"
    )
    allow_new_labels: bool = declare_setting(
        False, "Accept a corrected label that the model does not have.", option="--allow-new-labels"
    )


@dataclass(frozen=True)
class RescoreSettings(BrandSettings, TimeWindow):
    """Which stored posts to label again, and the brands to find in them."""
