"""The result of `compare`, and its tables for the terminal and the HTML page."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from sentkit.evaluation.gate import Verdict
from sentkit.evaluation.head_change import ChangedPost, HeadChange
from sentkit.reporting.page import Page, Section, Table
from sentkit.reporting.report import Report
from sentkit.runtime.errors import GateError
from sentkit.runtime.tasks.scores import METRIC_NAMES
from sentkit.serving.evaluate_report import truncate_text

_MAX_LISTED_POSTS = 200


@dataclass(frozen=True)
class OverlapSummary:
    """The numbers of distinct posts that a model was trained on, and of the others that it was validated on."""

    trained_texts: int
    validated_texts: int
    is_complete: bool
    """False if the counts are lower bounds."""


@dataclass(frozen=True)
class ModelSummary:
    path: str
    runner: str
    texts_per_second: float
    latency_ms: float
    overlap: OverlapSummary


@dataclass(frozen=True, repr=False)
class ComparisonReport(Report):
    """An old and a new model on the same posts. The field names are the keys of `sentkit compare --json`."""

    verdict: Verdict
    """The most severe over the heads, the overlap and any dropped head."""
    worse: bool
    max_drop: float
    source: str
    texts: int
    """The number of scored posts."""
    excluded_texts: int
    """The number of posts that were not scored because of the overlap."""
    skipped_rows: int
    """The number of rows that repeat an input or are over the size limit."""
    old: ModelSummary
    new: ModelSummary
    heads: dict[str, HeadChange]
    """By the name in the new model."""
    dropped_heads: list[str]
    failures: list[str]
    """Why the new model is refused. Empty if it is not."""
    warnings: list[str]

    def __repr__(self) -> str:
        return f"<ComparisonReport on {self.texts} posts, {self._format_verdict()}>"

    def raise_if_refused(self) -> None:
        """Raise GateError, which has this report, if there are `failures`."""
        if self.failures:
            subject = "is worse" if self.worse else "is not shown to be as good as the old one"
            raise GateError(f"The new model {subject}. {' '.join(self.failures)}", self)

    def to_dict(self) -> dict[str, Any]:
        """Return the report as plain values, as `sentkit compare --json` prints it. It contains posts."""
        return asdict(self)

    def to_page(self, max_posts: int = _MAX_LISTED_POSTS) -> Page:
        """Return the page, with up to `max_posts` fixed and `max_posts` broken posts for each head."""
        skipped = {"excluded for overlap": self.excluded_texts, "repeated or too long": self.skipped_rows}
        suffix = ", ".join(f"{count} {reason}" for reason, count in skipped.items() if count)
        lines = [
            f"Old: {self.old.path}",
            f"New: {self.new.path}",
            f"Posts: {self.texts} of {self.source}" + (f" (not scored: {suffix})" if suffix else ""),
            f"Verdict: {self._format_verdict()}",
            *(f"Warning: {warning}" for warning in self.warnings),
        ]
        sections = [
            Section(
                f"Head: {name}",
                tables=[_make_label_table(head)] if head.labels else [],
                details=[
                    _make_post_table(title, posts, max_posts)
                    for title, posts in (("Broken", head.broken), ("Fixed", head.fixed))
                    if posts
                ],
            )
            for name, head in self.heads.items()
        ]
        tables = [self._make_score_table(), self._make_speed_table()]
        return Page("Comparison of two models", lines, tables, failures=self.failures, sections=sections)

    def _format_verdict(self) -> str:
        if self.worse:
            return f"{self.verdict} (the new model {'is' if self.verdict == 'failed' else 'scores'} worse)"
        if self.failures:
            return self.verdict
        scores = [score for head in self.heads.values() for score in head.scores.values()]
        if any(score.improvement_interval[0] > 0 for score in scores) and self.verdict == "passed":
            return "passed (a score is significantly better, and none is worse beyond the limit)"
        return f"{self.verdict} (no score is worse beyond the limit)"

    def _make_score_table(self) -> Table:
        rows = [
            [
                f"{name}: {METRIC_NAMES[metric]}",
                f"{score.old:.4f}",
                f"{score.new:.4f}",
                "{:+.2f} ({:+.2f} to {:+.2f})".format(score.improvement_points, *score.improvement_interval),
                *([""] * 4 if index else map(str, (head.texts, len(head.fixed), len(head.broken), head.verdict))),
            ]
            for name, head in self.heads.items()
            for index, (metric, score) in enumerate(head.scores.items())
        ]
        columns = ["", "Old", "New", "Improvement, points (95% interval)", "Posts", "Fixed", "Broken", "Verdict"]
        return Table("Scores", columns, rows)

    def _make_speed_table(self) -> Table:
        rows = [
            [
                name,
                model.runner,
                f"{model.latency_ms:.2f}",
                f"{model.texts_per_second:.0f}",
                f"{model.texts_per_second / self.old.texts_per_second:.2f}x",
            ]
            for name, model in (("Old", self.old), ("New", self.new))
        ]
        return Table("Speed in this process", ["", "Runner", "ms, one text", "texts/s", "Relative"], rows)


def _make_label_table(head: HeadChange) -> Table:
    rows = [
        [label, f"{item.old_f1:.4f}", f"{item.new_f1:.4f}", f"{item.improvement_points:+.2f}", str(item.support)]
        for label, item in head.labels.items()
    ]
    return Table("By label", ["", "Old F1", "New F1", "Improvement, points", "Posts"], rows)


def _make_post_table(title: str, posts: Sequence[ChangedPost], max_posts: int) -> Table:
    aspect_count = int(posts[0].aspect is not None)
    rows = [
        [truncate_text(post.text), *[post.aspect or ""] * aspect_count, post.label, post.old, post.new]
        for post in posts[:max_posts]
    ]
    count = f"the {len(rows)} largest changes of {len(posts)}" if len(rows) < len(posts) else str(len(posts))
    return Table(f"{title} posts: {count}", ["Text", *["Aspect"] * aspect_count, "Label", "Old", "New"], rows)
