"""Selection of one of a model's engines."""

from sentkit.io.progress import logger
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.choices import Runtime, format_engine_key
from sentkit.runtime.engine import check_host
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.manifest import Engine
from sentkit.runtime.model_directory import ModelDirectory

# Fastest first. Every stored engine has passed the gate.
_PRIORITY = [
    format_engine_key(backend.name, precision)
    for backend in BACKENDS.values()
    for precision in backend.precisions[::-1]
]


def select_engine(
    model_directory: ModelDirectory, name: str | None = None, *, runtime: Runtime | None = None, local: bool = True
) -> Engine | None:
    """Return the engine `name`, or else the usable engine with the highest priority.

    Args:
        model_directory: The model.
        name: An engine's key, such as "onnxruntime-int8".
        runtime: Consider only this runtime's engines.
        local: Whether the engine must run on this machine. A package runs on another.

    Returns:
        None if `name` is None and the model has no engine for `runtime`.
    """
    engines = sorted(model_directory.manifest.engines, key=_get_rank)
    candidates = [engine for engine in engines if runtime in (None, engine.runtime)]
    if name is not None:
        available = ", ".join(engine.key for engine in candidates) or "none"
        candidates = [engine for engine in candidates if engine.key == "-".join(name.lower().split())]
        if not candidates:
            raise ParameterError(
                "engine",
                name,
                f"is not an engine of {model_directory.path} (available: {available}). Choose another, or build it.",
            )
    errors: list[InputError] = []
    for engine in candidates:
        try:
            _check_usable(model_directory, engine, local)
        except InputError as error:
            errors.append(error)
            continue
        for skipped in errors:
            logger.warning("%s", skipped)
        if len(candidates) > 1:
            others = ", ".join(other.key for other in candidates if other is not engine)
            logger.info(
                "Selected the engine %s. To use another (%s), pass %s.", engine.key, others, format_parameter("engine")
            )
        return engine
    if errors:
        raise errors[0]
    return None


def _get_rank(engine: Engine) -> tuple[bool, int]:
    """Rank a GPU backend's engine last if it was built for the CPU."""
    backend = BACKENDS[engine.runtime]
    return backend.get_device(engine) != backend.device, _PRIORITY.index(engine.key)


def _check_usable(model_directory: ModelDirectory, engine: Engine, local: bool) -> None:
    if cause := model_directory.find_artifact_error(engine):
        raise InputError(model_directory.format_error_message(engine, cause))
    if local:
        check_host(model_directory, engine)
