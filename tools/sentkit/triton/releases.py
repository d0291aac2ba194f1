"""Switching a running server's release: load the new one beside the live one, check it, record it, and switch.

The history is the source of truth. Whatever an interrupted command leaves, `synchronize_repository` repairs.
"""

import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from sentkit.data.settings import ReadOptions
from sentkit.io.progress import logger
from sentkit.runtime.errors import CheckError, InputError, ParameterError, format_parameter
from sentkit.runtime.manifest import Engine, Head, Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton import admin
from sentkit.triton.access import ServerAccess, resolve_access
from sentkit.triton.golden import ProbeClient, prepare_engine
from sentkit.triton.history import HistoryEntry, write_snapshot
from sentkit.triton.polling import PollingTriton
from sentkit.triton.settings import AccessSettings, ReleaseSettings
from sentkit.triton.workspace import TRIAL_PREFIX, Workspace

_LOCK_FILE = ".lock"


def activate_release(
    model_directory: ModelDirectory,
    url: str,
    engine_name: str | None = None,
    settings: ReleaseSettings | None = None,
    options: ReadOptions | None = None,
    access_settings: AccessSettings | None = None,
) -> tuple[str, str]:
    """Activate `engine_name`, or the default engine, on the server at `url`. Return the old and new release."""
    settings = settings or ReleaseSettings()
    with _lock_server(resolve_access(url, access_settings), settings.name) as (manager, name):
        engine = prepare_engine(model_directory, engine_name)
        logger.info("Releasing the engine %s", engine.key)
        return manager.activate_release(name, model_directory, engine, settings, options or ReadOptions())


def rollback_release(
    url: str, name: str | None = None, access_settings: AccessSettings | None = None
) -> tuple[str, str]:
    """Activate the release before the live one of the model `name` at `url`. Return the old and new release."""
    with _lock_server(resolve_access(url, access_settings), name) as (manager, name):
        return manager.rollback_release(name)


def list_releases(
    url: str, name: str | None = None, access_settings: AccessSettings | None = None
) -> dict[str, list[HistoryEntry]]:
    """Return the history, newest first, of the model `name` at `url` or else of each model, by name."""
    workspace, histories = _locate_workspace(resolve_access(url, access_settings)), {}
    for model_name in workspace.models if name is None else [_select_name(workspace, name)]:
        store = workspace.models[model_name].active
        history, served_release = store.read_history(), workspace.read_release(model_name)
        is_served = served_release.startswith(store.open_snapshot(history.live).manifest.engines[-1].release_prefix)
        # The id that clients see, also after an upgrade of sentkit.
        live = history.live.model_copy(update={"release": served_release} if is_served else {})
        histories[model_name] = [live if entry.state == "live" else entry for entry in reversed(history.entries)]
    return histories


def repair_repository(workspace: Workspace, access: ServerAccess) -> None:
    """Complete or undo what an interrupted command has left on the server, unless a command is running."""
    with suppress(Timeout), FileLock(workspace.path / _LOCK_FILE, timeout=0):
        ReleaseManager(workspace, PollingTriton(access)).synchronize_repository()


class ReleaseManager:
    """Changes the histories and the repository of `workspace`, which `triton` serves. The caller holds its lock."""

    def __init__(self, workspace: Workspace, triton: PollingTriton) -> None:
        self._workspace, self._triton = workspace, triton

    def activate_release(
        self,
        name: str,
        model_directory: ModelDirectory,
        engine: Engine,
        settings: ReleaseSettings,
        options: ReadOptions,
    ) -> tuple[str, str]:
        """Make `engine` of `model_directory` the live release of `name`, if it passes the checks of `settings`."""
        self.synchronize_repository()
        stores, old_release = self._workspace.models[name], self._workspace.read_release(name)
        if engine.release == old_release:
            return old_release, old_release
        if model_directory.path.resolve() == stores.model_path:
            stores.persist_history()  # otherwise a restart would serve this directory even if it is refused
        live = stores.active.open_snapshot(stores.active.read_history().live)
        if not settings.allow_new_labels:
            _check_interface(live.manifest, model_directory.manifest)
        gate = None
        if settings.evaluation is not None:
            from sentkit.triton.release_gate import ReleaseGate  # needs SciPy, which a server may not have

            gate = ReleaseGate.from_source(settings.evaluation, options, live.manifest, model_directory.manifest)
            gate = gate.exclude_overlap(live, model_directory)
        # The directory may be retrained meanwhile, and the history must get the files that were checked.
        snapshot = write_snapshot(model_directory, engine, self._workspace.scratch_directory / "candidate")
        with self._try_release(name, snapshot, model_directory.path) as trial_name:
            if gate:
                access = self._triton.access
                with ProbeClient(access, name) as live_client, ProbeClient(access, trial_name) as client:
                    gate.check_accuracy(live_client, client, settings.max_drop)
            if not old_release.startswith(engine.release_prefix):  # otherwise only the serving code is new
                stores.persist_history()
                stores.active.add_release(snapshot, engine, model_directory.path)
        return old_release, engine.release

    def rollback_release(self, name: str) -> tuple[str, str]:
        """Make the previous release of `name` the live one."""
        store, old_release = self._workspace.models[name].active, self._workspace.read_release(name)
        self.synchronize_repository()
        history = store.read_history()
        if self._workspace.read_release(name) != old_release and history.live != history.entries[-1]:
            return old_release, self._workspace.read_release(name)  # this call has completed an interrupted rollback
        if not (target := history.previous):
            raise InputError(
                f'No release of "{name}" before the live one is stored, so there is none to roll back to. '
                "`sentkit releases` lists the history."
            )
        old_release = self._workspace.read_release(name)
        with self._try_release(name, store.open_snapshot(target), target.model_directory):
            store.revert_release(target)
        return old_release, self._workspace.read_release(name)

    def synchronize_repository(self) -> None:
        """Make Triton serve the live release of each history, and unload all other releases."""
        self._remove_unused_models()
        for name, stores in self._workspace.models.items():
            live = stores.active.read_history().live
            snapshot = stores.active.open_snapshot(live)
            if not self._workspace.read_release(name).startswith(snapshot.manifest.engines[-1].release_prefix):
                logger.warning('Completing the interrupted switch of "%s" to release %s', name, live.release)
                with self._try_release(name, snapshot, live.model_directory):
                    pass

    @contextmanager
    def _try_release(self, name: str, snapshot: ModelDirectory, source: str | Path) -> Iterator[str]:
        """Load and check `snapshot`, and yield its trial ensemble. If the block succeeds, switch `name` to it."""
        release = snapshot.manifest.engines[-1].release
        trial_name = f"{TRIAL_PREFIX}{release}"
        logger.info("Loading release %s beside %s", release, self._workspace.read_release(name))
        try:
            with self._workspace.translate_error_paths({snapshot: source}):
                self._triton.wait_until_loaded(self._workspace.add_release(snapshot, name, source, trial_name))
                self._triton.replay_golden(trial_name, snapshot)
            yield trial_name
        except BaseException:
            with suppress(OSError):
                self._workspace.remove_unused_models()
            raise
        try:
            self._workspace.replace_ensemble(name, trial_name)
            self._remove_unused_models()
        except BaseException:
            logger.warning("Release %s is already recorded as live, and the server completes the switch", release)
            raise

    def _remove_unused_models(self) -> None:
        if self._workspace.list_unused_models() or self._workspace.scratch_directory.exists():
            # Triton may not have polled yet, and still use the steps of an earlier config.
            self._triton.wait_until_served(
                {name: self._workspace.read_release(name) for name in self._workspace.models}
            )
            self._workspace.remove_unused_models()


def _check_interface(live: Manifest, candidate: Manifest) -> None:
    """Raise CheckError if the inputs, heads, tasks or labels differ. Order counts, as that of the output columns."""
    hint = f"If the callers are ready for that, add {format_parameter('allow_new_labels', True)}."
    if bool(candidate.text.aspect) != bool(live.text.aspect):
        new, old = ("an aspect with each text", "none") if candidate.text.aspect else ("no aspects", "them")
        raise CheckError(
            f"The model takes {new}, and the live release, which stays, takes {old}. "
            f"Every current call would fail. {hint}"
        )
    live_heads, heads = ([(head.name, head.task, head.labels) for head in item.heads] for item in (live, candidate))
    if heads != live_heads:
        new, old = ("; ".join(map(_describe_head, manifest.heads)) for manifest in (candidate, live))
        raise CheckError(
            f"The model's heads and labels ({new}) differ from those of the live release ({old}), which stays. {hint}"
        )


def _describe_head(head: Head) -> str:
    task = "" if head.task == "multiclass" else f" ({head.task})"
    return f"{head.name}{task}: {', '.join(head.labels)}"


def _locate_workspace(access: ServerAccess) -> Workspace:
    with admin.connect_to_triton(access) as triton:
        path = Path(triton.get_server_metadata(client_timeout=admin.TIMEOUT_SECONDS).name)
    if workspace := Workspace.from_directory(path):
        return workspace
    raise ParameterError(
        "url",
        access.url,
        "is not a `sentkit serve` of this user on this machine. "
        "To update a container, package the model and roll out a new image.",
    )


def _select_name(workspace: Workspace, name: str | None) -> str:
    names = ", ".join(workspace.models)
    if name is None and len(workspace.models) > 1:
        raise InputError(f"The server has several models ({names}). Choose one with {format_parameter('name')}.")
    if name is not None and name not in workspace.models:
        raise ParameterError("name", name, f"is not a model of the server (available: {names}).")
    return name or next(iter(workspace.models))


@contextmanager
def _lock_server(access: ServerAccess, name: str | None) -> Iterator[tuple[ReleaseManager, str]]:
    workspace = _locate_workspace(access)
    name, lock = _select_name(workspace, name), FileLock(workspace.path / _LOCK_FILE)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock.acquire(timeout=1))
        except Timeout:
            logger.info("Waiting for another release or rollback to finish")
            stack.enter_context(lock)
        try:
            yield ReleaseManager(workspace, PollingTriton(access)), name
        except Exception as error:
            if (workspace.repository / name).exists():
                raise
            raise CheckError(
                f"Triton at {access.url} stopped during the command. "
                "After its restart, `sentkit releases` shows what is live."
            ) from error
        finally:
            if not workspace.repository.exists():  # a write of this command may have recreated the directory
                shutil.rmtree(workspace.path, ignore_errors=True)
