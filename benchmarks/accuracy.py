"""Trains the published models, and prints their test scores and training times.

python benchmarks/accuracy.py DATA OUT

DATA has smp2020/, nlpcc2014/ and airline/. A model that is already in OUT is reused, and a killed run resumes.
"""

import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import typer

import sentkit
from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.bootstrap import Estimate, macro_f1_difference, macro_f1_interval
from sentkit.evaluation.floor import Floor
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import IntArray
from sentkit.runtime.tasks.labels import NO_LABEL
from sentkit.training.report import TrainingReport
from sentkit_client import Client

RECIPES = Path(__file__).with_name("recipes")
HEADS = ("cls", "attention", "han", "rtb")


def run_sentkit(*arguments: object) -> None:
    """Run the command line with `arguments`, sending its output to stderr."""
    subprocess.run([sys.executable, "-m", "sentkit", *map(str, arguments)], check=True, stdout=sys.stderr)


def train_if_missing(output_directory: Path, recipe: str, *arguments: object) -> ModelDirectory:
    """Return the model in `output_directory`, after training it with `recipe` and `arguments` if it is missing."""
    if not output_directory.exists():
        run_sentkit("train", *arguments, "--config", RECIPES / f"{recipe}.toml", "--out", output_directory)
    return ModelDirectory(output_directory)


def _format_estimate(estimate: Estimate, format_spec: str, scale: float = 1) -> str:
    low, high = estimate.get_bounds(scale)
    return f"{scale * estimate.value:{format_spec}} ({low:{format_spec}} to {high:{format_spec}})"


@dataclass(frozen=True)
class TestPredictions:
    """A model's [posts, heads] label ids for the test posts."""

    model_directory: ModelDirectory
    posts: Posts
    y_pred: IntArray

    def format_rows(self, name: str, reference: Self | None = None) -> Iterator[str]:
        """Yield a table row called `name` for each head, with the improvement over `reference`."""
        heads, baseline = self.model_directory.manifest.heads, Floor.load(self.model_directory)
        history = TrainingReport.from_directory(self.model_directory).history
        assert baseline
        baseline_y_pred = baseline.predict(self.posts.texts)
        for index, y_true in enumerate(self.posts.encode_targets(heads).T):
            y_pred = self.y_pred[:, index]
            improvement = macro_f1_difference(y_true, y_pred, reference.y_pred[:, index]) if reference else None
            cells = [
                f"{name}, `{heads[index].name}`" if len(heads) > 1 else name,
                f"{(y_true != NO_LABEL).sum():,}",
                _format_estimate(macro_f1_interval(y_true, y_pred), ".3f"),
                _format_estimate(improvement, "+.1f", 100) if improvement else "",
                _format_estimate(macro_f1_interval(y_true, baseline_y_pred[:, index]), ".3f"),
                f"{history.best_score:.3f}",
                f"{history.seconds / 60:.1f}",
            ]
            yield f"| {' | '.join(cells)} |"


def predict_test_posts(model: ModelDirectory, test_path: Path, client: Client | None = None) -> TestPredictions:
    """Classify the posts of `test_path` through `client`, or else with `model` in FP32."""
    heads = model.manifest.heads
    posts = read_posts(test_path, ReadOptions(), [head.name for head in heads])
    results = (client or sentkit.load_model(model, pytorch=True)).classify(posts.texts)
    y_pred = [[head.labels.index(result.heads[head.name].label) for head in heads] for result in results]
    return TestPredictions(model, posts, np.array(y_pred))


def benchmark_reference(data_directory: Path, output_directory: Path) -> Iterator[str]:
    """Yield the reference model's rows: on all test posts, and on those that are not in the training set."""
    paths = {split: data_directory / f"smp2020/usual_{split}.jsonl" for split in ("train", "valid", "test")}
    model = train_if_missing(output_directory / "reference", "reference", paths["train"], "--valid", paths["valid"])
    predictions = predict_test_posts(model, paths["test"])
    yield from predictions.format_rows("SMP2020 usual, 12 layers")
    train_texts = set(read_posts(paths["train"], ReadOptions()).texts)
    unseen_rows = [row for row, text in enumerate(predictions.posts.texts) if text not in train_texts]
    unseen = TestPredictions(model, predictions.posts.select_rows(unseen_rows), predictions.y_pred[unseen_rows])
    yield from unseen.format_rows("… posts not in training")


def benchmark_heads(data_directory: Path, output_directory: Path) -> Iterator[str]:
    """Yield a row for each of HEADS, compared with the first."""
    train_path, cls_predictions = data_directory / "nlpcc2014/train.jsonl", None
    for head in HEADS:
        model = train_if_missing(output_directory / f"nlpcc-{head}", "heads", train_path, "--head", head)
        predictions = predict_test_posts(model, data_directory / "nlpcc2014/test.jsonl")
        yield from predictions.format_rows(f"NLPCC2014, 4 layers, `{head}`", cls_predictions)
        cls_predictions = cls_predictions or predictions


def benchmark_airline(data_directory: Path, output_directory: Path) -> Iterator[str]:
    """Yield the rows of a model with two heads, served by Triton."""
    if not (split_directory := output_directory / "airline-parts").exists():
        columns = ("--label-column", "polarity", "--label-column", "reason", "--group-column", "user")
        run_sentkit("data", "split", data_directory / "airline/tweets.csv", "--out", split_directory, *columns)
    paths = {split: split_directory / f"{split}.jsonl" for split in ("train", "valid", "test")}
    model = train_if_missing(output_directory / "airline", "airline", paths["train"], "--valid", paths["valid"])
    with sentkit.load_model(model).start_server() as client:
        yield from predict_test_posts(model, paths["test"], client).format_rows("Airline by user, 4 layers, served")


def main(data_directory: Path, output_directory: Path) -> None:
    print(f"On {get_cpu_name()}\n")
    print("| Model | Test posts | Macro-F1 | Points over `cls` | TF-IDF baseline | Validation | Minutes |")
    print("|---" * 7 + "|")
    for run_benchmark in (benchmark_reference, benchmark_heads, benchmark_airline):
        for row in run_benchmark(data_directory, output_directory):
            print(row, flush=True)


if __name__ == "__main__":
    typer.run(main)
