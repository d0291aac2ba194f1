"""The wall time of each command, including its cold start, on a small file, a large file and long posts.

python benchmarks/commands.py MODEL POSTS

MODEL needs a built engine, and POSTS its labels.
"""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import typer
from contenders import time_call

import sentkit
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.local import LocalModel
from sentkit_client import Client

FEW_POST_COUNT, LONG_POST_COUNT = 10, 200
_POSTS_PER_LONG_POST = 30


def make_long_posts(texts: list[str], count: int) -> list[str]:
    """Return `count` long posts, each a concatenation of consecutive `texts`."""
    return [" ".join(texts[row : row + _POSTS_PER_LONG_POST]) for row in range(count)]


def time_command(*arguments: object) -> float:
    """Return the seconds that the command line takes with `arguments`."""
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "sentkit", *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start_time


def main(model: Path, posts_path: Path) -> None:
    model_directory = ModelDirectory(model)
    posts = read_posts(posts_path, ReadOptions(), [head.name for head in model_directory.manifest.heads])
    inputs = [
        posts.select_rows(range(FEW_POST_COUNT)),
        posts,
        replace(posts.select_rows(range(LONG_POST_COUNT)), texts=make_long_posts(posts.texts, LONG_POST_COUNT)),
    ]
    start_time = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        sentkit.load_model(model).run_server(port=0) as server,
    ):
        timings = {
            "serve": time.perf_counter() - start_time,
            "--help": time_command("--help"),
            "doctor": time_command("doctor"),
        }
        timings["package"] = time_command("package", model, "--out", Path(temporary_directory, "package"))
        files = [Path(temporary_directory, f"{index}.jsonl") for index in range(len(inputs))]
        for subset, file in zip(inputs, files, strict=True):
            subset.write_file(file)
        timings["predict --explain"] = time_command("predict", "--model", model, "--explain", "--input", files[0])
        commands: dict[str, Callable[[Path], float]] = {
            "predict --model": partial(time_command, "predict", "--model", model, "--input"),
            "predict --url": partial(time_command, "predict", "--url", server.url, "--input"),
            "evaluate": partial(time_command, "evaluate", model),
            "data inspect": partial(time_command, "data", "inspect", "--model", model),
        }
        print(f"On {get_cpu_name()}. Long posts are truncated to {model_directory.manifest.text.max_length} tokens.\n")
        print(f"| | {FEW_POST_COUNT} posts | {len(posts):,} posts | {LONG_POST_COUNT} long posts |\n|---|---|---|---|")
        for name, time_file in commands.items():
            print(f"| `{name}` | {' | '.join(f'{time_file(file):.1f}' for file in files)} |")
        with Client(server.url) as client:
            for name, classifier in (("LocalModel", LocalModel(model)), ("Client", client)):
                cells = (f"{time_call(classifier.classify, subset.texts)[1]:.2f}" for subset in inputs)
                print(f"| `{name}.classify` | {' | '.join(cells)} |")
    print("\n" + ", ".join(f"`{name}` {seconds:.1f}" for name, seconds in timings.items()))


if __name__ == "__main__":
    typer.run(main)
