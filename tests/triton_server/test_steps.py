"""The steps of a release with a native engine, on the real Triton.

That Triton has no native backend, so `plan-<release>` keeps its config but runs the ONNX graph in the Python backend.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tiny
from scenarios import generate_load
from tiny import ANY_PORT
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.packing import build_input_tensors
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.local import LocalModel
from sentkit.triton.admin import connect_to_triton
from sentkit.triton.installation import prepare_bundled_installation
from sentkit.triton.process import TritonProcess
from sentkit.triton.repository import CONFIG, write_repository
from sentkit.triton.server import find_free_ports
from sentkit.triton.settings import LOOPBACK, EnsembleSettings
from sentkit.triton.workspace import PREFIX
from sentkit_client import Client

PLAN_MODEL = """
from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        self.session = onnxruntime.InferenceSession(Path(__file__).with_name("model.plan").read_bytes())

    def execute(self, requests):
        (request,) = requests
        try:
            (logits,) = self.session.run(None, {tensor.name(): tensor.as_numpy() for tensor in request.inputs()})
        except Exception as error:  # after an exception in `execute`, Triton cannot unload the model
            return [triton.InferenceResponse(error=triton.TritonError(str(error)))]
        return [triton.InferenceResponse([triton.Tensor("logits", logits)])]
"""


def replace_text(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


@pytest.fixture(scope="module")
def release(int8_model):
    return int8_model.manifest.engines[-1].release


@pytest.fixture(scope="module")
def url(int8_model, release):
    """A Triton whose postprocess step waits for requests to batch. Its model `gpu-engine` needs a GPU."""
    workspace = Path(tempfile.mkdtemp(prefix=PREFIX))  # the supervisor removes it
    engine, repository = int8_model.manifest.engines[-1], workspace / "models"
    native = replace(BACKENDS["tensorrt"].native, instance_kind="KIND_CPU")
    write_repository(int8_model, engine, repository, EnsembleSettings(front_instances=1), native)
    replace_text(repository / f"plan-{release}" / CONFIG, 'platform: "tensorrt_plan"', 'backend: "python"')
    (repository / f"plan-{release}/1/model.py").write_text(PLAN_MODEL)
    delay = "batching { max_queue_delay_microseconds: 50000 }"
    replace_text(repository / f"postprocess-{release}" / CONFIG, "batching {}", delay)
    gpu_engine = engine.model_copy(update={"runtime": "tensorrt", "device_type": "cuda"})
    write_repository(int8_model, gpu_engine, workspace / "gpu", EnsembleSettings())
    (workspace / f"gpu/engine-{gpu_engine.release}").rename(repository / "gpu-engine")
    port = find_free_ports(ANY_PORT)["grpc"]
    flags = [f"--grpc-address={LOOPBACK}", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
    process = TritonProcess(
        prepare_bundled_installation(workspace), workspace, workspace / "models", [*flags, "--exit-on-error=false"]
    )
    try:
        process.wait_until_listening()
        yield f"{LOOPBACK}:{port}"
    finally:
        process.stop()


@pytest.fixture
def triton(url):
    with connect_to_triton(url) as client:
        yield client


def send_batched_requests(triton, step, input_name, arrays):
    """Return the future of each request's response, after checking that Triton batched the requests."""

    def send_request(array):
        tensor = InferInput(input_name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        return triton.infer(step, [tensor], client_timeout=60)

    def fetch_execution_count():
        return triton.get_inference_statistics(step).model_stats[0].execution_count

    initial_count = fetch_execution_count()
    with ThreadPoolExecutor(len(arrays)) as pool:
        futures = [pool.submit(send_request, array) for array in arrays]
    assert fetch_execution_count() - initial_count < len(arrays)
    return futures


def test_malformed_request_to_the_native_model_changes_no_prediction(url, triton, int8_model, release):
    texts = tiny.SAMPLE.texts
    expected = dict(zip(texts, LocalModel(int8_model.path).classify(texts), strict=True))
    tensors = build_input_tensors(Tokenizer.from_directory(int8_model)(["a"]))
    tensors |= {"ids": np.full(16, 5, np.int32), "positions": np.arange(16, dtype=np.int32)}  # longer than its span
    inputs = [InferInput(name, array.shape, "INT32").set_data_from_numpy(array) for name, array in tensors.items()]
    with Client(url, retries=0) as client, generate_load(client, texts) as calls:
        results = client.classify(texts)  # more than one forward pass holds
        while len(calls.results) < 200 and not calls.errors:
            with suppress(InferenceServerException):
                triton.infer(f"plan-{release}", inputs, client_timeout=60)
    assert calls.errors == []
    for text, result in (*calls.results, *zip(texts, results, strict=True)):
        assert result.probabilities == pytest.approx(expected[text].probabilities, abs=0.01)


def test_non_finite_logit_fails_only_its_request(triton, int8_model, release):
    generator = np.random.default_rng(0)
    arrays = [generator.standard_normal((1 + index % 3, 4), np.float32) for index in range(12)]
    arrays[2][-1, 0], arrays[9][0, 3] = np.nan, np.inf
    futures = send_batched_requests(triton, f"postprocess-{release}", "logits", arrays)
    for logits, future in zip(arrays, futures, strict=True):
        if np.isfinite(logits).all():
            expected = compute_probabilities(int8_model.manifest, logits)
            np.testing.assert_allclose(future.result().as_numpy("PROBS"), expected, atol=1e-6)
        else:
            assert future.exception().status() == "StatusCode.INTERNAL"
            assert "not finite" in future.exception().message()


@pytest.mark.no_gpu
def test_triton_looks_for_all_visible_gpus_for_the_python_engine_step(triton):
    reasons = {model.name: model.reason for model in triton.get_model_repository_index().models}
    assert "has kind KIND_GPU but no GPUs are available" in reasons["gpu-engine"]
