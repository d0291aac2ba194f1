"""Build the stand-in for NVIDIA's Triton image from the host's apt and pip sources, with no container registry."""

import ast
import hashlib
import importlib.metadata
import os
import platform
import shutil
import ssl
import subprocess
import sys
import zipfile
from pathlib import Path

from images.podman import build_image, has_image, run_podman

TENSORRT_VERSION = "11.1.0.106"
SOURCE_DIRECTORY = Path(__file__).with_name("base")
DEBIAN_PACKAGES = "ca-certificates,libpython3-dev,python3,python3-pip"
PIP_SOURCE_KEYS = ("index-url", "extra-index-url", "find-links", "trusted-host", "proxy", "cert")


def get_output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def get_pip_sources() -> dict[str, list[str]]:
    """Return the values of `PIP_SOURCE_KEYS` in the host's pip configuration, with pip's precedence."""
    lines = get_output(sys.executable, "-m", "pip", "config", "list").splitlines()
    settings = dict(line.split("=", 1) for line in lines)
    return {
        key: ast.literal_eval(settings[f"{section}.{key}"]).split()
        for section in ("global", "install", ":env:")
        for key in PIP_SOURCE_KEYS
        if f"{section}.{key}" in settings
    }


def create_pip_mounts(temporary_directory: Path) -> list[str]:
    """Return build options that mount the host's pip sources, so that no image layer stores them."""
    sources = get_pip_sources()
    if "cert" not in sources and (ca_file := ssl.get_default_verify_paths().cafile):
        sources["cert"] = [ca_file]
    local_paths = {value.removeprefix("file://") for values in sources.values() for value in values}
    # A local index links to files outside its own directory, so only plain wheel directories are mounted.
    mounts = [f"--volume={path}:{path}:ro" for path in sorted(local_paths) if is_mountable(path)]
    sources.setdefault("find-links", []).append("/opt/stand-in-wheels")
    config_path = temporary_directory / "pip.conf"
    config_path.write_text("[global]\n" + "".join(f"{key} = {' '.join(values)}\n" for key, values in sources.items()))
    return [*mounts, f"--volume={config_path}:/etc/pip.conf:ro"]


def is_mountable(path: str) -> bool:
    return path.startswith("/") and (Path(path).is_file() or any(Path(path).glob("*.whl")))


def build_debian_image(temporary_directory: Path) -> str:
    """Bootstrap the host's Debian release from the host's mirror, unless the image exists."""
    release = platform.freedesktop_os_release().get("VERSION_CODENAME", "")
    image = f"localhost/sentkit-test-debian:{release}-{hashlib.sha256(DEBIAN_PACKAGES.encode()).hexdigest()[:12]}"
    if has_image(image):
        return image
    filters = (f"Codename: {release}", "Origin: Debian")
    mirrors = get_output("apt-get", "indextargets", "--format", "$(REPO_URI)", *filters).split()
    if not mirrors:
        raise RuntimeError(f'apt has no Debian mirror for release "{release}". Run `apt-get update` on a Debian host.')
    if os.geteuid() != 0:
        raise RuntimeError("debootstrap requires root. Run `make test-images` as root.")
    root_directory, archive_path = temporary_directory / "root", temporary_directory / "root.tar"
    get_output("debootstrap", "--variant=minbase", f"--include={DEBIAN_PACKAGES}", release, root_directory, mirrors[0])
    get_output("tar", "--create", "--exclude=*.deb", "--file", archive_path, "--directory", root_directory, ".")
    run_podman("import", archive_path, image)
    shutil.rmtree(root_directory)
    archive_path.unlink()
    return image


def write_tensorrt_stubs(context: Path) -> None:
    """Write a libnvinfer that only reports `TENSORRT_VERSION`, and an empty `tensorrt` wheel of that version."""
    parts = dict(zip(("Major", "Minor", "Patch", "Build"), TENSORRT_VERSION.split("."), strict=True))
    source_path = context / "nvinfer.c"
    source_path.write_text(
        "".join(f"int getInferLib{part}Version(void) {{ return {parts[part]}; }}\n" for part in parts)
    )
    soname_option = f"-Wl,-soname,libnvinfer.so.{parts['Major']}"
    get_output("gcc", "-shared", "-nostdlib", "-fPIC", soname_option, "-o", context / "libnvinfer.so", source_path)

    # The local version label ranks this wheel above the index's release of the same version.
    version = f"{TENSORRT_VERSION}+stub"
    metadata_files = {
        "METADATA": f"Metadata-Version: 2.1\nName: tensorrt\nVersion: {version}\n",
        "WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "RECORD": "",
    }
    (context / "wheels").mkdir()
    with zipfile.ZipFile(context / f"wheels/tensorrt-{version}-py3-none-any.whl", "w") as wheel:
        for name, content in metadata_files.items():
            wheel.writestr(f"tensorrt-{version}.dist-info/{name}", content)


def build_base_image(temporary_directory: Path, pip_mounts: list[str]) -> str:
    """Build the stand-in image, unless one exists for the same inputs. Its tag is their hash."""
    debian_image = build_debian_image(temporary_directory)
    pytriton = importlib.metadata.distribution("nvidia-pytriton")
    digest = hashlib.sha256(f"{debian_image} {pytriton.version}".encode())
    for path in (Path(__file__), *sorted(SOURCE_DIRECTORY.iterdir())):
        digest.update(path.read_bytes())
    image = f"localhost/sentkit-test-base:{digest.hexdigest()[:12]}"
    if has_image(image):
        return image
    context = shutil.copytree(SOURCE_DIRECTORY, temporary_directory / "context")
    shutil.copytree(str(pytriton.locate_file("pytriton/tritonserver")), context / "tritonserver")
    shutil.copytree(str(pytriton.locate_file("nvidia_pytriton.libs")), context / "tritonserver/lib")
    write_tensorrt_stubs(context)
    return build_image(image, context, f"--build-arg=DEBIAN_IMAGE={debian_image}", *pip_mounts)
