"""The calibration of a stored model on labelled posts. Its logits do not change, so its graphs and engines stay."""

from dataclasses import dataclass
from functools import partial

from filelock import FileLock, Timeout

from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.calibration import cross_validate, fit_head, iter_head_samples
from sentkit.evaluation.comparison import HeadComparison, compare_heads
from sentkit.evaluation.gate import GateLimits, check_heads
from sentkit.evaluation.settings import DEFAULT_MAX_DROP
from sentkit.io.manifest import write_manifest
from sentkit.io.progress import logger, make_tracker
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.distributions import compute_reference_distributions
from sentkit.runtime.engine import load_engine
from sentkit.runtime.errors import InputError, SentkitError, format_parameter
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.manifest import Engine, Head, Manifest
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.runtime.packing import FloatArray, PackedBatch
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.bulk import find_unscored_reason
from sentkit.serving.calibrate_report import CalibrationReport, EngineUpdate, HeadCalibration, summarize_scores
from sentkit.settings import PathLike, PostsSource

MIN_LABELLED_POSTS = 20


def calibrate_model(path: PathLike, data: PostsSource, options: ReadOptions | None = None) -> CalibrationReport:
    """Refit the heads of the model directory `path` on the labelled posts `data`, which are read with `options`.

    One write of the manifest stores the heads, the reference distributions and each engine's new measurements.
    """
    model_directory = ModelDirectory(path)
    posts = _read_labelled_posts(data, options or ReadOptions(), model_directory.manifest)
    lock = FileLock(model_directory.path / ".lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        logger.info("Waiting for another command that writes to %s", model_directory.path)
        lock.acquire()
    try:
        return _calibrate_heads(ModelDirectory(path), posts)  # the other command may have changed the manifest
    finally:
        lock.release()


def _read_labelled_posts(data: PostsSource, options: ReadOptions, manifest: Manifest) -> Posts:
    posts = read_posts(data, options, manifest)
    rows = [row for row, item in enumerate(posts.inputs) if not find_unscored_reason(item, MAX_TEXT_BYTES)]
    if len(rows) < len(posts):
        logger.warning("Skipped %d rows whose text or aspect is too long to serve", len(posts) - len(rows))
    posts = posts.select_rows(rows)
    if (count := max(sum(map(bool, column)) for column in posts.labels.values())) < MIN_LABELLED_POSTS:
        raise InputError(
            f"Calibration needs at least {MIN_LABELLED_POSTS} posts with a head's label, and {posts.source} has "
            f"{count}. Pass a few hundred, or check {format_parameter('label_columns')}."
        )
    posts.encode_targets(manifest.heads)  # rejects unknown labels before any work
    return posts


def _calibrate_heads(model_directory: ModelDirectory, posts: Posts) -> CalibrationReport:
    old_manifest, old_fingerprint = model_directory.manifest, model_directory.fingerprint
    tokenizer = Tokenizer.from_directory(model_directory)
    tokens = tokenizer(posts.inputs)
    with TorchRunner(old_manifest, load_network(model_directory)) as runner:
        logits = runner.compute_logits(tokens, make_tracker("Scoring PyTorch"))
    heads, results = [], {}
    for head, head_logits, y_true in iter_head_samples(old_manifest, logits, posts.encode_targets(old_manifest.heads)):
        if cause := _find_sample_error(head, y_true):
            logger.warning('The head "%s" is unchanged: %s', head.name, cause)
            heads.append(head)
        else:
            heads.append(fit_head(head, head_logits, y_true, thresholds=True))
            results[head.name] = _compare_calibrations(head, heads[-1], head_logits, y_true)
    if not results:
        raise InputError(f"No head can be calibrated on {posts.source}. Pass a few hundred posts with varied labels.")
    manifest = old_manifest.model_copy(update={"heads": tuple(heads)})
    fingerprint = model_directory.compute_fingerprint(manifest)
    updater = _EngineUpdater(model_directory, manifest, fingerprint, tokenizer, posts, tokens, logits)
    engines = list(map(updater.update_engine, old_manifest.engines))
    update = {
        "reference": compute_reference_distributions(manifest, tokenizer, posts.inputs, logits),
        "engines": tuple(engine for engine, _ in engines),
        "graphs": {
            name: graph.model_copy(update={"source": fingerprint}) if graph.source == old_fingerprint else graph
            for name, graph in old_manifest.graphs.items()
        },
    }
    # A command that replaces the whole directory does not take the lock.
    current_directory = ModelDirectory(model_directory.path)
    if current_directory.manifest != old_manifest or current_directory.fingerprint != old_fingerprint:
        raise InputError(f"{model_directory.path} was replaced during calibration, and is unchanged by it. Run again.")
    write_manifest(manifest.model_copy(update=update), model_directory.path / MANIFEST)
    return CalibrationReport(
        model=str(model_directory.path),
        source=posts.source,
        heads=results,
        engines={engine.key: engine_update for engine, engine_update in engines},
    )


def _find_sample_error(head: Head, y_true: Targets) -> str | None:
    if len(y_true) < MIN_LABELLED_POSTS:
        return f"it needs {MIN_LABELLED_POSTS} labelled posts, and has {len(y_true)}"
    return "all its posts have the same label" if (y_true == y_true[0]).all() else None


def _compare_calibrations(old_head: Head, head: Head, logits: FloatArray, y_true: Targets) -> HeadCalibration:
    old_task = create_task(old_head)
    old_probabilities = old_task.compute_probabilities(logits)
    outputs = cross_validate(partial(fit_head, old_head, thresholds=True, quiet=True), logits, y_true)
    return HeadCalibration(
        task=head.task,
        texts=len(y_true),
        before=summarize_scores(old_task, y_true, old_task.predict_targets(old_probabilities), old_probabilities),
        after=summarize_scores(old_task, y_true, *outputs),
        temperature=head.temperature,
        thresholds=dict(zip(head.labels, head.thresholds, strict=True)) if head.thresholds else None,
        score_scale=head.score_scale,
        score_offset=head.score_offset,
    )


@dataclass(frozen=True)
class _EngineUpdater:
    """Measures the engines of `model_directory` for the new `manifest`, against the FP32 `logits` of `posts`."""

    model_directory: ModelDirectory
    manifest: Manifest
    fingerprint: str
    tokenizer: Tokenizer
    posts: Posts
    tokens: PackedBatch
    logits: FloatArray

    def update_engine(self, engine: Engine) -> tuple[Engine, EngineUpdate]:
        """Return the new record of `engine`. That of an engine which must be rebuilt is unchanged, and so stale."""
        try:
            logits, golden_logits = self._run_engine(engine)
            if self.fingerprint == engine.source:
                return engine, EngineUpdate.from_engines(engine, engine)
            comparisons = self._compare_logits(engine, logits)
        except SentkitError as error:
            logger.warning("%s", error)
            return engine, EngineUpdate(previous_release=engine.release, error=str(error))
        rows = zip(engine.golden, compute_probabilities(self.manifest, golden_logits).tolist(), strict=True)
        updated_engine = engine.model_copy(
            update={
                "source": self.fingerprint,
                "golden": tuple(golden.model_copy(update={"probabilities": tuple(row)}) for golden, row in rows),
                "accuracy": {name: head.to_accuracy(len(self.posts)) for name, head in comparisons.items()},
            }
        )
        return updated_engine, EngineUpdate.from_engines(engine, updated_engine)

    def _run_engine(self, engine: Engine) -> tuple[FloatArray, FloatArray]:
        """Return the logits of `engine` for the posts and for its golden texts."""
        if cause := self.model_directory.find_artifact_error(engine):
            raise InputError(self.model_directory.format_error_message(engine, cause))
        with load_engine(self.model_directory, engine, self.tokenizer) as runner:
            return (
                runner.compute_logits(self.tokens, make_tracker(f"Scoring {engine.name}")),
                runner.compute_logits(self.tokenizer([golden.model_input for golden in engine.golden])),
            )

    def _compare_logits(self, engine: Engine, logits: FloatArray) -> dict[str, HeadComparison]:
        """Raise InputError if the new heads make `engine` fail the gate. It may have passed under wider limits."""
        rows = list({item: row for row, item in enumerate(self.posts.inputs)}.values())  # a repost is no evidence
        arguments = self.posts.select_rows(rows), self.logits[rows], logits[rows], GateLimits(DEFAULT_MAX_DROP)

        def find_failures(manifest: Manifest) -> list[str]:
            objections = check_heads(manifest, *arguments)[1]
            return [objection.message for objection in objections if objection.verdict == "failed"]

        if (failures := find_failures(self.manifest)) and not find_failures(self.model_directory.manifest):
            cause = f"it fails the gate after calibration. {' '.join(failures).removesuffix('.')}"
            raise InputError(self.model_directory.format_error_message(engine, cause))
        expected, actual = (compute_probabilities(self.manifest, array) for array in (self.logits, logits))
        return compare_heads(self.manifest, self.posts, expected, actual)
