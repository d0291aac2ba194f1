"""The commands `evaluate`, `compare` and `calibrate`."""

import shlex
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer

from sentkit import api
from sentkit.cli import options
from sentkit.cli.console import MAX_FLIPS_SHOWN, escape_controls, print_json, print_line, print_page, print_table
from sentkit.cli.parameters import add_options
from sentkit.data.settings import LABEL_SETTINGS
from sentkit.io.progress import logger
from sentkit.model import Model
from sentkit.runtime.errors import format_parameter


@add_options(options.ENGINE, options.PYTORCH, options.ENSEMBLE_NAME, Model.evaluate_dataset, *options.ACCESS_SETTINGS)
def run_evaluate_command(
    path: options.ModelPath,
    posts: Annotated[Path, typer.Argument(metavar="DATA", help="A file of labelled posts.")],
    url: options.RemoteUrl = None,
    html_path: options.HtmlPath = None,
    errors_path: Annotated[
        Path | None,
        typer.Option(
            "--errors", metavar="FILE", dir_okay=False, help="Write the most confident disagreements here, to correct."
        ),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Score a model on labelled posts."""
    from sentkit.serving.evaluate_report import format_headline, make_score_tables

    with options.create_client(url, settings) if url else nullcontext() as client:
        options.discard_client_settings(settings)
        model = options.open_model(path, settings)
        report = model.evaluate_dataset(
            posts, client=client, html_path=html_path, errors_path=errors_path, overwrite=overwrite, **settings
        )
    if as_json:
        print_json(report.to_dict())
        return
    for name, head in report.heads.items():
        title = f"{name}: {format_headline(head)}, on {head.texts} posts"
        for table in make_score_tables(f"{title} ({report.runner})", head):
            print_table(table.title, table.columns, table.rows)
    if html_path:
        print_line(f"\nReport: {html_path}")
    if errors_path and report.error_file:
        print_line(f"\nWrote {report.error_file.row_count} disagreements to {errors_path}.")
        if report.error_file.row_count:
            names = ", ".join(f'"{name}"' for name in report.error_file.tasks)
            print_line(escape_controls(f"Correct the wrong labels in {names}, and copy them into the data:"))
            print_line(escape_controls(_format_correct_command(path, posts, errors_path, settings)))


def _format_correct_command(model_path: Path, posts_path: Path, errors_path: Path, settings: dict[str, Any]) -> str:
    """Return the `data correct` command that reads `posts_path` with the options in `settings`."""
    from sentkit.data.writer import WRITABLE_SUFFIXES

    suffix = posts_path.suffix if posts_path.suffix.lower() in WRITABLE_SUFFIXES else ".csv"
    output_path = posts_path.parent / f"{posts_path.stem}-corrected{suffix}"
    words = ["sentkit", "data", "correct", posts_path, errors_path, "--model", model_path, "--out", output_path]
    names = [setting.name for setting in LABEL_SETTINGS if setting.name in settings]
    return " ".join([shlex.join(map(str, words)), *(format_parameter(name, settings[name]) for name in names)])


@add_options(api.compare_models)
def run_compare_command(
    old_model: Annotated[Path, typer.Argument(metavar="OLD", help="The directory of the current model.")],
    new_model: Annotated[Path, typer.Argument(metavar="NEW", help="That of the model that is to replace it.")],
    posts: Annotated[list[Path], typer.Argument(metavar="DATA...", help="Files of labelled posts.")],
    html_path: options.HtmlPath = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Compare two models on labelled posts, and exit 1 if NEW is worse."""
    report = api.compare_models(old_model, new_model, posts, html_path=html_path, overwrite=overwrite, **settings)
    if as_json:
        for warning in report.warnings:
            logger.warning("%s", warning)
        print_json(report.to_dict())
    else:
        print_page(page := report.to_page(MAX_FLIPS_SHOWN))
        for section in page.sections:
            for table in (*section.tables, *section.details):
                print_table(f"{section.title}. {table.title}", table.columns, table.rows)
        if html_path:
            print_line(f"\nReport: {html_path}")
    report.raise_if_refused()


@add_options(Model.calibrate_heads)
def run_calibrate_command(
    path: options.ModelPath,
    posts: Annotated[Path, typer.Argument(metavar="DATA", help="A file of labelled posts that it was not trained on.")],
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Fit a model's temperature and thresholds on labelled posts."""
    report = Model(path).calibrate_heads(posts, **settings)
    if as_json:
        print_json(report.model_dump(mode="json"))
    else:
        print_page(report.to_page())
