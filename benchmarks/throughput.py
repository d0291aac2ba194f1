"""Throughput, macro-F1, latency and memory of sentkit and its peers, measured in one run.

python benchmarks/throughput.py TEST TEACHER [STUDENT...] [--plot FILE.svg] [--method NAME]... [--sample-teacher]
    [--tuning FILE]

Each model needs a built engine. The peers get the teacher's weights, and ONNX Runtime the students' too. --method
restricts the methods; without `ct2`, TEACHER need not be a BERT. With --sample-teacher, every method on TEACHER
classifies only every fifth post. The peers choose their batch size on the posts of --tuning, by default the teacher's
validation split.
"""

import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import typer
from contenders import METHOD_NAMES, Method, MethodBenchmark

from sentkit.data.posts import Posts, read_posts, read_posts_leniently
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.metrics import score_heads
from sentkit.io.model_files import locate_private_file
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.manifest import Head
from sentkit.runtime.model_directory import VALID_SPLIT, ModelDirectory

ROUND_COUNT, LATENCY_TEXTS_PER_ROUND, TUNING_TEXT_COUNT = 5, 40, 400
STUDENT_METHODS: tuple[Method, ...] = ("ort", "local", "sdk", "raw")
PEER_METHODS = ("pipeline", "fp32", "ort", "ct2", "ensemble")
SLOW_METHODS, SLOW_STRIDE = ("pipeline", "fp32", "ensemble"), 5  # these classify only every fifth post


def run_benchmarks(
    models: list[Path], posts: Posts, tuning_texts: list[str], method_names: list[str], sample_teacher: bool
) -> list[MethodBenchmark]:
    """Measure the methods `method_names` on `posts`. `models` has the teacher, then the students."""
    # Imported here, because each spawned worker imports this module and must not load torch.
    from peers.conversion import write_checkpoints, write_onnx_graphs

    teacher, *students = models
    benchmarks = [MethodBenchmark(method, teacher, sample_teacher or method in SLOW_METHODS) for method in METHOD_NAMES]
    benchmarks += [MethodBenchmark(method, student) for student in students for method in STUDENT_METHODS]
    benchmarks = [benchmark for benchmark in benchmarks if benchmark.method in method_names]
    with ExitStack() as stack:
        converted_directories = {model: Path(stack.enter_context(tempfile.TemporaryDirectory())) for model in models}
        if {"pipeline", "ct2"}.intersection(method_names):
            write_checkpoints(ModelDirectory(teacher), converted_directories[teacher])
        for model in models:
            write_onnx_graphs(ModelDirectory(model), converted_directories[model])
        for benchmark in benchmarks:
            benchmark.start_worker(converted_directories[benchmark.model], tuning_texts, stack)
        # The methods are interleaved, so that background load affects them equally.
        for rows in np.array_split(np.arange(len(posts)), ROUND_COUNT):
            single_texts = posts.select_rows(rows[:LATENCY_TEXTS_PER_ROUND]).texts
            for benchmark in benchmarks:
                selected_rows = rows[rows % SLOW_STRIDE == 0] if benchmark.is_sampled else rows
                benchmark.run_round({row: posts.texts[row] for row in selected_rows}, single_texts)
    return benchmarks


def compute_macro_f1(benchmark: MethodBenchmark, head: Head, posts: Posts, rows: Iterable[int]) -> float:
    """Return the macro-F1 of the predictions of `benchmark` for `head`, on the `rows` of `posts`."""
    rows = list(rows)
    y_pred = np.array([[head.labels.index(benchmark.predictions[row])] for row in rows])
    return score_heads((head,), posts.encode_targets((head,))[rows], y_pred)[head.name].primary_score


def plot_throughput(points: dict[str, tuple[float, float, bool]], path: Path) -> None:
    """Plot `points`, which has (throughput, macro-F1, is_sentkit) by name, to `path`."""
    from matplotlib import rc_context, ticker
    from matplotlib.figure import Figure

    axes = (figure := Figure((7.5, 3.6), layout="constrained")).subplots()
    axes.plot(
        *zip(*((throughput, f1) for throughput, f1, is_sentkit in points.values() if is_sentkit), strict=True),
        color="#0969da",
    )
    for index, (name, (throughput, f1, is_sentkit)) in enumerate(sorted(points.items(), key=lambda item: item[1])):
        axes.scatter(throughput, f1, color="#0969da" if is_sentkit else "#57606a", zorder=3)
        offset, alignment = ((0, 8), "left") if is_sentkit else ((0, -16 - 12 * (index % 2)), "center")
        axes.annotate(
            f"{name}: {throughput:,.0f}", (throughput, f1), offset, textcoords="offset points", ha=alignment, size=8
        )
    axes.set(xscale="log", xlabel=f"Posts per second on {get_cpu_name()}", ylabel="Test macro-F1")
    axes.xaxis.set(major_locator=ticker.LogLocator(subs=(1, 2, 5)), major_formatter=ticker.ScalarFormatter())
    axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    axes.margins(0.3, 0.4)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main(
    test_path: Path,
    models: list[Path],
    plot: Path | None = None,
    method: list[str] | None = None,
    sample_teacher: bool = False,
    tuning: Path | None = None,
) -> None:
    head = ModelDirectory(models[0]).manifest.heads[0]
    posts = read_posts(test_path, ReadOptions(), [head.name])
    tuning_path = tuning or locate_private_file(models[0], VALID_SPLIT)
    tuning_texts = read_posts_leniently(tuning_path, ReadOptions()).texts[:TUNING_TEXT_COUNT]
    benchmarks = run_benchmarks(models, posts, tuning_texts, method or list(METHOD_NAMES), sample_teacher)
    peers = [benchmark for benchmark in benchmarks if benchmark.model == models[0] and benchmark.method in PEER_METHODS]
    peer_throughput = max(peer.throughput for peer in peers)
    print(f"{len(posts)} posts on {get_cpu_name()}\n")
    print("| Model | Run by | Posts/s | Ratio | Macro-F1 | On every fifth post | p50 ms | p99 ms | Memory MB |")
    print("|---" * 9 + "|")
    points = {}
    for benchmark in benchmarks:
        full_f1 = None if benchmark.is_sampled else compute_macro_f1(benchmark, head, posts, range(len(posts)))
        sample_f1 = compute_macro_f1(benchmark, head, posts, range(0, len(posts), SLOW_STRIDE))
        p50, p99 = 1000 * np.percentile(benchmark.latencies, [50, 99])
        print(
            f"| `{benchmark.model.name}` | {benchmark.name} | {benchmark.throughput:,.0f} | "
            f"{benchmark.throughput / peer_throughput:.2f} | {f'{full_f1:.4f}' if full_f1 else ''} | {sample_f1:.4f} | "
            f"{p50:.1f} | {p99:.1f} | {benchmark.resident_bytes / 1e6:,.0f} |"
        )
        if full_f1 and (benchmark.method == "sdk" or benchmark in peers):
            name = f"sentkit, {benchmark.model.name}" if benchmark.method == "sdk" else METHOD_NAMES[benchmark.method]
            points[name] = (benchmark.throughput, full_f1, benchmark.method == "sdk")
    if plot:
        plot_throughput(points, plot)


if __name__ == "__main__":
    typer.run(main)
