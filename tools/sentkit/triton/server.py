"""Running models on a local Triton, and restarting it when it fails."""

import contextvars
import errno
import itertools
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from sentkit.io.progress import logger
from sentkit.runtime.errors import CheckError, ParameterError, SentkitError
from sentkit.runtime.manifest import Engine
from sentkit.settings import ModelPaths
from sentkit.triton import admin, installation
from sentkit.triton.access import ServerAccess
from sentkit.triton.flags import check_user_flags, list_server_flags
from sentkit.triton.golden import ProbeClient, replay_golden
from sentkit.triton.liveness import LivenessProbe
from sentkit.triton.model_set import assign_names, divide_cores
from sentkit.triton.process import TritonProcess
from sentkit.triton.releases import repair_repository
from sentkit.triton.server_directory import create_server_directory, remove_workspaces
from sentkit.triton.settings import LOOPBACK, EnsembleSettings, ServerSettings
from sentkit.triton.startup import format_reset_hint, open_stores
from sentkit.triton.workspace import ModelStores, Workspace
from sentkit_client import TLS, ClientError

RESTART_DELAYS_SECONDS = (0, 1, 2, 4, 8)
"""The delay before each attempt at one restart."""
_CHECK_INTERVAL_SECONDS = 2
_DRAIN_TIMEOUT_SECONDS = 30
_OPERATIONAL_ERRORS = (SentkitError, ClientError, OSError)


@dataclass(frozen=True)
class ServedModel:
    """The `engine` that a model was started with, and the `reason` why that release is live."""

    engine: Engine
    reason: str


class Server:
    """A Triton that is restarted, on the same ports and with the live releases, when it fails.

    Attributes:
        url: The gRPC address.
        access: The address with the credentials of the server's own calls.
        metrics_url: The Prometheus endpoint.
        http_url: The HTTP endpoint, or None.
        models: What each model was started with, by its name.
        name: The first model's name.
        engine: The engine that the first model was started with.
        triton: The current process.
        restart_count: How often Triton has been restarted.
    """

    access: ServerAccess
    triton: TritonProcess
    _workspace: Workspace

    def __init__(
        self,
        directory: Path,
        stores: dict[str, ModelStores],
        reasons: Mapping[str, str],
        settings: ServerSettings,
        ensemble: EnsembleSettings,
    ) -> None:
        self._directory, self._stores, self._settings, self._ensemble = directory, stores, settings, ensemble
        self._ports, self._workspace_numbers = find_free_ports(settings), itertools.count(1)
        host = LOOPBACK if settings.host == "0.0.0.0" else settings.host
        self.url, self.metrics_url = f"{host}:{self._ports['grpc']}", f"http://{host}:{self._ports['metrics']}/metrics"
        self.http_url = f"http://{host}:{self._ports['http']}" if "http" in self._ports else None
        self.models = {
            name: ServedModel(model.active.open_snapshot(model.active.read_history().live).manifest.engines[-1], reason)
            for (name, model), reason in zip(stores.items(), reasons.values(), strict=True)
        }
        self.name, self.restart_count = next(iter(self.models)), 0
        self.engine = self.models[self.name].engine
        self._stopping, self._failed = threading.Event(), threading.Event()
        self._is_probing = self._is_restarting = False
        self._error: BaseException = CheckError("The server has stopped.")

    def wait(self) -> NoReturn:
        """Block, and also restart Triton when it stops classifying. Raise CheckError if the restarts keep failing."""
        # Not earlier: a process that forks during a gRPC call, such as a probe, cannot use gRPC in the child.
        self._is_probing = True
        self._failed.wait()
        raise self._error

    @contextmanager
    def _run(self) -> Iterator[None]:
        self._start_triton()
        # The context holds the formatter of parameters in messages.
        watchdog = threading.Thread(target=contextvars.copy_context().run, args=[self._run_watchdog], daemon=True)
        try:
            watchdog.start()
            yield
        finally:
            try:
                self._stopping.set()
                while watchdog.is_alive():
                    if self._is_restarting:
                        self.triton.process.terminate()
                    watchdog.join(0.1)
                if self.triton.process.poll() is None:
                    self._drain_requests()
            finally:
                self.triton.stop()

    def _start_triton(self) -> None:
        """Start Triton in a new workspace with the live releases, and check their golden outputs."""
        path = Path(f"{self._directory}-{next(self._workspace_numbers)}")
        path.mkdir(0o700)
        triton_installation = _prepare_installation(self._settings, path)
        workspace = Workspace(path, self._ensemble, self._stores, triton_installation.backend_names)
        workspace.write_settings()
        workspace.repository.mkdir()
        snapshots, sources = {}, {}
        for name, stores in self._stores.items():
            live = stores.active.read_history().live
            snapshots[name] = stores.active.open_snapshot(live)
            sources[snapshots[name]] = live.model_directory
            workspace.add_release(snapshots[name], name, live.model_directory)
        workspace.remove_unused_models()
        tls_flags, tls = _prepare_tls(self._settings, self._directory)
        self.access = ServerAccess(self.url, tls)
        flags = [*list_server_flags(path, self._settings.host, self._ports), *tls_flags, *self._settings.triton_flags]
        self._workspace, self.triton = workspace, TritonProcess(triton_installation, path, workspace.repository, flags)
        try:
            with workspace.translate_error_paths(sources):
                self.triton.wait_until_listening()
                for name, snapshot in snapshots.items():
                    replay_golden(self.access, name, snapshot, snapshot.manifest.engines[-1])
        except BaseException as error:
            self._kill_triton()
            if isinstance(error, CheckError) and (hints := self._list_startup_hints()):
                raise CheckError(" ".join([str(error), *hints])) from error
            raise

    def _list_startup_hints(self) -> list[str]:
        flags = " ".join(self._settings.triton_flags)
        has_history = any(stores.active is stores.durable for stores in self._stores.values())
        return [*([f"Check the flags {flags}."] if flags else []), *([format_reset_hint()] if has_history else [])]

    def _kill_triton(self) -> None:
        if self.triton.process.poll() is None:
            self.triton.kill()

    def _run_watchdog(self) -> None:
        try:
            while error := self._wait_for_failure():
                if not self._settings.restart:
                    raise error
                logger.warning("%s Restarting it.", error)
                self._restart_triton()
        except BaseException as error:
            self._error = error
            if not self._is_probing:  # otherwise `wait` raises it
                logger.error("%s", error)
        finally:
            self._failed.set()

    def _wait_for_failure(self) -> CheckError | None:
        """Block until Triton has failed, and return the cause. Return None when the server is stopping."""
        probes, last_warning = [LivenessProbe(self.access, name) for name in self._stores], None
        while not self._stopping.wait(_CHECK_INTERVAL_SECONDS):
            for probe in probes if self._is_probing else ():
                if self.triton.process.poll() is None and (cause := probe.find_failure()):
                    self._kill_triton()
                    return CheckError(f"Triton no longer classifies, and was stopped. {cause}")
            if self.triton.process.poll() is not None:
                return self.triton.stop_with_error("stopped")
            try:
                repair_repository(self._workspace, self.access)
            except _OPERATIONAL_ERRORS as error:
                with suppress(subprocess.TimeoutExpired):  # if Triton is exiting, that is the cause
                    self.triton.process.wait(_CHECK_INTERVAL_SECONDS)
                if self.triton.process.poll() is None and str(error) != last_warning:
                    logger.warning("The release history could not be applied: %s", last_warning := str(error))
        return None

    def _restart_triton(self) -> None:
        self._is_restarting = True
        for attempt_count, delay in enumerate(RESTART_DELAYS_SECONDS, 1):
            if self._stopping.wait(delay):
                return
            try:
                remove_workspaces(self._directory)
                self._start_triton()
            except _OPERATIONAL_ERRORS as error:
                if self._stopping.is_set():
                    return
                if attempt_count == len(RESTART_DELAYS_SECONDS):
                    raise CheckError(f"{attempt_count} restarts in a row have failed. {error}") from error
                logger.warning("The restart failed, and will be retried. %s", error)
            else:
                self._is_restarting, self.restart_count = False, self.restart_count + 1
                releases = ", ".join(
                    f'"{name}" at release {self._workspace.read_release(name)}' for name in self._stores
                )
                logger.warning("Triton was restarted at %s, with %s", self.url, releases)
                return

    def _drain_requests(self) -> None:
        """Empty the steps' queues, because during shutdown Triton rejects an ensemble's request at its next step.

        Each ensemble gets a name that no client knows. A text sent to that name queues behind all earlier ones.
        """
        repository, draining_names = self._workspace.repository, []
        for index, name in enumerate(self._stores):
            with suppress(OSError):
                draining_name = f"draining{index}-{self._workspace.read_release(name)}"
                (repository / name).rename(repository / draining_name)
                draining_names.append(draining_name)
        for name in draining_names:
            with suppress(ClientError), ProbeClient(self.access, name, timeout=_DRAIN_TIMEOUT_SECONDS) as client:
                admin.wait_until(
                    lambda: self.triton.process.poll() is not None or client.ready(), _DRAIN_TIMEOUT_SECONDS
                )
                for _ in range(2):  # with several instances, the first can overtake a batch that is running
                    client.send_probe()


def find_free_ports(settings: ServerSettings) -> dict[str, int]:
    """Return a port for each service in `settings`, by Triton's name. All are bound at once, so they are distinct."""
    default_metrics_port = 8002 if settings.port == ServerSettings.port else 0
    requested_ports = {
        "grpc": ("port", settings.port),
        "http": ("http_port", settings.http_port),
        "metrics": ("metrics_port", default_metrics_port if settings.metrics_port is None else settings.metrics_port),
    }
    ports = {}
    with ExitStack() as sockets:
        for service, (parameter, port) in requested_ports.items():
            try:
                if port is not None:
                    ports[service] = sockets.enter_context(socket.create_server((settings.host, port))).getsockname()[1]
            except OSError as error:
                cause = "it is in use" if error.errno == errno.EADDRINUSE else os.strerror(error.errno or 0)
                raise ParameterError(parameter, port, f"cannot be bound on {settings.host}: {cause}.") from error
    return ports


def _prepare_installation(settings: ServerSettings, directory: Path) -> installation.Installation:
    if settings.tritonserver:
        return installation.locate_installation(settings.tritonserver)
    return installation.prepare_bundled_installation(directory)


def _prepare_tls(settings: ServerSettings, directory: Path) -> tuple[list[str], TLS | None]:
    if not settings.server_cert:
        return [], None
    from sentkit.triton.server_tls import prepare_server_tls  # needs cryptography, which a plain server does not

    return prepare_server_tls(settings, directory)


@contextmanager
def run_server(
    models: ModelPaths,
    settings: ServerSettings | None = None,
    ensemble: EnsembleSettings | None = None,
    engine_name: str | None = None,
) -> Iterator[Server]:
    """Serve `models` for as long as the block runs: of each, its live release, `engine_name` or the default engine."""
    settings, ensemble = settings or ServerSettings(), ensemble or EnsembleSettings()
    named_models = assign_names(models, ensemble, uses_http=settings.http_port is not None)
    check_user_flags(settings.triton_flags)
    if sys.platform != "linux":
        _prepare_installation(settings, Path())  # raises the error for this platform
    with create_server_directory() as directory:
        # These are checked before the minutes that building an engine can take.
        _prepare_installation(settings, directory).check_host(settings.host)
        find_free_ports(settings)
        _prepare_tls(settings, directory)
        stores, reasons = {}, {}
        for index, (name, model) in enumerate(named_models.items()):
            stores[name], reasons[name] = open_stores(model, engine_name, settings, directory / f"releases-{index}")
        server = Server(directory, stores, reasons, settings, divide_cores(ensemble, len(stores)))
        with server._run():
            yield server
