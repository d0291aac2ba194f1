"""Poolers, which reduce a text's hidden states to one vector. Padding affects none of them."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers.utils import ModelOutput

from sentkit.modeling.attention import MASK_VALUE
from sentkit.modeling.recurrent import Recurrent

HIDDEN_SIZE = 128
_KERNEL_SIZES = (3, 4, 5)
_FILTER_COUNT = 256
_POOL_SIZE = 4


@dataclass(frozen=True)
class EncoderOutput:
    """The encoder's last hidden states for a batch, in the padded layout."""

    states: Tensor
    """[texts, max_seqlen, size]"""
    lengths: Tensor
    ids: Tensor
    """[texts, max_seqlen]"""
    stock_output: ModelOutput | None = None
    """All that the encoder returned, if it took the padded path."""

    @property
    def token_mask(self) -> Tensor:
        """[texts, max_seqlen]: False for padding."""
        return make_length_mask(self.lengths, self.states.shape[1])


def make_length_mask(lengths: Tensor, max_seqlen: int) -> Tensor:
    """Return a [texts, max_seqlen] mask that is True in the first `lengths` columns of each row."""
    return torch.arange(max_seqlen, device=lengths.device)[None] < lengths[:, None]


class Pooler(nn.Module):
    """Maps an `EncoderOutput` to a [texts, output_size] tensor."""

    output_size: int


class Attention(nn.Module):
    """A weighted sum of the states within a mask, with learned additive scores."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.scores = nn.Sequential(
            nn.Linear(input_size, HIDDEN_SIZE), nn.Tanh(), nn.Linear(HIDDEN_SIZE, 1, bias=False)
        )

    def forward(self, states: Tensor, mask: Tensor) -> Tensor:
        weights = (self.scores(states).transpose(1, 2) + torch.where(mask, 0.0, MASK_VALUE)[:, None]).softmax(2)
        pooled: Tensor = (weights @ states)[:, 0]
        return pooled


class MeanPooler(Pooler):
    """The mean of the hidden states."""

    def __init__(self, input_size: int) -> None:
        super().__init__()
        self.output_size = input_size

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        weights = encoder_output.token_mask.float() / encoder_output.lengths[:, None].float()
        return (weights[:, None] @ encoder_output.states)[:, 0]


class AttentionPooler(Pooler):
    """Attention over the hidden states, or over the outputs of `recurrent` on them."""

    def __init__(self, input_size: int, recurrent: Recurrent | None = None) -> None:
        super().__init__()
        self.recurrent = recurrent
        self.output_size = recurrent.output_size if recurrent else input_size
        self.attention = Attention(self.output_size)

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        states = (
            self.recurrent(encoder_output.states, encoder_output.lengths) if self.recurrent else encoder_output.states
        )
        pooled: Tensor = self.attention(states, encoder_output.token_mask)
        return pooled


class RecurrentPooler(Pooler):
    """The final state of `recurrent`."""

    def __init__(self, recurrent: Recurrent) -> None:
        super().__init__()
        self.recurrent = recurrent
        self.output_size = recurrent.output_size

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        return self.recurrent.compute_final_state(encoder_output.states, encoder_output.lengths)


class ConvolutionPooler(Pooler):
    """TextCNN: each filter's maximum over the text. `with_gru` max-pools every four tokens, and applies a BiGRU."""

    def __init__(self, input_size: int, with_gru: bool = False) -> None:
        super().__init__()
        self.kernels = nn.ModuleList(
            nn.Conv1d(input_size, _FILTER_COUNT, kernel_size, padding=kernel_size // 2) for kernel_size in _KERNEL_SIZES
        )
        feature_count = _FILTER_COUNT * len(_KERNEL_SIZES)
        self.dropout = nn.Dropout(0.5)
        self.recurrent = Recurrent("GRU", feature_count, HIDDEN_SIZE) if with_gru else None
        self.output_size = self.recurrent.output_size if self.recurrent else feature_count

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        mask = encoder_output.token_mask[:, None].float()
        channels = encoder_output.states.transpose(1, 2) * mask
        # An even kernel size outputs one extra column.
        feature_maps = [
            kernel(channels)[:, :, 1 - size % 2 :] for size, kernel in zip(_KERNEL_SIZES, self.kernels, strict=True)
        ]
        features = torch.cat(feature_maps, dim=1).relu() * mask
        if not self.recurrent:
            return features.amax(dim=2)
        pooled = nn.functional.max_pool1d(nn.functional.pad(features, (0, _POOL_SIZE - 1)), _POOL_SIZE)
        return self.recurrent.compute_final_state(
            self.dropout(pooled.transpose(1, 2)), (encoder_output.lengths + _POOL_SIZE - 1) // _POOL_SIZE
        )
