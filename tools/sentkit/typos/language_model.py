"""The probabilities that a masked language model gives to characters in context."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import torch
from transformers import AutoModelForMaskedLM

from sentkit.io.progress import track_progress
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.modeling.torch_runner import select_device
from sentkit.runtime.errors import ParameterError

_BATCH_SIZE = 32
# A usable vocabulary has a token for each of these frequent characters.
_PROBE_CHARACTERS = "的了我是不好"


class MaskedText(NamedTuple):
    """The text on each side of a masked character, and the characters that may fill it."""

    left: str
    right: str
    characters: Sequence[str]


class MaskedLanguageModel:
    """The checkpoint `name`. Raise ParameterError unless it is a masked language model of Chinese characters."""

    def __init__(self, name: str) -> None:
        checkpoint = Checkpoint(name)
        self._tokenizer = checkpoint.tokenizer
        self._vocabulary: dict[str, int] = self._tokenizer.get_vocab()
        advice = "Choose a masked language model of Chinese, such as a Chinese BERT."
        if self._tokenizer.mask_token_id is None or not self._vocabulary.keys() >= set(_PROBE_CHARACTERS):
            raise ParameterError("model", name, f"has no mask token, or no token for each Chinese character. {advice}")
        if any(item.endswith("Classification") for item in checkpoint.config_fields.get("architectures") or ()):
            raise ParameterError("model", name, f"is a classifier. {advice}")
        model, missing_names = checkpoint.load_model(AutoModelForMaskedLM)
        if missing_names:
            raise ParameterError("model", name, f"has no weights for {min(missing_names)}. {advice}")
        self._device = select_device()
        self._model = model.to(self._device).eval()

    def compute_probabilities(self, texts: Sequence[MaskedText], description: str) -> list[list[float]]:
        """Return the probability of each of each text's `characters`. It is 0 for one that has no token."""
        # Texts that differ only in `characters` share one forward pass.
        indices_by_context = defaultdict(list)
        for index, text in enumerate(texts):
            indices_by_context[text.left, text.right].append(index)
        contexts = sorted(indices_by_context, key=lambda context: sum(map(len, context)))
        batches = [contexts[start : start + _BATCH_SIZE] for start in range(0, len(contexts), _BATCH_SIZE)]
        results: list[list[float]] = [[] for _ in texts]
        for batch in track_progress(batches, description):
            for context, row in zip(batch, self._predict_batch(batch), strict=True):
                for index in indices_by_context[context]:
                    token_ids = map(self._vocabulary.get, texts[index].characters)
                    results[index] = [0.0 if token_id is None else float(row[token_id]) for token_id in token_ids]
        return results

    @torch.inference_mode()
    def _predict_batch(self, contexts: Sequence[tuple[str, str]]) -> torch.Tensor:
        """Return the [contexts, vocabulary] probabilities of a mask between each left and right context."""
        mask = self._tokenizer.mask_token
        # A post can contain the mask token itself.
        strings = [mask.join(side.replace(mask, " ") for side in context) for context in contexts]
        inputs = self._tokenizer(strings, padding=True, return_tensors="pt").to(self._device)
        logits: torch.Tensor = self._model(**inputs).logits[inputs["input_ids"] == self._tokenizer.mask_token_id]
        return logits.softmax(-1).cpu()
