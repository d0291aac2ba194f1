"""The PyTorch backend from the build to a served package. It builds on the GPU if there is one."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import safetensors
import tiny
import torch

from sentkit.engines import measure
from sentkit.engines.build import build_engine
from sentkit.engines.builders import pytorch
from sentkit.engines.settings import BuildSettings
from sentkit.modeling import engine_runner
from sentkit.runtime import manifest as manifest_module
from sentkit.runtime.backends import BACKENDS, pytorch_host
from sentkit.runtime.errors import CheckError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.local import LocalModel
from sentkit.triton.package import write_package
from sentkit.triton.server import run_server
from sentkit_client import Client

TEXTS = [*tiny.SAMPLE.texts[::4], "", "good " * 200]


@pytest.fixture(
    scope="module", params=[pytest.param("cpu", marks=pytest.mark.no_gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def built_engine(request, tmp_path_factory, exported_model, posts_file):
    """The device, a model with an FP16 engine, and its report. Read only."""
    model = ModelDirectory(shutil.copytree(exported_model.path, tmp_path_factory.mktemp("pytorch") / "模型"))
    return request.param, model, build_engine(model, BuildSettings("pytorch", "fp16", evaluation=posts_file))


def test_the_engine_passes_the_gate_and_is_stored_as_safetensors(built_engine):
    device, model, report = built_engine
    (engine,) = ModelDirectory(model.path).manifest.engines
    assert (report.failures, report.matmuls) == ([], 12)
    assert [speed.name for speed in report.speeds] == ["pytorch fp32", "pytorch fp16"]
    assert (engine.key, engine.device_type) == ("pytorch-fp16", device)
    assert BACKENDS["pytorch"].get_instance_kind(engine) == {"cpu": "KIND_CPU", "cuda": "KIND_GPU"}[device]
    with safetensors.safe_open(model.path / engine.file, "pt") as file:
        dtypes = [file.get_tensor(key).dtype for key in ("encoder.embeddings.LayerNorm.bias", "heads.0.dense.bias")]
    assert dtypes == [torch.float16, torch.float32]


def test_predict_loads_the_engine_and_checks_its_golden_texts(built_engine, cli, monkeypatch):
    _, model, _ = built_engine
    result = cli("predict", TEXTS[0], "--model", model.path, "--json")
    assert "pytorch fp16" in result.err
    assert result.json()[0]["label"] == LocalModel(model.path, pytorch=True).classify(TEXTS[0]).label
    monkeypatch.setattr(engine_runner, "select_kernel", lambda *_: lambda query, *_: query)
    with pytest.raises(CheckError, match=r"golden texts differ .* --runtime pytorch --precision fp16"):
        LocalModel(model.path)


@pytest.mark.triton
def test_triton_serves_the_engine_to_requests_of_one_text_and_of_many(built_engine):
    _, model, _ = built_engine
    requests = [TEXTS[start : start + 1 + start % 7] for start in range(len(TEXTS))]
    with run_server(model, tiny.ANY_PORT) as server, Client(server.url) as client, ThreadPoolExecutor(8) as pool:
        served = [result.confidence for results in pool.map(client.classify, requests) for result in results]
    expected = LocalModel(model.path, pytorch=True).classify([text for request in requests for text in request])
    assert served == pytest.approx([result.confidence for result in expected], abs=0.01)


def test_a_package_holds_all_the_code_of_its_runner(built_engine, tmp_path):
    _, model, _ = built_engine
    engine = write_package(model, tmp_path / "package")["sentiment"]
    write_package(model, tmp_path / "package", overwrite=True)
    requirements = (tmp_path / "package/requirements.txt").read_text().split()
    assert f"torch=={torch.__version__.partition('+')[0]}" in requirements
    version_directory = tmp_path / f"package/engine-{engine.release}/1"
    assert list((tmp_path / "package").glob("*/1/sentkit_runtime/modeling")) == [
        version_directory / "sentkit_runtime/modeling"
    ]
    assert not list((tmp_path / "package").rglob("weights.safetensors"))
    for path in (version_directory / "sentkit_runtime").rglob("*.py"):
        for module in re.findall(r"^ *(?:from|import) (sentkit[\w.]*)", path.read_text("utf-8"), re.MULTILINE):
            module_path = version_directory / module.replace(".", "/")
            assert module_path.with_suffix(".py").is_file() or module_path.is_dir(), (path, module)


def test_the_release_of_a_pytorch_engine_changes_with_the_network_code(monkeypatch):
    hash_code = manifest_module._hash_runtime_code.__wrapped__
    old_hashes = hash_code("pytorch"), hash_code("onnxruntime")
    sources = BACKENDS["pytorch"].read_runner_sources()
    sources["modeling/network.py"] += "\n"
    monkeypatch.setattr(type(BACKENDS["pytorch"]), "read_runner_sources", lambda _: sources)
    assert (hash_code("pytorch") == old_hashes[0], hash_code("onnxruntime") == old_hashes[1]) == (False, True)


@pytest.mark.parametrize(("fp8_throughput", "verdict"), [(104, "failed"), (106, "passed")])
def test_fp8_is_stored_only_if_it_is_faster_than_fp16(model, posts_file, monkeypatch, fp8_throughput, verdict):
    """Without a GPU's kernels, the FP8 engine computes in BF16."""
    monkeypatch.setattr(pytorch, "find_precision_error", lambda *_: None)
    monkeypatch.setattr(engine_runner, "quantize_to_fp8", lambda _: None)
    monkeypatch.setattr(
        measure, "measure_speed", lambda runner, _: (fp8_throughput if runner.dtype == "fp8" else 100, 1)
    )
    report = build_engine(model, BuildSettings("pytorch", "fp8", evaluation=posts_file))
    assert (report.verdict, "pytorch-fp8" in [engine.key for engine in model.manifest.engines]) == (
        verdict,
        report.passed,
    )
    assert report.passed or "FP8 is no faster here than pytorch fp16" in report.failures[0]


@pytest.fixture
def fake_cuda(monkeypatch):
    """Returns a function that describes a GPU and a build of PyTorch to the host checks."""

    def set_host(capability, architectures):
        monkeypatch.setattr(pytorch_host, "get_gpu_name", lambda _: capability and "Test GPU")
        monkeypatch.setattr(pytorch_host, "find_spec", lambda _: None)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: bool(architectures))
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)

    return set_host


@pytest.mark.parametrize(
    ("capability", "architectures", "precision", "expected"),
    [
        (None, "sm_80", "fp16", "built for a GPU, and there is no NVIDIA GPU"),
        ((8, 0), "", "fp16", "not built for a CUDA version"),
        ((7, 0), "sm_75 sm_80 compute_120", "fp16", "no kernels for Test GPU"),
        ((12, 0), "sm_80 sm_90a", "fp16", "no kernels for Test GPU"),
        ((12, 0), "sm_80 compute_90", "fp16", None),
        ((7, 5), "sm_70 sm_80", "fp16", None),
        ((7, 5), "sm_75", "bf16", "BF16 needs compute capability 8.0"),
        ((8, 6), "sm_80", "fp8", "FP8 needs compute capability 8.9"),
        ((10, 3), "sm_100", "fp8", "FP8 needs torchao"),
    ],
)
def test_find_host_error_names_what_a_gpu_engine_lacks(
    int8_model, fake_cuda, capability, architectures, precision, expected
):
    fake_cuda(capability, architectures)
    engine = int8_model.manifest.engines[0].model_copy(update={"precision": precision, "device_type": "cuda"})
    error = BACKENDS["pytorch"].find_host_error(engine)
    assert expected in error if expected else error is None
