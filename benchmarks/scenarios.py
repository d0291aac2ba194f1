"""Load generators and process probes. The tests run these briefly, and `resilience.py` at length."""

import asyncio
import itertools
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from sentkit.triton.server import Server
from sentkit_client import AsyncClient, Client, ClientError, Result

_MAX_LOAD_SECONDS = 600
_TOLERANCE = 0.01


@dataclass
class Calls:
    """The results, with their texts, and the errors of the calls so far."""

    results: list[tuple[str, Result]] = field(default_factory=list)
    errors: list[ClientError] = field(default_factory=list)

    def wait_for_results(self, count: int) -> None:
        """Block until `count` more texts are classified, a call has failed, or 60 s have passed."""
        target_count, deadline = len(self.results) + count, time.monotonic() + 60
        while len(self.results) < target_count and not self.errors and time.monotonic() < deadline:
            time.sleep(0.01)


@contextmanager
def generate_load(client: Client, texts: Sequence[str], threads: int = 8) -> Iterator[Calls]:
    """Within the block, send single `texts` and short lists continuously through `client`, on `threads` threads."""
    calls, stop, deadline = Calls(), threading.Event(), time.monotonic() + _MAX_LOAD_SECONDS

    def send_requests(batch_size: int) -> None:
        source = itertools.cycle(texts)
        while not stop.is_set() and time.monotonic() < deadline:
            batch = list(itertools.islice(source, batch_size))
            try:
                results = client.classify(batch) if batch_size > 1 else [client.classify(batch[0])]
                calls.results += list(zip(batch, results, strict=True))
            except ClientError as error:
                calls.errors.append(error)

    with ThreadPoolExecutor(threads) as pool:
        futures = [pool.submit(send_requests, 1 + 2 * (index % 3)) for index in range(threads)]
        try:
            yield calls
        finally:
            stop.set()
    for future in futures:
        future.result()


def send_at_fixed_rate(
    url: str, batch: list[str], request_rate: float, seconds: float
) -> list[tuple[type | None, float]]:
    """Send `batch` to `url` at a fixed rate (open loop, no retries). Return each call's error type and duration."""

    async def send_request(client: AsyncClient, delay: float) -> tuple[type | None, float]:
        await asyncio.sleep(delay)
        start_time, error_type = time.monotonic(), None
        try:
            await client.classify(batch)
        except ClientError as error:
            error_type = type(error)
        return error_type, time.monotonic() - start_time

    async def send_all_requests() -> list[tuple[type | None, float]]:
        async with AsyncClient(url, retries=0, timeout=30) as client:
            return await asyncio.gather(
                *(send_request(client, index / request_rate) for index in range(round(request_rate * seconds)))
            )

    return asyncio.run(send_all_requests())


def list_server_processes(server: Server) -> list[psutil.Process]:
    """Return the processes of `server`: tritonserver first, then its Python steps and their heartbeats."""
    process_tree: list[psutil.Process] = psutil.Process(server.triton.process.pid).children(recursive=True)
    return sorted(process_tree, key=lambda process: process.name() != "tritonserver")


def find_step_process(server: Server, step: str) -> psutil.Process:
    """Return the process of an instance of `step` in `server`."""
    return next(process for process in list_server_processes(server) if f"/{step}-" in " ".join(process.cmdline()))


@contextmanager
def pause_processes(*processes: psutil.Process) -> Iterator[None]:
    """Stop `processes` with SIGSTOP for as long as the block runs."""
    try:
        for process in processes:
            process.suspend()
        yield
    finally:
        for process in processes:
            process.resume()


def count_changed_results(calls: Calls, expected: dict[str, Result]) -> int:
    """Return how many results in `calls` differ from the `expected` result of their text."""
    return sum(
        any(
            abs(value - expected[text].probabilities[label]) > _TOLERANCE
            for label, value in result.probabilities.items()
        )
        for text, result in calls.results
    )


def measure_memory_mb(server: Server) -> tuple[float, float]:
    """Return the resident memory and the shared memory of `server`, in MB."""
    process_tree = list_server_processes(server)
    (prefix,) = (flag.rpartition("=")[2] for flag in process_tree[0].cmdline() if "shm-region-prefix" in flag)
    shared_bytes = sum(region.stat().st_size for region in Path("/dev/shm").glob(f"{prefix}*"))
    return sum(process.memory_info().rss for process in process_tree) / 1e6, shared_bytes / 1e6
