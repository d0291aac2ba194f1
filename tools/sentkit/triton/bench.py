"""A sweep of concurrency or request rate against a running server."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from sentkit.data.schema import Schema
from sentkit.data.table import Table
from sentkit.io.destinations import Destination, check_destination, has_prefix, is_sentkit_page
from sentkit.runtime.errors import ParameterError
from sentkit.serving.aspects import AspectSource
from sentkit.triton import admin
from sentkit.triton.access import ServerAccess, resolve_access
from sentkit.triton.bench_counters import detect_load_balancer, fetch_counters, summarize_counters
from sentkit.triton.bench_proxy import needs_proxy
from sentkit.triton.bench_report import BenchReport, FailedLevel, Level
from sentkit.triton.golden import ProbeClient
from sentkit.triton.perf_analyzer import (
    Load,
    LoadError,
    OverloadError,
    PerfAnalyzer,
    format_input_data,
    read_inputs,
    require_perf_analyzer,
)
from sentkit.triton.settings import DEFAULT_BUDGET_MS, DEFAULT_WINDOW_SECONDS, AccessSettings, BenchSettings
from sentkit_client import AuthenticationError, ClientError

REPORT_FILE = "report.html"
_TEXTS_FILE = "texts.json"
_PROBE_TIMEOUT_SECONDS = 5.0


def run_benchmark(
    url: str,
    name: str,
    table: Table,
    settings: BenchSettings,
    output_directory: Path,
    perf_analyzer: Path | None = None,
    *,
    aspect_column: str | None = None,
    overwrite: bool = False,
    access_settings: AccessSettings | None = None,
) -> BenchReport:
    """Measure the ensemble `name` at `url` on the texts of `table`, at each concurrency or rate in `settings`.

    The sweep ends at the first level at which a request is rejected or fails. `output_directory` gets REPORT_FILE, and
    perf_analyzer's input and output files, so that its commands can be run again. Without `overwrite`, they replace
    only the files of an earlier run. A model that takes aspects gets those in `aspect_column`, by default its own.
    """

    def check_file(file_name: str, is_earlier_output: Callable[[Path], bool]) -> Destination:
        path = output_directory / file_name
        return check_destination("output_directory", path, [table.path], overwrite, is_earlier_output=is_earlier_output)

    program = require_perf_analyzer(perf_analyzer)
    if "," in url:
        raise ParameterError("url", url, "has several addresses. Give one server, or a load balancer.")
    access = resolve_access(url, access_settings)
    report_destination = check_file(REPORT_FILE, is_sentkit_page)
    texts_destination = check_file(_TEXTS_FILE, partial(has_prefix, prefix=b'{"data": [{"TEXT": ['))
    csv_destinations = {
        load: check_file(file_name, _is_result_csv) for file_name, load in _list_loads(settings).items()
    }
    with access.create_client(name) as client:
        info = client.info()
    _check_credentials(access, name)
    if settings.batch_size > info.max_batch_size:
        raise ParameterError("batch_size", settings.batch_size, f"exceeds the server's limit of {info.max_batch_size}.")
    texts = read_inputs(table, AspectSource(Schema.from_model(info), aspect_column), info.max_text_bytes)
    texts_destination.write_text(format_input_data(texts))

    is_balanced = detect_load_balancer(access, name)
    analyzer = PerfAnalyzer(program, access, name, texts_destination.path, settings.batch_size, is_balanced)
    levels: list[Level] = []
    failed_level, overloaded_at = None, None
    for load, destination in csv_destinations.items():
        try:
            levels.append(_measure_level(analyzer, load, settings.seconds, destination))
        except LoadError as error:
            if isinstance(error, OverloadError):
                overloaded_at = load.concurrency or load.request_rate
            elif not levels:
                raise
            failed_level = FailedLevel(**load.model_dump(), error=str(error))
            break
    budget_ms = DEFAULT_BUDGET_MS if settings.budget_ms is None else settings.budget_ms
    within_budget = [level for level in levels if level.meets_budget(budget_ms)]
    best = max(within_budget, key=lambda level: level.texts_per_second, default=Load())
    report = BenchReport(
        url=url,
        release=info.release,
        texts=len(texts),
        batch_size=settings.batch_size,
        load_balanced=is_balanced,
        proxied=needs_proxy(access),
        budget_ms=budget_ms,
        best_concurrency=best.concurrency,
        best_request_rate=best.request_rate,
        overloaded_at=overloaded_at,
        failed_level=failed_level,
        levels=levels,
    )
    with report_destination.write_atomically() as temporary_path:
        report.to_page().write_html(temporary_path)
    return report


def _check_credentials(access: ServerAccess, name: str) -> None:
    """Raise AuthenticationError if inference is rejected. A server may require the token for nothing else."""
    with ProbeClient(access, name, retries=0, timeout=_PROBE_TIMEOUT_SECONDS) as client:
        try:
            client.send_probe()
        except AuthenticationError:
            raise
        except ClientError:
            pass  # the sweep reports overload and failures


def _list_loads(settings: BenchSettings) -> dict[str, Load]:
    """Return the loads in ascending order, by the name of their CSV file."""
    if settings.request_rates:
        return {f"request-rate-{rate:g}.csv": Load(request_rate=rate) for rate in sorted(settings.request_rates)}
    return {f"concurrency-{count}.csv": Load(concurrency=count) for count in sorted(settings.concurrency)}


def _is_result_csv(path: Path) -> bool:
    return any(has_prefix(path, column + b",Inferences/Second,") for column in (b"Concurrency", b"Request Rate"))


def _measure_level(analyzer: PerfAnalyzer, load: Load, seconds: float | None, destination: Destination) -> Level:
    measure_load = partial(
        analyzer.measure_load, load, seconds or DEFAULT_WINDOW_SECONDS, destination.path, extend=seconds is None
    )
    if analyzer.is_balanced:
        run = measure_load()
        level = Level(**run.measurement.model_dump(), command=run.command, steps={}, batch_sizes={})
    else:
        with admin.connect_to_triton(analyzer.access) as triton:
            initial_counters = fetch_counters(triton, analyzer.name)
            run = measure_load()
            final_counters = fetch_counters(triton, analyzer.name)
        steps, batch_sizes = summarize_counters(initial_counters, final_counters, run.measurement.request_count)
        level = Level(**run.measurement.model_dump(), command=run.command, steps=steps, batch_sizes=batch_sizes)
    destination.write_text(run.csv_text)
    return level
