"""Distillation: train students within a time budget, and save the fastest one that passes the gate."""

import shutil
from pathlib import Path

from sentkit.data.generated_aspects import describe_generated_aspects
from sentkit.data.settings import ReadOptions
from sentkit.distillation.gate import is_drop_confirmed
from sentkit.distillation.inputs import read_splits
from sentkit.distillation.report import DistillReport
from sentkit.distillation.search import bisect_candidates, select_result
from sentkit.distillation.settings import REPORT_PATH, DistillSettings
from sentkit.distillation.shapes import EncoderShape, list_student_shapes
from sentkit.distillation.teacher import TeacherOutputs
from sentkit.distillation.time_limit import TimeLimit
from sentkit.distillation.trials import Trial, TrialRunner, make_build_settings
from sentkit.engines.build import build_engine
from sentkit.engines.measure import compute_reference
from sentkit.evaluation.floor import Floor
from sentkit.io.model_files import check_model_destination, check_private_root
from sentkit.modeling.storage import load_config, load_network, save_model
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.model_directory import ENCODER_CONFIG, TOKENIZER, WEIGHTS, ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.settings import PathLike, PostsSource
from sentkit.training.resume import delete_checkpoints

_TEACHER_TIME_FRACTION = 0.4
_MEASUREMENT_TIME_FRACTION = 0.02
"""The estimated time to build and measure an engine, until one has been."""


def distill(
    folder: PathLike,
    data: PostsSource,
    out: PathLike,
    settings: DistillSettings | None = None,
    *,
    valid: PostsSource | None = None,
    options: ReadOptions | None = None,
    overwrite: bool = False,
) -> DistillReport:
    """Distil a model into a smaller one with an INT8 engine for the CPU, or resume an interrupted run.

    Args:
        folder: The teacher's model directory.
        data: The posts to train on. They need no labels.
        out: The student's model directory.
        settings: The student's shape, its training and its gate.
        valid: The posts for the gate. By default the teacher's validation posts, or else a tenth of `data`.
        options: How the posts are read.
        overwrite: Whether to replace a model that is already in `out`.

    Returns:
        The report. Unless it has `passed`, no model was written.
    """
    teacher_directory, output_directory, settings = ModelDirectory(folder), Path(out), settings or DistillSettings()
    budget = TimeLimit(60 * settings.time_budget)
    destination = check_model_destination(output_directory, [teacher_directory, data, valid], overwrite)
    check_private_root()
    teacher_shape = EncoderShape.from_config(load_config(teacher_directory))
    shapes = list_student_shapes(teacher_shape, settings)
    splits = read_splits(teacher_directory, data, valid, options or ReadOptions(), settings.seed)
    validation_posts = splits.validation_posts
    validation_posts.encode_targets(teacher_directory.manifest.heads)  # rejects unknown labels before any work
    tokenizer = Tokenizer.from_directory(teacher_directory)
    reference, speeds = compute_reference(
        teacher_directory, validation_posts, tokenizer(validation_posts.inputs), "teacher, pytorch fp32"
    )
    runner = TrialRunner(teacher_directory, splits, reference, settings, output_directory)
    corpus = runner.load_corpus(TimeLimit(_TEACHER_TIME_FRACTION * budget.seconds, budget))
    trials = _run_trials(runner, shapes, corpus, budget, settings)
    trial = trials[select_result([trial.result for trial in trials], settings)]
    result, generated_count = trial.result, len(splits.generated_rows)
    notes = describe_generated_aspects(generated_count, teacher_directory.manifest.text, "validation_posts")
    if result.passed and not is_drop_confirmed(result, settings):
        notes.append(
            "With no labels, the drop is not measured and may exceed the limit. "
            f"To measure it, pass labelled posts as {format_parameter('validation_posts')}."
        )
    if result.passed and (failures := build_engine(trial.directory, make_build_settings(settings)).failures):
        notes.append(f"The INT8 engine did not pass its own gate, so it is not stored. {' '.join(failures)}")
    report = DistillReport(
        passed=result.passed,
        failures=result.failures,
        teacher=str(teacher_shape),
        student=result.student,
        posts=len(splits.training_inputs),
        training_texts=len(corpus.lengths),
        history=trial.history,
        evaluated_on=validation_posts.source,
        texts=len(validation_posts),
        generated_aspects=generated_count,
        heads=result.heads,
        speeds=[*speeds, result.speed],
        trials=[trial.result for trial in trials],
        notes=notes,
    )
    if report.passed:
        source = trial.directory

        def write_files(temporary_path: Path) -> None:
            # The encoder's files are copied too, because the engine is valid only for their exact bytes.
            for name in (WEIGHTS, ENCODER_CONFIG):
                shutil.copyfile(source.path / name, temporary_path / name)
            for name in ("engines", "reports"):
                shutil.copytree(source.path / name, temporary_path / name, ignore=shutil.ignore_patterns("*.json"))
            report.to_page(max_flips=0).write_html(temporary_path / REPORT_PATH)  # the directory must hold no posts

        tokenizer_json, baseline = source.require_file(TOKENIZER).read_bytes().decode(), Floor.load(teacher_directory)
        save_model(
            destination,
            source.manifest,
            load_network(source),
            tokenizer_json,
            splits.stored_posts,
            [write_files],
            baseline,
            splits.trained_texts,
        )
        delete_checkpoints(output_directory)
    return report


def _run_trials(
    runner: TrialRunner,
    shapes: list[EncoderShape],
    corpus: TeacherOutputs,
    budget: TimeLimit,
    settings: DistillSettings,
) -> list[Trial]:
    """Search `shapes`. Each student trains for an equal part of what remains of `budget`."""
    trials: list[Trial] = []
    measurement_seconds = _MEASUREMENT_TIME_FRACTION * budget.seconds

    def run_trial(index: int, max_trial_count: int) -> bool:
        nonlocal measurement_seconds
        # Two measurements' time is reserved for the selected student's engine.
        remaining_seconds = budget.seconds - budget.get_elapsed_seconds() - 2 * measurement_seconds
        time_limit = TimeLimit(remaining_seconds / max_trial_count - measurement_seconds, budget)
        if trials and time_limit.seconds <= 0:
            return False
        trials.append(trial := runner.run_trial(shapes[index], corpus, time_limit))
        measurement_seconds = time_limit.get_elapsed_seconds() - trial.history.seconds
        return is_drop_confirmed(trial.result, settings)

    bisect_candidates(len(shapes), run_trial)
    return trials
