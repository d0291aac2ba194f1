"""Training throughput of sentkit and `transformers.Trainer`, with the same model, posts and batch size of 32.

python benchmarks/trainer.py POSTS [--layers 4] [--count 640]
"""

import tempfile
from pathlib import Path

import transformers
import typer

from sentkit.data.labels import collect_labels
from sentkit.data.posts import Posts, read_posts
from sentkit.data.sampling import sample_posts
from sentkit.data.settings import ReadOptions
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.manifest import Head
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.recipe import Recipe
from sentkit.training.text import select_default_base


def time_transformers_trainer(
    posts: Posts, head: Head, layers: int, temporary_directory: str, **overrides: object
) -> float:
    """Return the seconds of one epoch on `posts`. `overrides` are further `TrainingArguments`."""
    base = select_default_base(posts.texts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, num_labels=len(head.labels), num_hidden_layers=layers
    )
    rows = [
        {**tokenizer(text, truncation=True, max_length=192), "label": int(label)}
        for text, (label,) in zip(posts.texts, posts.encode_targets((head,)), strict=True)
    ]
    arguments = transformers.TrainingArguments(
        temporary_directory,
        per_device_train_batch_size=32,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        **overrides,
    )
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, processing_class=tokenizer)
    return float(trainer.train().metrics["train_runtime"])


def main(data: Path, layers: int = 4, count: int = 640) -> None:
    """Print a table of posts per second, for `count` posts of `data` and an encoder of `layers` layers."""
    posts = sample_posts(read_posts(data, ReadOptions()), count)
    ((name, column),) = posts.labels.items()
    head = Head(name=name, labels=collect_labels(column))
    fine_tuning = FineTuning(posts, HeadPlan((head,)), Recipe(layers=layers, epochs=1, dropout=True))
    with tempfile.TemporaryDirectory() as temporary_directory:
        sentkit_seconds = fine_tuning.fit_network(
            posts, fine_tuning.make_validation(posts.select_rows(range(8))), Path(temporary_directory, "model")
        )[1].seconds
        tuned_arguments = {"bf16": True, "use_cpu": True, "train_sampling_strategy": "group_by_length"}
        seconds = {
            "`Trainer`, defaults": time_transformers_trainer(posts, head, layers, temporary_directory),
            "`Trainer`, bf16 and grouped by length": time_transformers_trainer(
                posts, head, layers, temporary_directory, **tuned_arguments
            ),
            "sentkit": sentkit_seconds,
        }
    print(f"{len(posts)} posts, {layers} layers, on {get_cpu_name()}\n\n| | Posts/s | Ratio |\n|---|---|---|")
    default_seconds = next(iter(seconds.values()))
    for trainer_name, elapsed_seconds in seconds.items():
        print(f"| {trainer_name} | {len(posts) / elapsed_seconds:.1f} | {default_seconds / elapsed_seconds:.1f} |")


if __name__ == "__main__":
    typer.run(main)
