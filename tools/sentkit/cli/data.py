"""The commands under `sentkit data`."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from sentkit.cli import data_output, options
from sentkit.cli.console import print_json
from sentkit.cli.parameters import Command, add_options
from sentkit.data.settings import SplitSettings
from sentkit.inspection.settings import AgreementSettings, DriftSettings, StatisticsSettings
from sentkit.io.progress import logger

app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Inspect, split and compare files of posts.")


def _print_report(report: Any, as_json: bool, print_text: Callable[[Any], None]) -> None:
    if as_json:
        print_json(asdict(report))
    else:
        print_text(report)


@app.command("inspect", cls=Command)
@add_options(*StatisticsSettings.select_fields(exclude=["group_column"]))
def run_inspect_command(
    sources: Annotated[list[Path], typer.Argument(metavar="FILE...", help="Files of posts, the training file first.")],
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Show labels, lengths, [UNK], duplicates and overlap."""
    from sentkit.inspection.statistics import compute_statistics

    report = compute_statistics(sources, StatisticsSettings(**settings))
    _print_report(report, as_json, data_output.print_statistics)
    if report.no_tokens_reason:
        logger.warning("Tokens were not counted. %s", report.no_tokens_reason)


@app.command("split", cls=Command)
@add_options(*SplitSettings.select_fields())
def run_split_command(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="A file of labelled posts.")],
    output_directory: options.OutputDirectory,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Write train, valid and test files.

    Near-duplicates stay in one split.
    """
    from sentkit.data.splitting import write_splits

    report = write_splits(source, output_directory, SplitSettings(**settings), overwrite=overwrite)
    _print_report(report, as_json, partial(data_output.print_splits, output_directory=output_directory))


@app.command("drift", cls=Command)
@add_options(*DriftSettings.select_fields("text_column", "aspect_column", "encoding", "seed"))
def run_drift_command(
    source_a: Annotated[Path, typer.Argument(metavar="A", help="A file of posts, such as the training data.")],
    source_b: Annotated[Path, typer.Argument(metavar="B", help="Another, such as last week's posts.")],
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Measure how well a classifier separates two files."""
    from sentkit.inspection.drift import WARNING_AUC, measure_drift

    report = measure_drift(source_a, source_b, DriftSettings(**settings))
    _print_report(report, as_json, data_output.print_drift)
    if report.drifted:
        logger.warning("The AUC is over %s: scores on one file may not transfer to the other.", WARNING_AUC)


@app.command("agreement", cls=Command)
@add_options(*AgreementSettings.select_fields("label_columns", "tasks", "label_map", "encoding"))
def run_agreement_command(
    source: Annotated[Path, typer.Argument(metavar="FILE", help="A file with a label column for each annotator.")],
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Measure kappa between label columns."""
    from sentkit.inspection.agreement import measure_agreement

    _print_report(measure_agreement(source, AgreementSettings(**settings)), as_json, data_output.print_agreement)
