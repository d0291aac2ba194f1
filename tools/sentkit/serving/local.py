"""A model in this process, with the client's interface."""

from collections.abc import Iterable
from typing import Any, overload

from sentkit.runtime.aspects import ModelInput, TextPair
from sentkit.runtime.engine import load_engine
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.postprocess import compute_probabilities, predict_labels
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.selection import select_engine
from sentkit.serving.settings import LoadSettings
from sentkit.settings import PathLike, accept_settings
from sentkit_client import ModelInfo, Result
from sentkit_client.errors import make_aspect_error
from sentkit_client.inputs import Aspects, EncodedPair, Input, encode_inputs, make_single_input


class LocalModel:
    @accept_settings(*LoadSettings.select_fields())
    def __init__(self, path: PathLike, **keywords: Any) -> None:
        """Load an engine of the model directory `path` or, if it has none, its FP32 PyTorch model."""
        settings, model_directory = LoadSettings(**keywords), ModelDirectory(path)
        self.manifest, self._min_confidence = model_directory.manifest, settings.min_confidence
        self._tokenizer = Tokenizer.from_directory(model_directory)
        if not settings.pytorch and (engine := select_engine(model_directory, settings.engine)):
            self.runner_name, release = engine.name, engine.release
            self._runner = load_engine(model_directory, engine, self._tokenizer, settings.threads)
        else:
            from sentkit.modeling.storage import load_network
            from sentkit.modeling.torch_runner import TorchRunner

            self.runner_name, release = "pytorch fp32", model_directory.fingerprint[:12]
            self._runner = TorchRunner(self.manifest, load_network(model_directory))
        heads = {head.name: head.labels for head in self.manifest.heads}
        self._info = ModelInfo(
            heads,
            release,
            self.manifest.max_batch_size,
            MAX_TEXT_BYTES,
            tasks={head.name: head.task for head in self.manifest.heads},
            aspect_column=self.manifest.aspect_column,
        )

    def info(self) -> ModelInfo:
        """Return the heads, labels, limits and release."""
        return self._info

    @overload
    def classify(self, texts: str, *, aspects: str | None = None) -> Result: ...  # type: ignore[overload-overlap]
    @overload
    def classify(self, texts: Iterable[Input], *, aspects: Aspects = None) -> list[Result]: ...
    def classify(self, texts: Iterable[Input], *, aspects: Aspects = None) -> Result | list[Result]:
        """Return the result for one text, or a list in the order of `texts`. The arguments are those of `Client`."""
        if (single_input := make_single_input(texts, aspects)) is not None:
            return self.classify([single_input])[0]
        items, takes_aspects = encode_inputs(texts, aspects, MAX_TEXT_BYTES), self.manifest.text.aspect is not None
        if items and isinstance(items[0], EncodedPair) != takes_aspects:
            raise make_aspect_error("This model", takes_aspects)
        inputs: list[ModelInput] = [
            item.decode() if isinstance(item, bytes) else TextPair(item.text.decode(), item.aspect.decode())
            for item in items
        ]
        tokens, truncated = self._tokenizer.encode_texts(inputs)
        probabilities = compute_probabilities(self.manifest, self._runner.compute_logits(tokens))
        labels = predict_labels(self.manifest, probabilities)
        unknown_fractions = self._tokenizer.compute_unknown_fractions(tokens).tolist()
        return self._info.build_results(
            labels, probabilities.tolist(), truncated, self._min_confidence, unknown_fractions
        )

    def close(self) -> None:
        """Free the runner's threads and memory."""
        self._runner.close()
