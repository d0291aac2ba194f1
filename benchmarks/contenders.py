"""The inference methods that are compared. Each runs in a separate process, to isolate its memory and threads."""

import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import psutil
from peers import runners
from peers.ensemble import run_typical_ensemble
from tritonclient.grpc import InferenceServerClient, InferInput

import sentkit
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.bulk import Classifier
from sentkit_client import Client

T = TypeVar("T")
Predictor = Callable[[list[str]], list[str]]
Method = Literal["pipeline", "fp32", "ort", "ct2", "ensemble", "local", "sdk", "raw"]

CONCURRENCY = 16
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)
METHOD_NAMES: dict[Method, str] = {
    "pipeline": "`transformers.pipeline`",
    "fp32": "ONNX Runtime FP32, 32 padded",
    "ort": "ONNX Runtime dynamic INT8",
    "ct2": "CTranslate2 INT8",
    "ensemble": f"Typical Triton ensemble, {CONCURRENCY} callers",
    "local": "sentkit in process",
    "sdk": "sentkit, SDK and Triton",
    "raw": f"sentkit, raw gRPC, {CONCURRENCY} callers",
}


def make_grpc_predictor(url: str, stack: ExitStack, concurrency: int = CONCURRENCY) -> Predictor:
    """Return a predictor that sends one text per request to `url` with NVIDIA's client, on `concurrency` threads."""
    client = stack.enter_context(InferenceServerClient(url, channel_args=[("grpc.enable_http_proxy", 0)]))
    pool = stack.enter_context(ThreadPoolExecutor(concurrency))

    def predict_text(text: str) -> str:
        tensor = InferInput("TEXT", [1, 1], "BYTES").set_data_from_numpy(np.array([[text.encode()]], object))
        return str(client.infer("sentiment", [tensor]).as_numpy("LABEL")[0, 0].decode())

    return lambda texts: list(pool.map(predict_text, texts)) if len(texts) > 1 else [predict_text(texts[0])]


def make_predictor(model: Classifier) -> Predictor:
    """Return a predictor for the first head of `model`."""
    return lambda texts: [result.label for result in model.classify(texts)]


def _load_predictor(method: Method, model: Path, converted_directory: Path, stack: ExitStack) -> Predictor:
    model_directory, int8_graph = ModelDirectory(model), converted_directory / "int8.onnx"
    match method:
        case "pipeline":
            return runners.load_pipeline(model_directory, converted_directory / "transformers")
        case "fp32":
            engine = runners.load_onnx_runtime(converted_directory / "fp32.onnx")
            return runners.BatchedPredictor(model_directory, engine, sort_by_length=False)
        case "ort":
            return runners.BatchedPredictor(model_directory, runners.load_onnx_runtime(int8_graph))
        case "ct2":
            engine = runners.load_ctranslate2(model_directory, converted_directory / "ctranslate2")
            return runners.BatchedPredictor(model_directory, engine)
        case "ensemble":
            return make_grpc_predictor(stack.enter_context(run_typical_ensemble(model, int8_graph)), stack)
        case "local":
            return make_predictor(sentkit.load_model(model))
    url = stack.enter_context(sentkit.load_model(model).run_server(port=0)).url
    return make_grpc_predictor(url, stack) if method == "raw" else make_predictor(stack.enter_context(Client(url)))


def time_call(predict: Callable[[list[str]], T], texts: list[str]) -> tuple[T, float]:
    """Return the result of `predict(texts)`, and its duration in seconds."""
    start_time = time.perf_counter()
    return predict(texts), time.perf_counter() - start_time


class _Worker:
    """The state of a worker process."""

    stack = ExitStack()
    predict: Predictor

    @classmethod
    def load_predictor(cls, method: Method, model: Path, converted_directory: Path, tuning_texts: list[str]) -> str:
        cls.predict = predict = _load_predictor(method, model, converted_directory, cls.stack)
        predict(tuning_texts[:32])
        if not isinstance(predict, runners.BatchedPredictor) or method == "fp32":
            return METHOD_NAMES[method]
        seconds = {}
        for batch_size in _BATCH_SIZES:
            predict.batch_size = batch_size
            seconds[batch_size] = time_call(predict, tuning_texts)[1]
        predict.batch_size = min(seconds, key=lambda batch_size: seconds[batch_size])
        return f"{METHOD_NAMES[method]}, {predict.batch_size} sorted"

    @classmethod
    def time_predictor(cls, batch: list[str], single_texts: list[str]) -> tuple[list[str], float, list[float], float]:
        labels, seconds = time_call(cls.predict, batch)
        latencies = [time_call(cls.predict, [text])[1] for text in single_texts]
        process_tree = [psutil.Process(), *psutil.Process().children(recursive=True)]
        return labels, seconds, latencies, sum(process.memory_full_info().pss for process in process_tree)

    @classmethod
    def close_predictor(cls) -> None:
        cls.stack.close()


@dataclass
class MethodBenchmark:
    """The worker process for one `method` and `model`, and its accumulated measurements."""

    method: Method
    model: Path
    is_sampled: bool = False
    """Whether it classifies only a sample of the posts."""
    name: str = ""
    predictions: dict[int, str] = field(default_factory=dict)
    """The predicted label, by row index."""
    seconds: float = 0.0
    latencies: list[float] = field(default_factory=list)
    resident_bytes: float = 0.0

    @property
    def throughput(self) -> float:
        return len(self.predictions) / self.seconds

    def start_worker(self, converted_directory: Path, tuning_texts: list[str], stack: ExitStack) -> None:
        """Start the process, which `stack` stops. A peer selects its fastest batch size on `tuning_texts`."""
        self._executor = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        stack.callback(self._call_worker, _Worker.close_predictor)
        self.name = self._call_worker(
            _Worker.load_predictor, self.method, self.model, converted_directory, tuning_texts
        )

    def run_round(self, batch: dict[int, str], single_texts: list[str]) -> None:
        """Measure the throughput on `batch`, which has texts by row index, and the latency on `single_texts`."""
        labels, seconds, latencies, resident_bytes = self._call_worker(
            _Worker.time_predictor, list(batch.values()), single_texts
        )
        self.predictions |= zip(batch, labels, strict=True)
        self.seconds += seconds
        self.latencies += latencies
        self.resident_bytes = max(self.resident_bytes, resident_bytes)

    def _call_worker(self, function: Callable[..., Any], *arguments: object) -> Any:
        return self._executor.submit(function, *arguments).result()
