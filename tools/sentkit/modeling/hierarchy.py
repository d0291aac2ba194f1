"""The hierarchical attention network, which pools tokens into sentences and sentences into one vector."""

import math

import torch
from torch import Tensor, nn

from sentkit.modeling.attention import MASK_VALUE
from sentkit.modeling.pooling import HIDDEN_SIZE, Attention, EncoderOutput, Pooler, make_length_mask
from sentkit.modeling.recurrent import Recurrent

MAX_SENTENCES = 16
"""Further sentences are merged into the last, because a TensorRT shape cannot depend on the values of an input."""
_WINDOW_RADIUS = 5
_SIGMA = _WINDOW_RADIUS / 2
# Subtracted so that the Gaussian is 0 at the window's edge. Otherwise rounding could add or remove a token.
_GAUSSIAN_EDGE_VALUE = math.exp(-((_WINDOW_RADIUS + 0.5) ** 2) / (2 * _SIGMA**2))


class HierarchicalPooler(Pooler):
    """A BiGRU with local attention over each sentence, then a BiGRU with attention over the sentences."""

    ends_sentence: Tensor
    """[vocabulary_size]: 1 for the tokens that end a sentence."""

    def __init__(self, input_size: int, vocabulary_size: int) -> None:
        super().__init__()
        self.register_buffer("ends_sentence", torch.zeros(vocabulary_size, dtype=torch.int32))
        self.words = Recurrent("GRU", input_size, HIDDEN_SIZE, resettable=True)
        self.position = nn.Sequential(
            nn.Linear(self.words.output_size, HIDDEN_SIZE), nn.Tanh(), nn.Linear(HIDDEN_SIZE, 1), nn.Sigmoid()
        )
        self.local = Attention(self.words.output_size)
        self.sentences = Recurrent("GRU", self.words.output_size, HIDDEN_SIZE)
        self.overall = Attention(self.sentences.output_size)
        self.output_size = self.sentences.output_size

    def assign_sentences(self, encoder_output: EncoderOutput) -> Tensor:
        """Return the [texts, max_seqlen] sentence index of each token. The final special token starts no sentence."""
        ids, lengths = encoder_output.ids, encoder_output.lengths
        is_end = self.ends_sentence.index_select(0, ids.flatten()).view_as(ids).long()
        is_start = _shift_columns(is_end, 1) * (1 - is_end) * make_length_mask(lengths - 1, is_end.shape[1]).long()
        return is_start.cumsum(1).clamp(max=MAX_SENTENCES - 1)

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        sentence_indices, token_mask = self.assign_sentences(encoder_output), encoder_output.token_mask
        segment_ids = (sentence_indices + 1) * token_mask.long()  # 0 for padding
        reset_masks = segment_ids != _shift_columns(segment_ids, 1), segment_ids != _shift_columns(segment_ids, -1)
        states = self.words(encoder_output.states, encoder_output.lengths, reset_masks)
        sentence_mask = segment_ids[:, None] == torch.arange(1, MAX_SENTENCES + 1, device=states.device)[None, :, None]
        with torch.autocast(states.device.type, enabled=False):  # bf16 cannot represent token positions exactly
            sentences = self._pool_sentences(states, sentence_mask)
        counts = sentence_indices[:, -1] + 1
        pooled: Tensor = self.overall(self.sentences(sentences, counts), make_length_mask(counts, MAX_SENTENCES))
        return pooled

    def _pool_sentences(self, states: Tensor, sentence_mask: Tensor) -> Tensor:
        """Attend within a window around a predicted position. `sentence_mask` is [texts, sentences, max_seqlen]."""
        positions = sentence_mask.long().cumsum(2).float()
        lengths = positions[:, :, -1:].clamp(min=1)
        centres = 1 + (lengths - 1) * self.position((sentence_mask.float() / lengths) @ states)
        distances = (positions - centres).clamp(-2 * _WINDOW_RADIUS, 2 * _WINDOW_RADIUS) / _SIGMA
        window = (torch.exp(-0.5 * distances * distances) - _GAUSSIAN_EDGE_VALUE).relu() * sentence_mask.float()
        scores = self.local.scores(states).transpose(1, 2) + torch.where(sentence_mask, 0.0, MASK_VALUE)
        weights = scores.softmax(2) * window
        pooled: Tensor = (weights / (weights.sum(2, keepdim=True) + 1e-4)) @ states
        return pooled


def _shift_columns(matrix: Tensor, shift: int) -> Tensor:
    """Shift `matrix` right (`shift=1`) or left (`shift=-1`) by one column, and fill with zeros."""
    zeros = matrix[:, :1] * 0
    return torch.cat([zeros, matrix], 1)[:, :-1] if shift == 1 else torch.cat([matrix, zeros], 1)[:, 1:]
