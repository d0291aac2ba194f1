"""The comparison of students with their teacher."""

from sentkit.engines.comparison_page import BenchmarkResult, ComparisonPage
from sentkit.evaluation.comparison import HeadComparison
from sentkit.reporting.page import Page, Table
from sentkit.reporting.report import Report
from sentkit.runtime.errors import GateError, format_parameter
from sentkit.runtime.manifest import Record
from sentkit.training.resume import History


class StudentResult(Record):
    """The INT8 engine of one student, against the FP32 teacher. The field names are JSON keys."""

    student: str
    passed: bool
    failures: list[str]
    training_seconds: float
    heads: dict[str, HeadComparison]
    speed: BenchmarkResult

    def format_cells(self) -> dict[str, str]:
        """Return this student's row in the table of trials, by column name."""
        drops = [head.drop_points for head in self.heads.values() if head.drop_points is not None]
        score_names = " or ".join(dict.fromkeys(head.score_name for head in self.heads.values()))
        return {
            "Student": self.student,
            "Texts/s": f"{self.speed.texts_per_second:.0f}",
            f"{score_names[0].upper()}{score_names[1:]} drop": f"{max(drops):.2f}" if drops else "no labels",
            "Agreement": f"{self.speed.agreement:.1%}",
            "Minutes": f"{self.training_seconds / 60:.1f}",
            "Gate": "passed" if self.passed else "failed",
        }

    def format_summary(self) -> str:
        """Return `format_cells` as one line."""
        return "; ".join(f"{name}: {cell}" for name, cell in self.format_cells().items())


class DistillReport(Record, Report):
    """The selected student's accuracy, speed and gate result. The field names are the keys of the JSON output."""

    passed: bool
    failures: list[str]
    teacher: str
    student: str
    posts: int
    training_texts: int
    """The posts and the generated texts that the teacher scored within the time budget."""
    history: History
    evaluated_on: str
    texts: int
    generated_aspects: int = 0
    """The number of those texts that had no aspect, and were measured with one taken from the text."""
    heads: dict[str, HeadComparison]
    speeds: list[BenchmarkResult]
    trials: list[StudentResult]
    """Every student that was trained, in order."""
    notes: list[str]

    def raise_if_refused(self) -> None:
        """Raise GateError, with this report, unless the student passed."""
        if not self.passed:
            raise GateError(
                f"{' '.join(self.failures)} No model was written. Try a higher {format_parameter('time_budget')}, "
                f"more posts (they need no labels) or a larger student. A rerun with a higher "
                f"{format_parameter('max_drop')} or a lower {format_parameter('min_agreement')} reuses the trained "
                "students.",
                self,
            )

    def to_page(self, max_flips: int | None = None) -> Page:
        """Return the report as a page that lists at most `max_flips` changed predictions for each head."""
        lines = [
            f"Teacher: {self.teacher}",
            f"Student: {self.student}, trained on {self.training_texts} texts from {self.posts} posts",
            f"Its INT8 engine against the teacher, on {self.texts} texts of {self.evaluated_on}",
            *self.notes,
        ]
        rows = [trial.format_cells() for trial in self.trials]
        trials = Table("Students tried", list(rows[0]), [list(row.values()) for row in rows])
        comparison = ComparisonPage("teacher", "student", "measured", self.heads, self.speeds, max_flips)
        return comparison.build_page(
            f"Student: {'passed' if self.passed else 'rejected'}", lines, self.failures, [trials]
        )
