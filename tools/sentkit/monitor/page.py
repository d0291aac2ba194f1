"""A report as one self-contained HTML file."""

import base64
import hashlib
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from sentkit.io.destinations import check_destination
from sentkit.monitor import report_text
from sentkit.monitor.aggregation import PeriodCounts
from sentkit.monitor.brand_comparison import TrendPoint
from sentkit.monitor.database_url import get_sqlite_path
from sentkit.monitor.intervals import MIN_SCORE_COUNT
from sentkit.monitor.messages import Messages, load_messages
from sentkit.monitor.palette import NEGATIVE_COLORS, assign_label_colors
from sentkit.monitor.report import PERIOD_SECONDS, Report, TopicView, build_report_with_views, list_page_tables
from sentkit.monitor.report_text import NEGATIVE_SHARE, Metric
from sentkit.monitor.settings import ReportSettings
from sentkit.monitor.topics import NO_TOPIC
from sentkit.runtime.errors import ParameterError
from sentkit.runtime.markup import decode_entities

# A page lists up to 1,640 posts, and a stored text has up to 64 KiB.
_MAX_CELL_LENGTH = 2000


class _TrendPaths(NamedTuple):
    """SVG path data, in which a period is 1 wide and the axis is 1 high."""

    band: str
    line: str
    markers: str


def write_report_page(
    database_url: str, html_path: Path, settings: ReportSettings, *, overwrite: bool = False
) -> Report:
    """Write the report on the posts at `database_url` that `settings` selects to `html_path`, and return it.

    The database is never replaced. Any other file, except an earlier report, needs `overwrite`.
    """
    if html_path.suffix.lower() not in (".html", ".htm"):
        raise ParameterError("html_path", html_path, "must end in .html, since the report is a web page.")
    destination = check_destination("html_path", html_path, [get_sqlite_path(database_url)], overwrite)
    report, views = build_report_with_views(database_url, settings)
    destination.write_text(_render_page(report, views, load_messages(settings.language)))
    return report


def _render_page(report: Report, views: Sequence[TopicView], messages: Messages) -> str:
    directory = Path(__file__).parent
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(directory), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(
        decode_entities=decode_entities, format_topic=messages.format_topic, shorten_cell=_shorten_cell
    )
    script = (directory / "page.js").read_text(encoding="utf-8")
    label_colors = assign_label_colors(list(report.labels), None if report.negative is None else report.negative_labels)
    return environment.get_template("page.html.jinja").render(
        report=report,
        views=views,
        table_names=list_page_tables(report),
        messages=messages,
        translate=messages.format,
        text=report_text,
        metrics=report_text.list_metrics(report),
        share_metric=NEGATIVE_SHARE,
        min_score_count=MIN_SCORE_COUNT,
        label_colors=label_colors,
        build_trend_paths=_build_trend_paths,
        data=_build_script_data(report, views, label_colors, messages),
        script=script,
        # The Content-Security-Policy allows only the script with this hash, whatever a post contains.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def _shorten_cell(text: str) -> str:
    return text if len(text) <= _MAX_CELL_LENGTH else f"{text[:_MAX_CELL_LENGTH]}…"


def _build_script_data(
    report: Report, views: Sequence[TopicView], label_colors: dict[str, str], messages: Messages
) -> dict[str, Any]:
    """Return what page.js reads. A view's index is 0 for all posts, and otherwise its position in `views` from 1."""

    def pack_timeline(timeline: Sequence[PeriodCounts]) -> list[list[Any]]:
        return [
            [period.start, period.posts, period.negative, period.mean_score]
            + [period.labels.get(label, 0) for label in label_colors]
            for period in timeline
        ]

    # Topics follow brands, so a topic that has both kinds of view gets its own.
    view_indices = {view.name: index for index, view in enumerate(views, 1)}
    # Posts without a topic are often half of all posts, and their bar would compress the scale of the others.
    topics = [topic for topic in report.topics if topic.topic != NO_TOPIC] or report.topics
    return {
        **{name: getattr(report, name) for name in ("task", "by", "negative", "mean_score")},
        "score_cutoff": report.negative_below if report.negative_above is None else report.negative_above,
        "period_seconds": PERIOD_SECONDS[report.by],
        "labels": [{"name": label, "color": color} for label, color in label_colors.items()],
        "negative_color": NEGATIVE_COLORS[0],
        "timelines": [pack_timeline(timeline) for timeline in (report.timeline, *(view.timeline for view in views))],
        "topics": [
            {name: getattr(topic, name) for name in ("posts", "negative", "negative_share", "mean_score")}
            | {"topic": messages.format_topic(topic.topic), "view_index": view_indices.get(topic.topic)}
            for topic in topics
        ],
        "messages": messages.templates,
    }


def _build_trend_paths(trend: Sequence[TrendPoint], metric: Metric) -> _TrendPaths:
    """Return the paths of `metric` over `trend`. A point without a value breaks the line."""

    def format_y(value: float) -> str:
        return f"{1 - metric.normalize_value(value):.4f}"

    values, intervals = map(metric.get_value, trend), map(metric.get_interval, trend)
    points = [None if value is None else f"{index + 0.5},{format_y(value)}" for index, value in enumerate(values)]
    return _TrendPaths(
        band="".join(
            f"M{index},{format_y(interval[0])}h1V{format_y(interval[1])}h-1z"
            for index, interval in enumerate(intervals)
            if interval
        ),
        line="".join("M" + "L".join(map(str, run)) for has_value, run in groupby(points, bool) if has_value),
        # A marker is a zero-length segment with round caps.
        markers="".join(f"M{point}h0" for point in points if point),
    )
