"""Sentiment over time, by topic and by brand."""

from dataclasses import dataclass

from sqlalchemy import Connection

from sentkit.io.progress import logger
from sentkit.monitor import queries, schema
from sentkit.monitor.aggregation import Aggregator, PeriodCounts, group_rows
from sentkit.monitor.brand_comparison import (
    BrandSummary,
    choose_trend_periods,
    count_by_brand_and_period,
    find_brands,
    summarize_brands,
)
from sentkit.monitor.database import Database
from sentkit.monitor.messages import load_messages
from sentkit.monitor.negative_rule import NegativeRule, exclude_unrelated_releases, resolve_negative_rule
from sentkit.monitor.polarity import UnknownPolarityError
from sentkit.monitor.ranking import (
    RankedPost,
    Ranking,
    find_top_inputs,
    find_top_inputs_by_topic,
    rank_by_negativity,
    rank_by_score,
    rank_by_uncertainty,
)
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.scope import resolve_scope
from sentkit.monitor.settings import Grouping, Language, Period, ReportSettings
from sentkit.monitor.timezones import SECONDS_PER_DAY, format_iso_time
from sentkit.runtime.errors import ParameterError, format_parameter

PERIOD_SECONDS: dict[Period, int] = {"hour": 3600, "day": SECONDS_PER_DAY}

_RANKED_POST_COUNT = 20
_MAX_TOPIC_TIMELINES = 20
_MAX_DAYS_HOURLY_BY_DEFAULT = 14
_MAX_DAYS_HOURLY = 800


@dataclass(frozen=True)
class TopicSummary:
    topic: str
    posts: int
    negative: int | None
    negative_share: float | None
    timeline: list[PeriodCounts] | None
    """Only for the first `_MAX_TOPIC_TIMELINES` topics."""
    mean_score: float | None


@dataclass(frozen=True)
class Report:
    """The fields, here and in the nested classes, are JSON keys of `monitor report`.

    `posts`, `selected`, `negative` and the values of `labels` are counts of posts. In all but this class's `posts` and
    `distinct_posts`, a post counts once for each of its aspects. `negative` and `negative_share` are None if it is
    unknown what is negative, and `mean_score` if no post has a score.
    """

    posts: int
    """The number of stored posts, selected or not."""
    selected: int
    mostly_unknown: int
    """The posts of the selection that are mostly unknown tokens. Only this and `posts` count them."""
    negative: int | None
    labels: dict[str, int]
    negative_labels: list[str]
    releases: list[str]
    timezone: str
    first: str | None
    last: str | None
    by: Period
    timeline: list[PeriodCounts]
    topics: list[TopicSummary]
    most_negative: list[RankedPost]
    least_certain: list[RankedPost]
    task: str
    """Of the head in its latest release."""
    group_by: Grouping
    distinct_posts: int
    corrected: int
    """The selected posts whose label is a person's. The others are model-labelled."""
    label_shares: dict[str, float]
    """`labels` as fractions of `selected`. For a multilabel head, they need not sum to 1."""
    mean_score: float | None
    negative_below: float | None
    negative_above: float | None
    lowest_scores: list[RankedPost]
    highest_scores: list[RankedPost]
    brands: list[BrandSummary]
    brand_count: int
    """The number of brands and aspects in the selection. `brands` has only the first of them."""


@dataclass(frozen=True)
class TopicView:
    """What the page shows while its filter selects a topic or a brand."""

    name: str
    is_brand: bool
    timeline: list[PeriodCounts]
    posts: dict[str, list[RankedPost]]
    """By the name of the corresponding field of `Report`."""


def describe_exclusion(post_count: int, language: Language = "en") -> str:
    """Return the sentence that reports `post_count` posts of mostly unknown tokens, or "" if there are none."""
    return load_messages(language).format("exclusion", count=post_count) if post_count else ""


def build_report(database_url: str, settings: ReportSettings) -> Report:
    """Return the report on the posts at `database_url` that `settings` selects, read from one snapshot."""
    with Database(database_url) as database, database.begin_read() as connection:
        return _ReportReader(connection, settings).report


def build_report_with_views(database_url: str, settings: ReportSettings) -> tuple[Report, list[TopicView]]:
    """Return the result of `build_report`, and from the same snapshot a view of each brand and of the first topics."""
    with Database(database_url) as database, database.begin_read() as connection:
        reader = _ReportReader(connection, settings)
        return reader.report, reader.read_views()


class _ReportReader:
    """Reads `report` from `connection`, and keeps what `read_views` needs."""

    def __init__(self, connection: Connection, settings: ReportSettings) -> None:
        self._connection, self._settings = connection, settings
        self._scope = scope = exclude_unrelated_releases(connection, resolve_scope(connection, settings), settings)
        self._rule: NegativeRule | None = None
        try:
            self._rule = resolve_negative_rule(connection, scope, settings)
        except UnknownPolarityError as error:
            logger.warning("%s Until then, the report has no negative share.", error)
        self._aggregator = Aggregator(scope, self._rule)
        self._time_range = time_range = queries.find_time_range(connection, scope)
        self._period = _choose_period(
            settings.by, (time_range[1] - time_range[0]) / SECONDS_PER_DAY if time_range else 0
        )
        self._period_column = queries.build_period_column(scope, time_range or (0, 0), PERIOD_SECONDS[self._period])
        self._task_label = next(label for label in reversed(scope.labels.values()) if not label.is_correction)
        self._rankings = self._list_rankings()
        self._topics = self._read_topics()
        self._brands = find_brands(connection, scope, min(settings.top, _MAX_TOPIC_TIMELINES))
        self.report = self._read_report()

    def _list_rankings(self) -> dict[str, Ranking]:
        """Return the rankings that apply to the head, by the name of their field in `Report`."""
        rankings = {"most_negative": rank_by_negativity(self._scope, self._rule)} if self._rule else {}
        if not self._task_label.is_score:
            rankings["least_certain"] = rank_by_uncertainty(self._scope)
        if self._scope.has_scores:
            rankings["lowest_scores"] = rank_by_score(self._scope, descending=False)
            rankings["highest_scores"] = rank_by_score(self._scope, descending=True)
        return rankings

    def _read_topics(self) -> dict[int, TopicSummary]:
        connection, scope, rule = self._connection, self._scope, self._rule
        topics = queries.count_by_topic(connection, scope, rule, self._settings.top)
        topic_ids = [topic.id for topic in topics[:_MAX_TOPIC_TIMELINES]]
        rows = group_rows(queries.count_by_topic_and_period(connection, scope, rule, self._period_column, topic_ids))
        return {
            topic.id: TopicSummary(
                topic.topic,
                topic.posts,
                topic.negative if rule else None,
                topic.negative_share if rule else None,
                self._aggregator.build_timeline(rows[topic.id]) if topic.id in rows else None,
                topic.mean_score,
            )
            for topic in topics
        }

    def _read_report(self) -> Report:
        connection, scope, settings, time_range = self._connection, self._scope, self._settings, self._time_range
        rows = queries.count_by_period(connection, scope, self._rule, self._period_column)
        totals = self._aggregator.sum_rows(rows)
        label_counts = self._aggregator.complete_label_counts(totals)
        posts = {
            name: [ranked.post for ranked in find_top_inputs(connection, ranking, _RANKED_POST_COUNT)]
            for name, ranking in self._rankings.items()
        }
        brand_rows = count_by_brand_and_period(connection, scope, self._rule, self._period_column, self._brands)
        trend_periods = choose_trend_periods([row[0] for row in rows], PERIOD_SECONDS[self._period])
        return Report(
            posts=queries.count_posts(connection),
            selected=totals.posts,
            mostly_unknown=queries.count_mostly_unknown(connection, scope),
            negative=totals.negative,
            labels=label_counts,
            negative_labels=self._rule.labels if self._rule else [],
            releases=sorted({scope.labels[row[1]].model_release for row in rows}),
            timezone=str(scope.zone),
            first=format_iso_time(time_range[0], scope.zone) if time_range else None,
            last=format_iso_time(time_range[1], scope.zone) if time_range else None,
            by=self._period,
            timeline=self._aggregator.build_timeline(rows),
            topics=list(self._topics.values()),
            most_negative=posts.get("most_negative", []),
            least_certain=posts.get("least_certain", []),
            task=self._task_label.task,
            group_by=settings.group_by,
            distinct_posts=queries.count_distinct_posts(connection, scope) if scope.aspect_column else totals.posts,
            corrected=sum(row[2] for row in rows if scope.labels[row[1]].is_correction),
            label_shares={name: count / (totals.posts or 1) for name, count in label_counts.items()},
            mean_score=totals.mean_score,
            negative_below=settings.negative_below,
            negative_above=settings.negative_above,
            lowest_scores=posts.get("lowest_scores", []),
            highest_scores=posts.get("highest_scores", []),
            brands=summarize_brands(self._brands, brand_rows, self._aggregator, trend_periods),
            brand_count=self._brands.total_count,
        )

    def read_views(self) -> list[TopicView]:
        """Return the view of each brand, and of each topic that has a timeline and is not one of those brands."""
        brands = dict(zip(self._brands.names, self.report.brands, strict=True))
        # An aspect can also be a hashtag. Its topic then has more posts than its brand, and a view of its own.
        topics = {
            topic_id: TopicView(topic.topic, False, topic.timeline, {})
            for topic_id, topic in self._topics.items()
            if topic.timeline and not (topic_id in brands and brands[topic_id].posts == topic.posts)
        }
        brand_views = {key: TopicView(brand.brand, True, brand.timeline, {}) for key, brand in brands.items()}
        aspect_conditions = [schema.post_topics.c.aspect_id != NO_ASPECT] if self._scope.groups_by_aspect else []
        for views, link_conditions in ((brand_views, [self._brands.link_condition]), (topics, aspect_conditions)):
            for name in list_page_tables(self.report):
                ranking = self._rankings[name]
                inputs = find_top_inputs_by_topic(self._connection, ranking, _RANKED_POST_COUNT, views, link_conditions)
                for topic_id, view in views.items():
                    view.posts[name] = [ranked.post for ranked in inputs[topic_id]]
        return [*brand_views.values(), *topics.values()]


def list_page_tables(report: Report) -> list[str]:
    """Return the names of the fields of `report` whose posts the page lists."""
    if report.task == "regression":
        return ["lowest_scores", "highest_scores"]
    return [*([] if report.negative is None else ["most_negative"]), "least_certain"]


def _choose_period(by: Period | None, day_count: float) -> Period:
    if by == "hour" and day_count > _MAX_DAYS_HOURLY:
        raise ParameterError(
            "by",
            by,
            f"allows at most {_MAX_DAYS_HOURLY} days, and the posts span {day_count:.0f}. "
            f"Use {format_parameter('by', 'day')}, or narrow the window with {format_parameter('since')}.",
        )
    return by or ("hour" if day_count <= _MAX_DAYS_HOURLY_BY_DEFAULT else "day")
