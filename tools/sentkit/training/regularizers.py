"""FGM, an exponential moving average of the weights, and a dropout that is fast on a CPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn


@contextmanager
def perturb_adversarially(weight: Tensor, norm: float, backward: Callable[[], object]) -> Iterator[None]:
    """Call `backward`. Within the block, offset `weight` by `norm` along the gradient of that call alone (FGM)."""
    gradients: list[Tensor] = []
    with weight.register_hook(lambda gradient: gradients.append(gradient.clone())):
        backward()
    [gradient], original_data = gradients, weight.data
    weight.data = gradient.mul_(norm / gradient.norm().clamp(min=1e-12)).add_(original_data)
    try:
        yield
    finally:
        weight.data = original_data


class MovingAverage:
    """An exponential moving average of the parameters of `module`. A `decay` of 0 disables it."""

    def __init__(self, module: nn.Module, decay: float) -> None:
        self._decay = decay
        self._parameters = dict(module.named_parameters()) if decay else {}
        self.weights = {name: parameter.detach().clone() for name, parameter in self._parameters.items()}

    def update_average(self, step: int) -> None:
        """Add the parameters after the optimiser step `step` to the average."""
        decay = min(self._decay, (1 + step) / (10 + step))  # or the initial weights would dominate a short run
        for name, parameter in self._parameters.items():
            self.weights[name].lerp_(parameter.detach(), 1 - decay)

    @contextmanager
    def apply_average(self) -> Iterator[None]:
        """Replace the parameters with their average within the block."""
        self._swap_weights()
        try:
            yield
        finally:
            self._swap_weights()

    def _swap_weights(self) -> None:
        for name, parameter in self._parameters.items():
            parameter.data, self.weights[name] = self.weights[name], parameter.data


class _ByteDropout(nn.Dropout):
    """Dropout with one random int64 for eight elements. PyTorch's draws one for each, on a single thread."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and self.p and input.is_cpu):
            return super().forward(input)
        threshold = round(256 * self.p)
        random_bits = torch.empty(input.numel() // 8 + 1, dtype=torch.int64).random_(-(2**63), None)
        keep_mask = random_bits.view(torch.uint8)[: input.numel()].view(input.shape) >= threshold
        return input * keep_mask.view(torch.uint8).to(input.dtype).mul_(256 / (256 - threshold))


def set_dropout(network: nn.Module, enabled: bool) -> None:
    """Make every dropout of `network` the fast one, with `p=0` unless `enabled`."""
    # Not with `eval()`, in which cuDNN's GRU has no gradient and activation checkpointing is skipped.
    for name, module in list(network.named_modules()):
        if isinstance(module, nn.Dropout):
            network.set_submodule(name, _ByteDropout(module.p if enabled else 0.0))
