"""A model repository that NVIDIA's Triton container can serve, with no sentkit installed."""

import json
import re
import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from sentkit.io.destinations import DirectoryKind, check_destination
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.choices import Runtime
from sentkit.runtime.engine import PROBABILITY_TOLERANCE
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Engine, GoldenText, Record
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.settings import ModelPaths
from sentkit.triton.golden import prepare_engine
from sentkit.triton.model_set import assign_names, divide_cores, move_release, open_model_directory
from sentkit.triton.repository import TEMPLATES, write_repository
from sentkit.triton.settings import EnsembleSettings
from sentkit.triton.tuned_settings import find_tuned_cpus
from sentkit_client.errors import OVERLOAD_MESSAGES

_DESCRIPTION_FILE = "sentkit-package.json"
_PROBE_FILE, _REQUIREMENTS_FILE = "healthcheck.py", "requirements.txt"
_DEFAULT_REPLICA_CPUS = 4


class _ModelDescription(Record):
    """Read by users, by `healthcheck.py` and by the build of the server image.

    It is the whole description of a package with one model. That of several has a list of these, as `models`.
    """

    name: str
    release: str
    engine: str
    runtime_version: str
    device: str
    tolerance: float
    golden: tuple[GoldenText, ...]
    output_ranges: list[float]
    overload_messages: tuple[str, ...] = OVERLOAD_MESSAGES


def _list_file_patterns(description_json: bytes) -> list[str]:
    description = json.loads(description_json)
    patterns = [re.escape(_PROBE_FILE), re.escape(_REQUIREMENTS_FILE)]
    for model in description.get("models", [description]):
        step = rf"[a-z]+-{re.escape(model['release'])}"
        patterns += [
            rf"{re.escape(model['name'])}/(config\.pbtxt|1|1/\.keep)",
            rf"{step}/config\.pbtxt",
            rf"{step}/1/(model\.\w+|sentkit\.json|tokenizer\.json|(engines|sentkit_runtime|__pycache__)/.+)",
        ]
    return patterns


_PACKAGE = DirectoryKind("package", _DESCRIPTION_FILE, _list_file_patterns)


def write_package(
    models: ModelPaths,
    output_directory: Path,
    settings: EnsembleSettings | None = None,
    *,
    engine_name: str | None = None,
    runtime: Runtime | None = None,
    overwrite: bool = False,
) -> dict[str, Engine]:
    """Package `engine_name`, or else the default engine for `runtime`, of each of `models`. Return them by name."""
    settings = settings or EnsembleSettings()
    named_models = assign_names(models, settings, uses_http=True)
    directories = {name: open_model_directory(model) for name, model in named_models.items()}
    for name in directories.keys() & {_DESCRIPTION_FILE, _PROBE_FILE, _REQUIREMENTS_FILE}:
        raise InputError(f'"{name}" is a file of the package, and cannot name a model. Write NAME=DIRECTORY.')
    destination = check_destination(
        "output_directory", output_directory, directories.values(), overwrite, kind=_PACKAGE
    )
    engines, requirements = {}, ["pydantic", "tokenizers"]
    for name, model_directory in directories.items():
        engine = engines[name] = prepare_engine(model_directory, engine_name, runtime=runtime, local=False)
        backend = BACKENDS[engine.runtime]
        requirements += [] if backend.native else backend.list_requirements(engine)
        requirements += ["opencc"] if model_directory.manifest.text.cleaner.simplified else []
    # A model's tuned core count is that of a replica which it has to itself.
    tuned_cpus = find_tuned_cpus(model_directory, engine, settings) if len(engines) == 1 else None
    settings = divide_cores(replace(settings, cpus=settings.cpus or tuned_cpus or _DEFAULT_REPLICA_CPUS), len(engines))
    with destination.write_atomically() as temporary_path:
        staged = temporary_path / ".staged"
        for name, engine in engines.items():
            write_repository(
                directories[name], engine, staged, settings, BACKENDS[engine.runtime].native, served_name=name
            )
            move_release(staged, engine.release, temporary_path, name)
            shutil.rmtree(staged)
        shutil.copyfile(TEMPLATES / _PROBE_FILE, temporary_path / _PROBE_FILE)
        (temporary_path / _DESCRIPTION_FILE).write_text(_format_description(directories, engines), encoding="utf-8")
        # A local version, such as torch's "+cu130", is only on its vendor's index.
        pins = [f"{name}=={version(name).partition('+')[0]}\n" for name in dict.fromkeys(requirements)]
        (temporary_path / _REQUIREMENTS_FILE).write_text("".join(["numpy>=1.26\n", *pins]), encoding="utf-8")
    return engines


def _format_description(directories: dict[str, ModelDirectory], engines: dict[str, Engine]) -> str:
    models = [
        _ModelDescription(
            name=name,
            release=engine.release,
            engine=engine.name,
            runtime_version=engine.runtime_version,
            device=engine.device,
            tolerance=PROBABILITY_TOLERANCE[engine.precision],
            golden=engine.golden,
            output_ranges=directories[name].manifest.output_ranges,
        ).model_dump(mode="json", exclude_none=True)
        for name, engine in engines.items()
    ]
    return json.dumps(models[0] if len(models) == 1 else {"models": models}, ensure_ascii=False, indent=2) + "\n"
