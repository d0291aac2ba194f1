"""Keeps Triton waiting for a step that is paused, by swap, a CPU quota or a debugger.

The Python backend clears a flag in shared memory, and expects a thread of the step to set it within 1 s. Otherwise it
frees the batch, and Triton aborts when the step resumes. That timeout has no setting. So a separate process sets the
flag for as long as the step's process exists. A step that has died still fails Triton's check.

    python heartbeat.py REGION FLAG_OFFSET
"""

import mmap
import select
import struct
import subprocess
import sys
from pathlib import Path

_INTERVAL_SECONDS = 0.1
# An allocation starts with a 16-byte header that has its reference count. `IPCControlShm` then starts with the flags
# `stub_health` and `parent_health`.
_HEADER_BYTES = 16
_CONTROL_BLOCK = struct.Struct("=I12x2B")
_REFERENCE_COUNT = 1  # only Triton owns it


def _map_region(path: str) -> mmap.mmap:
    with Path(path).open("r+b") as file:
        return mmap.mmap(file.fileno(), 0)


class Heartbeat:
    """Sets the health flag of the control block at `control_offset` in the shared-memory file `region_path`.

    Raises:
        ValueError: The block does not have the expected layout. Nothing was written.
    """

    def __init__(self, region_path: str, control_offset: int) -> None:
        self._region, self._flag_offset = _map_region(region_path), control_offset + _HEADER_BYTES
        reference_count, *flags = _CONTROL_BLOCK.unpack_from(self._region, control_offset)
        if reference_count != _REFERENCE_COUNT or max(flags) > 1:
            raise ValueError(f"the control block has reference_count={reference_count}, flags={flags}")
        command = [sys.executable, "-I", "-S", Path(__file__).name, region_path, str(self._flag_offset)]
        # In its own session, so that a signal to the step's process group does not pause it too.
        self._process = subprocess.Popen(
            command, cwd=Path(__file__).parent, stdin=subprocess.PIPE, start_new_session=True
        )

    def set_flag(self) -> None:
        """Set the flag now, so that it is set if the whole server is paused before the next interval."""
        self._region[self._flag_offset] = 1

    def stop(self) -> None:
        """Stop the process that sets the flag."""
        self._process.communicate()


def set_flag_until_eof(region_path: str, flag_offset: int) -> None:
    """Set the byte at `flag_offset` of `region_path` periodically, until the step's exit closes standard input."""
    region = _map_region(region_path)
    while not select.select([sys.stdin], [], [], _INTERVAL_SECONDS)[0]:
        region[flag_offset] = 1


if __name__ == "__main__":
    set_flag_until_eof(sys.argv[1], int(sys.argv[2]))
