"""pyproject.toml against the imports, sentkit.extras and constraints.txt, and the script that installs it."""

import ast
import runpy
import sys
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from sentkit.extras import INCLUDED_EXTRAS, MODULES_BY_EXTRA

ROOT = Path(__file__).parents[1]
PYPROJECT = (ROOT / "pyproject.toml").read_text("utf-8")
PROJECT = tomllib.loads(PYPROJECT)["project"]
BASE_REQUIREMENTS = list(map(Requirement, PROJECT["dependencies"]))
REQUIREMENTS_BY_EXTRA = {
    extra: list(map(Requirement, lines)) for extra, lines in PROJECT["optional-dependencies"].items() if extra != "dev"
}
DEV_REQUIREMENTS = list(map(Requirement, PROJECT["optional-dependencies"]["dev"]))
PRODUCT_REQUIREMENTS = [*BASE_REQUIREMENTS, *(item for group in REQUIREMENTS_BY_EXTRA.values() for item in group)]
# Only the modules whose distribution has a different name.
DISTRIBUTIONS_BY_MODULE = {
    "backports": "backports-zstd",
    "compression": "backports-zstd",  # in the standard library from Python 3.14
    "dateutil": "python-dateutil",
    "google": "protobuf",
    "grpc": "grpcio",
    "mlflow": "mlflow-skinny",
    "opentelemetry": "opentelemetry-sdk",
    "pytriton": "nvidia-pytriton",
    "sklearn": "scikit-learn",
    "yaml": "pyyaml",
}
# The last two exist only inside Triton: a release's copy of sentkit.runtime, and the Python backend's API.
UNDECLARED_MODULES = {"sentkit", "sentkit_client", "sentkit_runtime", "triton_python_backend_utils"}

installer = SimpleNamespace(**runpy.run_path(str(ROOT / ".ci/install_requirements.py")))


def get_distribution_name(module):
    return DISTRIBUTIONS_BY_MODULE.get(module, canonicalize_name(module))


def get_requirement_names(requirements):
    return {canonicalize_name(requirement.name) for requirement in requirements} - {"sentkit"}


def iter_imported_modules(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level == 0:
            yield node.module.partition(".")[0]


def find_undeclared_imports(directories, requirements, local_modules=()):
    declared_names = get_requirement_names(requirements)
    paths = [path for directory in directories for path in (ROOT / directory).rglob("*.py")]
    assert paths
    ignored_modules = {*sys.stdlib_module_names, *UNDECLARED_MODULES, *local_modules}
    return {
        module: str(path.relative_to(ROOT))
        for path in paths
        for module in iter_imported_modules(path)
        if module not in ignored_modules and get_distribution_name(module) not in declared_names
    }


def find_included_extras(extra):
    direct_extras = {name for item in REQUIREMENTS_BY_EXTRA[extra] if item.name == "sentkit" for name in item.extras}
    return direct_extras.union(*map(find_included_extras, direct_extras))


def test_product_imports_only_declared_dependencies():
    assert find_undeclared_imports(["client", "model_repository", "tools"], PRODUCT_REQUIREMENTS) == {}


def test_client_imports_only_base_dependencies():
    assert find_undeclared_imports(["client"], BASE_REQUIREMENTS) == {}


def test_tests_and_benchmarks_import_only_declared_dependencies():
    directories = ["benchmarks", "tests"]
    local_modules = [path.stem for directory in directories for path in (ROOT / directory).iterdir()]
    assert find_undeclared_imports(directories, [*PRODUCT_REQUIREMENTS, *DEV_REQUIREMENTS], local_modules) == {}


@pytest.mark.parametrize("extra", sorted({*REQUIREMENTS_BY_EXTRA, *MODULES_BY_EXTRA, *INCLUDED_EXTRAS}))
def test_extras_tables_match_pyproject(extra):
    expected_names = get_requirement_names(REQUIREMENTS_BY_EXTRA[extra]) - get_requirement_names(BASE_REQUIREMENTS)
    assert set(map(get_distribution_name, MODULES_BY_EXTRA.get(extra, ()))) == expected_names
    assert set(INCLUDED_EXTRAS.get(extra, ())) == find_included_extras(extra)


def test_constraints_pin_each_installed_dependency_within_its_range():
    lines = (ROOT / "constraints.txt").read_text("utf-8").splitlines()
    pins = dict(line.split("==") for line in lines if not line.startswith("#"))
    versions = {canonicalize_name(name): version for name, version in pins.items()}
    for requirement in [*PRODUCT_REQUIREMENTS, *DEV_REQUIREMENTS]:
        if (name := canonicalize_name(requirement.name)) not in ("sentkit", "tensorrt", "torchao"):
            assert versions[name] in requirement.specifier, name


def test_torch_requirement_accepts_a_prerelease_from_an_nvidia_container():
    (torch,) = (requirement for requirement in PRODUCT_REQUIREMENTS if requirement.name == "torch")
    assert "2.10.0a0+b558c98" in torch.specifier


def test_minimum_pins_are_the_lower_bounds_in_pyproject():
    expected_pins = {
        f"{requirement.name}=={Version(specifier.version).base_version}"
        for requirement in PRODUCT_REQUIREMENTS
        for specifier in requirement.specifier
        if specifier.operator == ">="
    }
    assert set(installer.list_minimum_pins(PYPROJECT)) == expected_pins


def test_installer_gives_uv_the_sources_of_pip_in_order_of_precedence():
    listing = [
        ":env:.compile='0'",
        ":env:.find-links='/wheels /more-wheels'",
        "download.index-url='file:///download'",
        "global.extra-index-url='\\nfile:///first\\nfile:///second'",
        "global.find-links='/overridden'",
        "global.index-url='file:///overridden'",
        "install.index-url='file:///index'",
    ]
    assert installer.convert_to_uv_options(installer.parse_pip_settings("\n".join(listing))) == [
        "--index-strategy=unsafe-best-match",
        "--index-url=file:///index",
        "--extra-index-url=file:///first",
        "--extra-index-url=file:///second",
        "--find-links=/wheels",
        "--find-links=/more-wheels",
    ]
