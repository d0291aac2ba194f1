"""The build of an engine, which is stored only if it passes the gate."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sentkit.data.generated_aspects import describe_generated_aspects
from sentkit.data.settings import ReadOptions
from sentkit.engines.builders import select_builder
from sentkit.engines.builders.base import BaseBuilder, EngineBuilder
from sentkit.engines.candidate import Candidate, make_candidate
from sentkit.engines.datasets import Datasets
from sentkit.engines.linear_layers import find_int8_matmuls, find_linear_layers
from sentkit.engines.measure import get_device_name
from sentkit.engines.report import BuildReport
from sentkit.engines.settings import BuildSettings
from sentkit.engines.store import describe_artifact, save_engine, save_graph
from sentkit.engines.validation import ValidationResult, validate_engine
from sentkit.evaluation.gate import combine_verdicts
from sentkit.io.destinations import Destination, check_destination
from sentkit.io.model_files import get_private_directory
from sentkit.io.progress import make_tracker
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.choices import Device, format_engine_key
from sentkit.runtime.distributions import compute_reference_distributions
from sentkit.runtime.manifest import Artifact, Engine, ReferenceDistributions
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.runner import Runner
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.settings import PathLike


def build_engine(
    model_directory: PathLike,
    settings: BuildSettings | None = None,
    options: ReadOptions | None = None,
    html_path: Path | None = None,
    *,
    overwrite: bool = False,
) -> BuildReport:
    """Build an engine, measure it against FP32, and store it if it passes the gate.

    Args:
        model_directory: The model.
        settings: The runtime, the precision, the calibration and the gate's limits.
        options: How the files of `settings.calibration` and `settings.evaluation` are read.
        html_path: The file for the HTML report. By default, it is in the model's `reports` directory, and lists
            no posts.
        overwrite: Whether the report may replace a file that is not an earlier report.

    Returns:
        The report. Unless its verdict is "passed", the model's engines are unchanged.
    """
    settings = settings or BuildSettings()
    if not isinstance(model_directory, ModelDirectory):
        model_directory = ModelDirectory(model_directory)
    inputs = [model_directory, get_private_directory(model_directory.path), settings.calibration, settings.evaluation]
    destination = check_destination("html_path", Path(html_path), inputs, overwrite) if html_path else None
    builder = select_builder(settings)
    settings = replace(settings, precision=settings.precision or builder.get_default_precision())
    for is_rejected in () if destination else (False, True):  # before the calibration, which is slow
        _check_default_report(model_directory, builder, settings, is_rejected, overwrite)
    datasets = Datasets(model_directory, settings, options or ReadOptions())
    candidate = make_candidate(model_directory, datasets, settings, builder)
    reference_texts = [] if model_directory.manifest.reference else datasets.find_reference_texts()
    return build_candidate(
        model_directory, candidate, builder, settings, destination, overwrite=overwrite, reference_texts=reference_texts
    )


def build_candidate(
    model_directory: ModelDirectory,
    candidate: Candidate,
    builder: BaseBuilder,
    settings: BuildSettings,
    destination: Destination | None = None,
    *,
    overwrite: bool = False,
    reference_texts: Sequence[ModelInput] = (),
) -> BuildReport:
    """Build `candidate` with `builder`, and then validate, report and store the engine as `build_engine` does.

    The model's reference distributions are measured on `reference_texts`, if there are any, and stored with it.
    """
    runtime, onnx_model = builder.backend.name, candidate.onnx_model
    precision = settings.precision or builder.get_default_precision()
    if onnx_model is None:
        engine = builder.build_engine(model_directory, precision)
        matmul_count = engine.matmuls
    else:
        assert isinstance(builder, EngineBuilder)
        engine = builder.build_graph(model_directory, onnx_model, precision)
        matmul_count = len(find_int8_matmuls(onnx_model)) + sum(map(len, find_linear_layers(onnx_model).values()))
    with engine.runner:
        result = validate_engine(model_directory, candidate.posts, engine, builder, settings)
        reference = None if result.objections else _measure_reference(model_directory, engine.runner, reference_texts)
    verdict = combine_verdicts(result.objections)
    objections = [objection for objection in result.objections if objection.verdict == verdict]
    generated_count = candidate.generated_aspect_count if result.heads else 0
    result.notes += describe_generated_aspects(generated_count, model_directory.manifest.text, "evaluation")
    if settings.graph_only and verdict == "passed":
        result.notes.append(
            "This is a graph, not yet an engine. Copy the model directory to the serving machine, and there run "
            f"`sentkit build-engine MODEL --runtime {runtime} --precision {precision} --eval FILE`. "
            "Your posts are not copied with the directory, so without a file the plan is measured on bundled texts."
        )
    name = format_engine_key(runtime, precision)
    artifact = describe_artifact(model_directory, name, engine.file_suffix, engine.content)
    max_flips = None if destination else 0  # the model directory must hold no posts
    destination = destination or _check_default_report(model_directory, builder, settings, bool(objections), overwrite)
    report = BuildReport(
        runtime=runtime,
        precision=precision,
        verdict=verdict,
        failures=[objection.message for objection in objections],
        additional_texts=max((objection.additional_texts for objection in objections), default=0),
        additional_texts_need_labels=any(objection.needs_labels for objection in objections),
        notes=result.notes,
        basis=builder.basis,
        runtime_version=builder.get_runtime_version(),
        device=get_device_name(engine.runner.device),
        evaluated_on=candidate.posts.source,
        texts=len(candidate.posts) if result.heads else 0,
        generated_aspects=generated_count,
        heads=result.heads,
        disagreements=result.disagreements,
        size_bytes=len(engine.content),
        matmuls=matmul_count,
        int8_matmuls=engine.int8_matmuls,
        plan=engine.plan,
        fp16_peak=result.fp16_peak,
        calibration=candidate.calibration,
        speeds=result.benchmarks,
        file=None if objections else str(model_directory.path / artifact.file),
        page=str(destination.path),
    )
    # The page appears only after the engine that it describes, and no engine is stored if the page cannot be written.
    with destination.write_atomically() as temporary_path:
        report.to_page(max_flips).write_html(temporary_path)
        if report.passed and settings.graph_only:
            save_graph(model_directory, name, artifact, engine.content, reference)
        elif report.passed:
            save_engine(
                model_directory,
                _describe_engine(artifact, report, result, engine.runner.device),
                engine.content,
                reference,
            )
    return report


def _measure_reference(
    model_directory: ModelDirectory, runner: Runner, texts: Sequence[ModelInput]
) -> ReferenceDistributions | None:
    if not texts:
        return None
    tokenizer = Tokenizer.from_directory(model_directory)
    logits = runner.compute_logits(tokenizer(texts), make_tracker("Measuring the reference distributions"))
    return compute_reference_distributions(model_directory.manifest, tokenizer, texts, logits)


def _check_default_report(
    model_directory: ModelDirectory, builder: BaseBuilder, settings: BuildSettings, is_rejected: bool, overwrite: bool
) -> Destination:
    suffix = "-refused" if is_rejected else "-graph" if settings.graph_only else ""
    key = format_engine_key(builder.backend.name, settings.precision or builder.get_default_precision())
    path = model_directory.path / f"reports/{key}{suffix}.html"
    return check_destination("html_path", path, [settings.calibration, settings.evaluation], overwrite)


def _describe_engine(artifact: Artifact, report: BuildReport, result: ValidationResult, device_type: Device) -> Engine:
    return Engine(
        **artifact.model_dump(),
        runtime=report.runtime,
        precision=report.precision,
        runtime_version=report.runtime_version,
        device=report.device,
        device_type=device_type,
        tokens_per_second=result.benchmarks[-1].tokens_per_second,
        accuracy={head_name: head.to_accuracy(report.texts) for head_name, head in result.heads.items()},
        golden=result.golden_texts,
        golden_tokens=result.golden_tokens,
    )
