"""The search for the fastest INT8 recipe within the gate's limits. It does not use the evaluation texts."""

import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import get_args

import numpy as np
import onnx_ir as ir

from sentkit.engines.builders.base import EngineBuilder
from sentkit.engines.linear_layers import find_linear_layers, format_layer_names
from sentkit.engines.onnx_model import get_weight, serialize_onnx
from sentkit.engines.quantization.scales import ParamsByActivation, choose_quantization_params
from sentkit.engines.quantization.statistics import ActivationStatistics, collect_statistics
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.disagreement import Rate, compute_confirmable_rate, estimate_disagreements
from sentkit.evaluation.gate import MIN_TEXT_COUNT
from sentkit.io.progress import logger, make_tracker, track_progress
from sentkit.runtime.backends.onnx_runner import ParallelOnnxRunner
from sentkit.runtime.choices import RangeMethod
from sentkit.runtime.manifest import Manifest, Record
from sentkit.runtime.packing import FloatArray, PackedBatch
from sentkit.runtime.postprocess import check_finite
from sentkit.runtime.runner import Runner

_SENSITIVITY_TEXT_COUNT = 48
_MAX_TARGET_FRACTION = 0.7


class Trial(Record):
    """A quantisation recipe, and its result on the selection texts."""

    method: RangeMethod
    smoothing: float | None
    """SmoothQuant's alpha, or None if it is chosen for each layer."""
    layers_in_float: tuple[str, ...] = ()
    float_fraction: float = 0.0
    """The fraction of the weight MatMuls' multiply-adds that is not in INT8."""
    changed: float = 0.0
    """The estimated disagreement with FP32, of the head where it is highest."""
    texts_per_second: float | None = None
    """None for a simulated graph."""

    def __str__(self) -> str:
        alpha = "per layer" if self.smoothing is None else f"{self.smoothing:g}" if self.smoothing else "off"
        fallback = f", {len(self.layers_in_float)} in float" if self.layers_in_float else ""
        return f"{self.method}, SmoothQuant {alpha}{fallback}"


class Calibration(Record):
    """The data and the trials from which an INT8 graph was made."""

    source: str
    calibration_texts: int
    selection_texts: int
    chosen: Trial
    trials: tuple[Trial, ...]


@dataclass(frozen=True)
class RecipeSearch:
    """Compares the INT8 variants that `builder` writes with the FP32 `onnx_model`, on `selection_tokens`."""

    manifest: Manifest
    onnx_model: ir.Model
    builder: EngineBuilder
    selection_tokens: PackedBatch

    def find_recipe(
        self, calibration_tokens: PackedBatch, settings: BuildSettings, max_disagreement: float, evaluation_count: int
    ) -> tuple[ir.Model, Trial, list[Trial]]:
        """Return the graph and trial of the first acceptable recipe, or else of the most accurate, and all trials.

        The gate must confirm `max_disagreement` on `evaluation_count` other texts, so the target is lower.
        """
        target = _MAX_TARGET_FRACTION * max_disagreement
        if evaluation_count >= MIN_TEXT_COUNT:
            target = min(target, compute_confirmable_rate(max_disagreement, evaluation_count))
        statistics = collect_statistics(self.manifest, self.onnx_model, calibration_tokens)
        with ParallelOnnxRunner(self.manifest, serialize_onnx(self.onnx_model)) as runner:
            reference_logits = runner.compute_logits(self.selection_tokens, make_tracker("Scoring FP32"))
        trials: dict[Trial, ParamsByActivation] = {}

        def get_best_trial() -> Trial:
            return min(trials, key=lambda trial: trial.changed)

        def generate_recipes() -> Iterator[tuple[Trial, ParamsByActivation]]:
            for method in [settings.method] if settings.method else get_args(RangeMethod):
                yield (
                    Trial(method=method, smoothing=settings.smoothing),
                    choose_quantization_params(
                        self.onnx_model, statistics, self.builder.scheme, method, settings.smoothing
                    ),
                )
            yield from self._generate_fallbacks(get_best_trial(), trials[get_best_trial()], statistics)

        for recipe, params in generate_recipes():
            trial, rates = self._run_trial(recipe, params, reference_logits)
            trials[trial] = params
            # A slower recipe is tried only if the lower bound shows that this one misses the target.
            if not settings.search or all(rate.low <= target and rate.value <= max_disagreement for rate in rates):
                break
        else:
            trial = get_best_trial()
        return self.builder.quantize_graph(self.onnx_model, trials[trial]), trial, list(trials)

    def _create_runner(self, params: ParamsByActivation, is_timed: bool) -> Runner:
        return self.builder.create_trial_runner(
            self.manifest, self.builder.quantize_graph(self.onnx_model, params), is_timed
        )

    def _run_trial(
        self, recipe: Trial, params: ParamsByActivation, reference_logits: FloatArray
    ) -> tuple[Trial, list[Rate]]:
        is_timed = self.builder.trial_basis == "measured"
        with self._create_runner(params, is_timed) as runner:
            start_time = time.perf_counter()
            logits = runner.compute_logits(self.selection_tokens, make_tracker(f"Trying {recipe}"))
            throughput = len(logits) / (time.perf_counter() - start_time) if is_timed else None
        check_finite(logits)
        rates = [head.balanced for head in estimate_disagreements(self.manifest, reference_logits, logits).values()]
        max_rate = max(rates, key=lambda rate: rate.value)
        logger.info("%s: estimated disagreement %s", recipe, max_rate)
        return recipe.model_copy(update={"changed": max_rate.value, "texts_per_second": throughput}), rates

    def _generate_fallbacks(
        self, recipe: Trial, params: ParamsByActivation, statistics: Mapping[str, ActivationStatistics]
    ) -> Iterator[tuple[Trial, ParamsByActivation]]:
        """Yield variants of `recipe` with more and more layers in float, by descending error per multiply-add."""
        layers = find_linear_layers(self.onnx_model)
        costs = {
            name: statistics[name].row_count * sum(get_weight(layer.weight).size for layer in layers[name])
            for name in layers
        }
        tokens = self.selection_tokens[:: max(1, len(self.selection_tokens) // _SENSITIVITY_TEXT_COUNT)]

        def compute_logits(*quantized_names: str) -> FloatArray:
            with self._create_runner({name: params[name] for name in quantized_names}, is_timed=False) as runner:
                return runner.compute_logits(tokens)

        float_logits = compute_logits()
        errors = {
            name: compute_relative_error(self.manifest, compute_logits(name), float_logits)
            for name in track_progress(list(params), "Finding the most sensitive layers")
        }
        # A layer that computes few rows still reads all of its weights, so the median is the minimum cost.
        median_cost = float(np.median(list(costs.values())))
        ranked_names = sorted(errors, key=lambda name: -errors[name] / max(costs[name], median_cost))
        for count in get_fallback_counts(len(ranked_names)):
            update = {
                "layers_in_float": tuple(format_layer_names(layers[name]) for name in ranked_names[:count]),
                "float_fraction": sum(costs[name] for name in ranked_names[:count]) / sum(costs.values()),
            }
            yield recipe.model_copy(update=update), {name: params[name] for name in ranked_names[count:]}


def compute_relative_error(manifest: Manifest, logits: FloatArray, reference_logits: FloatArray) -> float:
    """Return the squared error of `logits` over the variance of `reference_logits`, with equal weight for each head."""
    errors, variances = np.square(logits - reference_logits).mean(axis=0), reference_logits.var(axis=0)
    return float(sum(errors[columns].sum() / (variances[columns].sum() or 1) for columns in manifest.head_slices))


def get_fallback_counts(activation_count: int) -> list[int]:
    """Return the number of activations that each fallback leaves in float: 1, 2, 4, ..., `activation_count` - 1."""
    return sorted({min(1 << power, activation_count - 1) for power in range(activation_count.bit_length() + 1)} - {0})
