"""The builder image, on a mounted directory whose owner is neither root nor uid 1000."""

import json
from pathlib import Path

from images.base_image import TENSORRT_VERSION
from images.podman import run_podman

CONSTRAINTS_PATH = Path(__file__).parents[2] / "constraints.txt"


def test_builder_prints_only_json_to_stdout_and_the_nvidia_banner_to_stderr(build_result):
    assert json.loads(build_result.stdout)["file"].endswith(".onnx")
    assert "Stand-in NVIDIA entry point" in build_result.stderr


def test_builder_writes_files_as_the_owner_of_the_mounted_directory(workspace, tiny_package):
    assert (tiny_package / "sentkit-package.json").is_file()
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in workspace.directory.rglob("*")}
    assert owners == {(workspace.uid, workspace.gid)}


def test_builder_keeps_an_explicit_user(workspace, build_result, tmp_path):
    options = [*workspace.get_run_options(), f"--volume={tmp_path}:/output", f"--user={workspace.uid}:77"]
    tmp_path.chmod(0o777)
    run_podman("run", "--rm", *options, workspace.image, "package", "tiny model", "--out", "/output/package")
    assert (tmp_path / "package").stat().st_gid == 77


def test_builder_returns_the_exit_status_of_sentkit(workspace):
    result = workspace.run_sentkit("build-engine", "missing-model", check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "missing-model" in result.stderr


def test_builder_installs_the_tensorrt_version_of_the_base_image(workspace):
    packages = run_podman("run", "--rm", *workspace.get_run_options(), "--entrypoint=pip", workspace.image, "freeze")
    assert f"tensorrt=={TENSORRT_VERSION}+stub" in packages.stdout.split()


def test_package_pins_the_constrained_versions_and_not_those_of_the_base_image(tiny_package):
    pins = {line for line in (tiny_package / "requirements.txt").read_text().lower().split() if "==" in line}
    assert any(pin.startswith("pydantic==") for pin in pins)
    assert pins <= set(CONSTRAINTS_PATH.read_text().lower().split())
