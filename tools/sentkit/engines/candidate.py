"""The graph that a build starts from, and the posts on which its engine is evaluated."""

from dataclasses import dataclass, replace

import onnx_ir as ir

from sentkit.data.generated_aspects import find_rows_without_aspect
from sentkit.data.posts import Posts
from sentkit.engines.builders.base import BaseBuilder, EngineBuilder
from sentkit.engines.datasets import Datasets
from sentkit.engines.export import export_onnx
from sentkit.engines.linear_layers import find_linear_layers
from sentkit.engines.onnx_model import load_onnx
from sentkit.engines.quantization.search import Calibration, RecipeSearch
from sentkit.engines.settings import BuildSettings
from sentkit.engines.store import find_current_graph
from sentkit.evaluation.gate import GateLimits
from sentkit.io.progress import logger
from sentkit.runtime.choices import format_engine_key
from sentkit.runtime.errors import ParameterError, format_parameter
from sentkit.runtime.manifest import Record
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer


class _GraphMetadata(Record):
    """Stored in the `doc_string` of a prepared graph, for the machine that builds it."""

    calibration: Calibration
    tuned_on: list[str]
    """The keys of the calibration and selection texts, which the evaluation must exclude."""


@dataclass(frozen=True)
class Candidate:
    onnx_model: ir.Model | None
    """None for a builder that starts from the model's weights."""
    posts: Posts
    calibration: Calibration | None = None
    generated_aspect_count: int = 0
    """The number of `posts` whose aspect was taken from the text."""


def make_candidate(
    model_directory: ModelDirectory, datasets: Datasets, settings: BuildSettings, builder: BaseBuilder
) -> Candidate:
    """Return the FP32 graph or, for INT8, a quantised graph for `builder`, with evaluation posts from `datasets`."""
    candidate = _make_graph(model_directory, datasets, settings, builder)
    return replace(
        candidate,
        posts=datasets.aspect_generator.add_aspects(candidate.posts),
        generated_aspect_count=len(find_rows_without_aspect(candidate.posts, model_directory.manifest.text)),
    )


def _make_graph(
    model_directory: ModelDirectory, datasets: Datasets, settings: BuildSettings, builder: BaseBuilder
) -> Candidate:
    if not isinstance(builder, EngineBuilder):
        return Candidate(None, datasets.get_evaluation_posts())
    if (settings.precision or builder.get_default_precision()) != "int8":
        return Candidate(load_onnx(export_onnx(model_directory)), datasets.get_evaluation_posts())
    if (
        builder.uses_prepared_graph
        and not settings.requests_calibration
        and (path := find_current_graph(model_directory, format_engine_key(builder.backend.name, "int8")))
    ):
        logger.info("Using the prepared graph %s", path)
        int8_model = load_onnx(path)
        metadata = _GraphMetadata.model_validate_json(int8_model.doc_string or "")
        return Candidate(int8_model, datasets.get_evaluation_posts(metadata.tuned_on), metadata.calibration)
    posts, tuning = datasets.split_evaluation_and_tuning()
    float_model, tokenizer = load_onnx(export_onnx(model_directory)), Tokenizer.from_directory(model_directory)
    if not find_linear_layers(float_model):
        raise ParameterError(
            "precision",
            "int8",
            f"is not supported: {model_directory.path} has no encoder layers, so nothing in it can run in INT8. "
            f"Use {format_parameter('precision', 'fp32')}.",
        )
    limits = GateLimits(settings.max_drop, settings.min_agreement)
    has_labels = any(map(any, posts.labels.values()))
    max_disagreement = min(limits.get_max_disagreement(has_labels), 1 - limits.get_min_agreement() / 100)
    calibration_tokens, selection_tokens = (
        tokenizer(datasets.aspect_generator.add_aspects(sample).inputs)
        for sample in (tuning.calibration, tuning.selection)
    )
    search = RecipeSearch(model_directory.manifest, float_model, builder, selection_tokens)
    int8_model, chosen_trial, trials = search.find_recipe(calibration_tokens, settings, max_disagreement, len(posts))
    calibration = Calibration(
        source=tuning.calibration.source,
        calibration_texts=len(tuning.calibration),
        selection_texts=len(tuning.selection),
        chosen=chosen_trial,
        trials=tuple(trials),
    )
    if settings.graph_only:
        tuning_keys = sorted({*datasets.compute_keys(tuning.calibration), *datasets.compute_keys(tuning.selection)})
        int8_model.doc_string = _GraphMetadata(calibration=calibration, tuned_on=tuning_keys).model_dump_json()
    return Candidate(int8_model, posts, calibration)
