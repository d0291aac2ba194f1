"""Both targets of build/Dockerfile, built by Podman on the stand-in base image."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import pytest
import tiny
from images.base_image import build_base_image, create_pip_mounts
from images.podman import RUN_OPTIONS, build_image, run_podman

ROOT = Path(__file__).parents[2]
REQUIRED_PROGRAMS = ("podman", "runc", "slirp4netns", "debootstrap", "gcc", "helm", "docker-compose")


@dataclass(frozen=True)
class Workspace:
    """A host directory that the builder image mounts as /work."""

    image: str
    directory: Path
    uid: int = 1234
    gid: int = 2345

    def get_run_options(self) -> list[str]:
        return [*RUN_OPTIONS, "--network=none", f"--volume={self.directory}:/work"]

    def run_sentkit(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run_podman("run", "--rm", *self.get_run_options(), self.image, *arguments, check=check)


@pytest.fixture(scope="session")
def build_target(tmp_path_factory) -> Callable[..., str]:
    """A function that builds a target of build/Dockerfile and returns the image's name."""
    if missing_programs := [name for name in REQUIRED_PROGRAMS if not shutil.which(name)]:
        pytest.fail(f"Not on PATH: {', '.join(missing_programs)}. Run `make test-images`, which installs them.")
    temporary_directory = tmp_path_factory.mktemp("base-image")
    pip_mounts = create_pip_mounts(temporary_directory)
    base_image = build_base_image(temporary_directory, pip_mounts)

    def build_dockerfile_target(target: str, package_directory: Path | None = None, tag: str = "latest") -> str:
        options = [f"--file={ROOT}/build/Dockerfile", f"--target={target}", f"--build-arg=TRITON_IMAGE={base_image}"]
        if package_directory:
            options.append(f"--build-context=package={package_directory}")
        return build_image(f"localhost/sentkit-test-{target}:{tag}", ROOT, *options, *pip_mounts)

    return build_dockerfile_target


@pytest.fixture(scope="session")
def workspace(tmp_path_factory, build_target) -> Workspace:
    """Contains a tiny checkpoint, and is accessible only to an owner that is neither root nor uid 1000."""
    workspace = Workspace(build_target("builder"), tmp_path_factory.mktemp("work"))
    tiny.save_checkpoint(workspace.directory / "checkpoint")
    for path in (workspace.directory, *workspace.directory.rglob("*")):
        os.chown(path, workspace.uid, workspace.gid)
    workspace.directory.chmod(0o700)
    return workspace


@pytest.fixture(scope="session")
def build_result(workspace) -> subprocess.CompletedProcess[str]:
    """The output of `build-engine --json` in the builder image."""
    workspace.run_sentkit("import", "checkpoint", "--out", "tiny model")
    options = ("--runtime", "onnxruntime", "--precision", "fp32", "--json")
    return workspace.run_sentkit("build-engine", "tiny model", *options)


@pytest.fixture(scope="session")
def tiny_package(workspace, build_result) -> Path:
    workspace.run_sentkit("package", "tiny model", "--out", "package")
    return workspace.directory / "package"


@pytest.fixture(scope="session")
def package_directory(request) -> Path:
    """The package to serve: SENTKIT_TEST_PACKAGE if it is set, otherwise the builder's output."""
    if not (path := os.environ.get("SENTKIT_TEST_PACKAGE")):
        return request.getfixturevalue("tiny_package")
    if not Path(path, "sentkit-package.json").is_file():
        pytest.fail(f"{path} has no sentkit-package.json. Set PACKAGE to the output directory of `sentkit package`.")
    return Path(path).resolve()


@pytest.fixture(scope="session")
def server_image(package_directory, build_target) -> str:
    return build_target("server", package_directory)
