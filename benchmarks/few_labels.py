"""Test scores of the default settings with few labels, beside the TF-IDF baseline.

python benchmarks/few_labels.py DATA OUT [--dataset NAME]... [--label-count N]... [--unlabelled-count N] [--layers N]

DATA has airline/, tweeteval/ and smp2020/. Predictions that are already in OUT are reused.
"""

import random
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import sentkit
from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.bootstrap import macro_f1_difference, macro_f1_interval
from sentkit.evaluation.floor import Floor
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import IntArray


@dataclass(frozen=True)
class Dataset:
    """The files of a dataset within DATA. Without `test_file`, the test posts are drawn from `train_file`."""

    train_file: str
    test_file: str | None
    label_column: str = "label"


DATASETS = {
    "airline": Dataset("airline/tweets.csv", None, "polarity"),
    "sentiment": Dataset("tweeteval/sentiment_train.jsonl", "tweeteval/sentiment_test.jsonl"),
    "irony": Dataset("tweeteval/irony_train.jsonl", "tweeteval/irony_test.jsonl"),
    "smp2020": Dataset("smp2020/usual_train.jsonl", "smp2020/usual_test.jsonl"),
}


def draw_posts(data_directory: Path, dataset: Dataset, test_count: int) -> tuple[Posts, Posts]:
    """Return the shuffled training posts, and up to `test_count` random test posts. No text is in both."""
    options = ReadOptions(label_columns=[dataset.label_column])
    pool = read_posts(data_directory / dataset.train_file, options)
    test_pool = read_posts(data_directory / dataset.test_file, options) if dataset.test_file else pool
    rng = random.Random(0)
    test_posts = test_pool.select_rows(rng.sample(range(len(test_pool)), min(test_count, len(test_pool))))
    test_texts = set(test_posts.texts)
    rows = [row for row in rng.sample(range(len(pool)), len(pool)) if pool.texts[row] not in test_texts]
    return pool.select_rows(rows), test_posts


def predict_test_posts(posts: Posts, test_posts: Posts, path: Path, **settings: Any) -> IntArray:
    """Return the true, the model's and the baseline's label ids of `test_posts`, which are cached beside `path`."""
    if not (cache_path := path.with_suffix(".npy")).exists():
        posts.write_file(posts_path := path.with_suffix(".jsonl"))
        with sentkit.train_model(posts_path, path, overwrite=True, **settings) as model:
            (head,) = heads = ModelDirectory(path).manifest.heads
            y_pred = [head.labels.index(result.label) for result in model.classify(test_posts.texts)]
        # This baseline has every label, including the tenth that the model holds out.
        y_baseline = Floor.fit(posts.inputs, posts.encode_targets(heads), heads).predict(test_posts.inputs)
        np.save(cache_path, np.column_stack([test_posts.encode_targets(heads), y_pred, y_baseline]).T)
    return np.asarray(np.load(cache_path))


def format_scores(y_true: IntArray, y_pred: IntArray, y_reference: IntArray) -> list[str]:
    """Return the macro-F1 of `y_pred` and of `y_reference`, and the difference in points with its interval."""
    difference = macro_f1_difference(y_true, y_pred, y_reference)
    return [
        *(f"{macro_f1_interval(y_true, labels).value:.3f}" for labels in (y_pred, y_reference)),
        "{:+.1f} ({:+.1f} to {:+.1f})".format(100 * difference.value, *difference.get_bounds(100)),
    ]


def run_benchmark(
    data_directory: Path,
    output_directory: Path,
    dataset_names: Annotated[list[str] | None, typer.Option("--dataset")] = None,
    label_counts: Annotated[list[int] | None, typer.Option("--label-count")] = None,
    unlabelled_count: Annotated[int, typer.Option(help="Also train with this many more posts, unlabelled.")] = 0,
    layers: int | None = None,
    test_count: int = 1000,
) -> None:
    """Print a table row for each dataset and number of labels."""
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, count in product(dataset_names or ("airline", "sentiment", "smp2020"), label_counts or (100, 500, 2000)):
        pool, test_posts = draw_posts(data_directory, DATASETS[name], test_count)
        posts, path = pool.select_rows(range(count)), output_directory / f"{name}-{count}"
        y_true, y_pred, y_baseline = predict_test_posts(posts, test_posts, path, layers=layers)
        cells = [name, f"{count:,}", *format_scores(y_true, y_pred, y_baseline)]
        if unlabelled_count:
            unlabelled = [{"text": text} for text in pool.texts[count : count + unlabelled_count]]
            path = Path(f"{path}-unlabelled-{unlabelled_count}")
            _, y_new, _ = predict_test_posts(posts, test_posts, path, layers=layers, unlabelled=unlabelled)
            cells += format_scores(y_true, y_new, y_pred)[::2]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    typer.run(run_benchmark)
