"""The in-process peers. All use the model's cleaner and tokenizer, and their library's default settings."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors import safe_open

from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.model_directory import WEIGHTS, ModelDirectory
from sentkit.runtime.packing import FloatArray, PackedBatch
from sentkit.runtime.tokenizer import Tokenizer

Engine = Callable[[PackedBatch], FloatArray]


def load_onnx_runtime(graph: Path, min_length: int = 0) -> Engine:
    """Return an engine for `graph`, which pads each batch to at least `min_length` tokens."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = get_cpu_count()
    session = onnxruntime.InferenceSession(graph, options)

    def compute_logits(tokens: PackedBatch) -> FloatArray:
        mask = np.arange(max(min_length, tokens.lengths.max())) < tokens.lengths[:, None]
        ids = np.zeros(mask.shape, np.int64)
        ids[mask] = tokens.flatten_ids()
        logits: FloatArray = session.run(None, {"ids": ids, "mask": mask.astype(np.int64)})[0]
        return logits

    return compute_logits


def load_ctranslate2(model_directory: ModelDirectory, checkpoint: Path) -> Engine:
    """Return an INT8 engine for the encoder `checkpoint`, with the output layer of `model_directory`."""
    from ctranslate2 import Encoder

    encoder = Encoder(str(checkpoint), compute_type="int8", intra_threads=get_cpu_count())
    with safe_open(model_directory.require_file(WEIGHTS), "np") as file:
        weight, bias = (file.get_tensor(f"heads.0.output.{name}") for name in ("weight", "bias"))

    def compute_logits(tokens: PackedBatch) -> FloatArray:
        ids = [tokens[row : row + 1].flatten_ids().tolist() for row in range(len(tokens))]
        logits: FloatArray = np.array(encoder.forward_batch(ids).pooler_output) @ weight.T + bias
        return logits

    return compute_logits


class BatchedPredictor:
    """Predicts the first head's labels with `engine`, in batches of `batch_size` texts."""

    def __init__(
        self, model_directory: ModelDirectory, engine: Engine, batch_size: int = 32, sort_by_length: bool = True
    ) -> None:
        self._tokenizer, self._engine = Tokenizer.from_directory(model_directory), engine
        self.batch_size, self._sort_by_length = batch_size, sort_by_length
        self._labels = np.array(model_directory.manifest.heads[0].labels)

    def __call__(self, texts: list[str]) -> list[str]:
        tokens, label_ids = self._tokenizer(texts), np.zeros(len(texts), int)
        order = np.argsort(tokens.lengths) if self._sort_by_length else np.arange(len(texts))
        for rows in np.split(order, range(self.batch_size, len(texts), self.batch_size)):
            label_ids[rows] = self._engine(tokens[rows]).argmax(axis=1)
        return list(self._labels[label_ids])


def load_pipeline(model_directory: ModelDirectory, checkpoint: Path) -> Callable[[list[str]], list[str]]:
    """Return a predictor that runs `checkpoint` in a transformers pipeline, with the cleaner of `model_directory`."""
    import transformers

    classify, settings = transformers.pipeline("text-classification", str(checkpoint)), model_directory.manifest.text

    def predict_labels(texts: list[str]) -> list[str]:
        results = classify(list(map(settings.cleaner, texts)), truncation=True, max_length=settings.max_length)
        return [result["label"] for result in results]

    return predict_labels
