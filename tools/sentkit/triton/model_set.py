"""The models of one server or package: their names, their share of the cores, and their common repository."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.settings import ModelPaths, PathLike, convert_path
from sentkit.triton.repository import CORES_PER_CPU_ENGINE
from sentkit.triton.settings import EnsembleSettings

_MAX_NAME_BYTES = 200


def assign_names(models: ModelPaths, settings: EnsembleSettings, uses_http: bool = False) -> dict[str, PathLike]:
    """Return each of `models` by its name on the server.

    One model is `settings.name`, and each of several has its directory's name. A mapping, or a string
    "NAME=DIRECTORY" that is not itself a path, gives the name. With `uses_http`, names must be valid in a URL.
    """
    items: Sequence[tuple[str | None, PathLike]]
    if isinstance(models, Mapping):
        items = list(models.items())
    else:
        items = [_split_name(model) for model in (models if isinstance(models, list | tuple) else [models])]
    if not items:
        raise ParameterError("models", models, "is empty. Give at least one model directory.")
    if len(items) == 1 and items[0][0] is None:
        return {settings.name: items[0][1]}
    if settings.name != EnsembleSettings.name:
        raise ParameterError("name", settings.name, "applies to one unnamed model. Write each as NAME=DIRECTORY.")
    named_models: dict[str, PathLike] = {}
    for explicit_name, model in items:
        path = convert_path("models", model)
        name = Path(os.path.abspath(path)).name if explicit_name is None else explicit_name  # noqa: PTH100 (no symlinks)
        if not _is_valid_name(name):
            raise InputError(
                f'"{name}" cannot name a model on Triton. Use letters, digits, spaces, ".", "-" and "_", and no '
                f"release id at the end. To choose another name, write NAME={path}."
            )
        if uses_http and quote(name) != name:  # Triton does not decode a URL's path
            raise InputError(
                f'"{name}" cannot name a model that is called over HTTP, as it is by the probes of a package. '
                f"Choose a name of ASCII letters and digits, with no space, and write NAME={path}."
            )
        for other_name, other_model in named_models.items():
            if name == other_name:
                raise InputError(f'Two models are named "{name}". To choose another name, write NAME={path}.')
            if path.resolve() == convert_path("models", other_model).resolve():
                raise InputError(f"{path} is given twice. To serve it under two names, give a copy of it.")
        named_models[name] = model
    return named_models


def open_model_directory(model: PathLike) -> ModelDirectory:
    """Return `model` if it is a ModelDirectory, and otherwise open it."""
    return model if isinstance(model, ModelDirectory) else ModelDirectory(convert_path("models", model))


def divide_cores(settings: EnsembleSettings, model_count: int) -> EnsembleSettings:
    """Return the settings of each of `model_count` models, which get equal shares of the cores of `settings`."""
    if model_count == 1:
        return settings
    cpus = max(1, (settings.cpus or get_cpu_count()) // model_count)
    instance_count = settings.engine_instances or max(1, cpus // CORES_PER_CPU_ENGINE)
    return replace(settings, cpus=cpus, threads=settings.threads or max(1, cpus // instance_count))


def move_release(source: Path, release: str, repository: Path, name: str) -> list[str]:
    """Move the models in `source`, the output of `write_repository` for `release`, to `repository`.

    Steps that `repository` already has are shared, and stay in `source`. The ensemble moves last, and is renamed to
    `name`. Return the names of all these models in `repository`.
    """
    steps = [path for path in source.iterdir() if path.name.endswith(f"-{release}")]
    (ensemble,) = set(source.iterdir()) - set(steps)
    for step in steps:
        if not (repository / step.name).exists():
            step.rename(repository / step.name)
    ensemble.rename(repository / name)
    return [*(step.name for step in steps), name]


def _split_name(model: object) -> tuple[str | None, PathLike]:
    if not isinstance(model, str | os.PathLike):
        return None, convert_path("models", model)  # raises
    if isinstance(model, str) and (match := re.fullmatch(r"([^/=]+)=(.+)", model)) and not Path(model).exists():
        return match[1], match[2]
    return None, model


def _is_valid_name(name: str) -> bool:
    is_step_name = re.search(r"-[0-9a-f]{12}$", name)
    return bool(
        re.fullmatch(r"\w([\w. -]*[\w.-])?", name) and len(name.encode()) <= _MAX_NAME_BYTES and not is_step_name
    )
