"""Podman commands, with options that also work inside a sandbox."""

import json
import subprocess
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

COMMAND_TIMEOUT_SECONDS = 1800
# Podman's default limits exceed the hard limits of some sandboxes.
RUN_OPTIONS = ("--pull=never", "--ulimit=nofile=1024:1024", "--ulimit=nproc=1024:1024")


def run_podman(*arguments: str | Path, check: bool = True) -> subprocess.CompletedProcess[str]:
    """Run Podman and capture its output. With `check`, a non-zero exit status raises an error with that output."""
    command = ["podman", "--runtime=runc", *map(str, arguments)]
    result = subprocess.run(
        command, capture_output=True, encoding="utf-8", errors="replace", timeout=COMMAND_TIMEOUT_SECONDS
    )
    if check and result.returncode:
        output = (result.stdout + result.stderr)[-6000:]
        raise RuntimeError(f"`{' '.join(command)}` exited with status {result.returncode}:\n{output}")
    return result


def has_image(image: str) -> bool:
    return run_podman("image", "exists", image, check=False).returncode == 0


def build_image(image: str, context: Path, *options: str) -> str:
    """Build and tag `image`. The format is `docker` because the OCI format has no HEALTHCHECK."""
    sandbox_options = ("--isolation=chroot", "--network=host", "--pull-never")
    run_podman(
        "build", "--format=docker", "--layers", "--force-rm", *sandbox_options, "--tag", image, *options, context
    )
    return image


@dataclass(frozen=True)
class Container:
    name: str

    def run_command(self, *command: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run_podman("exec", self.name, *command, check=check)

    def get_state(self) -> dict[str, Any]:
        return json.loads(run_podman("inspect", self.name).stdout)[0]["State"]

    def get_address(self, port: int) -> str:
        """Return the host's `address:port` for the container's published `port`."""
        return run_podman("port", self.name, str(port)).stdout.strip()

    def get_logs(self) -> str:
        result = run_podman("logs", self.name)
        return result.stdout + result.stderr


@contextmanager
def start_container(image: str, options: Sequence[str], arguments: Sequence[str] = ()) -> Iterator[Container]:
    container = Container(f"sentkit-test-{uuid.uuid4().hex[:8]}")
    try:
        run_podman("run", "--detach", f"--name={container.name}", *RUN_OPTIONS, *options, image, *arguments)
        yield container
    finally:
        run_podman("rm", "--force", "--time=0", "--ignore", container.name)
