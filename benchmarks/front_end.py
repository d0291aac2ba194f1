"""The serving overhead outside the engine: MODEL's cleaner and tokenizer with an encoder of negligible size.

python benchmarks/front_end.py MODEL POSTS
"""

import asyncio
import os
import tempfile
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
import typer
from contenders import Predictor, make_grpc_predictor, make_predictor, time_call
from scenarios import list_server_processes
from transformers import AutoModel, BertConfig

import sentkit
from sentkit.data.sources import open_table
from sentkit.data.table import Table
from sentkit.modeling.network import Network
from sentkit.modeling.storage import load_config, save_model
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.model_directory import TOKENIZER, ModelDirectory
from sentkit.triton.bench import run_benchmark
from sentkit.triton.perf_analyzer import PERF_ANALYZER_INSTALL_HINT, find_perf_analyzer
from sentkit.triton.server import Server
from sentkit.triton.settings import BenchSettings
from sentkit_client import AsyncClient, Client

CONCURRENCY, LATENCY_TEXT_COUNT, RAW_TEXT_COUNT = 256, 1000, 4000
COMPONENTS = ("client", "tritonserver", "preprocess", "engine", "postprocess")


def save_trivial_model(model: ModelDirectory, output_directory: Path) -> ModelDirectory:
    """Write a model with the text settings and heads of `model` and a 4-unit encoder to `output_directory`."""
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    manifest = model.manifest.model_copy(update={"graphs": {}, "engines": ()})
    encoder = AutoModel.from_config(BertConfig(vocab_size=load_config(model).vocab_size, **sizes))
    return save_model(
        output_directory, manifest, Network(encoder, manifest), model.require_file(TOKENIZER).read_bytes().decode(), {}
    )


def make_concurrent_predictor(url: str) -> Predictor:
    """Return a predictor that classifies one text per call at `url`, from CONCURRENCY coroutines."""

    async def classify_sequentially(client: AsyncClient, texts: list[str]) -> list[str]:
        return [(await client.classify(text)).label for text in texts]

    async def classify_concurrently(texts: list[str]) -> list[str]:
        async with AsyncClient(url) as client:
            parts = await asyncio.gather(
                *(classify_sequentially(client, texts[offset::CONCURRENCY]) for offset in range(CONCURRENCY))
            )
        return [label for part in parts for label in part]

    return lambda texts: asyncio.run(classify_concurrently(texts))


def measure_cpu_seconds(server: Server) -> Counter[str]:
    """Return the cumulative CPU seconds of this process and of `server`, by component."""
    cpu_times = Counter({"client": time.process_time()})
    for process in list_server_processes(server):
        command_line = " ".join(process.cmdline())
        component = next((name for name in COMPONENTS[2:] if f"/{name}-" in command_line), "tritonserver")
        cpu_times[component] += sum(process.cpu_times()[:2])
    return cpu_times


def format_row(name: str, throughput: float, cpu_times: Counter[str], text_count: int) -> str:
    """Return the cells for the scenario `name`, which used `cpu_times` for `text_count` texts."""
    costs = " | ".join(f"{1e6 * cpu_times[component] / text_count:.0f}" for component in COMPONENTS)
    return f"{name} | {throughput:,.0f} | {costs} |"


def run_perf_analyzer(server: Server, table: Table, concurrency: int) -> str:
    """Return the cells for perf_analyzer, with `concurrency` requests of one text of `table` each."""
    initial_times, initial_child_time = measure_cpu_seconds(server), sum(os.times()[2:4])
    with tempfile.TemporaryDirectory() as output_directory:
        settings = BenchSettings(concurrency=[concurrency], seconds=1.5)
        (level,) = run_benchmark(server.url, server.name, table, settings, Path(output_directory)).levels
    cpu_times = measure_cpu_seconds(server) - initial_times
    cpu_times["client"] = sum(os.times()[2:4]) - initial_child_time  # type: ignore[assignment]
    text_count = sum(size * count for size, count in level.batch_sizes.items())
    name = f"perf_analyzer, {concurrency} single requests at once"
    return format_row(name, level.texts_per_second, cpu_times, text_count)


def benchmark_server(model: sentkit.Model, table: Table, instance_count: int) -> None:
    """Print the rows for `model` on the texts of `table`, with `instance_count` instances of the Python steps."""
    texts = [text for text in table.iter_texts() if text]
    row_prefix = f"| {len(os.sched_getaffinity(0))} | {instance_count} |"
    with ExitStack() as stack:
        server = stack.enter_context(model.run_server(port=0, front_instances=instance_count))
        client = stack.enter_context(Client(server.url))
        scenarios: dict[str, tuple[Predictor, list[str]]] = {
            "SDK, one list": (make_predictor(client), texts),
            f"SDK, {CONCURRENCY} single calls at once": (make_concurrent_predictor(server.url), texts),
            "Raw gRPC, 64 single requests at once": (
                make_grpc_predictor(server.url, stack, 64),
                texts[:RAW_TEXT_COUNT],
            ),
        }
        latency = median(time_call(scenarios["SDK, one list"][0], [text])[1] for text in texts[:LATENCY_TEXT_COUNT])
        for name, (predict, batch) in scenarios.items():
            initial_times = measure_cpu_seconds(server)
            seconds = time_call(predict, batch)[1]
            cpu_times = measure_cpu_seconds(server) - initial_times
            print(row_prefix, format_row(name, len(batch) / seconds, cpu_times, len(batch)))
        for concurrency in (64, CONCURRENCY) if find_perf_analyzer() else ():
            print(row_prefix, run_perf_analyzer(server, table, concurrency))
        print(f"{row_prefix} SDK, a single call: {1000 * latency:.2f} ms |")


def main(model: Path, posts: Path) -> None:
    table, cores = open_table(posts), sorted(os.sched_getaffinity(0))
    if not find_perf_analyzer():
        print(f"perf_analyzer was not found, so its rows are omitted. {PERF_ANALYZER_INSTALL_HINT}")
    print(f"{table.row_count} posts on {get_cpu_name()}. The last columns are CPU microseconds per post.\n")
    print(f"| Cores | Instances | Calls | Posts/s | {' | '.join(COMPONENTS)} |\n" + "|---" * 9 + "|")
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_directory = save_trivial_model(ModelDirectory(model), Path(temporary_directory, "model"))
        for core_count, instance_count in ((len(cores), 1), (len(cores), len(cores)), (1, 1)):
            for thread in psutil.Process().threads():
                os.sched_setaffinity(thread.id, cores[:core_count])
            benchmark_server(sentkit.load_model(model_directory), table, instance_count)


if __name__ == "__main__":
    typer.run(main)
