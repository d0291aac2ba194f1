"""Attention for inference that never pads: PyTorch's variable-length kernels read the packed tokens directly."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from sentkit.modeling.architectures import Block

VARLEN_IMPLEMENTATION = "sentkit_varlen"

AttentionKernel = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, int, int], Tensor]
"""Takes a [tokens, heads, head_size] query, key and value, the int32 cumulative lengths of the query's sequences and
of the key's, and an upper bound of each length. It scales by `head_size ** -0.5`, and skips a sequence with no query.
"""

_HEAD_SIZE_MULTIPLE = 8  # both CUDA kernels load 16 bytes at a time
_MAX_FLASH_HEAD_SIZE = 256


def run_flash_kernel(
    query: Tensor, key: Tensor, value: Tensor, cu_query: Tensor, cu_key: Tensor, max_query: int, max_key: int
) -> Tensor:
    """Run FlashAttention, which needs compute capability 8.0, and FP16 or BF16."""
    from torch.nn.attention.varlen import varlen_attn

    # Only these parameters are the same in all supported versions of PyTorch.
    output = varlen_attn(query, key, value, cu_query, cu_key, max_query, max_key)
    assert isinstance(output, Tensor)
    return output


def run_efficient_kernel(
    query: Tensor, key: Tensor, value: Tensor, cu_query: Tensor, cu_key: Tensor, max_query: int, max_key: int
) -> Tensor:
    """Run the memory-efficient kernel, which also supports FP32 and older GPUs, as PyTorch's nested tensors call it."""
    outputs: tuple[Tensor, ...] = torch.ops.aten._efficient_attention_forward(
        query[None], key[None], value[None], None, cu_query, cu_key, max_query, max_key, 0.0, 0
    )
    return outputs[0][0]


def run_cpu_kernel(
    query: Tensor, key: Tensor, value: Tensor, cu_query: Tensor, cu_key: Tensor, max_query: int, max_key: int
) -> Tensor:
    """Attend within one sequence at a time. The output is NaN wherever that of a CUDA kernel is undefined."""
    output = torch.full_like(query, math.nan)
    for query_bounds, key_bounds in zip(pairwise(cu_query.tolist()), pairwise(cu_key.tolist()), strict=True):
        queries, keys = slice(*query_bounds), slice(*key_bounds)
        if 0 < queries.stop - queries.start <= max_query and 0 < keys.stop - keys.start <= max_key:
            output[queries] = nn.functional.scaled_dot_product_attention(
                query[queries].transpose(0, 1), key[keys].transpose(0, 1), value[keys].transpose(0, 1)
            ).transpose(0, 1)
    return output


def select_kernel(capability: tuple[int, int] | None, dtype: torch.dtype, head_size: int) -> AttentionKernel:
    """Return the fastest kernel for a GPU of the compute `capability`, or for the CPU if that is None."""
    if capability is None:
        return run_cpu_kernel
    has_flash = capability >= (8, 0) and dtype != torch.float32 and head_size <= _MAX_FLASH_HEAD_SIZE
    return run_flash_kernel if has_flash else run_efficient_kernel


@dataclass(frozen=True)
class VarlenMetadata:
    """The sequences of a batch. Their lengths are only read on the device, so one CUDA graph serves any lengths."""

    kernel: AttentionKernel
    cu_seqlens: Tensor
    """[sequences + 1]: the index of each sequence's first token, and then the token count. Empty sequences are last."""
    max_seqlen: int
    max_text_count: int
    """Any later sequence is padding."""
    first_token_inputs: tuple[Tensor, Tensor] | None = None
    """The [1, tokens, size] key and value of a layer whose only queries are the first tokens."""

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, scaling: float) -> Tensor:
        """Return the [tokens, heads, head_size] output for a query, key and value of that shape."""
        cu_query, cu_key, max_query = self.cu_seqlens, self.cu_seqlens, self.max_seqlen
        if self.first_token_inputs:
            key, value = (tensor.view(-1, *query.shape[1:]) for tensor in self.first_token_inputs)
            cu_key, max_query = self.cu_seqlens[: self.max_text_count + 1], 1
            cu_query = nn.functional.pad((cu_key.diff() > 0).cumsum(0, dtype=torch.int32), (1, 0))
        head_size = query.shape[2]
        if padding := -head_size % _HEAD_SIZE_MULTIPLE:
            query, key, value = (nn.functional.pad(tensor, (0, padding)) for tensor in (query, key, value))
        if not math.isclose(correction := scaling * math.sqrt(head_size + padding), 1):
            query = query * correction
        return self.kernel(query, key, value, cu_query, cu_key, max_query, self.max_seqlen)[..., :head_size]

    def compute_window_attention(
        self, query: Tensor, key: Tensor, value: Tensor, scaling: float, window: int
    ) -> Tensor:
        """Return the output of `compute_attention` with only the keys at a distance < `window` from each query.

        Not every kernel has such a window. So each block of packed queries attends to a masked range of packed keys.
        """
        token_count, block_size = len(query), max(1, window - 1)
        starts = torch.arange(0, token_count, block_size, dtype=torch.int32, device=query.device)[:, None]
        key_indices = starts + torch.arange(-block_size, 2 * block_size, dtype=torch.int32, device=query.device)
        sequence_ids = torch.searchsorted(self.cu_seqlens, key_indices, right=True)
        block = slice(block_size, 2 * block_size)
        mask = (sequence_ids[:, block, None] == sequence_ids[:, None]) & (
            (key_indices[:, block, None] - key_indices[:, None]).abs() < window
        )
        rows = key_indices.clamp(0, token_count - 1)
        query, key, value = (tensor.transpose(1, 2) for tensor in (query[rows[:, block]], key[rows], value[rows]))
        output = nn.functional.scaled_dot_product_attention(query, key, value, mask[:, None], scale=scaling)
        return output.transpose(1, 2).flatten(0, 1)[:token_count]


def restrict_varlen_to_first_tokens(layer: nn.Module, attention: Block) -> None:
    """Make `layer` output `max_text_count` rows, of which the first are those of each text's first token."""

    def select_first_tokens(
        layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        (packed, *other_args), metadata = args, kwargs["attention_metadata"]
        key, value = (layer.get_submodule(name)(packed) for name in attention.input_projections[1:])
        offsets = metadata.cu_seqlens[: metadata.max_text_count].clamp(max=packed.shape[1] - 1)
        restricted = replace(metadata, first_token_inputs=(key, value))
        return (packed.index_select(1, offsets), *other_args), kwargs | {"attention_metadata": restricted}

    layer.register_forward_pre_hook(select_first_tokens, with_kwargs=True)


def _compute_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    attention_metadata: VarlenMetadata,
    scaling: float,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    if sliding_window and sliding_window < attention_metadata.max_seqlen:
        return attention_metadata.compute_window_attention(query, key, value, scaling, sliding_window)[None], None
    return attention_metadata.compute_attention(query, key, value, scaling)[None], None


AttentionInterface.register(VARLEN_IMPLEMENTATION, _compute_attention)
