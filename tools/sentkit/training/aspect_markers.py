"""The two tokens that enclose the aspect within a text, and a loss that directs attention to them."""

import numpy as np
import torch
from tokenizers import AddedToken, Tokenizer
from torch import Tensor
from transformers import PreTrainedModel

from sentkit.runtime.packing import FloatArray, IntArray, PackedBatch

_INITIAL_FORMS = {"⟦": " [", "⟧": " ]"}
_ATTENTION_LOSS_WEIGHT, _DECAY_TOKENS, _MIN_PROXIMITY = 0.5, 3, 1e-4
MARKERS = "⟦ ", " ⟧"
"""With the spaces, the aspect has the tokens that it has elsewhere in a sentence."""


def add_markers(tokenizer_json: str) -> str:
    """Return `tokenizer_json` with a token for each marker."""
    tokenizer = Tokenizer.from_str(tokenizer_json)
    tokenizer.add_tokens([AddedToken(marker, lstrip=True, normalized=False) for marker in _INITIAL_FORMS])
    return str(tokenizer.to_str())


@torch.no_grad()
def embed_markers(encoder: PreTrainedModel, tokenizer_json: str) -> None:
    """Initialise the embedding in `encoder` of each marker of `tokenizer_json` as that of a square bracket."""
    tokenizer, embeddings = Tokenizer.from_str(tokenizer_json), encoder.get_input_embeddings().weight
    for marker, form in _INITIAL_FORMS.items():
        embeddings[tokenizer.token_to_id(marker)] = embeddings[tokenizer.encode(form, add_special_tokens=False).ids[-1]]


def find_marker_ids(tokenizer_json: str) -> tuple[int, int]:
    """Return the ids of the opening and the closing marker in `tokenizer_json`."""
    opening_id, closing_id = map(Tokenizer.from_str(tokenizer_json).token_to_id, _INITIAL_FORMS)
    assert opening_id is not None
    assert closing_id is not None
    return opening_id, closing_id


def compute_attention_loss(scores: Tensor, tokens: PackedBatch, marker_ids: tuple[int, int]) -> Tensor:
    """Return a loss that is lower the nearer to the marked aspect the first token of each text attends.

    Labels alone teach that slowly, because most texts have one label for all their aspects. A text with no markers
    adds no loss.

    Args:
        scores: The last layer's masked [texts, heads, max_seqlen] attention scores for the first tokens.
        tokens: The texts.
        marker_ids: The result of `find_marker_ids`.
    """
    proximities = np.zeros((len(tokens), scores.shape[2]), np.float32)
    for row, (offset, length) in enumerate(zip(tokens.offsets, tokens.lengths, strict=True)):
        proximities[row, :length] = np.exp(
            -_compute_distances(tokens.ids[offset : offset + length], marker_ids) / _DECAY_TOKENS
        )
    weights = torch.tensor(proximities, device=scores.device)[:, None]
    losses = -((scores.float().softmax(2) * weights).sum(2) + _MIN_PROXIMITY).log()
    return _ATTENTION_LOSS_WEIGHT * (losses * weights.any(2)).mean()


def _compute_distances(ids: IntArray, marker_ids: tuple[int, int]) -> FloatArray:
    """Return each token's distance to the nearest marked token. It is infinite for the first token, or with none."""
    is_opening, is_closing = (ids == marker_id for marker_id in marker_ids)
    marked_positions = np.flatnonzero((is_opening.cumsum() > is_closing.cumsum()) | is_closing)
    distances = np.abs(np.arange(len(ids), dtype=float)[:, None] - marked_positions).min(axis=1, initial=np.inf)
    distances[0] = np.inf
    return np.asarray(distances)
