"""The entry point of the server image. Runs Triton behind nginx, and exits when either does.

Usage: start_server.py [@FILE]... [FLAG]...     where each line of a FILE that starts with "--" is a flag
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from configuration import LOOPBACK, build_triton_flags, parse_flags, render_nginx_config

_POLL_INTERVAL_SECONDS = 0.1


def expand_flag_files(arguments: Sequence[str]) -> Iterator[str]:
    """Yield `arguments`, with each @FILE replaced by its flags."""
    for argument in arguments:
        if argument.startswith("@"):
            lines = Path(argument[1:]).read_text(encoding="utf-8").splitlines()
            yield from (line for line in lines if line.startswith("--"))
        else:
            yield argument


def find_free_ports(services: Sequence[str]) -> dict[str, int]:
    """Return a distinct loopback port for each of `services`."""
    with ExitStack() as sockets:
        return {name: sockets.enter_context(socket.create_server((LOOPBACK, 0))).getsockname()[1] for name in services}


def is_listening(port: int) -> bool:
    with suppress(OSError), socket.create_connection((LOOPBACK, port), timeout=1):
        return True
    return False


def reap_orphans(children: Sequence[subprocess.Popen[bytes]]) -> None:
    """Reap the exited processes other than `children`. In a pod, this process is PID 1, and inherits every orphan."""
    with suppress(ChildProcessError):
        while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            if exited.si_pid in (child.pid for child in children):
                return
            os.waitpid(exited.si_pid, 0)


def supervise_processes(triton_command: list[str], nginx_command: list[str], triton_http_port: int) -> int:
    """Run both commands until SIGTERM, SIGINT or the exit of one, and return the container's exit status."""
    stop_signals: list[int] = []
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(signal_number, lambda number, _: stop_signals.append(number))
    children: list[subprocess.Popen[bytes]] = []

    def start_process(command: list[str]) -> subprocess.Popen[bytes]:
        # A separate process group does not get a terminal's Ctrl-C, so the order of shutdown holds.
        children.append(subprocess.Popen(command, start_new_session=True))
        return children[-1]

    def wait_until(condition: Callable[[], bool]) -> bool:
        while not stop_signals and all(child.poll() is None for child in children):
            if condition():
                return True
            reap_orphans(children)
            time.sleep(_POLL_INTERVAL_SECONDS)
        return False

    triton = start_process(triton_command)
    try:
        # Triton listens once its models have loaded, on HTTP after gRPC. Until then, the public ports stay closed.
        if wait_until(lambda: is_listening(triton_http_port)):
            nginx = start_process(nginx_command)
            wait_until(lambda: False)
            # nginx drains first: a Triton that is stopping rejects an ensemble's request at its next step.
            nginx.send_signal(signal.SIGQUIT)
            nginx.wait()
    finally:
        triton.terminate()
        triton.wait()
    status = next((child.returncode for child in children if child.returncode), 0 if stop_signals else 1)
    return 128 - status if status < 0 else status


def main() -> int:
    options, other_flags = parse_flags(list(expand_flag_files(sys.argv[1:])))
    ports = find_free_ports(("grpc", "http"))
    with tempfile.TemporaryDirectory(prefix="gateway-") as directory:
        config_path = Path(directory, "nginx.conf")
        config_path.write_text(render_nginx_config(options, config_path.parent, ports), encoding="utf-8")
        config_path.parent.chmod(0o711)  # under root, nginx's workers run as another user
        nginx_command = ["nginx", "-e", "stderr", "-p", directory, "-c", str(config_path)]
        # An unreadable certificate is reported at once, and not after the models have loaded.
        if status := subprocess.run([*nginx_command, "-t", "-q"]).returncode:
            return status
        triton_command = ["tritonserver", *build_triton_flags(options, ports), *other_flags]
        return supervise_processes(triton_command, nginx_command, ports["http"])


if __name__ == "__main__":
    sys.exit(main())
