"""The built wheel, outside the checkout. Extras are hidden here; `make test-extras` uses real empty environments."""

import json
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from sentkit.extras import MODULES_BY_EXTRA

ROOT = Path(__file__).parents[1]
RUN_CLI = "from sentkit.cli.app import main; main()"


@pytest.fixture(scope="module")
def wheel_directory(tmp_path_factory):
    """The unpacked wheel, built from the source distribution."""
    directory = tmp_path_factory.mktemp("wheel")
    command = [sys.executable, "-m", "build", "--no-isolation", "-o", directory, ROOT]
    subprocess.run(command, check=True, capture_output=True)
    with zipfile.ZipFile(next(directory.glob("*.whl"))) as wheel:
        wheel.extractall(directory)
    return directory


def run_python(wheel_directory, code, *arguments, extra=None):
    """Run `code` on the wheel, which `python -c` finds in the working directory. Only `extra` can be imported."""
    hidden_modules = [module for name, modules in MODULES_BY_EXTRA.items() if name != extra for module in modules]
    code = f"import sys; sys.modules.update(dict.fromkeys({hidden_modules}))\n{code}"
    return subprocess.run([sys.executable, "-c", code, *arguments], cwd=wheel_directory, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "destination"),
    [
        ("model_repository", "sentkit/triton/model_repository"),
        ("tools/sentkit", "sentkit"),
        ("client/sentkit_client", "sentkit_client"),
    ],
)
def test_wheel_contains_every_source_template_and_sample(wheel_directory, source, destination):
    paths = [path.relative_to(ROOT / source) for path in (ROOT / source).rglob("*.*") if path.suffix != ".pyc"]
    assert paths
    assert [path for path in paths if not (wheel_directory / destination / path).exists()] == []


def test_base_install_has_no_optional_module_and_allows_numpy_2(wheel_directory):
    metadata = message_from_bytes(next(wheel_directory.glob("*.dist-info/METADATA")).read_bytes())
    requirements = map(Requirement, metadata.get_all("Requires-Dist"))
    specifiers = {requirement.name: requirement.specifier for requirement in requirements if not requirement.marker}
    assert not specifiers.keys() & {"scikit-learn"}.union(*MODULES_BY_EXTRA.values())
    assert "2.3" in specifiers["numpy"]


def test_base_install_predicts_over_grpc(wheel_directory, server, posts_file):
    result = run_python(wheel_directory, RUN_CLI, "predict", "--input", posts_file, "--url", server.url)
    assert (result.returncode, result.stdout.count("\n")) == (0, 200), result.stderr


def test_runtime_extra_predicts_and_explains_and_evaluate_names_the_data_extra(wheel_directory, int8_model, posts_file):
    code = """
import json, sentkit
model = sentkit.load_model(sys.argv[1])
(row,) = model.predict_frame([{"text": "great day"}])
print(json.dumps([model.classify("great day").label, row["predicted_label"], bool(model.explain_prediction("great"))]))
sys.argv.insert(1, "evaluate")
"""
    result = run_python(wheel_directory, code + RUN_CLI, int8_model.path, posts_file, extra="runtime")
    assert "pip install '.[data]'" in result.stderr
    label, frame_label, has_explanation = json.loads(result.stdout)
    assert label in int8_model.manifest.heads[0].labels
    assert (result.returncode, frame_label, has_explanation) == (2, label, True)


@pytest.mark.parametrize(
    ("command", "extra"),
    [
        ("demo", "all"),
        ("train posts.csv --out model", "train"),
        ("import name --out model", "train"),
        ("serve MODEL", "serve"),
        ("predict hello --model MODEL", "runtime"),
    ],
)
def test_command_names_its_missing_extra(wheel_directory, int8_model, command, extra):
    arguments = [int8_model.path if argument == "MODEL" else argument for argument in command.split()]
    result = run_python(wheel_directory, RUN_CLI, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert f"pip install '.[{extra}]'" in result.stderr
