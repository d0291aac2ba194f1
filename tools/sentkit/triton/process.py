"""A `tritonserver` process: its startup, its log and its shutdown."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from sentkit.io.progress import logger
from sentkit.runtime.errors import CheckError
from sentkit.runtime.steps.errors import LOG_PREFIX
from sentkit.triton import supervisor
from sentkit.triton.installation import Installation
from sentkit.triton.repository import TEMPLATES

LOAD_TIMEOUT_SECONDS = 300

# Log lines that explain a failure, in order of priority.
_ERROR_PATTERNS = (
    r"error while loading shared libraries: .*",
    r"UNAVAILABLE: (?:Internal: |Not found: )?(.*?)[\s|]*$",
    r"failed to start \w+ service: [^\"]*",
    r"^error: .*",
)


def read_flags(path: Path) -> list[str]:
    """Return the flags in the file `path`, which has one per line. Other lines are comments."""
    return [line for line in path.read_text(encoding="utf-8").splitlines() if line.startswith("--")]


class TritonProcess:
    """Runs under a supervisor, which removes `workspace` and Triton's shared memory when Triton exits."""

    def __init__(self, triton: Installation, workspace: Path, repository: Path, flags: Sequence[str]) -> None:
        command = [
            *(sys.executable, "-I", supervisor.__file__, str(workspace), str(triton.binary)),
            f"--model-repository={repository}",
            f"--backend-directory={triton.backend_directory}",
            f"--backend-config=python,shm-region-prefix-name={workspace.name}_",
            *read_flags(TEMPLATES / "triton.flags"),
            *flags,
        ]
        self.process = subprocess.Popen(
            command,
            env=triton.build_environment(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            start_new_session=True,  # Ctrl-C is for sentkit, which then stops Triton gracefully
        )
        self._workspace = workspace
        self._listening = threading.Event()
        self._log_lines: deque[str] = deque(maxlen=500)
        self._log_reader = threading.Thread(target=self._read_log, daemon=True)
        self._log_reader.start()

    def _read_log(self) -> None:
        assert self.process.stdout
        with self.process.stdout as output:
            for line in output:
                self._log_lines.append(line.rstrip())
                if LOG_PREFIX in line:
                    logger.warning("%s", line.partition(LOG_PREFIX)[2].rstrip('"\n'))
                else:
                    logger.debug("%s", line.rstrip())
                if "Started GRPCInferenceService" in line:
                    self._listening.set()

    def wait_until_listening(self) -> None:
        """Block until the gRPC service has started. Raise CheckError if Triton exits or times out."""
        deadline = time.monotonic() + LOAD_TIMEOUT_SECONDS
        while not self._listening.wait(0.05):
            if self.process.poll() is not None:
                raise self.stop_with_error("did not start")
            if time.monotonic() > deadline:
                raise self.stop_with_error(f"did not start within {LOAD_TIMEOUT_SECONDS} s")

    def stop(self) -> None:
        """Stop Triton after its pending requests have finished."""
        assert self.process.stdin
        self.process.stdin.close()
        self.process.wait()
        supervisor.remove_workspace(self._workspace)  # in case the supervisor was killed
        self._log_reader.join(5)

    def kill(self) -> None:
        """Stop Triton at once. With a dead step, a graceful shutdown would only time out."""
        assert self.process.stdin
        with suppress(BrokenPipeError):
            os.write(self.process.stdin.fileno(), b"kill")
        self.stop()

    def stop_with_error(self, event: str) -> CheckError:
        """Stop Triton, and return an error that names `event` and its cause from the log."""
        self.stop()
        # After startup, a step that failed to load is a rejected release, and not the cause of the exit.
        patterns = _ERROR_PATTERNS[2:] if self._listening.is_set() else _ERROR_PATTERNS
        match = next(
            (match for pattern in patterns for line in self._log_lines if (match := re.search(pattern, line))), None
        )
        cause = match[match.lastindex or 0].rstrip(".") if match else f"it exited with status {self.process.returncode}"
        return CheckError(f"Triton {event}: {cause}. `sentkit serve MODEL --verbose` shows its log.")
