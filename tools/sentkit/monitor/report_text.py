"""A report as sentences and tables, for the terminal and for the page."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from sentkit.monitor.brand_comparison import Estimate, TrendPoint
from sentkit.monitor.intervals import Interval
from sentkit.monitor.messages import Messages
from sentkit.monitor.report import Report
from sentkit.reporting.page import Page, Table

_SPARKLINE_LEVELS = "▁▂▃▄▅▆▇█"
_SPARKLINE_GAP = "·"


@dataclass(frozen=True)
class Metric:
    """What brands are compared by: the negative share, a regression head's mean score, or the number of posts."""

    key: str
    """The name of its field in `Estimate`, and of its message."""
    axis: Interval

    def get_value(self, estimate: Estimate) -> float | None:
        """Return the value in `estimate`, or None if it has no posts."""
        value: float | None = getattr(estimate, self.key)
        return value

    def get_interval(self, estimate: Estimate) -> Interval | None:
        """Return the interval in `estimate`, or None if it has too few posts."""
        interval: Interval | None = getattr(estimate, f"{self.key}_interval")
        return interval

    def format_value(self, value: float | None) -> str:
        """Return `value` as text, or "" for None."""
        return "" if value is None else format(value, ".4g" if self.key == "mean_score" else ".1%")

    def format_interval(self, estimate: Estimate, messages: Messages) -> str:
        """Return the interval in `estimate` as text, or "" if it has none."""
        if not (interval := self.get_interval(estimate)):
            return ""
        return messages.format("range", start=self.format_value(interval[0]), end=self.format_value(interval[1]))

    def format_axis(self) -> list[str]:
        """Return the labels of both ends of `axis`."""
        return [format(value, ".0%" if self.key == "negative_share" else ",.7g") for value in self.axis]

    def normalize_value(self, value: float) -> float:
        """Return the position of `value` on `axis`, clipped to the range from 0 to 1."""
        return min(1.0, max(0.0, (value - self.axis[0]) / (self.axis[1] - self.axis[0])))


NEGATIVE_SHARE = Metric("negative_share", (0, 1))


def list_metrics(report: Report) -> list[Metric]:
    """Return the metrics that the brands of `report` have, the one to chart first."""
    metrics = [] if report.negative is None else [NEGATIVE_SHARE]
    scores = [point.mean_score for brand in report.brands for point in brand.trend if point.mean_score is not None]
    scores += [bound for brand in report.brands for bound in brand.mean_score_interval or ()]
    if not scores:
        return metrics
    step = 10 ** math.floor(math.log10((max(scores) - min(scores) or 1) / 2))
    axis = step * math.floor(min(scores) / step), step * (math.floor(max(scores) / step) + 1)
    return [Metric("mean_score", axis), *metrics]


def build_volume_metric(report: Report) -> Metric:
    """Return the metric for the number of posts in a point of a brand's trend. `report` has brands."""
    return Metric("posts", (0, max(point.posts for brand in report.brands for point in brand.trend)))


def summarize_report(report: Report, messages: Messages) -> str:
    """Return the paragraph that sums up `report`."""
    exclusion = messages.format("exclusion", count=report.mostly_unknown) if report.mostly_unknown else ""
    if not report.selected:
        return exclusion or messages.format("empty_selection", count=report.posts)
    posts = messages.format("post_count", count=report.distinct_posts)
    if report.distinct_posts != report.posts:
        posts = messages.format("post_subset", posts=posts, count=report.posts)
    if report.selected != report.distinct_posts:
        posts = messages.format("post_aspects", posts=posts, count=report.selected)
    start, end = (messages.format_time(str(time)) for time in (report.first, report.last))
    sentences = [messages.format("selection", posts=posts, start=start, end=end, timezone=report.timezone)]
    if report.mean_score is not None:
        sentences.append(messages.format("mean_score_summary", score=report.mean_score))
    if report.negative is not None:
        cutoffs = {"score_below": report.negative_below, "score_above": report.negative_above}
        phrases = [messages.format(key, cutoff=cutoff) for key, cutoff in cutoffs.items() if cutoff is not None]
        rule = messages.join_items([*report.negative_labels, *phrases])
        is_obvious = rule.lower() in ("negative", messages.format("negative"))
        key = "negative_summary" if is_obvious else "negative_summary_with_rule"
        sentences.append(messages.format(key, share=report.negative / report.selected, rule=rule))
    if report.corrected:
        sentences.append(messages.format("corrected_summary", count=report.corrected))
    return messages.join_sentences([*sentences, exclusion])


def get_trend_duration(trend: Sequence[TrendPoint]) -> timedelta:
    """Return the duration of each point of `trend`."""
    return datetime.fromisoformat(trend[0].end) - datetime.fromisoformat(trend[0].start)


def format_trend_heading(trend: Sequence[TrendPoint], messages: Messages) -> str:
    """Return the heading that names the duration of each point of `trend`."""
    duration = get_trend_duration(trend)
    key, count = ("days", duration.days) if duration.days else ("hours", duration // timedelta(hours=1))
    return messages.format("trend_heading", period=messages.format(key, count=count))


def format_brand_heading(report: Report, messages: Messages) -> str:
    """Return the heading of the brands, with their total number if `report` leaves some out."""
    key = "brand_heading" if len(report.brands) == report.brand_count else "brand_subset_heading"
    return messages.format(key, shown_count=len(report.brands), count=report.brand_count)


def build_text_report(report: Report, messages: Messages) -> Page:
    """Return the summary and the tables of `report` for the terminal."""
    tables = [_tabulate_labels(report, messages)] if report.task == "multilabel" and report.selected else []
    tables += [_tabulate_brands(report, messages), _tabulate_trends(report, messages)] if report.brands else []
    tables += [_tabulate_topics(report, messages)] if report.topics else []
    return Page(summarize_report(report, messages), [], tables)


def _tabulate_labels(report: Report, messages: Messages) -> Table:
    rows = [[name, str(count), f"{report.label_shares[name]:.1%}"] for name, count in report.labels.items()]
    return Table(messages.format("labels"), list(map(messages.format, ("label", "posts", "share_of_posts"))), rows)


def _tabulate_brands(report: Report, messages: Messages) -> Table:
    metrics = list_metrics(report)
    keys = ["brand", "posts", "share_of_voice", *(key for metric in metrics for key in (metric.key, "interval"))]
    rows = [[brand.brand, str(brand.posts), f"{brand.share_of_voice:.1%}"] for brand in report.brands]
    for brand, row in zip(report.brands, rows, strict=True):
        for metric in metrics:
            row += [metric.format_value(metric.get_value(brand)), metric.format_interval(brand, messages)]
    return Table(format_brand_heading(report, messages), list(map(messages.format, keys)), rows)


def _tabulate_trends(report: Report, messages: Messages) -> Table:
    metrics = [build_volume_metric(report), *list_metrics(report)]
    rows = [[brand.brand, *(_draw_sparkline(brand.trend, metric) for metric in metrics)] for brand in report.brands]
    columns = [
        messages.format("axis_column", name=messages.format(metric.key), start=start, end=end)
        for metric in metrics
        for start, end in [metric.format_axis()]
    ]
    return Table(format_trend_heading(report.brands[0].trend, messages), [messages.format("brand"), *columns], rows)


def _draw_sparkline(trend: Iterable[TrendPoint], metric: Metric) -> str:
    values = (metric.get_value(point) if point.posts else None for point in trend)
    max_level = len(_SPARKLINE_LEVELS) - 1
    return "".join(
        _SPARKLINE_GAP if value is None else _SPARKLINE_LEVELS[round(max_level * metric.normalize_value(value))]
        for value in values
    )


def _tabulate_topics(report: Report, messages: Messages) -> Table:
    has_scores, has_polarity = report.mean_score is not None, report.negative is not None
    rows = [
        [messages.format_topic(topic.topic), str(topic.posts)]
        + ([str(topic.negative), f"{topic.negative_share:.1%}"] if has_polarity else [])
        + ["" if topic.mean_score is None else f"{topic.mean_score:.4g}"] * has_scores
        for topic in report.topics
    ]
    keys = [report.group_by, "posts", *["negative", "share"] * has_polarity, *["mean_score"] * has_scores]
    return Table(messages.format(f"{report.group_by}s"), list(map(messages.format, keys)), rows)
