"""`pytest -m gpu`: training and TensorRT. Set TRITONSERVER to a Triton that has the TensorRT backend.

The PyTorch engine's tests take the device as a parameter, and are beside their CPU variants.
"""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import tiny
import torch

from sentkit.distillation.distill import distill
from sentkit.distillation.settings import DistillSettings
from sentkit.engines.build import build_engine
from sentkit.engines.settings import BuildSettings
from sentkit.io.model_files import locate_private_file
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.model_directory import TRAIN_SAMPLE, ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.evaluate import evaluate
from sentkit.serving.local import LocalModel
from sentkit.training.recipe import Recipe
from sentkit.training.train import train
from sentkit.triton.server import run_server
from sentkit.triton.settings import ServerSettings
from sentkit_client import Client

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module", params=["fp32", "fp16", "int8"])
def gpu_engine(request, tmp_path_factory, exported_model, posts_file):
    model_directory = ModelDirectory(shutil.copytree(exported_model.path, tmp_path_factory.mktemp("gpu") / "model"))
    return model_directory, build_engine(
        model_directory, BuildSettings("tensorrt", request.param, evaluation=posts_file)
    )


def test_training_on_cuda_learns(exported_model):
    assert torch.cuda.is_available()
    assert (
        evaluate(LocalModel(exported_model.path), locate_private_file(exported_model.path, TRAIN_SAMPLE))[
            "label"
        ].macro_f1
        > 0.9
    )


@pytest.mark.parametrize("head", get_args(HeadKind))
def test_every_head_trains_on_cuda_is_saved_and_matches_the_cpu(tmp_path, base, posts_file, head):
    model = train([posts_file], tmp_path / "model", Recipe(base=base, head=head, epochs=3, learning_rate=3e-3))
    tokens = Tokenizer.from_directory(model)(tiny.SAMPLE.texts)
    cpu_logits = TorchRunner(model.manifest, load_network(model), device="cpu").compute_logits(tokens)
    # TF32 would differ by 1e-4 and more.
    np.testing.assert_allclose(
        TorchRunner(model.manifest, load_network(model)).compute_logits(tokens), cpu_logits, atol=2e-5
    )


def test_a_student_is_distilled_on_cuda(tmp_path, exported_model, posts_file):
    settings = DistillSettings(hidden_size=16, bigrams=True, generated_per_post=2, epochs=8, learning_rate=3e-3)
    report = distill(exported_model, [posts_file], tmp_path / "student", settings)
    assert report.history.losses[-1] < 0.7 * report.history.losses[0]
    assert "compute capability" in report.speeds[0].device


@pytest.mark.tensorrt
def test_the_plan_executes_and_passes_the_gate(gpu_engine):
    _, report = gpu_engine
    assert (report.runtime, report.basis, report.failures) == ("tensorrt", "measured", [])
    assert (report.int8_matmuls > 0) == (report.precision == "int8")


@pytest.mark.tensorrt
def test_the_largest_shape_runs(gpu_engine):
    model_directory, _ = gpu_engine
    results = LocalModel(model_directory.path).classify(["good " * 200] * model_directory.manifest.max_batch_size)
    assert len({result.label for result in results}) == 1


@pytest.mark.tensorrt
def test_the_gate_rejects_a_plan_over_budget(model):
    report = build_engine(model, BuildSettings("tensorrt", max_drop=-50, search=False))
    assert not report.passed
    assert [engine.runtime for engine in ModelDirectory(model.path).manifest.engines] == ["onnxruntime"]


@pytest.mark.tensorrt
@pytest.mark.parametrize("native", [pytest.param(False, marks=pytest.mark.triton), True])
def test_triton_serves_the_plan_to_requests_of_one_text_and_of_many(gpu_engine, native):
    model_directory, _ = gpu_engine
    if native and "TRITONSERVER" not in os.environ:
        pytest.skip("TRITONSERVER is not set")
    requests = [tiny.SAMPLE.texts[start : start + 1 + start % 13] for start in range(100)]
    tritonserver = Path(os.environ["TRITONSERVER"]) if native else None
    with (
        run_server(model_directory, ServerSettings(port=0, tritonserver=tritonserver)) as server,
        Client(server.url) as client,
        ThreadPoolExecutor(16) as pool,
    ):
        served = [result for results in pool.map(client.classify, requests) for result in results]
    local = LocalModel(model_directory.path).classify([text for request in requests for text in request])
    assert [result.confidence for result in served] == pytest.approx([result.confidence for result in local], abs=0.05)
