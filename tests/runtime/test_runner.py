import threading
import time
import weakref

import numpy as np
import psutil
import pytest
import tiny

from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.backends.onnx_runner import OnnxRunner, ParallelOnnxRunner
from sentkit.runtime.backends.tensorrt_runner import TensorRTRunner
from sentkit.runtime.errors import ParameterError, SentkitError
from sentkit.runtime.packing import build_input_tensors
from sentkit.runtime.tokenizer import Tokenizer


@pytest.fixture(scope="module")
def graph_path(exported_model):
    return exported_model.require_file(exported_model.manifest.graphs["fp32"].file)


@pytest.fixture(scope="module")
def tokens(exported_model):
    return Tokenizer.from_directory(exported_model)(tiny.SAMPLE.texts)


def get_native_thread_ids():
    return {thread.id for thread in psutil.Process().threads()}


def test_parallel_runner_returns_the_logits_of_the_sequential_runner(exported_model, graph_path, tokens):
    sequential = OnnxRunner(exported_model.manifest, graph_path)
    parallel = ParallelOnnxRunner(exported_model.manifest, graph_path, threads=2)
    assert len(parallel.plan_batches(tokens)) > len(sequential.plan_batches(tokens))
    for batch in (tokens, tokens[:3]):
        np.testing.assert_allclose(parallel.compute_logits(batch), sequential.compute_logits(batch), atol=1e-4)


def test_runner_stops_its_threads_when_its_block_raises(exported_model, graph_path, tokens):
    initial_ids, initial_threads = get_native_thread_ids(), set(threading.enumerate())
    with pytest.raises(KeyError), ParallelOnnxRunner(exported_model.manifest, graph_path, threads=3) as runner:
        session_ids = get_native_thread_ids() - initial_ids
        runner.compute_logits(tokens)
        pool_threads = set(threading.enumerate()) - initial_threads
        raise KeyError
    assert pool_threads
    assert not any(thread.is_alive() for thread in pool_threads)
    # A session with 3 threads starts 2, and the kernel may list a thread briefly after it is joined.
    deadline = time.monotonic() + 10
    while len(session_ids - get_native_thread_ids()) < 2:
        assert time.monotonic() < deadline, "ONNX Runtime's threads are still running"
        time.sleep(0.01)


@pytest.mark.parametrize("runner_class", [OnnxRunner, ParallelOnnxRunner])
def test_closed_runner_raises_a_clear_error(exported_model, graph_path, tokens, runner_class):
    with runner_class(exported_model.manifest, graph_path, threads=2) as runner:
        assert runner.compute_logits(tokens[:1]).shape == (1, 4)
    runner.close()
    with pytest.raises(SentkitError, match=f"{runner_class.__name__} is closed"):
        runner.compute_logits(tokens)
    with pytest.raises(SentkitError, match="is closed"):
        runner.run_batch(build_input_tensors(tokens[:1]))


@pytest.mark.parametrize(
    ("runner_class", "device", "supported"),
    [(OnnxRunner, "cuda", "cpu"), (ParallelOnnxRunner, "cuda", "cpu"), (TensorRTRunner, "cpu", "cuda")],
)
def test_runner_rejects_an_unsupported_device_before_it_loads_the_engine(
    exported_model, runner_class, device, supported
):
    with pytest.raises(ParameterError, match=f'device="{device}" is not supported. Use {supported}.') as raised:
        runner_class(exported_model.manifest, b"not an engine", device=device)
    assert (raised.value.parameter, raised.value.value) == ("device", device)


def test_torch_runner_rejects_an_unsupported_device(exported_model):
    with pytest.raises(ParameterError, match=r'device="mps" is not supported\. Use cpu or cuda'):
        TorchRunner(exported_model.manifest, load_network(exported_model), device="mps")


def test_closing_a_parallel_runner_frees_both_sessions(exported_model):
    graph_path = exported_model.require_file(exported_model.manifest.graphs["fp32"].file)
    with ParallelOnnxRunner(exported_model.manifest, graph_path, threads=2) as runner:
        sessions = [weakref.ref(runner.session), weakref.ref(runner._single_thread_session)]
    assert [session() for session in sessions] == [None, None]
