import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_sizes_by_requirement = {}


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("installed size, without bytecode")
    for requirement, size in _sizes_by_requirement.items():
        terminalreporter.write_line(f"{size / 1e6:6.0f} MB  {requirement}")


@pytest.fixture(scope="session")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--no-isolation", "--wheel", "-o", directory, ROOT], check=True)
    return next(directory.glob("*.whl"))


@pytest.fixture
def install_extra(wheel_path, tmp_path, monkeypatch):
    """A function that installs the wheel with one extra into an empty environment, and returns its `bin` directory."""
    environment = tmp_path / "environment"
    monkeypatch.delenv("PYTHONPATH", raising=False)
    monkeypatch.setenv("PIP_COMPILE", "0")
    monkeypatch.chdir(tmp_path)
    # A user gets the newest releases, so only torch is pinned: that selects a CPU build where one is available.
    constraints_path = tmp_path / "constraints.txt"
    constraints_path.write_text(re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.MULTILINE)[0])

    def install_wheel(extra=None):
        suffix = f"[{extra}]" if extra else ""
        command = [sys.executable, ROOT / ".ci/install_requirements.py", environment, f"{wheel_path}{suffix}"]
        subprocess.run([*command, f"--constraint={constraints_path}"], check=True)
        sizes = (path.lstat().st_size for path in (environment / "lib").rglob("*") if path.is_file())
        _sizes_by_requirement[f"sentkit{suffix}"] = sum(sizes)
        return environment / "bin"

    yield install_wheel
    shutil.rmtree(environment, ignore_errors=True)
