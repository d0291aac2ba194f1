"""One of two replicas is frozen under load, on real Triton over loopback.

python benchmarks/replicas.py MODEL POSTS
"""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import typer
from scenarios import generate_load, list_server_processes, pause_processes
from tritonclient.grpc import InferenceServerClient

import sentkit
from sentkit.data.sources import open_table
from sentkit.triton.server import Server
from sentkit_client import Client, ClientError

_RECOVERY_TIMEOUT_SECONDS = 60
_MIN_REQUESTS_AFTER_RECOVERY = 20  # more than the requests and probes that the frozen replica can have received


@dataclass(frozen=True)
class FreezeReport:
    """`recovery_seconds` is the time until the resumed replica served requests again, or None if it did not."""

    call_count: int
    errors: list[ClientError]
    max_call_seconds: float
    recovery_seconds: float | None


class TimedClient(Client):
    """Records the duration of each call."""

    def __init__(self, urls: Sequence[str]) -> None:
        super().__init__(urls)
        self.durations: list[float] = []

    def classify(self, texts: Any, **keywords: Any) -> Any:
        start_time = time.monotonic()
        try:
            return super().classify(texts, **keywords)
        finally:
            self.durations.append(time.monotonic() - start_time)


def fetch_request_count(url: str) -> int:
    """Return how many requests the ensemble at `url` has completed."""
    with InferenceServerClient(url) as triton:
        return int(triton.get_inference_statistics("sentiment").model_stats[0].inference_stats.success.count)


def measure_frozen_replica(
    healthy_url: str, frozen_url: str, processes: Sequence[psutil.Process], texts: Sequence[str], seconds: float
) -> FreezeReport:
    """Send `texts` to both URLs, while `processes` of the replica at `frozen_url` are frozen for `seconds`."""
    with TimedClient([healthy_url, frozen_url]) as client, generate_load(client, texts) as calls:
        calls.wait_for_results(200)
        with pause_processes(*processes):
            time.sleep(seconds)
        resume_time, recovery_seconds = time.monotonic(), None
        expected_count = fetch_request_count(frozen_url) + _MIN_REQUESTS_AFTER_RECOVERY
        while recovery_seconds is None and time.monotonic() < resume_time + _RECOVERY_TIMEOUT_SECONDS:
            time.sleep(0.05)
            if fetch_request_count(frozen_url) >= expected_count:
                recovery_seconds = time.monotonic() - resume_time
    return FreezeReport(len(client.durations), calls.errors, max(client.durations), recovery_seconds)


def benchmark_frozen_replica(server: Server, model: sentkit.Model, texts: list[str], seconds: float = 30) -> None:
    """Start a replica of `model` next to `server`, freeze it for `seconds` under load, and print the outcome."""
    with model.run_server(port=0) as second_server:
        processes = list_server_processes(second_server)
        report = measure_frozen_replica(server.url, second_server.url, processes, texts, seconds)
    recovery = "never" if report.recovery_seconds is None else f"after {report.recovery_seconds:.1f} s"
    print(
        f"One of two replicas frozen for {seconds:g} s: {len(report.errors)} of {report.call_count} calls failed, "
        f"the slowest took {report.max_call_seconds:.2f} s, and the replica was used again {recovery}"
    )


def main(model: Path, posts: Path) -> None:
    texts = [text for text in open_table(posts).iter_texts() if text]
    with sentkit.load_model(model).run_server(port=0) as server:
        benchmark_frozen_replica(server, sentkit.load_model(model), texts)


if __name__ == "__main__":
    typer.run(main)
