"""Each encoder family through training, export to transformers, import, ONNX, the INT8 gate and NVIDIA's compiler.

python benchmarks/families.py [FAMILY]...
python benchmarks/families.py --base answerdotai/ModernBERT-base --layers 4 --data LABELLED --posts POSTS
"""

import importlib
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import transformers
import typer

from sentkit.data.posts import get_bundled_sample_path, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.engines.build import build_engine
from sentkit.engines.export import export_onnx
from sentkit.engines.settings import BuildSettings
from sentkit.modeling.importer import import_checkpoint
from sentkit.modeling.stock_export import export_transformers
from sentkit.modeling.storage import load_network
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.errors import SentkitError
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.recipe import Recipe
from sentkit.training.train import train

sys.path.append(str(Path(__file__).parents[1] / "tests"))
tiny = importlib.import_module("tiny")

COLUMNS = (
    *("Encoder", "Path", "ONNX against transformers", "Batched against alone", "ONNX Runtime INT8", "TensorRT INT8"),
    *("Fused attention", "Largest FP16 value"),
)


def write_generated_posts(path: Path) -> Path:
    """Write 2,000 pairs of the bundled English posts, which the tiny tokenizers can read, to `path`."""
    texts = read_posts(get_bundled_sample_path("en"), ReadOptions()).texts
    pairs = np.random.default_rng(0).integers(len(texts), size=(2000, 2))
    path.write_text("".join(f"{texts[first]} {texts[second]}\n" for first, second in pairs), encoding="utf-8")
    return path


def measure_encoder(recipe: Recipe, data: Path, posts: Path, directory: Path) -> Iterator[str]:
    """Train `recipe` on `data` in `directory`, and yield the cells of its row, measured on `posts`."""
    export_transformers(train([data], directory / "trained", recipe), stock_path := directory / "stock")
    model = import_checkpoint(str(stock_path), directory / "imported")
    yield "packed" if load_network(model).is_packed else "padded"
    manifest, texts = model.manifest, read_posts(posts, ReadOptions(), labels_required=False).texts[:32]
    texts.append(" ".join(texts))
    tokens = Tokenizer.from_directory(model)(texts)
    with OnnxRunner(manifest, export_onnx(model)) as runner:
        batched = compute_probabilities(manifest, runner.compute_logits(tokens))
        logits = np.concatenate([runner.compute_logits(tokens[row : row + 1]) for row in range(len(texts))])
    yield f"{np.abs(batched - tiny.compute_stock_probabilities(stock_path, texts, manifest.text.max_length)).max():.0e}"
    yield f"{np.abs(batched - compute_probabilities(manifest, logits)).max():.0e}"
    for settings in (
        BuildSettings("onnxruntime", "int8", evaluation=posts),
        BuildSettings("tensorrt", "int8", evaluation=posts, graph_only=True),
    ):
        report = build_engine(model, settings)
        yield " ".join([f"{report.verdict}, {report.int8_matmuls} of {report.matmuls} MatMuls", *report.failures])
    yield f"{report.plan.fused_attention} layers" if report.plan else "not compiled"
    yield f"{report.fp16_peak.value:,.0f}" if report.fp16_peak else ""


def main(
    families: Annotated[list[str] | None, typer.Argument()] = None,
    base: str | None = None,
    layers: int | None = None,
    data: Path | None = None,
    posts: Path | None = None,
) -> None:
    """Print a row for a tiny random checkpoint of each of `families`, or for the first `layers` of `base`."""
    transformers.logging.disable_progress_bar()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in [base] if base else families or tiny.FAMILIES:
        with tempfile.TemporaryDirectory() as temporary_directory:
            directory, cells = Path(temporary_directory), [name]
            if base:
                recipe = Recipe(base=base, layers=layers, epochs=1, max_length=128)
            else:
                checkpoint = tiny.save_checkpoint(directory / "base", name)
                recipe = Recipe(base=checkpoint, layers=layers, epochs=8, learning_rate=1e-3)
                if name == "camembert":  # Added emoji would outnumber its few letters, which then count as unreadable.
                    recipe = replace(recipe, cleaner="none")
            posts_path = posts or write_generated_posts(directory / "posts.txt")
            try:
                cells.extend(measure_encoder(recipe, data or get_bundled_sample_path("en"), posts_path, directory))
            except SentkitError as error:
                cells.append(str(error))
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
