"""The results of `tune` in a model directory, and their use by `serve`, `release` and `package`."""

import shlex
from dataclasses import replace
from typing import Any

from filelock import FileLock
from pydantic import Field, TypeAdapter, ValidationError

from sentkit.io.atomic import write_atomically
from sentkit.io.model_files import TUNING_FILE
from sentkit.io.progress import logger
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.errors import ParameterError, format_parameter
from sentkit.runtime.manifest import Engine, Record
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton.settings import EnsembleSettings

_CORE_SETTINGS = ("engine_instances", "threads")  # their product is the engine's share of the cores


class TunedSettings(Record):
    """The fields of `EnsembleSettings` that `tune` searches. None is the default."""

    engine_instances: int | None = None
    threads: int | None = None
    front_instances: int | None = None
    max_batch_tokens: int | None = None
    queue_delay_ms: float | None = None

    def to_keywords(self) -> dict[str, Any]:
        """Return the settings that are not None."""
        return self.model_dump(exclude_none=True)

    def describe_settings(self) -> str:
        """Return the settings that are not None, as the caller would write them."""
        return " ".join(format_parameter(name, value) for name, value in self.to_keywords().items()) or "the defaults"


class TuningResult(Record):
    """The settings for one engine on `cpus` cores, with which a replica serves `replica_request_rate` per second."""

    engine: str
    release_prefix: str
    """Changes when the engine is rebuilt, but not when sentkit is upgraded."""
    cpus: int = Field(ge=1)
    budget_ms: float
    batch_size: int
    replica_request_rate: float
    settings: TunedSettings


_RESULTS_ADAPTER = TypeAdapter(list[TuningResult])


def read_tuning_results(model_directory: ModelDirectory) -> list[TuningResult]:
    """Return the results in `model_directory`, oldest first. A corrupt file has none, and logs a warning."""
    if not (path := model_directory.path / TUNING_FILE).is_file():
        return []
    try:
        results = _RESULTS_ADAPTER.validate_json(path.read_bytes())
        for result in results:
            EnsembleSettings(**result.settings.to_keywords())
    except (ValidationError, ParameterError) as error:
        cause = error.errors()[0]["msg"] if isinstance(error, ValidationError) else str(error).rstrip(".")
        logger.warning("%s is ignored, because it is corrupt (%s). `sentkit tune` replaces it.", path, cause)
        return []
    return results


def save_tuning_result(model_directory: ModelDirectory, result: TuningResult) -> None:
    """Store `result` in `model_directory`, in place of an earlier one for the same engine and core count."""
    with FileLock(model_directory.path / ".lock"):
        results = read_tuning_results(model_directory)
        others = [other for other in results if (other.engine, other.cpus) != (result.engine, result.cpus)]
        _write_tuning_results(model_directory, [*others, result])


def transfer_tuning_results(model_directory: ModelDirectory, releases: dict[str, str]) -> None:
    """Make the stored result for each key of `releases` apply to its value, a release of the same engine file."""
    with FileLock(model_directory.path / ".lock"):
        results = read_tuning_results(model_directory)
        for index, result in enumerate(results):
            for previous, release in releases.items():
                if previous.startswith(prefix := result.release_prefix):
                    results[index] = result.model_copy(update={"release_prefix": release[: len(prefix)]})
        if results:
            _write_tuning_results(model_directory, results)


def _write_tuning_results(model_directory: ModelDirectory, results: list[TuningResult]) -> None:
    with write_atomically(model_directory.path / TUNING_FILE) as path:
        path.write_bytes(_RESULTS_ADAPTER.dump_json(results, indent=2, exclude_none=True) + b"\n")


def find_tuned_cpus(model_directory: ModelDirectory, engine: Engine, settings: EnsembleSettings) -> int | None:
    """Return the core count that `engine` was last tuned for, or None if there is none or `settings.tuned` is off."""
    results = read_tuning_results(model_directory) if settings.tuned else []
    return next((result.cpus for result in results[::-1] if result.release_prefix == engine.release_prefix), None)


def apply_tuned_settings(
    model_directory: ModelDirectory, engine: Engine, settings: EnsembleSettings
) -> EnsembleSettings:
    """Return `settings`, with those that are None filled from the stored result for `engine` and the core count.

    The core count is `settings.cpus`, or else this process's. `engine_instances` and `threads` are filled only if
    `settings` contradicts neither. With `settings.tuned` off, nothing is read.
    """
    if not (results := read_tuning_results(model_directory) if settings.tuned else []):
        return settings
    cpus = settings.cpus or get_cpu_count()
    engine_results = {result.cpus: result for result in results if result.release_prefix == engine.release_prefix}
    if not (result := engine_results.get(cpus)):
        if engine_results:
            cause = f"a core count of {' or '.join(map(str, sorted(engine_results)))}, not {cpus}"
        elif any(result.engine == engine.key for result in results):
            cause = f"an earlier build of {engine.key}"
        else:
            cause = f"{' or '.join(sorted({result.engine for result in results}))}, not {engine.key}"
        path = shlex.quote(str(model_directory.path))
        logger.warning("The tuned settings are ignored: they are for %s. Run `sentkit tune %s` again.", cause, path)
        return settings
    tuned = result.settings.model_dump()
    if any(getattr(settings, name) not in (None, tuned[name]) for name in _CORE_SETTINGS):
        tuned |= dict.fromkeys(_CORE_SETTINGS)
    applied = TunedSettings(**{name: value for name, value in tuned.items() if getattr(settings, name) is None})
    logger.info(
        "Tuned for a core count of %d and a p99 of %g ms: using %s", cpus, result.budget_ms, applied.describe_settings()
    )
    return replace(settings, **applied.to_keywords())
