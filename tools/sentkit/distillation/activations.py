"""The teacher's activations and gradients on a sample of posts, from which its students are initialised."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from sentkit.io.progress import track_progress
from sentkit.modeling.network import Network
from sentkit.modeling.torch_runner import convert_to_torch
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import IntArray, PackedBatch, batch_by_length, build_input_tensors
from sentkit.training.task_losses import create_task_losses

# A student runs on the whole sample as one batch, so these also bound its padded attention.
_MAX_SAMPLE_TOKENS, _MAX_SAMPLE_TEXTS, _MAX_TEXT_TOKENS = 16_384, 1024, 128
_BATCH_TOKENS = 2048
TARGET_NORM_INDICES = (-3, -1)
"""The input and the output of the last layer."""


@dataclass(frozen=True)
class TeacherActivations:
    """For a teacher without BERT's layers, the only norm is an identity whose inputs are the last hidden states."""

    tokens: PackedBatch
    logits: Tensor
    norms: list[nn.Module]
    """The result of `Network.list_layer_norms`."""
    norm_inputs: list[Tensor]
    """Each has a row for each token, or for each text's first token."""
    importances: dict[nn.Module, Tensor]
    """For each block's output projection, the sum of |activation * gradient| of each input feature."""

    @torch.no_grad()
    def compute_states(self, norm_index: int) -> Tensor:
        """Return the output of the LayerNorm at `norm_index`."""
        states: Tensor = self.norms[norm_index](self.norm_inputs[norm_index])
        return states

    def compute_target_states(self) -> list[Tensor]:
        """Return the states that `capture_target_states` records."""
        return [self.compute_states(max(index, -len(self.norms))) for index in TARGET_NORM_INDICES]


@contextmanager
def capture_target_states(network: Network, tokens: PackedBatch) -> Iterator[list[Tensor]]:
    """Yield a list to which a pass of `network` over `tokens` adds the input and the output of the last layer.

    Each has a row for each token, or for each text's first token. Without BERT's layers, both are the output.
    """
    states: list[Tensor] = []

    def record_last_states(_: nn.Module, __: Any, output: Any) -> None:
        lengths = [tokens.lengths.sum()] if network.is_packed else tokens.lengths
        unpadded = [rows[:length] for rows, length in zip(output.last_hidden_state, lengths, strict=True)]
        states.extend(2 * [torch.cat(unpadded).float()])

    with ExitStack() as hooks:
        if network.architecture:
            for index in TARGET_NORM_INDICES:
                norm = network.list_layer_norms()[index]
                hooks.enter_context(norm.register_forward_hook(lambda _, __, output: states.append(output[0].float())))
        else:
            hooks.enter_context(network.encoder.register_forward_hook(record_last_states))
        yield states


def select_first_tokens(states: Tensor, tokens: PackedBatch) -> Tensor:
    """Return the row of each text's first token, unless `states` has only those. `tokens` are its texts."""
    return states if len(states) == len(tokens) else states[(tokens.lengths.cumsum() - tokens.lengths).tolist()]


def record_activations(manifest: Manifest, teacher: Network, tokens: PackedBatch) -> TeacherActivations:
    """Run `teacher` on a sample of `tokens`: forward and, if it has BERT's layers, backward."""
    tokens = tokens[np.random.default_rng(0).permutation(len(tokens))[:_MAX_SAMPLE_TEXTS]]
    tokens = PackedBatch(tokens.ids, tokens.offsets, np.minimum(tokens.lengths, _MAX_TEXT_TOKENS))
    tokens = tokens[np.flatnonzero(tokens.lengths.cumsum() <= _MAX_SAMPLE_TOKENS)]
    batches = batch_by_length(tokens.lengths, _BATCH_TOKENS, _BATCH_TOKENS)
    if not teacher.architecture:
        return _record_last_states(teacher, tokens, batches)
    states: dict[nn.Module, list[Tensor]] = defaultdict(list)
    importances: dict[nn.Module, Any] = defaultdict(int)

    def record_state(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        states[module].append(inputs[0].detach()[0])

    def record_importance(module: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        def add_importance(gradient: Tensor) -> None:
            importances[module] += (gradient[0] * activations).abs().sum(0)

        activations = inputs[0].detach()[0]
        inputs[0].register_hook(add_importance)

    norms, logits = teacher.list_layer_norms(), []
    teacher.requires_grad_(False)
    norms[0].requires_grad_(True)  # only activations need gradients
    with ExitStack() as hooks, torch.backends.cudnn.flags(enabled=False):  # cuDNN's GRU has no gradient in eval mode
        for norm in norms:
            hooks.enter_context(norm.register_forward_pre_hook(record_state))
        for layer in teacher.layers:
            for block in (teacher.architecture.attention, teacher.architecture.feed_forward):
                projection = layer.get_submodule(block.output_projection)
                hooks.enter_context(projection.register_forward_pre_hook(record_importance))
        for rows in track_progress(batches, "Ranking heads and neurons"):
            batch_logits = teacher(**convert_to_torch(build_input_tensors(tokens[rows]), teacher.encoder.device))
            confidences = [
                task_loss.compute_confidence(batch_logits[:, columns])
                for task_loss, columns in create_task_losses(manifest)
            ]
            torch.stack(confidences).sum().backward()
            logits.append(batch_logits.detach())
    return TeacherActivations(
        tokens[np.concatenate(batches)],
        torch.cat(logits),
        norms,
        [torch.cat(states.pop(norm)) for norm in norms],
        dict(importances),
    )


@torch.no_grad()
def _record_last_states(teacher: Network, tokens: PackedBatch, batches: list[IntArray]) -> TeacherActivations:
    logits, last_states = [], []
    for rows in track_progress(batches, "Sampling the teacher's states"):
        with capture_target_states(teacher, tokens[rows]) as states:
            logits.append(teacher(**convert_to_torch(build_input_tensors(tokens[rows]), teacher.encoder.device)))
        last_states.append(states[-1])
    sample = tokens[np.concatenate(batches)]
    return TeacherActivations(sample, torch.cat(logits), [nn.Identity()], [torch.cat(last_states)], {})
