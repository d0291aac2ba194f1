"""The cost of the server image's gateway, and of an oversized message with and without it. Needs nginx and njs.

python benchmarks/gateway_cost.py MODEL POSTS
"""

import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from statistics import median

import grpc
import psutil
import typer
from tritonclient.grpc import service_pb2, service_pb2_grpc

from sentkit.data.sources import open_table
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton.admin import wait_until
from sentkit.triton.installation import prepare_bundled_installation
from sentkit.triton.package import write_package
from sentkit.triton.repository import TEMPLATES
from sentkit.triton.server import find_free_ports
from sentkit.triton.settings import ServerSettings
from sentkit_client import Client, ClientError

BUILD_DIRECTORY = Path(__file__).parents[1] / "build"
CONCURRENCY, ROUND_COUNT, OVERSIZED_BYTES = 16, 5, 300_000_000


@contextmanager
def start_server(package_directory: Path, has_gateway: bool) -> Iterator[tuple[str, psutil.Process]]:
    """Run the server image's entry point on loopback, and yield its gRPC address and its process."""
    with tempfile.TemporaryDirectory() as workspace:
        triton = prepare_bundled_installation(Path(workspace))
        environment = triton.build_environment()
        environment["PATH"] += f"{os.pathsep}{triton.binary.parent}"
        ports = find_free_ports(ServerSettings(port=0, http_port=0))
        command = [
            *(sys.executable, "-B", f"{BUILD_DIRECTORY}/gateway/start_server.py", f"--grpc-gateway={has_gateway}"),
            *(f"@{TEMPLATES}/triton.flags", f"@{BUILD_DIRECTORY}/container.flags"),
            *(f"--model-repository={package_directory}", f"--backend-directory={triton.backend_directory}"),
            *("--grpc-address=127.0.0.1", "--metrics-address=127.0.0.1"),
            *(f"--{service}-port={port}" for service, port in ports.items()),
        ]
        url, devnull = f"127.0.0.1:{ports['grpc']}", subprocess.DEVNULL
        with subprocess.Popen(command, env=environment, stdout=devnull, stderr=devnull) as process:
            try:
                with Client(url) as client:

                    def is_ready() -> bool:
                        with suppress(ClientError):
                            return client.ready()
                        return False

                    if not wait_until(is_ready, 60):
                        sys.exit("The server did not start. Check that nginx is on PATH, with its njs module.")
                yield url, psutil.Process(process.pid)
            finally:
                process.terminate()


def build_request(text: bytes) -> service_pb2.ModelInferRequest:
    tensor = {"name": "TEXT", "datatype": "BYTES", "shape": [1, 1], "contents": {"bytes_contents": [text]}}
    return service_pb2.ModelInferRequest(model_name="sentiment", inputs=[tensor])


def get_peak_memory(process: psutil.Process) -> int:
    """Return the sum of the peak resident bytes of the descendants of `process`."""
    statuses = [Path(f"/proc/{child.pid}/status").read_text() for child in process.children(recursive=True)]
    return sum(int(size) * 1024 for status in statuses for size in re.findall(r"VmHWM:\s*(\d+)", status))


def get_cpu_seconds(process: psutil.Process) -> tuple[float, float]:
    """Return the CPU seconds of the nginx processes among the descendants of `process`, and of all of them."""
    times = [(child.name(), sum(child.cpu_times()[:2])) for child in process.children(recursive=True)]
    return sum(seconds for name, seconds in times if name == "nginx"), sum(seconds for _, seconds in times)


def measure_rates(url: str, process: psutil.Process, texts: list[str]) -> dict[str, float]:
    """Return the throughput of each workload at `url`, and nginx's share of the server's CPU time, by name."""
    requests = [build_request(text.encode()) for text in texts[:1000]]
    with Client(url) as client, grpc.insecure_channel(url) as channel, ThreadPoolExecutor(CONCURRENCY) as pool:
        send_request = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer
        workloads: dict[str, Callable[[], Sized]] = {
            "SDK list": lambda: client.classify(texts),
            f"Single texts, concurrency {CONCURRENCY}": lambda: list(pool.map(send_request, requests)),
            "Single texts, concurrency 1": lambda: list(map(send_request, requests[:200])),
        }
        results = {}
        for name, run_workload in workloads.items():
            (initial_nginx_seconds, initial_seconds), start_time = get_cpu_seconds(process), time.perf_counter()
            results[f"{name}, texts/s"] = len(run_workload()) / (time.perf_counter() - start_time)
            nginx_seconds, seconds = get_cpu_seconds(process)
            results[f"{name}, % of CPU in nginx"] = (
                100 * (nginx_seconds - initial_nginx_seconds) / (seconds - initial_seconds)
            )
        return results


def measure_oversized_message(url: str, process: psutil.Process) -> str:
    """Send OVERSIZED_BYTES to `url`, and return the status, the time and the growth of the peak memory."""
    message, initial_bytes = build_request(b"a" * OVERSIZED_BYTES).SerializeToString(), get_peak_memory(process)
    with grpc.insecure_channel(url) as channel:
        start_time = time.perf_counter()
        code = channel.unary_unary("/inference.GRPCInferenceService/ModelInfer").future(message).code()
        seconds = time.perf_counter() - start_time
    return f"{code.name} in {seconds:.2f} s, peak RSS +{(get_peak_memory(process) - initial_bytes) / 1e6:.0f} MB"


def main(model: Path, posts: Path) -> None:
    texts = [text for text in open_table(posts).iter_texts() if text][:2000]
    with ExitStack() as stack:
        package_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), "package")
        write_package(ModelDirectory(model), package_directory)
        servers = {
            name: stack.enter_context(start_server(package_directory, name == "gateway"))
            for name in ("direct", "gateway")
        }
        rounds = [{name: measure_rates(*server, texts) for name, server in servers.items()} for _ in range(ROUND_COUNT)]
        print(f"{get_cpu_name()}, median of {ROUND_COUNT} alternating rounds")
        for measurement in rounds[0]["direct"]:
            for name in servers:
                values = [results[name][measurement] for results in rounds]
                print(f"{measurement}, {name}: {median(values):.1f} ({min(values):.1f} to {max(values):.1f})")
        for name, server in servers.items():
            print(f"{OVERSIZED_BYTES // 10**6} MB message, {name}: {measure_oversized_message(*server)}")


if __name__ == "__main__":
    typer.run(main)
