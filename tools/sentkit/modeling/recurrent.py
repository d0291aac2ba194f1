"""A GRU or LSTM that padding does not affect, and that exports as one ONNX operator for any sequence length."""

from typing import Literal

import torch
from torch import Tensor, nn

# The indices of PyTorch's gates, in ONNX's order.
_ONNX_GATE_ORDER = {"GRU": (1, 0, 2), "LSTM": (0, 3, 1, 2)}
# Saturates a gate at 0 regardless of its other inputs, and is finite in FP16.
_CLOSED_GATE_WEIGHT = -1e4


def _gather_columns(padded: Tensor, columns: Tensor) -> Tensor:
    """Return [texts, n, size]: the [texts, n] `columns` of the [texts, max_seqlen, size] tensor `padded`."""
    text_count, max_seqlen, size = padded.shape
    indices = torch.arange(text_count, device=padded.device)[:, None] * max_seqlen + columns
    return padded.reshape(-1, size).index_select(0, indices.flatten()).view(text_count, -1, size)


def _run_rnn(rnn: nn.RNNBase, padded: Tensor) -> Tensor:
    if not torch.onnx.is_in_onnx_export():
        with torch.autocast(padded.device.type, enabled=False):
            states: Tensor = rnn(padded.float())[0]
        return states
    # The exporter would unroll the loop for one sequence length.
    gate_order = _ONNX_GATE_ORDER[rnn.mode]
    input_weight, hidden_weight, input_bias, hidden_bias = (
        torch.cat([parameter.chunk(len(gate_order))[index] for index in gate_order])[None]
        for parameter in rnn.parameters()
    )
    states = torch.onnx.ops.symbolic(
        rnn.mode,
        (padded.transpose(0, 1), input_weight, hidden_weight, torch.cat([input_bias, hidden_bias], dim=1)),
        {"hidden_size": rnn.hidden_size} | ({"linear_before_reset": 1} if rnn.mode == "GRU" else {}),
        dtype=padded.dtype,
        shape=(padded.shape[1], 1, padded.shape[0], rnn.hidden_size),
    )
    return states.squeeze(1).transpose(0, 1)


class Recurrent(nn.Module):
    """One RNN for each direction. The backward one runs over each text reversed, so that padding always comes last."""

    def __init__(
        self,
        cell: Literal["GRU", "LSTM"],
        input_size: int,
        hidden_size: int,
        *,
        bidirectional: bool = True,
        resettable: bool = False,
    ) -> None:
        """A `resettable` GRU has one more input feature, which closes its gates and so resets its hidden state."""
        super().__init__()
        self.hidden_size = hidden_size
        self.output_size = hidden_size * (1 + bidirectional)
        self.directions = nn.ModuleList(
            getattr(nn, cell)(input_size + resettable, hidden_size, batch_first=True) for _ in range(1 + bidirectional)
        )
        if resettable:
            for rnn in self.directions:
                nn.init.constant_(rnn.get_parameter("weight_ih_l0")[: 2 * hidden_size, -1], _CLOSED_GATE_WEIGHT)

    def forward(self, padded: Tensor, lengths: Tensor, reset_masks: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Return [texts, max_seqlen, output_size]. `reset_masks` marks the tokens at which each direction resets."""
        columns = torch.arange(padded.shape[1], device=padded.device)[None]
        reversed_columns = (lengths[:, None] - 1 - columns).abs()
        states = []
        for is_backward, rnn in enumerate(self.directions):
            assert isinstance(rnn, nn.RNNBase)
            inputs = (
                torch.cat([padded, reset_masks[is_backward][..., None].to(padded.dtype)], 2) if reset_masks else padded
            )
            states.append(
                _gather_columns(_run_rnn(rnn, _gather_columns(inputs, reversed_columns)), reversed_columns)
                if is_backward
                else _run_rnn(rnn, inputs)
            )
        return torch.cat(states, dim=2)

    def compute_final_state(self, padded: Tensor, lengths: Tensor) -> Tensor:
        """Return [texts, output_size]: each direction's hidden state after the `lengths` tokens of `padded`."""
        states = self(padded, lengths)
        last_states = _gather_columns(states, lengths[:, None] - 1)[:, 0]
        return torch.cat([last_states[:, : self.hidden_size], states[:, 0, self.hidden_size :]], dim=1)
