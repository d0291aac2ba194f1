"""The result of a build."""

from collections.abc import Iterator

from pydantic import computed_field

from sentkit.engines.builders.base import Basis
from sentkit.engines.builders.compiled_plan import PlanSummary
from sentkit.engines.comparison_page import BenchmarkResult, ComparisonPage
from sentkit.engines.quantization.search import Calibration
from sentkit.engines.quantization.simulation import FP16_MAX, PeakValue
from sentkit.evaluation.comparison import HeadComparison
from sentkit.evaluation.disagreement import Disagreement
from sentkit.evaluation.gate import Verdict
from sentkit.reporting.page import Page, Table
from sentkit.reporting.report import Report
from sentkit.runtime.choices import Precision, Runtime
from sentkit.runtime.errors import GateError, format_parameter
from sentkit.runtime.manifest import Record


class BuildReport(Record, Report):
    """The verdict and the measurements of a build. Its fields are the keys of the JSON output."""

    runtime: Runtime
    precision: Precision
    verdict: Verdict
    failures: list[str]
    """Why the verdict is not "passed"."""
    additional_texts: int
    """About how many more evaluation posts would resolve an inconclusive verdict."""
    additional_texts_need_labels: bool
    notes: list[str]
    basis: Basis
    runtime_version: str
    device: str
    evaluated_on: str
    texts: int
    generated_aspects: int = 0
    """The number of those texts that had no aspect, and were measured with one taken from the text."""
    heads: dict[str, HeadComparison]
    disagreements: dict[str, Disagreement]
    size_bytes: int
    matmuls: int
    """The encoder's MatMuls that have a weight."""
    int8_matmuls: int
    plan: PlanSummary | None
    fp16_peak: PeakValue | None
    calibration: Calibration | None
    speeds: list[BenchmarkResult]
    file: str | None = None
    """The stored engine or graph."""
    page: str | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        return self.verdict == "passed"

    def raise_if_refused(self) -> None:
        """Raise GateError, which holds this report, unless the verdict is "passed"."""
        if not self.passed:
            raise GateError(
                f"The verdict is {self.verdict}. {' '.join(self.failures)} {self._format_hint()} "
                "Nothing was stored, and earlier engines are unchanged.",
                self,
            )

    def to_page(self, max_flips: int | None = None) -> Page:
        """Return the report's page, which lists up to `max_flips` changed labels for each head."""
        failures = [*self.failures, self._format_hint()] if self.failures else []
        return ComparisonPage("FP32", "engine", self.basis, self.heads, self.speeds, max_flips).build_page(
            f"{self.runtime} {self.precision}: {self.verdict}",
            [*self._format_summary(), *self.notes],
            failures,
            [self._tabulate_trials()],
        )

    def _format_hint(self) -> str:
        if self.verdict == "failed" and self.precision != "int8":
            return (
                f"Try a higher {format_parameter('precision')}."
                if self.precision != "fp32"
                else f"Try another {format_parameter('runtime')}."
            )
        if self.verdict == "failed":
            return (
                f"Try {format_parameter('calibration')} posts that are closer to the evaluated ones, "
                f"or a higher {format_parameter('precision')}."
            )
        label_hint = "They must have labels" if self.additional_texts_need_labels else "They need no labels"
        return (
            f"About {self.additional_texts:,} more posts would settle it. {label_hint}: "
            f"pass at least {self.texts + self.additional_texts:,} in all as {format_parameter('evaluation')}, "
            f"and others as {format_parameter('calibration')} unless the model was trained here."
        )

    def _tabulate_trials(self) -> Table:
        trials = self.calibration.trials if self.calibration and len(self.calibration.trials) > 1 else ()
        rows = [
            [
                str(trial),
                f"{trial.changed:.2%}",
                f"{trial.float_fraction:.0%}",
                f"{trial.texts_per_second:.0f}" if trial.texts_per_second else "",
            ]
            for trial in trials
        ]
        return Table("Recipes tried", ["", "Estimated disagreement", "Multiply-adds in float", "texts/s"], rows)

    def _format_summary(self) -> Iterator[str]:
        if self.texts:
            yield f"{self.basis.capitalize()} with {self.runtime_version} on {self.device}"
            yield f"Against FP32 PyTorch, on {self.texts} texts of {self.evaluated_on}"
        for name, disagreement in self.disagreements.items():
            yield f"Estimated disagreement of {name}: {disagreement.balanced}"
        yield f"Size: {self.size_bytes / 1e6:.1f} MB"
        if calibration := self.calibration:
            verb = "run" if self.basis == "measured" else "are compiled" if self.plan else "are marked to run"
            yield f"{self.int8_matmuls} of {self.matmuls} weight MatMuls {verb} in INT8"
            trial = calibration.chosen
            yield f"Recipe: {trial}; calibrated on {calibration.calibration_texts} texts of {calibration.source}"
            if trial.layers_in_float:
                layer_names = ", ".join(trial.layers_in_float)
                yield f"In float, with {trial.float_fraction:.0%} of the multiply-adds: {layer_names}"
                yield (
                    f"More {format_parameter('evaluation')} posts, which need no labels, or a larger "
                    f"{format_parameter('max_drop')} may allow a faster recipe."
                )
        if plan := self.plan:
            # An encoder with one weight for Q, K and V, such as ModernBERT, has no such layers to count.
            detail = f"of {plan.full_layers} full layers, and QKV in {plan.fused_qkv}" if plan.full_layers else "layers"
            yield (
                f"Compiled by {plan.compiler} into {plan.layer_count} layers: attention is fused in "
                f"{plan.fused_attention} {detail}"
            )
        elif self.basis == "simulated":
            yield "Not compiled. To see TensorRT's fusions with no GPU, run: pip install tensorrt-rtx"
        if peak := self.fp16_peak:
            yield f"Largest FP16 value: {peak.value:,.0f} of at most {FP16_MAX:,.0f}, in {peak.tensor}"
