"""Install requirements into a virtual environment with uv, from the sources that pip is configured to use.

Usage: .venv/bin/python .ci/install_requirements.py ENVIRONMENT [--minimum] [ARGUMENT of `uv pip install`]...

uv is several times faster than pip, but reads neither pip's configuration files nor its environment variables.
"""

import argparse
import ast
import importlib.util
import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

ROOT = Path(__file__).parents[1]
_PIP = [sys.executable, "-m", "pip"]
# uv has an option of the same name for each. pip separates the values of a list by whitespace.
_LIST_SETTINGS = ("constraint", "extra-index-url", "find-links", "trusted-host")
_SCALAR_SETTINGS = ("cert", "index-url")
_FALSE_VALUES = ("0", "false", "no", "off")


def parse_pip_settings(listing: str) -> dict[str, str]:
    """Return the settings that `pip install` uses, by name, from the output `listing` of `pip config list`."""
    return {
        name: ast.literal_eval(value)
        for section in ("global", "install", ":env:")  # in order of increasing precedence
        for name, value in re.findall(rf"^{section}\.([\w-]+)=(.*)", listing, re.MULTILINE)
    }


def convert_to_uv_options(settings: dict[str, str]) -> list[str]:
    """Return the options of `uv pip install` that are equivalent to pip's `settings`."""
    # Like pip, choose the best version across all indexes. uv's default stops at the first that has the package.
    options = ["--index-strategy=unsafe-best-match"]
    options += [f"--{name}={settings[name]}" for name in _SCALAR_SETTINGS if name in settings]
    options += [f"--{name}={value}" for name in _LIST_SETTINGS for value in settings.get(name, "").split()]
    if settings.get("no-index", "0").lower() not in _FALSE_VALUES:
        options.append("--no-index")
    if settings.get("compile", "1").lower() not in _FALSE_VALUES:
        options.append("--compile-bytecode")
    return options


def list_minimum_pins(pyproject: str) -> list[str]:
    """Return `name==version` for each lower bound in the TOML text `pyproject`, except those of the extra `dev`."""
    project = tomllib.loads(pyproject)["project"]
    groups = project["optional-dependencies"] | {"dev": [], "": project["dependencies"]}
    # The pattern drops a pre-release suffix, so ">=2.10.0a0" is tested with 2.10.0.
    matches = (re.match(r"([\w.-]+)[^;]*?>=\s*(\d+(?:\.\d+)*)", line) for group in groups.values() for line in group)
    return sorted({f"{match[1]}=={match[2]}" for match in matches if match})


def main() -> int:
    """Create the environment if it is missing, install into it, and return uv's exit status."""
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("environment", type=Path)
    parser.add_argument("--minimum", action="store_true", help="Pin each dependency to its lower bound.")
    arguments, uv_arguments = parser.parse_known_args()

    if not importlib.util.find_spec("uv"):
        subprocess.run([*_PIP, "install", "--quiet", "--constraint", ROOT / "constraints.txt", "uv"], check=True)
    python_path = arguments.environment / "bin/python"
    if not python_path.exists():
        venv.create(arguments.environment, symlinks=True)
    if arguments.minimum:
        pins_path = arguments.environment / "minimum-constraints.txt"
        pins_path.write_text("\n".join(list_minimum_pins((ROOT / "pyproject.toml").read_text("utf-8"))), "utf-8")
        uv_arguments.append(f"--constraint={pins_path}")

    settings = parse_pip_settings(subprocess.check_output([*_PIP, "config", "list"], text=True))
    if timeout := settings.get("timeout", settings.get("default-timeout")):
        os.environ.setdefault("UV_HTTP_TIMEOUT", str(round(float(timeout))))
    command = [sys.executable, "-m", "uv", "pip", "install", "--quiet", f"--python={python_path}"]
    return subprocess.run([*command, *convert_to_uv_options(settings), *uv_arguments]).returncode


if __name__ == "__main__":
    sys.exit(main())
