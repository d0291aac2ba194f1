"""The temporary directory of one `serve`, which outlives each Triton that it starts, and the removal of dead ones.

A Triton's workspace is beside it, with a number appended to its name. Its shared-memory regions have that prefix too.
"""

import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

PREFIX = "sentkit-"
WORKSPACE_FILE = "workspace.json"
_OWNER_LOCK_FILE = ".owner"
_MARKER_FILE = ".sentkit-server"


@contextmanager
def create_server_directory() -> Iterator[Path]:
    """Yield a new directory, which is removed when the block or the process ends, even by SIGKILL."""
    # Triton starts its Python steps through a shell, with the paths unquoted.
    parent = Path(tempfile.gettempdir() if re.fullmatch(r"[\w/.-]+", tempfile.gettempdir(), re.ASCII) else "/tmp")
    _remove_dead_servers(parent)
    path = Path(tempfile.mkdtemp(prefix=PREFIX, dir=parent))
    # `read` returns when standard input closes, however this process ends.
    command = ["/bin/sh", "-c", 'read -r _; rm -rf -- "$0"', str(path)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as cleanup_process:
        try:
            with FileLock(path / _OWNER_LOCK_FILE):
                (path / _MARKER_FILE).touch()  # only now, so that a server that is starting never looks dead
                yield path
        finally:
            cleanup_process.kill()  # a forked child may hold its standard input open
            _remove_server(path)


def remove_workspaces(server_directory: Path) -> None:
    """Remove the workspaces and the shared-memory regions that killed supervisors of `server_directory` have left."""
    for region in Path("/dev/shm").glob(f"{server_directory.name}-*"):
        with suppress(OSError):
            region.unlink()
    for workspace in server_directory.parent.glob(f"{server_directory.name}-*"):
        shutil.rmtree(workspace, ignore_errors=True)


def _remove_server(path: Path) -> None:
    remove_workspaces(path)
    shutil.rmtree(path, ignore_errors=True)


def _remove_dead_servers(parent: Path) -> None:
    """Remove the files of this user's servers whose process has ended, which releases its lock."""
    for path in parent.glob(f"{PREFIX}*"):
        with suppress(OSError):  # the lock's Timeout is one
            if path.lstat().st_uid != os.getuid():
                continue
            if (path / _MARKER_FILE).exists():
                with FileLock(path / _OWNER_LOCK_FILE, timeout=0):
                    _remove_server(path)
            match = re.fullmatch(rf"({PREFIX}\w{{8}})-\d+", path.name)
            if match and (path / WORKSPACE_FILE).exists() and not (parent / match[1]).exists():
                remove_workspaces(parent / match[1])
