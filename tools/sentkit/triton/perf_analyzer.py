"""One run of NVIDIA's perf_analyzer on real texts: its command line, its errors and its measurement."""

import csv
import json
import logging
import math
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from sentkit.data.table import Table
from sentkit.data.table_columns import expand_columns
from sentkit.io.atomic import reserve_temporary_path
from sentkit.io.progress import logger
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.errors import CheckError, InputError, format_parameter
from sentkit.runtime.manifest import Record
from sentkit.serving.aspects import AspectSource
from sentkit.serving.bulk import find_unscored_reason
from sentkit.triton.access import ServerAccess
from sentkit.triton.bench_proxy import needs_proxy, run_proxy
from sentkit.triton.settings import TOKEN_VARIABLE
from sentkit_client.errors import is_overload_message

PERF_ANALYZER_INSTALL_HINT = (
    "Run `pip install 'perf-analyzer>=2.60'` (it needs glibc 2.38, as in Ubuntu 24.04), "
    "or on an older system `make tools` in sentkit's checkout, which needs micromamba."
)
MIN_P99_SAMPLES = 300
"""With fewer requests, there is a chance of over 5% that none of them is in the slowest 1%."""

_MAX_TEXT_COUNT = 20_000
_TARGET_SAMPLES = 1.25 * MIN_P99_SAMPLES
_WINDOW_COUNT, _MAX_WINDOW_COUNT = 3, 10
_WINDOW_FACTOR = 1.2  # perf_analyzer lengthens each window by this factor
_MAX_EXTENDED_SECONDS = 20.0
_EXIT_TIMEOUT_SECONDS = 120
# On a few cores, perf_analyzer's default of 16 threads doubles its CPU time, which a local server then lacks.
_MAX_THREADS, _CORES_PER_THREAD = 16, 2

MIN_P99_REQUEST_RATE = _TARGET_SAMPLES / (_WINDOW_COUNT * _WINDOW_FACTOR * _MAX_EXTENDED_SECONDS)
"""Below this rate, even extended windows have too few requests for a p99."""


class LoadError(CheckError):
    """A request was rejected or failed, so perf_analyzer has no measurement."""


class OverloadError(LoadError):
    """The server rejected a request, because its queue was full or too slow."""


class Load(Record):
    """Either a closed loop with `concurrency` pending requests, or Poisson arrivals at `request_rate` per second."""

    concurrency: int | None = None
    request_rate: float | None = None

    def describe_load(self) -> str:
        """Return the load in words, such as "concurrency 4" or "200 requests/s"."""
        return f"concurrency {self.concurrency}" if self.concurrency else f"{self.request_rate:g} requests/s"


class Measurement(Load):
    """The throughput and latency under a load at which no request was rejected or failed."""

    request_count: int
    """The sample size of the percentiles."""
    requests_per_second: float
    texts_per_second: float
    p50_ms: float
    p95_ms: float
    p99_ms: float | None
    """None with fewer than MIN_P99_SAMPLES requests."""

    @property
    def is_sustained(self) -> bool:
        """Whether responses kept up with `request_rate`, within three standard deviations of a Poisson count."""
        tolerance = 3 / math.sqrt(self.request_count) + 0.02
        return self.requests_per_second * (1 + tolerance) >= (self.request_rate or 0)

    def meets_budget(self, budget_ms: float) -> bool:
        """Return whether the load was sustained, with a p99 of at most `budget_ms`."""
        return self.is_sustained and self.p99_ms is not None and self.p99_ms <= budget_ms

    def format_cells(self) -> list[str]:
        """Return the cells under MEASUREMENT_COLUMNS."""
        values = (self.texts_per_second, self.p50_ms, self.p95_ms, self.p99_ms)
        return [*("-" if value is None else f"{value:.1f}" for value in values), str(self.request_count)]


MEASUREMENT_COLUMNS = ("texts/s", "p50 ms", "p95 ms", "p99 ms", "Requests")


class Run(NamedTuple):
    measurement: Measurement
    command: str
    csv_text: str


def find_perf_analyzer(program: Path | None = None) -> str | None:
    """Return the path of `program`, by default perf_analyzer, from beside this interpreter or from the PATH."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return shutil.which(str(program or "perf_analyzer"), path=path)


def require_perf_analyzer(program: Path | None = None) -> str:
    """Return `find_perf_analyzer(program)`. Raise InputError if it is not installed."""
    if not (path := find_perf_analyzer(program)):
        missing = format_parameter("perf_analyzer", program) if program else "perf_analyzer"
        raise InputError(f"{missing} was not found. {PERF_ANALYZER_INSTALL_HINT}")
    return path


def read_inputs(table: Table, aspects: AspectSource, max_text_bytes: int) -> list[ModelInput]:
    """Return the first 20,000 valid texts of `table`, of at most `max_text_bytes` bytes, with their `aspects`."""
    table = expand_columns(table, [aspects.column_name])
    valid_inputs = (
        item for item in aspects.iter_inputs(table) if item and not find_unscored_reason(item, max_text_bytes)
    )
    if not (inputs := list(islice(valid_inputs, _MAX_TEXT_COUNT))):
        if aspects.column_name is not None:
            parameters = f"{format_parameter('text_column')} and {format_parameter('aspect_column')}"
            raise InputError(f"No row of {table.name} has a text and an aspect. Check {parameters}.")
        raise InputError(f"No row of {table.name} has a text. Check {format_parameter('text_column')}.")
    return inputs


def format_input_data(inputs: Sequence[ModelInput]) -> str:
    """Return `inputs` as the content of perf_analyzer's input file."""
    steps = [
        {"TEXT": [item]} if isinstance(item, str) else {"TEXT": [item.text], "ASPECT": [item.aspect]} for item in inputs
    ]
    return json.dumps({"data": steps}, ensure_ascii=False)


def extend_window(seconds: float, request_rate: float) -> float:
    """Return the window length of at least `seconds` that gives a p99 at `request_rate`, up to 20 s."""
    required_seconds = _TARGET_SAMPLES / (_WINDOW_COUNT * _WINDOW_FACTOR * request_rate)
    return max(seconds, min(required_seconds, _MAX_EXTENDED_SECONDS))


@dataclass(frozen=True)
class PerfAnalyzer:
    """The executable `program`, which sends the texts of `texts_path` to the ensemble `name` of `access`."""

    program: str
    access: ServerAccess
    name: str
    texts_path: Path
    batch_size: int
    is_balanced: bool = False
    """Whether the address is a load balancer, which needs many connections to reach every replica."""
    log_level: int = logging.INFO

    def measure_load(self, load: Load, seconds: float, csv_path: Path, *, extend: bool) -> Run:
        """Measure `load` for three windows of `seconds`. With `extend`, they are longer if a p99 needs that.

        `csv_path` is the output file in the returned command. It is not written.

        Raises:
            LoadError: A request was rejected or failed, or perf_analyzer itself failed.
        """
        if extend and load.request_rate:
            seconds = extend_window(seconds, load.request_rate)
        with self._prepare_connection() as connection_arguments:
            run = self._run_program(connection_arguments, load, seconds, csv_path)
            extended_seconds = extend_window(seconds, run.measurement.requests_per_second)
            if extend and run.measurement.p99_ms is None and extended_seconds > seconds:
                return self._run_program(connection_arguments, load, extended_seconds, csv_path)
        return run

    @contextmanager
    def _prepare_connection(self) -> Iterator[list[str]]:
        """Yield the arguments with which perf_analyzer reaches the server within the block."""
        if needs_proxy(self.access):
            with run_proxy(self.access, _MAX_THREADS if self.is_balanced else 1) as address:
                yield ["-u", address]
        elif tls := self.access.tls:
            paths = {"root-certifications": tls.ca, "certificate-chain": tls.cert, "private-key": tls.key}
            file_arguments = [f"--ssl-grpc-{kind}-file={path}" for kind, path in paths.items() if path]
            yield ["-u", self.access.url, "--ssl-grpc-use-ssl", *file_arguments]
        else:
            yield ["-u", self.access.url]

    def _build_command(self, connection_arguments: list[str], load: Load, seconds: float) -> list[str]:
        thread_count = _MAX_THREADS if self.is_balanced else min(_MAX_THREADS, get_cpu_count() // _CORES_PER_THREAD)
        return [
            # By default, six threads share a connection, and a TCP load balancer sends it to one replica.
            *(("env", "TRITON_CLIENT_GRPC_CHANNEL_MAX_SHARE_COUNT=1") if self.is_balanced else ()),
            *(self.program, "-m", self.name, *connection_arguments, "-i", "grpc"),
            *("-b", str(self.batch_size), "--async", "--input-data", str(self.texts_path)),
            *(
                ("--concurrency-range", str(load.concurrency))
                if load.concurrency
                else ("--request-rate-range", f"{load.request_rate:g}", "--request-distribution", "poisson")
            ),
            *("--measurement-interval", str(round(1000 * seconds)), "--max-threads", str(max(1, thread_count))),
            # perf_analyzer reports the first three windows that agree, which would drop a window with a stall.
            *("--stability-percentage", "999999"),
        ]

    def _run_program(self, connection_arguments: list[str], load: Load, seconds: float, csv_path: Path) -> Run:
        arguments = self._build_command(connection_arguments, load, seconds)
        command = shlex.join([*arguments, "-f", str(csv_path)])
        logger.log(self.log_level, "%s", command)
        environment = {key: value for key, value in os.environ.items() if not key.lower().endswith("_proxy")}
        environment.pop(TOKEN_VARIABLE, None)
        timeout = _MAX_WINDOW_COUNT * _WINDOW_FACTOR * seconds + _EXIT_TIMEOUT_SECONDS  # its requests have no deadline
        with reserve_temporary_path(csv_path) as temporary_path:
            try:
                process = subprocess.run(
                    [*arguments, "-f", temporary_path],
                    env=environment,
                    capture_output=True,
                    encoding="utf-8",
                    errors="replace",
                    timeout=timeout,
                )
            except subprocess.TimeoutExpired:
                raise LoadError(f"perf_analyzer had requests with no response after {timeout:.0f} s.") from None
            csv_text = temporary_path.read_text(encoding="utf-8") if temporary_path.exists() else ""
        return Run(self._parse_output(load, process, csv_text), command, csv_text)

    def _parse_output(self, load: Load, process: "subprocess.CompletedProcess[str]", csv_text: str) -> Measurement:
        output = " ".join((process.stderr + process.stdout).split())
        if is_overload_message(output):
            raise OverloadError("The server rejected requests.")
        # After an error in the last window, perf_analyzer still exits with 0, and reports the successful requests.
        if request_error := re.search(r"had error: (.*)", process.stderr):
            raise LoadError(f"Requests failed: {request_error[1][:300].rstrip('.')}.")
        count_match = re.search(r"Request count: (\d+)", process.stdout)
        if process.returncode or not csv_text or not count_match:
            hint = f"If the model is slow, raise {format_parameter('seconds')}."
            raise LoadError(f"perf_analyzer failed: {output[:300]} {hint}")
        (row,) = csv.DictReader(csv_text.splitlines())
        request_count, texts_per_second = int(count_match[1]), float(row["Inferences/Second"])
        return Measurement(
            **load.model_dump(),
            request_count=request_count,
            requests_per_second=texts_per_second / self.batch_size,
            texts_per_second=texts_per_second,
            p50_ms=float(row["p50 latency"]) / 1000,
            p95_ms=float(row["p95 latency"]) / 1000,
            p99_ms=float(row["p99 latency"]) / 1000 if request_count >= MIN_P99_SAMPLES else None,
        )
