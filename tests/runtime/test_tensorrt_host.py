"""The checks before a first run on a GPU, against a compiled stub of NVIDIA's driver library."""

import os
import subprocess
import sys

import pytest

from sentkit.runtime.backends import tensorrt_host
from sentkit.runtime.errors import InputError

DRIVER_SOURCE = """
#include <string.h>
int cuInit(int flags) { return 0; }
int cuDeviceGet(int *device, int index) { *device = 0; return 0; }
int cuDeviceGetName(char *name, int size, int device) { strcpy(name, "Test GPU"); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 8; return 0; }
int cuDriverGetVersion(int *version) { *version = VERSION; return 0; }
"""


@pytest.fixture
def run_with_driver(tmp_path, tool):
    """Runs Python with a stub driver for `cuda_version`, and with the metadata of TensorRT's CUDA 13 wheel."""
    (tmp_path / "tensorrt_cu13_libs-11.0.dist-info").mkdir()
    (tmp_path / "tensorrt_cu13_libs-11.0.dist-info/METADATA").write_text("Name: tensorrt_cu13_libs\nVersion: 11.0\n")

    def run_python(cuda_version, *arguments):
        compile_command = [tool("gcc"), "-shared", "-fPIC", f"-DVERSION={cuda_version}", "-xc", "-"]
        subprocess.run([*compile_command, "-o", tmp_path / "libcuda.so.1"], input=DRIVER_SOURCE, text=True, check=True)
        environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    return run_python


def test_doctor_and_build_engine_report_a_driver_that_is_too_old(run_with_driver, model):
    message = "supports CUDA 12.2, and the installed TensorRT needs CUDA 13, which is driver 580 or later"
    assert message in run_with_driver(12020, "-m", "sentkit", "doctor", "--json").stdout
    result = run_with_driver(12020, "-m", "sentkit", "build-engine", model.path, "--runtime=tensorrt")
    assert (result.returncode, message in result.stderr) == (2, True)


def test_polygraphy_loads_libcudart_from_the_cuda_13_wheel(run_with_driver):
    script = (
        "from polygraphy import cuda; from sentkit.runtime.backends.tensorrt_host import prepare_cuda; "
        "prepare_cuda(); print(cuda.wrapper().handle._name)"
    )
    assert run_with_driver(13000, "-c", script).stdout.endswith("nvidia/cu13/lib/libcudart.so.13\n")


def test_find_cuda_runtime_names_the_missing_package(monkeypatch):
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.setattr(tensorrt_host, "SYSTEM_LIBRARY_DIRECTORIES", ())
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    with pytest.raises(InputError, match="pip install nvidia-cuda-runtime-cu12"):
        tensorrt_host.find_cuda_runtime(12)
