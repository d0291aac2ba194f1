"""Attention over packed tokens. It is the only part of the encoder that pads the texts of a batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sentkit.modeling.architectures import Block

ATTENTION_IMPLEMENTATION = "sentkit_packed"

# Low enough for a softmax weight of 0, and still finite in FP16.
MASK_VALUE = -1e4

AttentionWeightFunction = Callable[[Tensor, Tensor], Tensor]
"""Maps attention scores and an additive mask to attention weights."""


@dataclass(frozen=True)
class AttentionMetadata:
    """Indices that convert between the packed and the padded layout, with one Gather each way and no Transpose."""

    offsets: Tensor
    """[texts]: the packed index of each text's first token."""
    token_indices: Tensor
    """[texts, max_seqlen]: the packed index of each token."""
    pad_indices: Tensor
    """[texts, heads, max_seqlen]: indices into [tokens * heads]. Padding repeats the text's first token."""
    unpad_indices: Tensor
    """[tokens * heads]: indices into the flattened padded tensor."""
    mask: Tensor
    """[texts, 1, 1, max_seqlen]: added to the attention scores."""

    @classmethod
    def from_inputs(cls, positions: Tensor, spans: Tensor, head_count: int, max_seqlen: int) -> Self:
        """Compute the indices from the engine inputs `positions` and `spans`."""
        lengths, strides = spans[:, 0], spans[:, 1]
        offsets = strides.cumsum(0) - strides
        columns = torch.arange(max_seqlen, device=spans.device)[None]
        head_indices = torch.arange(head_count, device=spans.device)[None]
        token_mask = columns < lengths[:, None]
        token_indices = offsets[:, None] + columns * token_mask.long()
        text_indices = (positions == 0).long().cumsum(0) - 1
        return cls(
            offsets=offsets,
            token_indices=token_indices,
            pad_indices=token_indices[:, None, :] * head_count + head_indices[:, :, None],
            unpad_indices=(
                (text_indices[:, None] * head_count + head_indices) * max_seqlen + positions[:, None]
            ).flatten(),
            mask=torch.where(token_mask, 0.0, MASK_VALUE)[:, None, None, :],
        )

    def restrict_to_window(self, window: int) -> Self:
        """Return a copy whose [texts, 1, max_seqlen, max_seqlen] mask also hides keys at a distance >= `window`."""
        columns = torch.arange(self.mask.shape[3], device=self.mask.device)
        return replace(self, mask=torch.where((columns[:, None] - columns).abs() < window, self.mask, MASK_VALUE))

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, compute_weights: AttentionWeightFunction
    ) -> Tensor:
        """Return the [1, tokens, heads, head_size] output for a [1, heads, tokens, head_size] query, key and value."""
        head_count, head_size = query.shape[1], query.shape[3]
        # TensorRT does not fuse attention over a head dimension of size 1, so that dimension is removed.
        indices, mask = (self.pad_indices[:, 0], self.mask[:, 0]) if head_count == 1 else (self.pad_indices, self.mask)

        def pad_heads(tensor: Tensor) -> Tensor:
            # The encoder has just transposed `tensor`. Undoing that leaves no Transpose in the exported graph.
            packed = tensor.transpose(1, 2).reshape(-1, head_size)
            return packed.index_select(0, indices.flatten()).view(*indices.shape, head_size)

        context = compute_weights(pad_heads(query) @ pad_heads(key).transpose(-2, -1), mask) @ pad_heads(value)
        return context.reshape(-1, head_size).index_select(0, self.unpad_indices).view(1, -1, head_count, head_size)

    def pad_states(self, packed: Tensor) -> Tensor:
        """Return the [tokens, size] tensor `packed` as [texts, max_seqlen, size]."""
        return packed.index_select(0, self.token_indices.flatten()).view(*self.token_indices.shape, packed.shape[1])


@dataclass(frozen=True)
class _FirstTokenAttention:
    """Attention whose only query is each text's first token, so that no per-token key or value is needed.

    The key projection is applied to the query, and the value projection to the weighted sum of the hidden states.
    """

    states: Tensor
    mask: Tensor
    key_projection: nn.Linear
    value_projection: nn.Linear

    def compute_attention(
        self, query: Tensor, key: Tensor, value: Tensor, compute_weights: AttentionWeightFunction
    ) -> Tensor:
        head_count, head_size = query.shape[1], query.shape[3]
        projected_query = (query[0] @ self.key_projection.weight.view(head_count, head_size, -1)).transpose(0, 1)
        pooled = compute_weights(projected_query @ self.states.transpose(1, 2), self.mask) @ self.states
        context = pooled.transpose(0, 1) @ self.value_projection.weight.view(head_count, head_size, -1).transpose(1, 2)
        return (context.transpose(0, 1) + self.value_projection.bias.view(head_count, head_size))[None]


def restrict_to_first_tokens(layer: nn.Module, attention: Block) -> None:
    """Make `layer` output only each text's first token, which removes almost all of its arithmetic."""

    def select_first_tokens(
        layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        (packed, *other_args), metadata = args, kwargs["attention_metadata"]
        _, key, value = (cast(nn.Linear, layer.get_submodule(name)) for name in attention.input_projections)
        restricted = _FirstTokenAttention(metadata.pad_states(packed.flatten(0, 1)), metadata.mask[:, 0], key, value)
        return (packed.index_select(1, metadata.offsets), *other_args), kwargs | {"attention_metadata": restricted}

    layer.register_forward_pre_hook(select_first_tokens, with_kwargs=True)
    # The key bias would add a constant to every score, so it is unused, and DDP rejects an unused trainable parameter.
    layer.get_parameter(f"{attention.input_projections[1]}.bias").requires_grad_(False)


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention_metadata: AttentionMetadata | _FirstTokenAttention,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    def compute_attention_weights(scores: Tensor, mask: Tensor) -> Tensor:
        return nn.functional.dropout((scores + mask).softmax(-1), dropout, module.training)

    if sliding_window and isinstance(attention_metadata, AttentionMetadata):
        attention_metadata = attention_metadata.restrict_to_window(sliding_window)
    # The query is scaled before the product: unscaled scores are 8 times larger, and can overflow FP16.
    # It is scaled in the packed layout, so that the transposes cancel in the exported graph.
    scaled_query = (query.transpose(1, 2) * scaling).transpose(1, 2)
    return attention_metadata.compute_attention(scaled_query, key, value, compute_attention_weights), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _compute_attention)
