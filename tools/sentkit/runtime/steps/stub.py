"""The command line of this process, which is a stub of Triton's Python backend."""

from pathlib import Path
from typing import NamedTuple

SHARED_MEMORY_DIRECTORY = Path("/dev/shm")
_UUID_LENGTH = 36


class StubArguments(NamedTuple):
    region_name: str
    """The shared-memory region through which Triton and the stub communicate."""
    triton_pid: int
    control_offset: int
    """The offset of the backend's `IPCControlShm` allocation in that region."""

    @property
    def region_prefix(self) -> str:
        """The backend's `shm-region-prefix-name`."""
        return self.region_name[:-_UUID_LENGTH]


def read_stub_arguments() -> StubArguments:
    """Return the arguments that Triton started this process with. `sys.argv` does not have them."""
    arguments = Path("/proc/self/cmdline").read_bytes().split(b"\0")
    return StubArguments(arguments[2].decode(), int(arguments[5]), int(arguments[7]))
