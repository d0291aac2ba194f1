"""The accuracy of each quantised form of a model, and the gate's error rates on samples of the test posts.

python benchmarks/gate.py MODEL TEST CACHE_DIRECTORY [--calibration FILE] [--label-map OLD=NEW]

The graphs are built with the defaults of `build-engine`. Their logits are cached in CACHE_DIRECTORY.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated

import numpy as np
import onnx_ir as ir
import typer
from scipy.optimize import bisect

from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.engines.builders import select_builder
from sentkit.engines.candidate import make_candidate
from sentkit.engines.datasets import Datasets
from sentkit.engines.export import export_onnx
from sentkit.engines.onnx_model import clone_onnx, get_weight, load_onnx, serialize_onnx, set_weight
from sentkit.engines.quantization.fp16 import convert_to_fp16
from sentkit.engines.quantization.simulation import Fp16SimulationRunner
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.comparison import HeadComparison, compare_heads
from sentkit.evaluation.gate import GateLimits, check_heads, combine_verdicts
from sentkit.runtime.backends.onnx_runner import ParallelOnnxRunner
from sentkit.runtime.choices import Runtime
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer

DRAW_COUNT, SAMPLE_SIZES, BAD_DROP_POINTS = 200, (30, 150, 1000), 3.0
MAX_ERROR_FACTOR = 20
SCALE_ERRORS = {"coarse scales": 12.0, "clipped ranges": 0.2}


def compare_logits(manifest: Manifest, posts: Posts, reference: FloatArray, logits: FloatArray) -> HeadComparison:
    """Return the first head's comparison of `logits` with the `reference` logits on `posts`."""
    return compare_heads(
        manifest, posts, compute_probabilities(manifest, reference), compute_probabilities(manifest, logits)
    )[manifest.heads[0].name]


def corrupt_scales(onnx_model: ir.Model, factor: float) -> ir.Model:
    """Return a variant of `onnx_model` with activation scales multiplied by `factor`, as by a wrong calibration."""
    variant = clone_onnx(onnx_model)
    for name, value in variant.graph.initializers.items():
        if name.endswith("/scale"):
            set_weight(value, np.asarray(get_weight(value) * np.float32(factor)))
    return variant


def scale_to_bad_drop(manifest: Manifest, posts: Posts, reference: FloatArray, error: FloatArray) -> FloatArray:
    """Return `reference` plus the multiple of `error` at which macro-F1 falls by BAD_DROP_POINTS."""

    def compute_excess(factor: float) -> float:
        head = compare_logits(manifest, posts, reference, reference + factor * error)
        return (head.drop_points or 0) - BAD_DROP_POINTS

    return np.asarray(reference + bisect(compute_excess, 0, MAX_ERROR_FACTOR, xtol=1e-3) * error)


def count_verdicts(
    manifest: Manifest, posts: Posts, reference: FloatArray, logits: FloatArray, sample_size: int
) -> str:
    """Return the gate's "passed / inconclusive / failed" counts on DRAW_COUNT samples of `sample_size` posts."""
    verdicts: Counter[str] = Counter()
    for seed in range(DRAW_COUNT):
        rows = np.random.default_rng(seed).choice(len(posts), sample_size, replace=False)
        limits = GateLimits(BuildSettings.max_drop)
        _, objections = check_heads(manifest, posts.select_rows(rows), reference[rows], logits[rows], limits)
        verdicts[combine_verdicts(objections)] += 1
    return " / ".join(str(verdicts[verdict]) for verdict in ("passed", "inconclusive", "failed"))


def main(
    model_path: Path,
    test_path: Path,
    cache_directory: Path,
    calibration: Annotated[Path | None, typer.Option()] = None,
    label_map: list[str] | None = None,
) -> None:
    """Print a Markdown row for each graph of the model at `model_path`, scored on `test_path`."""
    model = ModelDirectory(model_path)
    options = ReadOptions(label_map=dict(pair.split("=") for pair in label_map or ()))
    manifest, posts = model.manifest, read_posts(test_path, options, [model.manifest.heads[0].name])
    tokens = Tokenizer.from_directory(model)(posts.texts)
    base_settings = BuildSettings(calibration=calibration, evaluation=test_path)
    cache_directory.mkdir(parents=True, exist_ok=True)

    def load_int8_graph(runtime: Runtime, graph_only: bool = False) -> ir.Model:
        if not (path := cache_directory / f"{runtime}.onnx").exists():
            settings = replace(base_settings, runtime=runtime, graph_only=graph_only)
            candidate = make_candidate(model, Datasets(model, settings, options), settings, select_builder(settings))
            assert candidate.onnx_model is not None
            print(runtime, candidate.calibration)
            path.write_bytes(serialize_onnx(candidate.onnx_model))
        return load_onnx(path)

    def load_logits(name: str, load_graph: Callable[[], ir.Model]) -> FloatArray:
        if not (path := cache_directory / f"{name}.npy").exists():
            if "simulated" in name:
                with Fp16SimulationRunner(manifest, load_graph()) as simulation:
                    np.save(path, simulation.compute_logits(tokens))
                    print(name, simulation.get_peak_value())
            else:
                with ParallelOnnxRunner(manifest, serialize_onnx(load_graph())) as runner:
                    np.save(path, runner.compute_logits(tokens))
        return np.asarray(np.load(path))

    reference = load_logits("FP32", lambda: load_onnx(export_onnx(model)))
    graphs: dict[str, Callable[[], ir.Model]] = {
        "ONNX Runtime INT8": partial(load_int8_graph, "onnxruntime"),
        "TensorRT INT8, simulated": partial(load_int8_graph, "tensorrt", graph_only=True),
        "TensorRT FP16, simulated": lambda: convert_to_fp16(load_onnx(export_onnx(model))),
    }
    logits_by_engine = {name: load_logits(name, load_graph) for name, load_graph in graphs.items()}
    for name, factor in SCALE_ERRORS.items():
        logits = load_logits(name, partial(corrupt_scales, load_int8_graph("onnxruntime"), factor))
        logits_by_engine[name] = scale_to_bad_drop(manifest, posts, reference, logits - reference)
    # The worst case: a bias on one label loses 3 points with the fewest changed labels.
    biases = [sign * row for sign in (1, -1) for row in np.eye(manifest.label_count)]
    biased_logits = [scale_to_bad_drop(manifest, posts, reference, bias) for bias in biases]
    logits_by_engine["biased label"] = max(
        biased_logits, key=lambda logits: compare_logits(manifest, posts, reference, logits).agreement
    )

    print(f"{len(posts)} labelled posts. Verdicts are passed / inconclusive / failed, with labels and then without.")
    for name, logits in logits_by_engine.items():
        head = compare_logits(manifest, posts, reference, logits)
        drop = head.get_drops()["macro-F1"]
        verdicts = [
            count_verdicts(manifest, sample, reference, logits, sample_size)
            for sample in (posts, Posts(posts.source, posts.texts, {}))
            for sample_size in SAMPLE_SIZES
        ]
        cells = [name, f"{head.reference_macro_f1:.4f}", f"{drop.value:.2f} ({drop.low:.2f} to {drop.high:.2f})"]
        print(f"| {' | '.join([*cells, f'{head.agreement:.2%}', *verdicts])} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
