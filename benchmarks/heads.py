"""The latency of each head architecture in ONNX Runtime, on an encoder with no layers.

python benchmarks/heads.py POSTS
"""

import tempfile
from pathlib import Path
from typing import get_args

import typer
from commands import make_long_posts

from sentkit.data.posts import read_posts
from sentkit.data.sampling import sample_posts
from sentkit.data.settings import ReadOptions
from sentkit.engines.export import export_onnx
from sentkit.engines.speed import measure_speed
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.recipe import Recipe
from sentkit.training.train import train


def main(data: Path) -> None:
    """Print a table of milliseconds per text, for a sample of the posts in `data`."""
    posts = sample_posts(read_posts(data, ReadOptions()), 128)
    long_texts = make_long_posts(posts.texts, 16)
    print(f"Milliseconds on {get_cpu_name()}\n\n| Head | A post in a batch | Alone | 512 tokens in a batch | Alone |")
    print("|---" * 5 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        posts.write_file(posts_path := Path(temporary_directory, "posts.jsonl"))
        for head in sorted(set(get_args(HeadKind)) - {"cls"}):
            model_directory = train(
                [posts_path], Path(temporary_directory, head), Recipe(layers=0, head=head, epochs=1, max_length=512)
            )
            tokenizer = Tokenizer.from_directory(model_directory)
            with OnnxRunner(model_directory.manifest, export_onnx(model_directory)) as runner:
                speeds = [measure_speed(runner, tokenizer(texts)) for texts in (posts.texts, long_texts)]
            cells = [f"{1000 / texts_per_second:.2f} | {latency_ms:.2f}" for texts_per_second, latency_ms in speeds]
            print(f"| `{head}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    typer.run(main)
