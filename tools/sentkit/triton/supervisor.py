"""Run Triton until standard input closes, then remove its workspace and shared memory.

    python supervisor.py WORKSPACE COMMAND...

Standard input closes however the parent ends, SIGKILL included, which no handler in the parent could see.
Triton then drains its requests; any input kills it at once, as does the death of this process.
Triton's shared-memory regions are expected to start with the workspace's name.
"""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

_DRAIN_TIMEOUT_SECONDS = 40
_PR_SET_PDEATHSIG = 1


def _kill_on_parent_exit() -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def remove_workspace(workspace: Path) -> None:
    """Remove `workspace`, and the shared-memory regions of the Triton that used it."""
    for region in Path("/dev/shm").glob(f"{workspace.name}*"):
        region.unlink(missing_ok=True)
    shutil.rmtree(workspace, ignore_errors=True)


def _stop_on_stdin(triton: "subprocess.Popen[bytes]") -> None:
    if not os.read(sys.stdin.fileno(), 1):
        triton.terminate()
        with suppress(subprocess.TimeoutExpired):
            triton.wait(_DRAIN_TIMEOUT_SECONDS)
    triton.kill()


def supervise_process(workspace: Path, command: list[str]) -> int:
    """Run `command`, then remove `workspace` and its shared-memory regions. Return the command's exit status."""
    try:
        triton = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, start_new_session=True, preexec_fn=_kill_on_parent_exit
        )
        for signal_number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(signal_number, lambda *_: triton.terminate())
        threading.Thread(target=_stop_on_stdin, args=[triton], daemon=True).start()
        status = triton.wait()
        with suppress(ProcessLookupError):
            os.killpg(triton.pid, signal.SIGKILL)  # Python steps outlive a Triton that crashed
        return status
    finally:
        remove_workspace(workspace)


if __name__ == "__main__":
    status = supervise_process(Path(sys.argv[1]), sys.argv[2:])
    sys.exit(status if status >= 0 else 128 - status)
