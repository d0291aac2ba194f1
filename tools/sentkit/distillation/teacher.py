"""The teacher's outputs that a student learns: its logits, and two hidden states reduced by PCA."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx_ir as ir
import torch
from numpy.typing import NDArray
from torch import Tensor

from sentkit.distillation.activations import (
    TARGET_NORM_INDICES,
    TeacherActivations,
    capture_target_states,
    select_first_tokens,
)
from sentkit.engines.onnx_model import serialize_onnx
from sentkit.modeling.network import Network
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import (
    ENGINE_OUTPUT,
    FloatArray,
    PackedBatch,
    batch_by_length,
    build_input_tensors,
)
from sentkit.runtime.postprocess import check_finite
from sentkit.training.objective import compute_logits_autocast

STATE_SCALE = 8.0
"""A reduced state has a mean variance of 1, and is stored as INT8 in steps of 1 / STATE_SCALE."""
_STATE_SIZE = 64
_CPU_BATCH_TOKENS, _GPU_BATCH_TOKENS = 1024, 32_768

ForwardOutputs = tuple[Tensor, Tensor, Tensor]
"""The logits, each token's input to the last layer, and that layer's output for each text's first token."""


def run_network(network: Network, tokens: PackedBatch) -> ForwardOutputs:
    """Return the outputs of `network` for `tokens`, in FP32."""
    with capture_target_states(network, tokens) as states:
        logits = compute_logits_autocast(network, tokens)
    return logits, states[0][: tokens.lengths.sum()], select_first_tokens(states[1], tokens)


def create_graph_forward(
    manifest: Manifest, onnx_model: ir.Model, layer_count: int
) -> Callable[[PackedBatch], ForwardOutputs]:
    """Return the equivalent of `run_network` for `onnx_model`, whose outputs it extends."""
    norm_outputs = [node.outputs[0] for node in onnx_model.graph if node.op_type == "LayerNormalization"]
    outputs = [norm_outputs[: 1 + 2 * layer_count][index] for index in TARGET_NORM_INDICES]
    for output in outputs:
        output.type = ir.TensorType(ir.DataType.FLOAT)
        onnx_model.graph.outputs.append(output)
    names = [ENGINE_OUTPUT, *(output.name for output in outputs)]
    session = OnnxRunner(manifest, serialize_onnx(onnx_model)).session

    def run_graph(tokens: PackedBatch) -> ForwardOutputs:
        logits, token_states, last_states = map(torch.from_numpy, session.run(names, build_input_tensors(tokens)))
        return logits, token_states[0], select_first_tokens(last_states[0], tokens)

    return run_graph


@dataclass(frozen=True)
class TeacherOutputs:
    """Texts with the teacher's outputs. The field names are the keys of a cache file."""

    ids: NDArray[np.int32]
    lengths: NDArray[np.int32]
    logits: FloatArray
    token_states: NDArray[np.int8]
    """A row for each of `ids`."""
    text_states: NDArray[np.int8]

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        """Concatenate `parts`."""
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))

    def get_tokens(self) -> PackedBatch:
        """Return the texts, whose offsets are also those of `token_states`."""
        return PackedBatch(self.ids, self.lengths.cumsum() - self.lengths, self.lengths)


class StateReduction:
    """Projects states onto the principal components of the standardised `sample`, and quantises them."""

    def __init__(self, sample: Tensor) -> None:
        self._mean, deviations = sample.mean(0), sample.std(0, correction=0) + 1e-6
        variances, components = torch.linalg.eigh((sample / deviations).T.cov(correction=0).double())
        scale = STATE_SCALE / (variances[-_STATE_SIZE:].mean().sqrt() + 1e-6)
        self._projection = (components[:, -_STATE_SIZE:] * scale).float() / deviations[:, None]

    def reduce_states(self, states: Tensor) -> NDArray[np.int8]:
        """Return the [rows, reduced size] form of `states`."""
        return np.asarray(((states - self._mean) @ self._projection).round().clamp(-127, 127).cpu(), np.int8)


class TeacherScorer:
    """Computes a teacher's outputs with `forward`, and reduces its states as its `activations` suggest."""

    def __init__(self, forward: Callable[[PackedBatch], ForwardOutputs], activations: TeacherActivations) -> None:
        token_states, last_states = activations.compute_target_states()
        self._forward, self._token_reduction = forward, StateReduction(token_states)
        self._text_reduction = StateReduction(select_first_tokens(last_states, activations.tokens))
        self._batch_tokens = _CPU_BATCH_TOKENS if token_states.is_cpu else _GPU_BATCH_TOKENS

    @torch.no_grad()
    def score_texts(self, tokens: PackedBatch) -> TeacherOutputs:
        """Return the outputs for `tokens`, longest text first."""
        parts = []
        for rows in batch_by_length(tokens.lengths, self._batch_tokens, self._batch_tokens):
            logits, token_states, text_states = self._forward(batch := tokens[rows])
            check_finite(logit_array := logits.cpu().numpy())
            parts.append(
                TeacherOutputs(
                    batch.flatten_ids().astype(np.int32),
                    batch.lengths.astype(np.int32),
                    logit_array,
                    self._token_reduction.reduce_states(token_states),
                    self._text_reduction.reduce_states(text_states),
                )
            )
        return TeacherOutputs.from_parts(parts)
