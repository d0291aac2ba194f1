"""The commands `bench` and `tune`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from sentkit.cli import options
from sentkit.cli.console import print_json, print_line, print_page
from sentkit.cli.parameters import add_options
from sentkit.data.settings import TEXT_SETTINGS, ReadOptions
from sentkit.model import Model
from sentkit.runtime.errors import GateError
from sentkit.triton.settings import DEFAULT_URL, AccessSettings, BenchSettings, EnsembleSettings

InputPath = Annotated[Path, typer.Option("--input", metavar="FILE", help="Real posts to send.")]


@add_options(options.ENSEMBLE_NAME, *BenchSettings.select_fields(), *TEXT_SETTINGS, *options.ACCESS_SETTINGS)
def run_bench_command(
    input_path: InputPath,
    url: options.ServerUrl = DEFAULT_URL,
    output_directory: Annotated[
        Path,
        typer.Option("--out", metavar="DIRECTORY", file_okay=False, help="For the plot and perf_analyzer's files."),
    ] = Path("sentkit-bench"),
    perf_analyzer: Annotated[Path | None, typer.Option(metavar="PATH", help="By default, from the PATH.")] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Measure a server with perf_analyzer, on real posts."""
    from sentkit.data.sources import open_table
    from sentkit.triton.bench import REPORT_FILE, run_benchmark

    bench_settings, read_options = BenchSettings.from_keywords(settings), ReadOptions.from_keywords(settings)
    aspect_column = read_options.aspect_column
    table = open_table(input_path, read_options.text_column, read_options.encoding, aspect_column=aspect_column)
    name = settings.get("name", EnsembleSettings.name)
    arguments = url, name, table, bench_settings, output_directory, perf_analyzer
    report = run_benchmark(
        *arguments,
        aspect_column=aspect_column,
        overwrite=overwrite,
        access_settings=AccessSettings.from_keywords(settings),
    )
    if as_json:
        print_json(report.model_dump())
    else:
        print_page(report.to_page())
        print_line(f"\nPlot: {output_directory / REPORT_FILE}")
    if bench_settings.budget_ms is not None:
        report.check_budget()


@add_options(Model.tune_server, options.ENGINE)
def run_tune_command(
    path: options.ModelPath,
    input_path: InputPath,
    html_path: options.HtmlPath = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Find the server's best settings for a latency budget, and the replicas that a request rate needs."""
    from sentkit.triton.tune_report import TuneReport

    model = options.open_model(path, settings)
    try:
        report = model.tune_server(input_path, html_path=html_path, overwrite=overwrite, **settings)
    except GateError as error:
        if not isinstance(error.report, TuneReport):  # the gate of an engine that was built first
            raise
        report = error.report
    if as_json:
        print_json(report.model_dump())
    else:
        print_page(report.to_page())
        print_line(f"\nPlot: {report.page}" + (f"\nSaved {report.file}" if report.file else ""))
    report.check_budget()
