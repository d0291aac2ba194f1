"""The commands that create or convert a model: `train`, `import`, `export` and `distill`."""

import os
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from sentkit.api import import_model, train_model
from sentkit.cli import options
from sentkit.cli.console import print_gate_report, print_line
from sentkit.cli.parameters import add_options
from sentkit.distillation.settings import REPORT_PATH
from sentkit.model import Model
from sentkit.runtime.errors import CheckError, GateError, InputError, ParameterError
from sentkit.settings import check_setting_names
from sentkit.training.config import TRAINING_SETTINGS

if TYPE_CHECKING:
    from sentkit.runtime.manifest import Head


def _parse_assignment(assignment: str) -> tuple[str, Any]:
    key, separator, value = map(str.strip, assignment.partition("="))
    if not separator:
        raise ParameterError("assignments", assignment, "cannot be parsed. Write KEY=VALUE, such as fgm=1.0.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:  # the shell has removed a string's quotes
        return key, value


@add_options(train_model)
def run_train_command(
    posts: Annotated[list[Path], typer.Argument(metavar="DATA...", help="Files of labelled posts.")],
    output_directory: options.OutputDirectory,
    validation_posts: Annotated[
        Path | None, typer.Option("--valid", metavar="FILE", help="Validation posts. By default, a tenth of DATA.")
    ] = None,
    unlabelled: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Further posts to learn from, with no labels. Repeatable.")
    ] = None,
    config: Annotated[Path | None, typer.Option(metavar="FILE.toml", help="Settings. Options override them.")] = None,
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="A setting, as in the TOML file. Repeatable.")
    ] = None,
    check: Annotated[
        bool, typer.Option(help="Exit 1 if the model predicts one label, or is clearly below its baseline or base.")
    ] = True,
    overwrite: options.Overwrite = False,
    **settings: Any,
) -> None:
    """Fine-tune a classifier on labelled posts. Run it again to resume."""
    settings = dict(map(_parse_assignment, assignments or ())) | settings
    check_setting_names(settings, list(TRAINING_SETTINGS))
    model = train_model(
        posts,
        output_directory,
        validation_posts=validation_posts,
        unlabelled=unlabelled or None,
        config=config,
        overwrite=overwrite,
        **settings,
    )
    print_line("\n".join([*model.report.format_summary(), f"Saved {output_directory}"]))
    if check and not model.report.passed:
        raise CheckError(
            f"{output_directory} is not fit for use. Check the labels, add labelled posts, or try another --base or "
            "--learning-rate. To accept it, add --no-check."
        )


@add_options(import_model)
def run_import_command(
    name: Annotated[str, typer.Argument(metavar="NAME", help="A sequence classifier: a hub name or a directory.")],
    output_directory: options.OutputDirectory,
    overwrite: options.Overwrite = False,
    **settings: Any,
) -> None:
    """Convert a Hugging Face classifier into a model directory."""
    from sentkit.runtime.model_directory import ModelDirectory

    model = import_model(name, output_directory, overwrite=overwrite, **settings)
    print_line(f"Saved {output_directory}, with {_describe_outputs(ModelDirectory(model.path).manifest.heads)}")


def _describe_outputs(heads: "tuple[Head, ...]") -> str:
    if heads[0].task == "regression":
        return f"a score for {', '.join(head.name for head in heads)}"
    return f"{'any of ' * (heads[0].task == 'multilabel')}the labels {', '.join(heads[0].labels)}"


def run_export_command(
    path: options.ModelPath,
    export_format: Annotated[
        Literal["onnx", "transformers"],
        typer.Option("--format", help="The padding-free ONNX graph, inside MODEL, or a stock checkpoint."),
    ] = "onnx",
    output_directory: Annotated[
        Path | None, typer.Option("--out", metavar="DIRECTORY", help="The directory for a stock checkpoint.")
    ] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Export a model, and print the path."""
    if (export_format == "transformers") != (output_directory is not None):
        raise InputError("Give --format transformers and --out DIRECTORY together. An ONNX graph is stored in MODEL.")
    model = Model(path)
    print_line(
        str(
            model.export_transformers(output_directory, overwrite=overwrite)
            if output_directory
            else model.export_onnx()
        )
    )


@add_options(Model.distill_student)
def run_distill_command(
    path: options.ModelPath,
    posts: Annotated[list[Path], typer.Argument(metavar="DATA...", help="Files of posts, with or without labels.")],
    output_directory: options.OutputDirectory,
    validation_posts: Annotated[
        Path | None,
        typer.Option("--valid", metavar="FILE", help="Validation posts. By default MODEL's, or else a tenth of DATA."),
    ] = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Train smaller models within a time budget, and store the fastest that passes the accuracy gate."""
    if os.environ.get("RANK", "0") != "0":  # under `accelerate launch`: a student is too small for several GPUs
        return
    try:
        report = (
            Model(path)
            .distill_student(
                posts, output_directory, validation_posts=validation_posts, overwrite=overwrite, **settings
            )
            .report
        )
    except GateError as error:
        report = error.report
    footer = f"\nReport: {output_directory / REPORT_PATH}\nSaved {output_directory}" if report.passed else ""
    print_gate_report(report, as_json, footer)
