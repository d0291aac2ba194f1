"""`pytest -m gpu`: an engine instance on each GPU. Set TRITONSERVER to a Triton that has the TensorRT backend."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import tiny
import torch
from scenarios import list_server_processes

from sentkit.engines.build import build_engine
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.local import LocalModel
from sentkit.triton.admin import connect_to_triton
from sentkit.triton.server import run_server
from sentkit.triton.settings import ServerSettings
from sentkit_client import Client

pytestmark = pytest.mark.gpu

CUDA_BACKENDS = [backend for backend in BACKENDS.values() if backend.device == "cuda"]


def list_gpu_uuids(pid):
    """Return the GPUs on which process `pid` has a context. In a container, nvidia-smi may list no processes."""
    command = ["nvidia-smi", "--query-compute-apps=pid,gpu_uuid", "--format=csv,noheader"]
    rows = [line.split(", ") for line in subprocess.check_output(command, text=True).splitlines()]
    return [row[1] for row in rows if row[0] == str(pid)]


@pytest.mark.parametrize(
    ("runtime", "is_native"),
    [(backend.name, False) for backend in CUDA_BACKENDS]
    + [(backend.name, True) for backend in CUDA_BACKENDS if backend.native],
)
def test_each_visible_gpu_has_one_engine_instance(exported_model, posts_file, tmp_path, runtime, is_native):
    for package in BACKENDS[runtime].requirements:
        pytest.importorskip(package)
    if is_native and "TRITONSERVER" not in os.environ:
        pytest.skip("TRITONSERVER is not set")
    model = ModelDirectory(shutil.copytree(exported_model.path, tmp_path / "model"))
    build_engine(model, BuildSettings(runtime, "fp16", evaluation=posts_file)).raise_if_refused()
    gpu_count = torch.cuda.device_count()
    texts = tiny.SAMPLE.texts * 10 * gpu_count
    settings = ServerSettings(port=0, tritonserver=Path(os.environ["TRITONSERVER"]) if is_native else None)
    with run_server(model, settings) as server, Client(server.url, in_flight=8 * gpu_count) as client:
        served = client.classify(texts)
        with connect_to_triton(server.url) as triton:
            (group,) = triton.get_model_config(
                f"{'plan' if is_native else 'engine'}-{server.engine.release}"
            ).config.instance_group
        pids = [step.pid for step in list_server_processes(server) if "/engine-" in " ".join(step.cmdline())]
        gpu_uuids = [uuid for pid in pids for uuid in list_gpu_uuids(pid)]
    assert (group.count, list(group.gpus)) == (1, list(range(gpu_count)))
    assert len(pids) == (2 if is_native else 1) * gpu_count
    assert len(set(gpu_uuids)) in (0, gpu_count)
    local = LocalModel(model.path).classify(texts)
    assert [result.confidence for result in served] == pytest.approx([result.confidence for result in local], abs=0.05)
