"""`sentkit serve` as a child process, for the release benchmark and the tests."""

import re
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from sentkit.triton.admin import wait_until
from sentkit_client import Client, ClientError

COMMAND = (sys.executable, "-m", "sentkit")
TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class ServeProcess:
    """A `serve` that is ready at `url`, and has printed `reason` for its first model."""

    process: "subprocess.Popen[str]"
    url: str
    reason: str

    def list_descendants(self) -> list[psutil.Process]:
        """Return every process that `serve` has started."""
        return list(psutil.Process(self.process.pid).children(recursive=True))

    def find_process(self, pattern: str) -> psutil.Process:
        """Return the first descendant whose command line starts with a match of `pattern`."""
        return next(
            child for child in list_running(self.list_descendants()) if re.match(pattern, " ".join(child.cmdline()))
        )

    def fetch_release(self) -> str:
        """Return the release that classifies a text, as soon as one does."""
        releases: list[str] = []

        def has_result() -> bool:
            with suppress(ClientError), Client(self.url, retries=0, timeout=5) as client:
                releases.append(client.classify("ok").release)
            return bool(releases) or self.process.poll() is not None

        wait_until(has_result, TIMEOUT_SECONDS)
        if not releases:
            raise RuntimeError(f"The server does not classify. The exit status of `serve` is {self.process.poll()}.")
        return releases[0]

    def kill_all(self) -> None:
        """Kill `serve` and all its descendants, so that none of them can clean up."""
        (parent := psutil.Process(self.process.pid)).suspend()
        processes = [parent, *self.list_descendants()]
        for send_signal in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    send_signal(process)
        self.process.wait()
        wait_until(lambda: not list_running(processes), TIMEOUT_SECONDS)


@contextmanager
def start_serve(*arguments: object) -> Iterator[ServeProcess]:
    """Run `sentkit serve` with `arguments` within the block."""
    with subprocess.Popen([*COMMAND, "serve", *map(str, arguments)], stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout
            if not (ready := re.search(r"ready at (\S+)", process.stdout.readline())):
                raise RuntimeError(f"`serve` exited with status {process.wait()}.")
            yield ServeProcess(process, ready[1], process.stdout.readline())
        finally:
            process.terminate()


def list_running(processes: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Return those of `processes` that have not ended."""
    running = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            running += [process] if process.is_running() and process.status() != psutil.STATUS_ZOMBIE else []
    return running


def list_server_files(directory: Path) -> list[Path]:
    """Return what exists of the server directory `directory`, its workspaces and their shared-memory regions."""
    return [*directory.parent.glob(f"{directory.name}*"), *Path("/dev/shm").glob(f"{directory.name}*")]
