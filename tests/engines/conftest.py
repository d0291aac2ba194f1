import pytest
import tiny

from sentkit.engines.builders import select_builder, tensorrt
from sentkit.engines.export import export_onnx
from sentkit.engines.onnx_model import load_onnx
from sentkit.engines.quantization.scales import choose_quantization_params
from sentkit.engines.quantization.statistics import collect_statistics
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.tokenizer import Tokenizer


@pytest.fixture(scope="session")
def tokens(exported_model):
    return Tokenizer.from_directory(exported_model)(tiny.SAMPLE.texts)


@pytest.fixture(scope="session")
def float_graph(exported_model):
    """The FP32 graph of `exported_model`. Read only."""
    return load_onnx(export_onnx(exported_model))


@pytest.fixture(scope="session")
def statistics(exported_model, float_graph, tokens):
    return collect_statistics(exported_model.manifest, float_graph, tokens)


@pytest.fixture(scope="session")
def cpu_builder():
    return select_builder(BuildSettings("onnxruntime"))


@pytest.fixture(scope="session")
def graph_builder():
    return select_builder(BuildSettings("tensorrt", graph_only=True))


@pytest.fixture
def fake_gpu(monkeypatch):
    """Lets the TensorRT builder be selected. It cannot run a plan."""
    monkeypatch.setattr(tensorrt, "get_gpu_name", lambda: "Test GPU")
    monkeypatch.setattr(tensorrt, "prepare_cuda", lambda: None)


@pytest.fixture(scope="session")
def qdq_graph(float_graph, statistics, graph_builder):
    """TensorRT's INT8 variant of `float_graph`. Read only."""
    params = choose_quantization_params(float_graph, statistics, graph_builder.scheme, "minmax", None)
    return graph_builder.quantize_graph(float_graph, params)
