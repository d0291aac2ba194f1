"""A seeded sequence of releases, rollbacks, restarts, kills and pauses on the real Triton, checked after each step.

    python benchmarks/releases.py MODEL MODEL [MODEL...] [--steps N] [--seed N]

Each MODEL needs an engine. The first is served. The run exits 1 if the served release is not the expected one.
"""

import argparse
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from serve_process import COMMAND, TIMEOUT_SECONDS, start_serve

import sentkit
from sentkit.io.model_files import DATA_HOME_VARIABLE
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton.admin import wait_until
from sentkit.triton.golden import prepare_engine
from sentkit.triton.history import MAX_PREVIOUS_RELEASES
from sentkit.triton.server import find_free_ports
from sentkit.triton.settings import ServerSettings

_TRITON, _ENGINE_STEP = r"\S*tritonserver ", r"\S*triton_python_backend_stub \S*/engine-"
_FAULTS = (
    *("none", "none", "none", "Ctrl-C", "command killed", "command killed"),
    *("Triton killed", "step killed", "all killed", "restart", "Triton paused", "step paused"),
)
_PAUSE_SECONDS = 10


class Scenario:
    """One `serve` command on a fixed port, and the stack of releases that it must have."""

    def __init__(self, models: Sequence[Path], seed: int, stack: ExitStack) -> None:
        self._releases = {model: prepare_engine(ModelDirectory(model)).release for model in models}
        self._random, self._stack = random.Random(seed), stack
        self._arguments = (models[0], "--port", find_free_ports(ServerSettings(port=0))["grpc"])
        self._server = stack.enter_context(start_serve(*self._arguments))
        self._expected = [self._releases[models[0]]]
        self._command_seconds = 5.0
        self.seconds: dict[str, list[float]] = defaultdict(list)
        self.outcomes: Counter[str] = Counter()

    def run_step(self) -> str:
        """Run a random command with a random fault, check the result, and return a description."""
        before = self._expected
        if len(before) > 1 and self._random.random() < 0.45:
            arguments, after = ["rollback"], before[:-1]
        else:
            model = self._random.choice([model for model in self._releases if self._releases[model] != before[-1]])
            arguments = ["release", str(model), "--allow-new-labels"]
            after = [*before[-MAX_PREVIOUS_RELEASES:], self._releases[model]]
        fault, fraction, start_time = self._random.choice(_FAULTS), self._random.uniform(0.1, 1.1), time.monotonic()
        command_line = [*COMMAND, *arguments, "--url", self._server.url]
        with subprocess.Popen(command_line, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as command:
            if fault != "none":
                with suppress(subprocess.TimeoutExpired):
                    command.wait(fraction * self._command_seconds)
                self._inject_fault(fault, command)
            _, stderr = command.communicate()
        if fault == "none":
            self._command_seconds = time.monotonic() - start_time
            self.seconds[arguments[0]].append(self._command_seconds)
        assert "Traceback" not in stderr or fault == "Ctrl-C", stderr  # Ctrl-C can precede the command's handler
        assert command.returncode == 0 or fault != "none", stderr
        self._expected = self._read_stack()
        assert self._expected in ([after] if command.returncode == 0 else [before, after]), (before, self._expected)
        assert wait_until(lambda: self._server.fetch_release() == self._expected[-1], TIMEOUT_SECONDS)
        outcome = "applied" if self._expected == after else "not applied"
        self.outcomes[f"{fault}: {outcome}"] += 1
        return f"{arguments[0]}, {fault}: exit status {command.returncode}, {outcome}"

    def _inject_fault(self, fault: str, command: "subprocess.Popen[str]") -> None:
        start_time = time.monotonic()
        if fault in ("Ctrl-C", "command killed"):
            command.send_signal(signal.SIGINT if fault == "Ctrl-C" else signal.SIGKILL)
            return
        if fault in ("all killed", "restart"):
            if fault == "all killed":
                self._server.kill_all()
            self._stack.close()
            self._server = self._stack.enter_context(start_serve(*self._arguments))
        else:
            process = self._server.find_process(_TRITON if fault.startswith("Triton") else _ENGINE_STEP)
            if fault.endswith("killed"):
                process.kill()
            else:
                process.suspend()
                time.sleep(_PAUSE_SECONDS)
                if process.is_running():
                    process.resume()
                start_time = time.monotonic()
        self._server.fetch_release()
        self.seconds[f"until a prediction after: {fault}"].append(time.monotonic() - start_time)

    def _read_stack(self) -> list[str]:
        """Return the releases that rollbacks can reach, and then the live one."""
        self._server.fetch_release()
        entries = sentkit.list_releases(self._server.url)["sentiment"]
        return [entry.release for entry in reversed(entries) if entry.state in ("previous", "live")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path, nargs="+", metavar="MODEL")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    if len(arguments.models) < 2:
        parser.error("Give at least two models.")
    with tempfile.TemporaryDirectory() as data_home, ExitStack() as stack:
        os.environ[DATA_HOME_VARIABLE] = data_home
        scenario = Scenario(arguments.models, arguments.seed, stack)
        for step_number in range(1, arguments.steps + 1):
            print(f"{step_number}. {scenario.run_step()}", flush=True)
    print(f"The served release was the expected one after each of {arguments.steps} steps.")
    for outcome, count in sorted(scenario.outcomes.items()):
        print(f"  {outcome}: {count}")
    for name, seconds in sorted(scenario.seconds.items()):
        print(f"  {name}: median {statistics.median(seconds):.1f} s, maximum {max(seconds):.1f} s of {len(seconds)}")


if __name__ == "__main__":
    main()
