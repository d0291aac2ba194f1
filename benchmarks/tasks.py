"""Test scores for aspects, label sets and scores: sentkit with default settings, beside a stock `Trainer`.

python benchmarks/tasks.py DATA OUT [--layers 4] [--dataset NAME]...

DATA has targets/ and semeval2018/. Models and predictions that are already in OUT are reused.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from peers.stock_trainer import predict_with_trainer

import sentkit
from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.bootstrap import estimate_score
from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.base import Targets
from sentkit.training.recipe import Recipe

_PROBLEM_TYPES = {
    "multiclass": "single_label_classification",
    "multilabel": "multi_label_classification",
    "regression": "regression",
}


@dataclass(frozen=True)
class Dataset:
    """The files `prefix`_train.jsonl, _test.jsonl and, if it exists, _valid.jsonl."""

    prefix: str
    label_column: str
    metrics: tuple[str, ...]
    aspect_column: str | None = None


DATASETS = {
    "valence": Dataset("semeval2018/valence", "valence", ("pearson", "mae")),
    "emotions": Dataset("semeval2018/emotions", "emotions", ("macro_f1", "micro_f1", "jaccard")),
    "restaurants": Dataset("targets/restaurants", "label", ("accuracy", "macro_f1"), "target"),
    "tweets": Dataset("targets/tweets", "label", ("accuracy", "macro_f1"), "target"),
}


@dataclass(frozen=True)
class Comparison:
    """The runs on the dataset `name`, with encoders of `layers` layers."""

    name: str
    data_directory: Path
    output_directory: Path
    layers: int

    def get_path(self, split: str) -> Path:
        """Return the file of `split`."""
        return self.data_directory / f"{DATASETS[self.name].prefix}_{split}.jsonl"

    def train_model(self, suffix: str, aspect_column: str | None) -> ModelDirectory:
        """Return sentkit's model, after training it if it is missing."""
        if not (path := self.output_directory / f"{self.name}{suffix}").exists():
            sentkit.train_model(
                self.get_path("train"),
                path,
                validation_posts=self.get_path("valid") if self.get_path("valid").exists() else None,
                label_columns=[DATASETS[self.name].label_column],
                aspect_column=aspect_column,
                layers=self.layers,
            )
        return ModelDirectory(path)

    def predict_with_peer(self, manifest: Manifest, test_posts: Posts) -> Targets:
        """Return the `Trainer`'s predictions, after training on the whole training file and its raw labels."""
        head = Head(**manifest.heads[0].model_dump(include={"name", "labels", "task"}))
        if not (path := self.output_directory / f"{self.name}-trainer.npy").exists():
            posts = read_posts(self.get_path("train"), ReadOptions(), manifest)
            targets = create_task(head).convert_columns(posts.encode_targets((head,)))
            training_inputs, test_inputs = (
                [(item,) if isinstance(item, str) else item for item in part.inputs] for part in (posts, test_posts)
            )
            logits = predict_with_trainer(
                manifest.base,
                training_inputs,
                (targets if head.task == "multiclass" else targets.astype(float)).tolist(),
                test_inputs,
                epochs=3,
                seed=Recipe.seed,
                num_hidden_layers=self.layers,
                num_labels=len(head.labels),
                problem_type=_PROBLEM_TYPES[head.task],
            )
            np.save(path, logits)
        return create_task(head).predict_from_logits(np.load(path))

    def format_rows(self) -> Iterator[str]:
        """Yield a table row for each metric."""
        dataset = DATASETS[self.name]
        model = self.train_model("", dataset.aspect_column)
        (head,), posts = model.manifest.heads, read_posts(self.get_path("test"), ReadOptions(), model.manifest)
        y_true, y_pred = (
            create_task(head).convert_columns(posts.encode_targets((head,))),
            _predict_targets(model, posts),
        )
        peer_pred = self.predict_with_peer(model.manifest, posts)
        for metric in dataset.metrics:
            yield _format_row(self.name, "`Trainer`", head, metric, y_true, y_pred, peer_pred)
        if self.name == "restaurants":
            rows = _find_contrasting_rows(posts.texts, y_true)
            subset = f"… {len(rows)} rows whose sentence has differing labels"
            control_pred = _predict_targets(self.train_model("-without-aspect", None), posts)
            for peer, other_pred in (("`Trainer`", peer_pred), ("sentkit without the aspect", control_pred)):
                yield _format_row(subset, peer, head, "accuracy", y_true[rows], y_pred[rows], other_pred[rows])


def _predict_targets(model: ModelDirectory, posts: Posts) -> Targets:
    aspects = posts.aspects if model.manifest.text.aspect else None
    results = sentkit.load_model(model, pytorch=True).classify(posts.texts, aspects=aspects)
    return create_task(model.manifest.heads[0]).parse_labels([result.label for result in results])


def _find_contrasting_rows(texts: list[str], y_true: Targets) -> list[int]:
    labels_by_text = defaultdict(set)
    for text, label_id in zip(texts, y_true.tolist(), strict=True):
        labels_by_text[text].add(label_id)
    return [row for row, text in enumerate(texts) if len(labels_by_text[text]) > 1]


def _format_row(name: str, peer: str, head: Head, metric: str, y_true: Targets, *predictions: Targets) -> str:
    score, peer_score = (getattr(create_task(head).compute_metrics(y_true, y_pred), metric) for y_pred in predictions)
    difference = f"{score - peer_score:+.3f}"
    if metric not in ("mae", "micro_f1"):
        difference += " ({:+.3f} to {:+.3f})".format(
            *estimate_score(head.task, metric, y_true, *predictions).get_bounds()
        )
    return f"| {name} | {metric} | {score:.3f} | {peer} | {peer_score:.3f} | {difference} |"


def main(
    data_directory: Path,
    output_directory: Path,
    layers: int = 4,
    names: Annotated[list[str] | None, typer.Option("--dataset", help=f"Any of {', '.join(DATASETS)}.")] = None,
) -> None:
    output_directory.mkdir(parents=True, exist_ok=True)
    print("| Test set | Metric | sentkit | Peer | Peer's score | Difference (95% interval) |\n" + "|---" * 6 + "|")
    for name in names or DATASETS:
        for row in Comparison(name, data_directory, output_directory, layers).format_rows():
            print(row, flush=True)


if __name__ == "__main__":
    typer.run(main)
