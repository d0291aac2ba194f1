"""The objectives that `Trainer` minimises."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sentkit.modeling.attention import record_first_token_scores
from sentkit.modeling.network import Network
from sentkit.modeling.torch_runner import BF16_TOKEN_MULTIPLE, convert_to_torch
from sentkit.runtime.errors import ParameterError
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import IntArray, PackedBatch, build_input_tensors
from sentkit.runtime.tasks import split_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.windows import Windows
from sentkit.training.aspect_markers import compute_attention_loss
from sentkit.training.recipe import Recipe
from sentkit.training.task_losses import create_task_losses


def has_fast_bf16(device: torch.device) -> bool:
    """Return whether `device` has native bf16 matrix multiplication."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.cpu._is_avx512_bf16_supported()  # torch 2.10 lacks the public `get_capabilities`


def compute_logits_autocast(network: Network, tokens: PackedBatch) -> Tensor:
    """Return the FP32 logits of `network` for `tokens`, computed in bf16 if its device supports that natively."""
    device = network.encoder.device
    with torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bf16(device)):
        logits: Tensor = network(**convert_to_torch(build_input_tensors(tokens, BF16_TOKEN_MULTIPLE), device))
    return logits.float()


@torch.no_grad()
def initialize_output_biases(network: Network, manifest: Manifest, targets: Targets) -> None:
    """Set the output bias of each new head of `network` whose task derives one from the training `targets`."""
    parts = zip(network.heads, create_task_losses(manifest), split_targets(manifest.heads, targets), strict=True)
    for module, (task_loss, _), y_true in parts:
        if (bias := task_loss.compute_initial_bias(y_true)) is not None:
            module.get_parameter("output.bias").copy_(bias)


class Objective(nn.Module):
    """A module whose `forward` takes row indices into `tokens`, and returns the loss of `network` on those rows."""

    def __init__(self, network: Network, tokens: PackedBatch) -> None:
        super().__init__()
        self.network, self.tokens = network, tokens

    def get_loss_weights(self) -> list[nn.Parameter]:
        """Return the parameters that weight the terms of the loss. They have their own learning rate."""
        return []


class HeadObjective(Objective):
    """A weighted sum of one loss for each head of `manifest`."""

    def __init__(self, manifest: Manifest, network: Network, tokens: PackedBatch, recipe: Recipe) -> None:
        super().__init__(network, tokens)
        self._task_losses, self._text_settings = create_task_losses(manifest), manifest.text
        fixed_weights = recipe.loss_weights if isinstance(recipe.loss_weights, dict) else {}
        head_names = [head.name for head in manifest.heads]
        if unknown_names := fixed_weights.keys() - head_names:
            problem = f'has the unknown head "{min(unknown_names)}". The heads are: {", ".join(head_names)}.'
            raise ParameterError("loss_weights", recipe.loss_weights, problem)
        self.log_weights = nn.Parameter(
            torch.tensor([fixed_weights.get(name, 1.0) for name in head_names]).log(), recipe.loss_weights == "learned"
        )

    def get_loss_weights(self) -> list[nn.Parameter]:
        return [self.log_weights]

    def compute_logits(self, rows: IntArray) -> Tensor:
        """Return the logits of the texts at `rows`. Those of a long text are pooled over its windows, as in serving."""
        windows = Windows.from_texts(self.tokens[rows], self._text_settings)
        logits = compute_logits_autocast(self.network, windows.tokens)
        if len(logits) == len(rows):
            return logits
        return torch.stack([self._pool_logits(text_logits) for text_logits in logits.split(windows.counts.tolist())])

    def _pool_logits(self, logits: Tensor) -> Tensor:
        if len(logits) == 1:
            return logits[0]
        return torch.cat([task_loss.pool_logits(logits[:, columns]) for task_loss, columns in self._task_losses])


class SupervisedObjective(HeadObjective):
    """The loss against `targets`, which have the form of `join_targets`."""

    def __init__(
        self, manifest: Manifest, network: Network, tokens: PackedBatch, targets: Targets, recipe: Recipe
    ) -> None:
        super().__init__(manifest, network, tokens, recipe)
        self._recipe, self._targets = recipe, split_targets(manifest.heads, targets)
        self._class_weights = [
            task_loss.compute_class_weights(y_true, recipe)
            for y_true, (task_loss, _) in zip(self._targets, self._task_losses, strict=True)
        ]

    def forward(self, rows: IntArray) -> Tensor:
        logits = self.compute_logits(rows)
        return self.compute_loss(logits, [torch.tensor(y_true[rows], device=logits.device) for y_true in self._targets])

    def compute_loss(self, logits: Tensor, targets: Sequence[Tensor]) -> Tensor:
        """Return the loss of one batch's `logits` against its `targets` for each head."""
        losses = []
        for head_index, (task_loss, columns) in enumerate(self._task_losses):
            y_true, log_weight = targets[head_index], self.log_weights[head_index]
            class_weights = self._class_weights[head_index].to(logits.device)
            loss = (
                task_loss.compute_label_loss(logits[:, columns], y_true, class_weights, self._recipe) * log_weight.exp()
            )
            if self.log_weights.requires_grad:
                # Kendall et al. 2018, over labelled posts only: otherwise missing labels would raise a head's weight.
                loss = loss - log_weight / 2 * task_loss.find_labelled_rows(y_true).float().mean()
            losses.append(loss)
        return torch.stack(losses).sum()


class AspectObjective(SupervisedObjective):
    """Adds `compute_attention_loss` for the tokens `marker_ids`. The network must be packed and `first_tokens_only`."""

    def __init__(self, *arguments: Any, marker_ids: tuple[int, int]) -> None:
        super().__init__(*arguments)
        self._marker_ids = marker_ids

    def forward(self, rows: IntArray) -> Tensor:
        with record_first_token_scores(self.network.layers[-1]) as scores:
            loss = super().forward(rows)
        windows = Windows.from_texts(self.tokens[rows], self._text_settings)
        return loss + compute_attention_loss(scores[0], windows.tokens, self._marker_ids)
