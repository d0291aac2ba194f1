"""Whether the rate and the settings that `tune` reports hold under another load generator, on other posts.

python benchmarks/capacity.py MODEL TUNING_POSTS OTHER_POSTS [--budget MS]

It tunes a copy of MODEL, and then measures the tuned and the default settings in turn. It exits 1 if the tuned server
misses the budget at the reported rate, or is slower than the default one in every round.
"""

import itertools
import random
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median
from typing import Annotated

import grpc
import numpy as np
import typer
from tritonclient.grpc import service_pb2
from tritonclient.utils import serialize_byte_tensor

import sentkit
from sentkit.data.sampling import make_text_key
from sentkit.data.sources import open_table
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton.server import Server
from sentkit.triton.tuned_settings import read_tuning_results

ROUND_COUNT, SATURATION_CONCURRENCY, SATURATION_SECONDS, TIMEOUT_SECONDS = 3, 64, 3, 30

Sender = Callable[[], grpc.Future]


@contextmanager
def open_sender(server: Server, texts: list[str]) -> Iterator[Sender]:
    """Yield a function that sends the next of `texts` to `server`, in a request of its own, with no retry."""

    def serialize_request(text: str) -> bytes:
        request = service_pb2.ModelInferRequest(model_name=server.name)
        request.inputs.add(name="TEXT", datatype="BYTES", shape=[1, 1])
        request.raw_input_contents.append(serialize_byte_tensor(np.array([text.encode()], object)).item())
        return bytes(request.SerializeToString())

    requests = itertools.cycle([serialize_request(text) for text in texts])  # in advance, to spare the server's cores
    with grpc.insecure_channel(server.url, [("grpc.enable_http_proxy", 0)]) as channel:
        infer = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer")
        yield lambda: infer.future(next(requests), timeout=TIMEOUT_SECONDS)


def measure_open_loop(send_request: Sender, request_rate: float, seconds: float, seed: int) -> list[float]:
    """Return the milliseconds from each Poisson arrival to its response. A failed request takes infinitely long.

    A latency starts at the scheduled time, so a delay in this process counts against the server.
    """
    latencies: list[float] = []
    responses, generator = threading.Semaphore(0), random.Random(seed)

    def record_latency(arrival_time: float, future: grpc.Future) -> None:
        latencies.append(np.inf if future.exception() else 1000 * (time.perf_counter() - arrival_time))
        responses.release()

    arrival_time, request_count = time.perf_counter(), round(request_rate * seconds)
    for _ in range(request_count):
        arrival_time += generator.expovariate(request_rate)
        time.sleep(max(0, arrival_time - time.perf_counter()))
        send_request().add_done_callback(partial(record_latency, arrival_time))
    for _ in range(request_count):
        responses.acquire()
    return latencies


def measure_saturation(send_request: Sender, seconds: float) -> float:
    """Return the successful requests per second, with SATURATION_CONCURRENCY of them pending for `seconds`."""
    free_slots, futures, start_time = threading.Semaphore(SATURATION_CONCURRENCY), [], time.perf_counter()
    while free_slots.acquire() and time.perf_counter() < start_time + seconds:
        futures.append(send_request())
        futures[-1].add_done_callback(lambda _: free_slots.release())
    success_count = sum(not future.exception() for future in futures)
    return success_count / (time.perf_counter() - start_time)


def read_other_texts(other_posts: Path, tuning_posts: Path) -> list[str]:
    """Return the texts of `other_posts` that are not in `tuning_posts`, shuffled."""
    tuning_keys = {make_text_key(text) for text in open_table(tuning_posts).iter_texts() if text}
    texts = [text for text in open_table(other_posts).iter_texts() if text and make_text_key(text) not in tuning_keys]
    return random.Random(0).sample(texts, len(texts))


def compare_settings(model: sentkit.Model, texts: list[str], seconds: float) -> bool:
    """Print the rows for the tuned and the default settings of `model`, and return whether the tuned ones pass."""
    result = read_tuning_results(ModelDirectory(model.path))[-1]
    rate = result.replica_request_rate
    print(f"Tuned: {result.settings.describe_settings()}, {rate:g} requests/s within {result.budget_ms:g} ms.\n")
    latencies: dict[str, list[float]] = {"tuned": [], "default": []}
    throughputs: dict[str, list[float]] = {"tuned": [], "default": []}
    with ExitStack() as stack:
        senders = {}
        for name in latencies:
            server = stack.enter_context(model.run_server(port=0, tuned=name == "tuned"))
            senders[name] = stack.enter_context(open_sender(server, texts))
            measure_saturation(senders[name], 1)  # warm-up
        for seed, (name, send_request) in itertools.product(range(ROUND_COUNT), senders.items()):
            latencies[name] += measure_open_loop(send_request, rate, seconds, seed)
            throughputs[name].append(measure_saturation(send_request, SATURATION_SECONDS))
    print("| Settings | Requests | Failed | p50 ms | p99 ms | Saturated requests/s (range) |\n" + "|---" * 6 + "|")
    percentiles = {name: np.percentile(values, [50, 99], method="higher") for name, values in latencies.items()}
    for name, (p50_ms, p99_ms) in percentiles.items():
        rates = throughputs[name]
        print(
            f"| {name} | {len(latencies[name]):,} | {latencies[name].count(np.inf)} | {p50_ms:.1f} | {p99_ms:.1f} | "
            f"{median(rates):,.0f} ({min(rates):,.0f} to {max(rates):,.0f}) |"
        )
    meets_budget = bool(np.inf not in latencies["tuned"] and percentiles["tuned"][1] <= result.budget_ms)
    is_slower = bool(result.settings.to_keywords()) and max(throughputs["tuned"]) < min(throughputs["default"])
    print(f"\nMeets the budget: {meets_budget}. Slower than the defaults: {is_slower}.")
    return meets_budget and not is_slower


def main(
    model: Path,
    tuning_posts: Path,
    other_posts: Path,
    budget: Annotated[float, typer.Option(help="The p99 budget in milliseconds.")] = 100,
    seconds: Annotated[float, typer.Option(help="The length of each open-loop round.")] = 8,
    stored: Annotated[bool, typer.Option("--stored", help="Check the result in MODEL, without tuning.")] = False,
) -> None:
    texts = read_other_texts(other_posts, tuning_posts)
    print(f"{len(texts)} other posts on {get_cpu_name()}.")
    with tempfile.TemporaryDirectory() as temporary_directory:
        model_copy = sentkit.load_model(shutil.copytree(model, Path(temporary_directory, "model")))
        if not stored:
            start_time = time.monotonic()
            report = model_copy.tune_server(tuning_posts, budget_ms=budget)
            print(f"tune took {time.monotonic() - start_time:.0f} s for {len(report.trials)} runs.")
            print(*report.to_page().lines, sep="\n")
        raise typer.Exit(0 if compare_settings(model_copy, texts, seconds) else 1)


if __name__ == "__main__":
    typer.run(main)
