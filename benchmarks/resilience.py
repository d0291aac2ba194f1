"""Replica failure, release, overload, pause, malformed-request and soak tests, on real Triton over loopback.

python benchmarks/resilience.py MODEL OTHER_MODEL TINY_MODEL DATA
"""

import itertools
import math
import subprocess
import sys
import threading
import time
import timeit
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import typer
from malformed_requests import send_malformed_requests
from replicas import benchmark_frozen_replica
from scenarios import (
    count_changed_results,
    find_step_process,
    generate_load,
    list_server_processes,
    measure_memory_mb,
    pause_processes,
    send_at_fixed_rate,
)

import sentkit
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.triton.releases import rollback_release
from sentkit.triton.repository import STEPS
from sentkit.triton.server import Server
from sentkit_client import Client


def time_call(function: Callable[[], object]) -> float:
    """Return the seconds that one call of `function` takes."""
    return timeit.timeit(function, number=1)


def benchmark_replica_failure(server: Server, model: sentkit.Model, texts: list[str]) -> None:
    """Start a replica of `model` next to `server`, kill it under load, and print the count of failed calls."""
    with (
        model.run_server(port=0, restart=False) as second_server,
        Client([server.url, second_server.url]) as client,
        generate_load(client, texts) as calls,
    ):
        time.sleep(10)
        list_server_processes(second_server)[0].kill()
        time.sleep(10)
    print(f"One of two replicas killed: {len(calls.results)} texts classified, {len(calls.errors)} calls failed")


def benchmark_release(server: Server, other_model: sentkit.Model, texts: list[str]) -> None:
    """Release `other_model` on `server` and roll back under load. Print the durations and the failed calls."""
    with Client(server.url) as client, generate_load(client, texts) as calls:
        time.sleep(3)
        start_time = time.monotonic()
        other_model.activate_release(server.url, allow_new_labels=True)
        release_time = time.monotonic()
        rollback_release(server.url)
        print(
            f"Release in {release_time - start_time:.1f} s, rollback in {time.monotonic() - release_time:.1f} s: ",
            end="",
        )
        time.sleep(3)
    result_counts = Counter((result.release, *result.probabilities) for _, result in calls.results)
    print(f"{len(calls.errors)} calls failed; results by release and labels: {dict(result_counts)}")


def benchmark_overload(server: Server, texts: list[str]) -> None:
    """Send `server` 10 times its capacity for 30 s. Print its memory, the outcomes and its recovery time."""
    batch = texts[:8]
    with Client(server.url) as client:

        def time_batches(batch_count: int) -> float:
            start_time = time.monotonic()
            client.classify(batch * batch_count)
            return time.monotonic() - start_time

        capacity, baseline_seconds = 200 / time_batches(200), np.median([time_batches(1) for _ in range(20)])
        initial_memory, memory_samples, stop = measure_memory_mb(server), [], threading.Event()

        def sample_memory() -> None:
            while not stop.wait(1):
                memory_samples.append(measure_memory_mb(server))

        threading.Thread(target=sample_memory, daemon=True).start()
        overload_end = time.monotonic() + 30
        outcomes = send_at_fixed_rate(server.url, batch, 10 * capacity, 30)
        stop.set()
        while time_batches(1) > 2 * baseline_seconds and time.monotonic() < overload_end + 60:
            pass
    print(f"{10 * capacity:.0f} requests/s for 30 s: recovered after {time.monotonic() - overload_end:.1f} s")
    print(f"  RSS and shm in MB: {np.round(initial_memory)} before, {np.round(np.max(memory_samples, axis=0))} at peak")
    for error_type in {error_type for error_type, _ in outcomes}:
        durations = [seconds for outcome_type, seconds in outcomes if outcome_type is error_type]
        name = error_type.__name__ if error_type else "succeeded"
        print(f"  {name}: {len(durations)}, median {np.median(durations):.3f} s, max {max(durations):.1f} s")


def benchmark_mixed_sizes(model: sentkit.Model, texts: list[str], count: int = 5000) -> None:
    """Print how many of `count` calls of 1 to 150 texts to `model`, beside a CPU-bound process, take over 0.4 s."""
    sizes = np.random.default_rng(0).integers(1, 151, count)
    with model.start_server() as client, subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy_process:
        try:
            durations = np.array([time_call(partial(client.classify, texts[:size])) for size in sizes])
        finally:
            busy_process.kill()
    print(
        f"{count} calls of mixed sizes beside a CPU-bound process: median {1000 * np.median(durations):.0f} ms, "
        f"max {1000 * durations.max():.0f} ms, {(durations > 0.4).sum()} over 0.4 s"
    )


def benchmark_malformed_requests(model: sentkit.Model, texts: list[str], count: int = 1000) -> None:
    """Send `count` malformed requests of each kind to `model` under load. Print the effect on the valid calls."""
    with model.run_server(port=0) as server, Client(server.url) as client:
        expected, info = dict(zip(texts, client.classify(texts), strict=True)), client.info()
        label_count = sum(map(len, info.heads.values()))
        with generate_load(client, texts, 4) as calls:
            statuses = dict(send_malformed_requests(server.url, server.name, info.release, label_count, count))
    print(
        f"{count} malformed requests of each of {len(statuses)} kinds: {len(calls.results)} texts classified, "
        f"{len(calls.errors)} calls failed, {count_changed_results(calls, expected)} predictions changed"
    )


def benchmark_paused_steps(server: Server, texts: list[str], seconds: float = 10) -> None:
    """Pause each step of `server` for `seconds` under load. Print the failed calls and the time to the next result."""
    with Client(server.url) as client:
        expected = dict(zip(texts[:200], client.classify(texts[:200]), strict=True))
        for step in STEPS:
            with generate_load(client, list(expected)) as calls:
                calls.wait_for_results(50)
                with pause_processes(find_step_process(server, step)):
                    time.sleep(seconds)
                recovery_seconds = time_call(partial(calls.wait_for_results, 1))
                calls.wait_for_results(200)
            print(
                f"{step} paused for {seconds} s: {len(calls.errors)} calls failed, "
                f"{count_changed_results(calls, expected)} predictions changed, next result in {recovery_seconds:.2f} s"
            )


def benchmark_long_requests(server: Server, texts: list[str]) -> None:
    """Print the latency of a short call alone, and right after ten calls of long texts that have timed out."""
    long_texts = ["".join(texts[start : start + 20]) for start in range(8)]
    with (
        Client(server.url) as client,
        Client(server.url, timeout=0.05) as short_timeout_client,
        ThreadPoolExecutor(10) as pool,
    ):
        classify_short_text = partial(client.classify, texts[0])
        usual_seconds, durations = np.median([time_call(classify_short_text) for _ in range(50)]), []
        long_seconds = time_call(partial(client.classify, long_texts))
        for _ in range(5):
            wait([pool.submit(short_timeout_client.classify, long_texts) for _ in range(10)])
            durations.append(time_call(classify_short_text))
    print(
        f"A short call: {1000 * usual_seconds:.0f} ms alone, and {1000 * np.median(durations):.0f} ms "
        f"behind ten expired calls of {1000 * long_seconds:.0f} ms each"
    )


def benchmark_soak(model: sentkit.Model, texts: list[str], count: int = 1_000_000) -> None:
    """Stream `count` of `texts` through `model`. Print the memory use and the count of changed results."""
    with model.run_server(port=0) as server, Client(server.url) as client:
        expected, start_time, mismatch_count = client.classify(texts), time.monotonic(), 0
        for result_count, result in enumerate(client.stream(itertools.islice(itertools.cycle(texts), count)), 1):
            mismatch_count += not math.isclose(
                result.confidence, expected[(result_count - 1) % len(texts)].confidence, abs_tol=0.01
            )
            if result_count % (count // 5) == 0:
                client_mb = psutil.Process().memory_info().rss / 1e6
                server_mb = np.round(measure_memory_mb(server))
                print(f"  {result_count} texts: server RSS and shm {server_mb} MB, client {client_mb:.0f} MB")
    throughput = count / (time.monotonic() - start_time)
    print(f"Soak: {result_count} of {count} classified, {mismatch_count} mismatches, {throughput:.0f} texts/s")


def main(model: Path, other_model: Path, tiny_model: Path, posts_path: Path) -> None:
    texts = read_posts(posts_path, ReadOptions(), labels_required=False).texts
    with sentkit.load_model(model).run_server(port=0) as server:
        benchmark_replica_failure(server, sentkit.load_model(model), texts)
        benchmark_frozen_replica(server, sentkit.load_model(model), texts)
        benchmark_release(server, sentkit.load_model(other_model), texts)
        benchmark_overload(server, texts)
        benchmark_long_requests(server, texts)
        benchmark_paused_steps(server, texts)
    benchmark_malformed_requests(sentkit.load_model(tiny_model), texts)
    benchmark_mixed_sizes(sentkit.load_model(tiny_model), texts)
    benchmark_soak(sentkit.load_model(tiny_model), texts)


if __name__ == "__main__":
    typer.run(main)
