import sys
from types import SimpleNamespace

import pytest

from sentkit.engines import builders
from sentkit.engines.builders import pytorch, select_builder, serving_image, tensorrt
from sentkit.engines.builders.onnxruntime import OnnxRuntimeBuilder
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.errors import InputError, ParameterError


@pytest.mark.parametrize(
    ("settings", "parameter", "message"),
    [
        (BuildSettings("onnxruntime", graph_only=True), "graph_only", 'Omit it, or use runtime="tensorrt"'),
        (BuildSettings("onnxruntime", "fp16"), "precision", "needs TensorRT on a GPU.* use fp32 or int8"),
        (
            BuildSettings("pytorch", "int8"),
            "precision",
            "needs TensorRT on a GPU or ONNX Runtime.* For PyTorch, use fp32",
        ),
        pytest.param(
            BuildSettings("pytorch", "fp8"),
            "precision",
            "FP8 needs an NVIDIA GPU. Use fp32 or bf16 or fp16.$",
            marks=pytest.mark.no_gpu,
        ),
        pytest.param(BuildSettings("tensorrt"), "runtime", "needs an NVIDIA GPU", marks=pytest.mark.no_gpu),
    ],
)
def test_select_builder_rejects_unsupported_settings(settings, parameter, message):
    with pytest.raises(ParameterError, match=message) as raised:
        select_builder(settings)
    assert (raised.value.parameter, raised.value.value) == (parameter, getattr(settings, parameter))


@pytest.mark.parametrize(
    ("has_tensorrt", "has_cuda_torch", "settings", "expected", "default_precision"),
    [
        (True, True, {}, tensorrt.TensorRTBuilder, "int8"),
        (True, True, {"precision": "bf16"}, pytorch.PyTorchBuilder, "fp16"),
        (False, True, {}, pytorch.PyTorchBuilder, "fp16"),
        (False, True, {"precision": "int8"}, OnnxRuntimeBuilder, "int8"),
        (False, False, {}, OnnxRuntimeBuilder, "int8"),
        (False, False, {"runtime": "pytorch"}, pytorch.PyTorchBuilder, "fp32"),
        (False, True, {"graph_only": True}, tensorrt.TensorRTGraphBuilder, "int8"),
    ],
)
def test_select_builder_takes_the_first_usable_one_that_has_the_precision(
    fake_gpu, monkeypatch, has_tensorrt, has_cuda_torch, settings, expected, default_precision
):
    monkeypatch.setattr(tensorrt, "find_spec", lambda _: has_tensorrt)
    monkeypatch.setattr(pytorch, "find_cuda_error", lambda: None if has_cuda_torch else "torch has no CUDA")
    monkeypatch.setattr(pytorch, "find_precision_error", lambda *_: None)
    builder = select_builder(BuildSettings(**settings))
    assert (type(builder), builder.get_default_precision()) == (expected, default_precision)


def test_select_builder_finds_a_new_backend_through_the_table(monkeypatch):
    backend = SimpleNamespace(builder_module="new_builder", precisions=("fp32",))
    monkeypatch.setitem(sys.modules, "new_builder", SimpleNamespace(ENGINE_BUILDER=OnnxRuntimeBuilder))
    monkeypatch.setattr(builders, "BACKENDS", {"new": backend} | BACKENDS)
    assert select_builder(BuildSettings(precision="fp32")).backend is backend


def test_check_serving_image_requires_the_same_tensorrt_version(tmp_path, monkeypatch):
    monkeypatch.setattr(serving_image, "SYSTEM_LIBRARY_DIRECTORIES", (tmp_path,))
    monkeypatch.setattr(serving_image, "TRITON_TENSORRT_BACKEND", tmp_path)
    assert not serving_image.check_serving_image("tensorrt 10.13.3.9")
    (tmp_path / "libnvinfer.so.10.13.3").touch()
    assert serving_image.check_serving_image("tensorrt 10.13.3.9")
    with pytest.raises(InputError, match=r"tensorrt 10\.13\.30\.1.*tensorrt==10\.13\.3\.\*"):
        serving_image.check_serving_image("tensorrt 10.13.30.1")
