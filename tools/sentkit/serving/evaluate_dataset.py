"""The evaluation of a model directory, with its baseline, its HTML report and its file of errors."""

from pathlib import Path
from typing import Protocol

from sentkit.data.label_files import check_label_file_destination
from sentkit.data.settings import ReadOptions
from sentkit.data.sources import describe_source
from sentkit.evaluation.floor import Floor
from sentkit.evaluation.settings import ErrorFileSettings
from sentkit.io.destinations import check_destination
from sentkit.io.model_files import get_private_directory
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.bulk import Classifier
from sentkit.serving.error_file import write_error_file
from sentkit.serving.evaluate import assess_heads, score_posts
from sentkit.serving.evaluate_report import EvaluationReport
from sentkit.settings import PathLike, PostsSource, convert_path
from sentkit_client import Client


class StoredModel(Classifier, Protocol):
    """A `Model`: a classifier in this process, with its model directory."""

    path: Path

    @property
    def runner_name(self) -> str: ...


def evaluate_dataset(
    model: StoredModel,
    posts: PostsSource,
    options: ReadOptions,
    settings: ErrorFileSettings,
    *,
    client: Client | None,
    html_path: PathLike | None,
    errors_path: PathLike | None,
    overwrite: bool,
) -> EvaluationReport:
    """Score `model` on `posts`, and write the requested files. `Model.evaluate_dataset` documents the arguments."""
    inputs, page_destination, errors_destination = [posts, model.path, get_private_directory(model.path)], None, None
    if html_path is not None:
        page_destination = check_destination("html_path", convert_path("html_path", html_path), inputs, overwrite)
    if errors_path is not None:
        errors_path = convert_path("errors_path", errors_path)
        errors_destination = check_label_file_destination("errors_path", errors_path, inputs, overwrite)
        if page_destination and page_destination.path.resolve() == errors_path.resolve():
            problem = f"is also {format_parameter('html_path')}. Choose another path."
            raise ParameterError("errors_path", errors_path, problem)
    elif settings != ErrorFileSettings():
        raise ParameterError("max_errors", settings.max_errors, f"requires {format_parameter('errors_path')}.")
    prefixes = tuple(engine.release_prefix for engine in ModelDirectory(model.path).manifest.engines)
    if client and not client.info().release.startswith(prefixes):
        raise InputError(f"The server at {client.url} runs no engine of {model.path}. Restart it with that model.")
    baseline = Floor.load(model.path)
    scored = score_posts(client or model, posts, options)
    report = EvaluationReport(
        model.path.name,
        describe_source(posts),
        f"Triton at {client.url}" if client else model.runner_name,
        assess_heads(scored, baseline),
        write_error_file(errors_destination, scored, settings.max_errors) if errors_destination else None,
    )
    if page_destination:
        with page_destination.write_atomically() as temporary_path:
            report.to_page().write_html(temporary_path)
    return report
