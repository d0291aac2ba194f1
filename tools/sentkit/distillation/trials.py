"""The training and the measurement of one student at a time, in a directory from which a later run resumes."""

import json
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cache, cached_property, partial
from pathlib import Path

import onnx_ir as ir
import torch

from sentkit.data.settings import ReadOptions
from sentkit.distillation.activations import TeacherActivations, record_activations
from sentkit.distillation.augmentation import CLAUSE_ENDS, TextGenerator
from sentkit.distillation.corpus import load_corpus
from sentkit.distillation.gate import check_student
from sentkit.distillation.initialization import initialize_student
from sentkit.distillation.inputs import Splits
from sentkit.distillation.loss import DistillationLoss
from sentkit.distillation.pair_augmentation import PairGenerator
from sentkit.distillation.report import StudentResult
from sentkit.distillation.score_scaling import standardize_scores
from sentkit.distillation.settings import DistillSettings
from sentkit.distillation.shapes import EncoderShape
from sentkit.distillation.student_trainer import StudentTrainer
from sentkit.distillation.teacher import TeacherOutputs, TeacherScorer, create_graph_forward, run_network
from sentkit.distillation.time_limit import TimeLimit
from sentkit.engines.builders import select_builder
from sentkit.engines.builders.base import EngineBuilder
from sentkit.engines.candidate import make_candidate
from sentkit.engines.datasets import Datasets
from sentkit.engines.measure import Reference, benchmark_runner
from sentkit.engines.onnx_model import load_onnx
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.calibration import fit_head, iter_head_samples
from sentkit.io.manifest import write_manifest
from sentkit.io.progress import logger, make_tracker
from sentkit.modeling.network import Network
from sentkit.modeling.storage import load_network, save_model
from sentkit.modeling.torch_runner import TorchRunner, select_device
from sentkit.runtime.aspects import require_pairs
from sentkit.runtime.choices import Precision, Runtime, format_engine_key
from sentkit.runtime.distributions import compute_reference_distributions
from sentkit.runtime.manifest import Distillation, Manifest
from sentkit.runtime.model_directory import MANIFEST, TOKENIZER, ModelDirectory
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.runtime.windows import Windows
from sentkit.training.resume import History, TrainingCheckpoint
from sentkit.training.vocabulary import find_sentence_end_ids

_ENGINE: tuple[Runtime, Precision] = ("onnxruntime", "int8")
_HISTORY_FILE = "reports/training.json"


def make_build_settings(settings: DistillSettings) -> BuildSettings:
    """Return the settings of the INT8 engines that are built for a distillation with `settings`."""
    return BuildSettings(*_ENGINE, max_drop=settings.max_drop, seed=settings.seed)


def calibrate_student(manifest: Manifest, logits: FloatArray, targets: Targets) -> Manifest:
    """Return the teacher's `manifest` with temperatures that are fitted on a student's `logits` and their `targets`.

    Thresholds hold only at their own temperature, so a head that has them is unchanged, as is one without labels.
    """
    heads = [
        head.model_copy(update={"temperature": fit_head(head, head_logits, y_true, thresholds=False).temperature})
        if len(y_true) and not head.thresholds
        else head
        for head, head_logits, y_true in iter_head_samples(manifest, logits, targets)
    ]
    return manifest.model_copy(update={"heads": tuple(heads)})


@dataclass(frozen=True)
class Trial:
    """A measured student. Its `directory` is among the intermediate files, and holds posts."""

    directory: ModelDirectory
    history: History
    result: StudentResult


class TrialRunner:
    """Trains and measures students of one teacher.

    Args:
        teacher_directory: The teacher.
        splits: The posts. A student learns each window of a long post as a text.
        reference: The teacher's results on the validation posts.
        settings: The settings of the training and the gate.
        output_directory: The path that the distillation writes. The intermediate files are beside it.
    """

    def __init__(
        self,
        teacher_directory: ModelDirectory,
        splits: Splits,
        reference: Reference,
        settings: DistillSettings,
        output_directory: Path,
    ) -> None:
        self._tokenizer = Tokenizer.from_directory(teacher_directory)
        tokens = Windows.from_texts(self._tokenizer(splits.training_inputs), teacher_directory.manifest.text).tokens
        self._teacher_directory, self._tokens, self._splits = teacher_directory, tokens, splits
        self._reference, self._settings, self._output_directory = reference, settings, output_directory
        self._manifest = teacher_directory.manifest.model_copy(
            update={"graphs": {}, "engines": (), "distillation": None, "reference": None}
        )
        self._teacher = load_network(teacher_directory).to(select_device())
        self._tokenizer_json = teacher_directory.require_file(TOKENIZER).read_bytes().decode("utf-8")
        self._key_parts = (f"{teacher_directory.fingerprint} {settings.seed}".encode(), tokens.flatten_ids().tobytes())
        self._cache_directory = TrainingCheckpoint(output_directory, *self._key_parts).path.with_suffix("")
        self._cache_directory.mkdir(0o700, parents=True, exist_ok=True)  # it holds posts

    @cached_property
    def _activations(self) -> TeacherActivations:
        return record_activations(self._manifest, self._teacher, self._tokens)

    def load_corpus(self, time_limit: TimeLimit) -> TeacherOutputs:
        """Return the teacher's outputs for the posts and for as many generated texts as `time_limit` allows."""
        generated_count, seed = self._settings.generated_per_post * len(self._tokens), self._settings.seed
        create_generator, create_scorer = cache(self._create_generator), cache(self._create_scorer)
        return load_corpus(
            self._cache_directory, self._tokens, generated_count, create_generator, create_scorer, time_limit, seed
        )

    def run_trial(self, shape: EncoderShape, corpus: TeacherOutputs, time_limit: TimeLimit) -> Trial:
        """Train a student of `shape` on `corpus` within `time_limit`, unless it is cached, and measure its engine."""
        # The gate's limits do not affect the weights, so changing them does not prevent a resume.
        description = f"{shape!r} {replace(self._settings, max_drop=1, min_agreement=None)}"
        checkpoint = TrainingCheckpoint(self._output_directory, *self._key_parts, description.encode())
        if (path := self._cache_directory / checkpoint.key).exists():
            logger.info("Using the trained student in %s", path)
            history = History(**json.loads(ModelDirectory(path).require_file(_HISTORY_FILE).read_bytes()))
            time_limit.add_seconds(history.seconds)
        else:
            history = self._train_student(shape, corpus, time_limit, checkpoint, path)
        return self._measure_student(shape, ModelDirectory(path), history)

    def _create_generator(self) -> TextGenerator | PairGenerator:
        text_settings, embeddings = self._manifest.text, self._teacher.encoder.get_input_embeddings().weight
        clause_end_ids = find_sentence_end_ids(self._tokenizer_json, CLAUSE_ENDS)
        if not text_settings.aspect:
            return TextGenerator(self._tokens, clause_end_ids, embeddings, text_settings.max_length)
        pairs = require_pairs(self._splits.training_inputs)
        return PairGenerator(pairs, self._tokenizer_json, text_settings, clause_end_ids, embeddings)

    def _create_scorer(self) -> TeacherScorer:
        teacher, directory = self._teacher, self._teacher_directory
        # The states are found in a graph by their order among BERT's LayerNorms.
        if teacher.encoder.device.type == "cuda" or not teacher.architecture:
            return TeacherScorer(partial(run_network, teacher), self._activations)
        for engine in directory.manifest.engines:
            if engine.key == format_engine_key(*_ENGINE) and not directory.find_artifact_error(engine):
                onnx_model = load_onnx(directory.path / engine.file)
                break
        else:
            logger.info("Quantising the teacher")
            copy = self._save_network(self._cache_directory / "teacher", teacher)
            onnx_model, _ = self._quantize_model(copy)
            shutil.rmtree(copy.path)
        return TeacherScorer(create_graph_forward(self._manifest, onnx_model, len(teacher.layers)), self._activations)

    def _train_student(
        self,
        shape: EncoderShape,
        corpus: TeacherOutputs,
        time_limit: TimeLimit,
        checkpoint: TrainingCheckpoint,
        path: Path,
    ) -> History:
        logger.info("Training %s on %d texts", shape, len(corpus.lengths))
        torch.manual_seed(self._settings.seed)
        student = initialize_student(self._manifest, self._teacher, self._activations, shape)
        embeddings = self._teacher.encoder.get_input_embeddings()
        with standardize_scores(self._manifest, student, corpus) as standardized_corpus:
            loss = DistillationLoss(self._manifest, student, standardized_corpus)
            trainer = StudentTrainer(loss, corpus.lengths, embeddings.weight, self._settings, checkpoint)
            history = trainer.run_training(time_limit)

        def write_history(temporary_path: Path) -> None:
            (temporary_path / _HISTORY_FILE).parent.mkdir()
            (temporary_path / _HISTORY_FILE).write_text(json.dumps(asdict(history)), encoding="utf-8")

        self._save_network(path, student, write_history)
        checkpoint.path.unlink(missing_ok=True)
        return history

    def _measure_student(self, shape: EncoderShape, directory: ModelDirectory, history: History) -> Trial:
        reference, manifest = self._reference, self._manifest
        with TorchRunner(manifest, load_network(directory)) as runner:
            logits = runner.compute_logits(reference.tokens, make_tracker("Scoring the student"))
        manifest = calibrate_student(manifest, logits, reference.posts.encode_targets(manifest.heads))
        drops = {
            name: {metric: drop.value for metric, drop in head.get_drops().items()}
            for name, head in reference.compare_logits(manifest, logits).items()
        }
        # Live traffic is compared with these distributions, and it has no generated aspects.
        rows = [row for row in range(len(logits)) if row not in self._splits.generated_rows]
        inputs = reference.posts.select_rows(rows).inputs
        distributions = (
            compute_reference_distributions(manifest, self._tokenizer, inputs, logits[rows]) if rows else None
        )
        manifest = manifest.model_copy(
            update={
                "distillation": Distillation(max_drop=self._settings.max_drop, drops=drops),
                "reference": distributions,
            }
        )
        directory.manifest = manifest.model_copy(update={"graphs": directory.manifest.graphs})
        write_manifest(directory.manifest, directory.path / MANIFEST)
        onnx_model, builder = self._quantize_model(directory)
        engine = builder.build_graph(directory, onnx_model, "int8")
        with engine.runner as engine_runner:
            heads = reference.compare_logits(manifest, engine_runner.compute_logits(reference.tokens))
            speed = benchmark_runner("student, int8", engine_runner, reference.tokens, heads, len(engine.content))
        failures = list(check_student(heads, self._settings))
        result = StudentResult(
            student=str(shape),
            passed=not failures,
            failures=failures,
            training_seconds=history.seconds,
            heads=heads,
            speed=speed,
        )
        logger.info("%s", result.format_summary())
        return Trial(directory, history, result)

    def _quantize_model(self, directory: ModelDirectory) -> tuple[ir.Model, EngineBuilder]:
        # A model directory's own splits have priority over private ones.
        for name, posts in self._splits.stored_posts.items():
            posts.write_file(directory.path / name)
        settings = make_build_settings(self._settings)
        builder = select_builder(settings)
        onnx_model = make_candidate(
            directory, Datasets(directory, settings, ReadOptions()), settings, builder
        ).onnx_model
        assert onnx_model is not None and isinstance(builder, EngineBuilder)
        return onnx_model, builder

    def _save_network(self, path: Path, network: Network, *file_writers: Callable[[Path], object]) -> ModelDirectory:
        return save_model(path, self._manifest, network, self._tokenizer_json, {}, file_writers)
