"""The checks and measurements of a newly built engine."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from sentkit.data.posts import Posts
from sentkit.engines.builders.base import BaseBuilder, BuildResult
from sentkit.engines.comparison_page import BenchmarkResult
from sentkit.engines.golden import compute_golden_texts, compute_golden_tokens
from sentkit.engines.invariance import check_batch_invariance
from sentkit.engines.measure import HeadComparisons, Reference, benchmark_runner, compute_reference
from sentkit.engines.quantization.simulation import FP16_MAX, Fp16SimulationRunner, PeakValue
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.disagreement import Disagreement
from sentkit.evaluation.gate import GateLimits, Objection, check_heads, check_total_drop
from sentkit.io.progress import logger, make_tracker
from sentkit.runtime.errors import CheckError, NotFiniteError, format_parameter
from sentkit.runtime.manifest import GoldenText, GoldenTokens
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tokenizer import Tokenizer

_MIN_SPEEDUP = 1.05
_REFERENCE_NAME = "pytorch fp32"


@dataclass
class ValidationResult:
    objections: list[Objection] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    heads: HeadComparisons = field(default_factory=dict)
    disagreements: dict[str, Disagreement] = field(default_factory=dict)
    fp16_peak: PeakValue | None = None
    benchmarks: list[BenchmarkResult] = field(default_factory=list)
    golden_texts: tuple[GoldenText, ...] = ()
    golden_tokens: tuple[GoldenTokens, ...] = ()


def validate_engine(
    model_directory: ModelDirectory, posts: Posts, engine: BuildResult, builder: BaseBuilder, settings: BuildSettings
) -> ValidationResult:
    """Compare `engine` with FP32 PyTorch on `posts`, and time it unless it is simulated."""
    result = ValidationResult(objections=list(map(Objection, _check_int8_layers(engine))))
    if result.objections:
        return result
    manifest, tokenizer = model_directory.manifest, Tokenizer.from_directory(model_directory)
    tokens, runner = tokenizer(posts.inputs), engine.runner
    name = f"{builder.backend.name} {runner.dtype}"
    logger.info("Measuring against PyTorch on %d texts", len(tokens))
    reference_name = f"{_REFERENCE_NAME}, no engine" if name == _REFERENCE_NAME else _REFERENCE_NAME
    reference, result.benchmarks = compute_reference(
        model_directory, posts, tokens, reference_name if builder.basis == "measured" else None
    )
    try:
        logits = runner.compute_logits(tokens, make_tracker(f"Scoring {name}"))
        result.heads = reference.compare_logits(manifest, logits)
        limits = GateLimits(settings.max_drop, settings.min_agreement)
        result.disagreements, result.objections = _apply_gate(reference, logits, result.heads, limits)
        result.objections += map(Objection, check_total_drop(manifest, result.heads, settings.max_drop))
        result.objections += map(Objection, check_batch_invariance(runner, tokens))
        result.golden_texts = compute_golden_texts(runner, tokenizer)
        result.golden_tokens = compute_golden_tokens(manifest.text, tokenizer)
    except NotFiniteError:
        result.objections.append(Objection("The engine gives logits that are not finite."))
    if isinstance(runner, Fp16SimulationRunner):
        result.fp16_peak = peak = runner.get_peak_value()
        if peak.value > FP16_MAX:
            message = f"The tensor {peak.tensor} reaches {peak.value:,.0f}, which overflows FP16 ({FP16_MAX:,.0f})."
            result.objections.insert(0, Objection(message))
    if unlabelled_heads := [head_name for head_name, head in result.heads.items() if not head.labelled_texts]:
        result.notes.append(
            f'With no labels for the head "{unlabelled_heads[0]}", its gate is agreement with FP32. '
            f"To measure the drop, pass labelled posts as {format_parameter('evaluation')}, "
            f"and set {format_parameter('label_columns')} if necessary."
        )
    if builder.basis == "measured" and result.golden_texts:
        float_benchmarks = (
            _benchmark_float_engine(model_directory, builder, reference) if runner.dtype in ("fp8", "int8") else []
        )
        result.benchmarks += [
            *float_benchmarks,
            benchmark_runner(name, runner, tokens, result.heads, len(engine.content)),
        ]
        if runner.dtype == "int8":
            result.notes += describe_missing_speedup(*result.benchmarks[-2:])
        elif runner.dtype == "fp8":
            result.objections += map(Objection, _check_fp8_speedup(*result.benchmarks[-2:]))
    return result


def _check_int8_layers(engine: BuildResult) -> Iterator[str]:
    if engine.runner.dtype == "int8" and not engine.int8_matmuls:
        yield f"No weight MatMul runs in INT8, so the engine is not INT8. Use {format_parameter('precision', 'fp32')}."
    if engine.plan and engine.plan.unscaled_fp16_matmuls:
        yield (
            f"{engine.plan.compiler} stores the unscaled integer sums of {engine.plan.unscaled_fp16_matmuls} MatMuls "
            f"as FP16, where they can exceed {FP16_MAX:,.0f}."
        )


def _apply_gate(
    reference: Reference, logits: FloatArray, heads: HeadComparisons, limits: GateLimits
) -> tuple[dict[str, Disagreement], list[Objection]]:
    """Return the result of `check_heads`. `heads` compares `logits` with `reference` on all its posts."""
    # A repost is no further evidence, so the gate counts each token sequence once.
    rows = list({reference.tokens[row : row + 1].flatten_ids().tobytes(): row for row in range(len(logits))}.values())
    posts, comparisons = reference.posts.select_rows(rows), heads if len(rows) == len(logits) else None
    return check_heads(reference.manifest, posts, reference.logits[rows], logits[rows], limits, comparisons)


def _has_speedup(float_result: BenchmarkResult, quantized_result: BenchmarkResult) -> bool:
    return quantized_result.texts_per_second >= _MIN_SPEEDUP * float_result.texts_per_second


def _check_fp8_speedup(float_result: BenchmarkResult, fp8_result: BenchmarkResult) -> Iterator[str]:
    if not _has_speedup(float_result, fp8_result):
        yield (
            f"FP8 is no faster here than {float_result.name} ({fp8_result.texts_per_second:.0f} against "
            f"{float_result.texts_per_second:.0f} texts/s), which is more accurate."
        )


def describe_missing_speedup(float_result: BenchmarkResult, int8_result: BenchmarkResult) -> list[str]:
    """Return a note if the throughput of `int8_result` is not clearly above that of `float_result`."""
    if _has_speedup(float_result, int8_result):
        return []
    return [
        f"INT8 is no faster here than {float_result.name} ({int8_result.texts_per_second:.0f} against "
        f"{float_result.texts_per_second:.0f} texts/s), which is more accurate. To serve that, build it and select it "
        f"with {format_parameter('engine')}."
    ]


def _benchmark_float_engine(
    model_directory: ModelDirectory, builder: BaseBuilder, reference: Reference
) -> list[BenchmarkResult]:
    """Build and time the backend's next precision above INT8 or FP8. The result is empty if that fails."""
    precision = builder.backend.precisions[-2]
    name = f"{builder.backend.name} {precision}"
    try:
        engine = builder.build_engine(model_directory, precision)
        with engine.runner as runner:
            logits = runner.compute_logits(reference.tokens, make_tracker(f"Scoring {name}"))
            heads = reference.compare_logits(reference.manifest, logits)
            return [benchmark_runner(name, runner, reference.tokens, heads, len(engine.content))]
    except CheckError as error:  # a failure in that precision does not fail the quantised engine
        logger.warning("There is no %s to compare with. %s", name, error)
        return []
