"""The report page that compares an engine or a student with its reference."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sentkit.evaluation.comparison import HeadComparison
from sentkit.reporting.page import Page, Plot, Table
from sentkit.runtime.manifest import Record


class BenchmarkResult(Record):
    """The speed of one runner, with its accuracy."""

    name: str
    device: str
    size_bytes: int
    texts_per_second: float
    tokens_per_second: float
    latency_ms: float
    macro_f1: float | None
    """The mean over the heads that have labels."""
    agreement: float
    score: float | None = None
    """The same mean of each head's macro-F1 or Pearson's r."""


@dataclass(frozen=True)
class ComparisonPage:
    reference_name: str
    candidate_name: str
    basis: str
    heads: Mapping[str, HeadComparison]
    benchmarks: Sequence[BenchmarkResult]
    max_flips: int | None
    """The limit of listed texts whose prediction changed, for each head."""

    def build_page(
        self, title: str, lines: Sequence[str], failures: Sequence[str], extra_tables: Sequence[Table] = ()
    ) -> Page:
        """Return the page with `title`, the summary `lines` and `failures`. `extra_tables` follow the speed table."""
        names = (self.reference_name, self.candidate_name)
        head_tables = [
            Table(f"Head: {name}", ["", self.basis], [list(row) for row in head.format_metrics(*names).items()])
            for name, head in self.heads.items()
        ]
        tables = (*head_tables, self._tabulate_benchmarks(), *extra_tables, self._tabulate_flips())
        plot = self._plot_benchmarks() if self.benchmarks else None
        return Page(title, lines, [table for table in tables if table.rows], plot, failures)

    def _plot_benchmarks(self) -> Plot:
        scores = [100 * (result.agreement if result.score is None else result.score) for result in self.benchmarks]
        score_names = dict.fromkeys(head.score_name for head in self.heads.values() if head.score is not None)
        score_title = f"{'Mean of ' * (len(score_names) > 1)}{' and '.join(score_names)}, points"
        return Plot(
            "Accuracy against speed",
            "Texts per second",
            score_title[0].upper() + score_title[1:] if score_names else f"Agreement with {self.reference_name}, %",
            (math.floor(min(scores) - 0.5), math.ceil(max(scores) + 0.5)),
            [
                (result.texts_per_second, score, result.name)
                for result, score in zip(self.benchmarks, scores, strict=True)
            ],
        )

    def _tabulate_benchmarks(self) -> Table:
        rows = [
            [
                result.name,
                f"{result.size_bytes / 1e6:.1f}",
                f"{result.latency_ms:.2f}",
                f"{result.texts_per_second:.0f}",
                result.device,
            ]
            for result in self.benchmarks
        ]
        return Table("Speed, model alone", ["", "MB", "ms, one text", "texts/s", "Device"], rows)

    def _tabulate_flips(self) -> Table:
        rows = [
            [flip.text, *filter(None, [flip.aspect]), name, flip.reference, flip.engine, flip.truth or ""]
            for name, head in self.heads.items()
            for flip in head.flips[: self.max_flips]
        ]
        has_aspects = any(flip.aspect for head in self.heads.values() for flip in head.flips)
        header = ["Text", *["Aspect"] * has_aspects, "Head", self.reference_name, self.candidate_name, "Label"]
        return Table("Texts that flipped, largest change first", header, rows)
