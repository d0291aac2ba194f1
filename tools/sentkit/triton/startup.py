"""Which release `serve` starts with: the live one of the command's history, or else that of its model directory."""

import shlex
from pathlib import Path

from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.serving.selection import select_engine
from sentkit.settings import PathLike, convert_path
from sentkit.triton.golden import prepare_engine
from sentkit.triton.history import ReleaseStore, locate_durable_store
from sentkit.triton.model_set import open_model_directory
from sentkit.triton.settings import ServerSettings
from sentkit.triton.workspace import ModelStores


def open_stores(
    model: PathLike, engine_name: str | None, settings: ServerSettings, temporary_directory: Path
) -> tuple[ModelStores, str]:
    """Return the stores of the model directory `model`, and a sentence that says why its live release is live."""
    path = convert_path("models", model)
    durable = ReleaseStore(locate_durable_store(settings.port, path, engine_name)) if settings.port else None
    stores = ModelStores(path.resolve(), ReleaseStore(temporary_directory), durable)
    if durable and durable.has_history() and not settings.reset_history:
        return stores, _describe_history(durable, model, engine_name)
    model_directory = open_model_directory(model)
    stores.temporary.add_release(model_directory, prepare_engine(model_directory, engine_name), path)
    if not durable:
        return stores, f"It is from {path}. With {format_parameter('port', 0)}, releases last until the server stops."
    if settings.reset_history:
        durable.delete_history()
        return stores, f"It is from {path}, because the release history was reset."
    return stores, f"It is from {path}, which has no release history on port {settings.port}."


def _describe_history(store: ReleaseStore, model: PathLike, engine_name: str | None) -> str:
    """Return why the live release of `store` is live. Warn if the model directory `model` has another."""
    history, path = store.read_history(), convert_path("models", model)
    live = history.live
    try:
        live_prefix = store.open_snapshot(live).manifest.engines[-1].release_prefix
    except InputError as error:
        raise InputError(f"{error} {format_reset_hint()}") from error
    try:
        engine = select_engine(open_model_directory(model), engine_name)
    except InputError as error:
        logger.warning("The release history is served, and its model directory is not usable. %s", error)
    else:
        if not engine or engine.release_prefix != live_prefix:
            is_known = engine and any(entry.release.startswith(engine.release_prefix) for entry in history.entries)
            logger.warning(
                "%s %s. To serve it, run `sentkit release %s`, or restart with %s.",
                path,
                "is not live, because a release or a rollback replaced it"
                if is_known
                else "has changed, and is not live",
                shlex.quote(str(path)),
                format_parameter("reset_history", True),
            )
    rollback_times = [entry.rolled_back_at for entry in history.entries[history.entries.index(live) :]]
    time = max(filter(None, [live.activated_at, *rollback_times])).astimezone()
    event = "live again since the rollback of" if any(rollback_times) else "live since"
    return f"It is from {live.model_directory}, {event} {time:%Y-%m-%d %H:%M}, by the history in {store.path}."


def format_reset_hint() -> str:
    """Return what to do about a stored release that cannot be served."""
    return (
        "The release is from this command's history. To discard that and serve the model directory, "
        f"add {format_parameter('reset_history', True)}."
    )
