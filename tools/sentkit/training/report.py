"""The record of a training run, which is stored in the model directory."""

from pathlib import Path
from statistics import mean, stdev
from typing import Self

from sentkit.io.atomic import write_atomically
from sentkit.io.progress import logger
from sentkit.reporting.page import Page, Table
from sentkit.reporting.report import Report
from sentkit.runtime.manifest import Record
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tasks.scores import METRIC_NAMES
from sentkit.training.recipe import Recipe
from sentkit.training.resume import History

_REPORT_PATH = "reports/training.json"


class MethodTrial(Record):
    """The validation score before and after a method that learns from unlabelled posts. `posts` is a count."""

    method: str
    posts: int
    score_before: float
    score: float
    kept: bool

    def format_line(self, score_name: str) -> str:
        """Return the trial as a line of the summary."""
        scores = f"{score_name} {self.score_before:.4f} to {self.score:.4f}"
        return f"{self.method} on {self.posts} posts: {scores}, {'kept' if self.kept else 'not kept'}"


class TrainingReport(Record, Report):
    """The settings and scores of a run. `posts` and `validation_posts` are counts, and `folds` holds scores."""

    recipe: Recipe
    posts: int
    validation_posts: int
    history: History
    floor_macro_f1: float
    """The validation score of the TF-IDF baseline."""
    folds: list[float]
    score_name: str = METRIC_NAMES["macro_f1"]
    base_score: float | None = None
    """The validation score of a fine-tuned base, if the model continues all of its heads from it."""
    trials: tuple[MethodTrial, ...] = ()
    failures: tuple[str, ...] = ()
    """What makes the model unfit for use."""
    warnings: tuple[str, ...] = ()

    @property
    def passed(self) -> bool:
        """Whether the model has no `failures`."""
        return not self.failures

    def log_problems(self) -> None:
        """Log each of `warnings`, and each of `failures` as an error."""
        for warning in self.warnings:
            logger.warning("%s", warning)
        for failure in self.failures:
            logger.error("%s", failure)

    def write_json(self, model_directory: Path) -> None:
        """Write the report into `model_directory`."""
        with write_atomically(model_directory / _REPORT_PATH) as temporary_path:
            temporary_path.write_text(self.model_dump_json(indent=2) + "\n", encoding="utf-8")

    @classmethod
    def from_directory(cls, model_directory: ModelDirectory) -> Self:
        """Read the report that is stored in `model_directory`."""
        return cls.model_validate_json(model_directory.require_file(_REPORT_PATH).read_bytes())

    def to_page(self) -> Page:
        """Return the summary, and a table of each epoch's loss and score."""
        epochs = enumerate(zip(self.history.losses, self.history.scores, strict=False), 1)
        rows = [[str(epoch), f"{loss:.4f}", "" if score is None else f"{score:.4f}"] for epoch, (loss, score) in epochs]
        table = Table("Epochs", ["Epoch", "Training loss", f"Validation {self.score_name}"], rows)
        return Page(f"Trained on {self.posts} posts", [*self.format_summary(), *self.failures, *self.warnings], [table])

    def format_summary(self) -> list[str]:
        """Return a line for the validation score, and one for any cross-validation and for each of `trials`."""
        base = "" if self.base_score is None else f", base: {self.base_score:.4f}"
        lines = [
            f"Validation {self.score_name}: {self.history.best_score:.4f} after epoch {self.history.best_epoch} "
            f"(TF-IDF baseline: {self.floor_macro_f1:.4f}{base})"
        ]
        if self.folds:
            lines.append(f"{len(self.folds)}-fold {self.score_name}: {mean(self.folds):.4f} ± {stdev(self.folds):.4f}")
        return lines + [trial.format_line(self.score_name) for trial in self.trials]
