"""The three ways to get a `Model`, and the functions for several models. Each imports its library lazily."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any

from sentkit.data.settings import LABEL_SETTINGS, ReadOptions
from sentkit.evaluation.settings import CompareSettings
from sentkit.extras import suggest_extra
from sentkit.model import Model
from sentkit.modeling.settings import ImportSettings
from sentkit.runtime.choices import Runtime
from sentkit.serving.settings import LoadSettings
from sentkit.settings import ModelPaths, PathLike, PostsSource, accept_settings, convert_path
from sentkit.training.config import TRAINING_SETTINGS, read_config
from sentkit.training.recipe import Recipe
from sentkit.triton.settings import DEFAULT_URL, AccessSettings, EnsembleSettings, ServerSettings
from sentkit.typos.settings import TYPO_SETTINGS, TypoSettings

if TYPE_CHECKING:
    from sentkit.runtime.manifest import Engine
    from sentkit.serving.compare_report import ComparisonReport
    from sentkit.triton.history import HistoryEntry
    from sentkit.triton.server import Server
    from sentkit.typos.proposals import TypoReport
    from sentkit_client import Client


@accept_settings(*LoadSettings.select_fields())
def load_model(path: PathLike, **settings: Any) -> Model:
    """Open the model directory `path`, and return its `Model`. The weights load at the first prediction."""
    return Model(path, **settings)


@accept_settings(*TRAINING_SETTINGS.values())
@suggest_extra("train")
def train_model(
    posts: PostsSource,
    output_directory: PathLike,
    *,
    validation_posts: PostsSource | None = None,
    unlabelled: PostsSource | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> Model:
    """Fine-tune a classifier. After an interruption, the same call resumes.

    Args:
        posts: Labelled posts: a path, a list of paths, a pandas or Polars frame, a Hugging Face dataset, or records.
        output_directory: The model directory to write.
        validation_posts: The posts that select the best epoch. By default, a tenth of `posts`.
        unlabelled: Further posts, with no labels. Each method that learns from them must pass validation.
        config: A TOML file of settings. Keyword arguments override it.
        overwrite: Whether to replace a model that is already in `output_directory`.

    Returns:
        The model. Its `report` has the score of each epoch. `report.passed` is False, and an error is logged, if the
        model gives every post one label, or is clearly below its TF-IDF baseline or its base.
    """
    settings = (read_config(convert_path("config", config)) if config else {}) | settings
    recipe, options = Recipe.from_keywords(settings), ReadOptions.from_keywords(settings)
    output_directory = convert_path("output_directory", output_directory)
    from sentkit.io.model_files import check_model_destination

    if config:  # `train` checks its own inputs, and does not see this one
        check_model_destination(output_directory, [config], overwrite)
    from sentkit.training.report import TrainingReport
    from sentkit.training.train import train

    model_directory = train(
        posts,
        output_directory,
        recipe,
        valid=validation_posts,
        unlabelled=unlabelled,
        options=options,
        overwrite=overwrite,
    )
    model = Model(model_directory)
    model.report = TrainingReport.from_directory(model_directory)
    model.report.log_problems()
    return model


@accept_settings(*ImportSettings.select_fields())
@suggest_extra("train")
def import_model(name: PathLike, output_directory: PathLike, *, overwrite: bool = False, **settings: Any) -> Model:
    """Convert a fine-tuned Hugging Face classifier, and check that it predicts as the original does.

    Args:
        name: A hub name, or a directory that `save_pretrained` wrote.
        output_directory: The model directory to write.
        overwrite: Whether to replace a model that is already in `output_directory`.

    Returns:
        The model.
    """
    keywords = vars(ImportSettings(**settings))
    output_directory = convert_path("output_directory", output_directory)
    from sentkit.modeling.importer import import_checkpoint

    return Model(import_checkpoint(os.fspath(name), output_directory, overwrite=overwrite, **keywords))


@accept_settings(*CompareSettings.select_fields(), *LoadSettings.select_fields("engine", "pytorch"), *LABEL_SETTINGS)
@suggest_extra()
def compare_models(
    old_model: Model | PathLike,
    new_model: Model | PathLike,
    posts: PostsSource,
    *,
    html_path: PathLike | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> "ComparisonReport":
    """Compare the scores, predictions and speed of two models on labelled posts that neither was trained on.

    Args:
        old_model: A `Model`, or a model directory, to which `engine` and `pytorch` apply.
        new_model: The same for the model that is to replace it.
        posts: Labelled posts, in any form that `train_model` accepts.
        html_path: Also write the report to this file.
        overwrite: Whether to replace a file at `html_path` that is not an earlier report.

    Returns:
        The report, also if the new model is `worse`. Its `raise_if_refused` raises GateError where the command exits 1.
    """
    arguments = posts, ReadOptions.from_keywords(settings), CompareSettings.from_keywords(settings)
    load_settings = vars(LoadSettings.from_keywords(settings))
    from sentkit.serving.compare import compare_models

    with ExitStack() as stack:
        old, new = (
            model if isinstance(model, Model) else stack.enter_context(Model(model, **load_settings))
            for model in (old_model, new_model)
        )
        return compare_models(old, new, *arguments, html_path=html_path, overwrite=overwrite)


@accept_settings(*TYPO_SETTINGS)
@suggest_extra("typos")
def propose_replacements(
    posts: PostsSource, output_path: PathLike, *, overwrite: bool = False, **settings: Any
) -> "TypoReport":
    """Find the homophone typos in Chinese posts, and write a file for the training setting `replacements`.

    Args:
        posts: A path, a list of paths, a frame, a dataset or records. They need no labels.
        output_path: The .csv or .tsv file to write. If no typo is found, it has only its header.
        overwrite: Whether to replace a file that is already at `output_path`.

    Returns:
        A report, with the file's rows as `proposals`, and as the mapping `replacements`.
    """
    arguments = posts, convert_path("output_path", output_path), TypoSettings(**settings)
    from sentkit.typos.proposals import propose_replacements

    return propose_replacements(*arguments, overwrite=overwrite)


@accept_settings(
    *LoadSettings.select_fields("engine"), *ServerSettings.select_fields(), *EnsembleSettings.select_fields()
)
@contextmanager
def run_server(models: ModelPaths, **settings: Any) -> "Iterator[Server]":
    """Serve several models from one Triton within a `with` block, and yield the server with its addresses.

    Args:
        models: Model directories, each served under its directory's name, or a mapping from names to them.
    """
    arguments = ServerSettings.from_keywords(settings), EnsembleSettings.from_keywords(settings)
    with suggest_extra("serve"):
        from sentkit.triton.server import run_server

        with run_server(models, *arguments, LoadSettings.from_keywords(settings).engine) as server:
            yield server


@accept_settings(*LoadSettings.select_fields("engine"), *EnsembleSettings.select_fields())
@suggest_extra()
def write_package(
    models: ModelPaths,
    output_directory: PathLike,
    *,
    runtime: Runtime | None = None,
    overwrite: bool = False,
    **settings: Any,
) -> "dict[str, Engine]":
    """Write one model repository with several models, for NVIDIA's Triton container.

    Args:
        models: Model directories, each served under its directory's name, or a mapping from names to them.
        output_directory: The repository to write.
        runtime: Consider only this runtime's engines.
        overwrite: Whether to replace a package that is already in `output_directory`.

    Returns:
        The record of each packaged engine, by its model's name.
    """
    arguments = models, convert_path("output_directory", output_directory), EnsembleSettings.from_keywords(settings)
    from sentkit.triton.package import write_package

    engine_name = LoadSettings.from_keywords(settings).engine
    return write_package(*arguments, engine_name=engine_name, runtime=runtime, overwrite=overwrite)


@accept_settings(*EnsembleSettings.select_fields("name"), *AccessSettings.select_fields())
def create_client(url: str = DEFAULT_URL, **settings: Any) -> "Client":
    """Return a client of the server at `url`, with the credentials that the commands would use."""
    from sentkit.triton.access import resolve_access

    access = resolve_access(url, AccessSettings.from_keywords(settings))
    return access.create_client(settings.get("name", EnsembleSettings.name))


@accept_settings(*AccessSettings.select_fields())
@suggest_extra()
def rollback_release(url: str = DEFAULT_URL, *, name: str | None = None, **settings: Any) -> tuple[str, str]:
    """Switch the server at `url`, or its model `name`, to the previous release. Return the old and the new release."""
    from sentkit.triton.releases import rollback_release

    return rollback_release(url, name, AccessSettings(**settings))


@accept_settings(*AccessSettings.select_fields())
@suggest_extra()
def list_releases(
    url: str = DEFAULT_URL, *, name: str | None = None, **settings: Any
) -> "dict[str, list[HistoryEntry]]":
    """Return the releases, newest first, of each model of the server at `url` or only of `name`, by name."""
    from sentkit.triton.releases import list_releases

    return list_releases(url, name, AccessSettings(**settings))
