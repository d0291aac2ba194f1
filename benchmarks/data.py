"""Time and peak memory of `sentkit data inspect` and `sentkit data split` on a large generated file.

python benchmarks/data.py DIRECTORY [--rows 1000000]

DIRECTORY has files of labelled posts, such as SMP2020. The exit status is 1 if a command takes over 2 minutes or 2 GB.
"""

import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.writer import write_rows
from sentkit.runtime.cpu import get_cpu_name

MAX_SECONDS, MAX_BYTES = 120, 2e9
COPY_FRACTION, REPOST_FRACTION, POSTS_PER_USER = 0.03, 0.03, 5


def generate_rows(posts: Posts, row_count: int) -> Iterator[list[Any]]:
    """Yield `row_count` rows. A text joins thirds of three `posts`, or else copies or reposts a recent text."""
    rng, labels = random.Random(0), next(iter(posts.labels.values()))
    recent_texts = rng.choices(posts.texts, k=10_000)
    for index in range(row_count):
        user, draw = f"u{rng.randrange(1 + row_count // POSTS_PER_USER)}", rng.random()
        if draw < COPY_FRACTION:
            text = rng.choice(recent_texts)
        elif draw < COPY_FRACTION + REPOST_FRACTION:
            text = f"RT @{user}: {rng.choice(recent_texts)} https://t.co/{index:x}"
        else:
            sources = enumerate(rng.choices(posts.texts, k=3))
            text = "".join(source[len(source) * part // 3 : len(source) * (part + 1) // 3] for part, source in sources)
            recent_texts[index % len(recent_texts)] = text
        yield [index, user, text, rng.choice(labels)]


def measure_command(*arguments: object) -> tuple[Any, float, float, int]:
    """Run `sentkit data` with `arguments`. Return its JSON, wall seconds, CPU seconds and peak RSS in bytes."""
    start_time = time.perf_counter()
    command = [sys.executable, "-m", "sentkit", "data", *map(str, arguments), "--json"]
    with tempfile.TemporaryFile() as output:
        _, exit_status, usage = os.wait4(subprocess.Popen(command, stdout=output).pid, 0)
        if exit_status:
            raise typer.Exit(1)
        output.seek(0)
        peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return json.load(output), time.perf_counter() - start_time, usage.ru_utime + usage.ru_stime, peak_bytes


def main(
    input_directory: Path,
    rows: int = 1_000_000,
    suffix: Annotated[
        str, typer.Option(help="The format of the generated file: .csv, .tsv, .jsonl or .parquet.")
    ] = ".csv",
) -> None:
    posts = read_posts(sorted(input_directory.iterdir()), ReadOptions())
    with tempfile.TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, f"posts{suffix}")
        write_rows(path, ["id", "user", "text", "label"], lambda: generate_rows(posts, rows))
        megabytes = path.stat().st_size / 1e6
        results = {
            "inspect": measure_command("inspect", path),
            "split --group-column user": measure_command(
                "split", path, "--out", Path(temporary_directory, "parts"), "--group-column", "user"
            ),
        }
    statistics, split = (result[0] for result in results.values())
    (file,) = statistics["files"]
    print(f"{rows} rows ({megabytes:.0f} MB, {suffix}) on {get_cpu_name()}; tokens of {statistics['tokenizer']}")
    print(f"{file['duplicates']} copies and {file['near_duplicates']} near-duplicates")
    print(", ".join(f"{name} {part['posts']}" for name, part in split["parts"].items()))
    print("\n| `sentkit data` | Seconds | CPU seconds | Peak memory |\n|---|---|---|---|")
    for name, (_, seconds, cpu_seconds, peak_bytes) in results.items():
        print(f"| `{name}` | {seconds:.0f} | {cpu_seconds:.0f} | {peak_bytes / 1e9:.2f} GB |")
    if any(seconds > MAX_SECONDS or peak_bytes > MAX_BYTES for _, seconds, _, peak_bytes in results.values()):
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
