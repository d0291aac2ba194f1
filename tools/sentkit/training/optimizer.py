"""AdamW's parameter groups, and the learning-rate schedule."""

from collections import defaultdict

import torch
from torch.optim.lr_scheduler import LambdaLR
from transformers import get_linear_schedule_with_warmup

from sentkit.modeling.network import Network
from sentkit.training.objective import Objective
from sentkit.training.recipe import Recipe

_MAX_DEFAULT_RATE = 1e-3
_MAX_DEFAULT_LAYER_RATE = 5e-4
_LOSS_WEIGHT_LEARNING_RATE = 1e-2


def get_encoder_learning_rate(recipe: Recipe, network: Network) -> float:
    """Return the encoder's peak learning rate: that of `recipe`, or a default that falls with its depth and width."""
    if recipe.learning_rate or not network.layer_count:
        return recipe.learning_rate or _MAX_DEFAULT_RATE
    base_width_rate = min(1e-4, 3e-5 * 12 / network.layer_count)
    return min(base_width_rate * 768 / int(network.encoder.config.hidden_size), _MAX_DEFAULT_LAYER_RATE)


def make_optimizer(objective: Objective, recipe: Recipe) -> torch.optim.AdamW:
    """Return AdamW for the trainable parameters of `objective`, with the peak rates and weight decay of `recipe`."""
    network = objective.network
    encoder_rate = get_encoder_learning_rate(recipe, network)
    head_rate = recipe.head_learning_rate or max(encoder_rate, min(10 * encoder_rate, _MAX_DEFAULT_RATE))
    rates = dict.fromkeys(network.encoder.parameters(), encoder_rate) | {
        parameter: encoder_rate * recipe.layer_decay**depth
        for depth, module in enumerate(reversed([network.embeddings, *network.layers]))
        for parameter in module.parameters()
    }
    rates |= dict.fromkeys(objective.get_loss_weights(), _LOSS_WEIGHT_LEARNING_RATE)
    groups = defaultdict(list)
    for parameter in objective.parameters():
        if parameter.requires_grad:
            decay = recipe.weight_decay if parameter.dim() > 1 else 0.0  # biases and LayerNorm are exempt
            # Any other parameter is part of a head, or is newly initialised as a head is.
            groups[rates.get(parameter, head_rate), decay].append(parameter)
    return torch.optim.AdamW(
        [{"params": params, "lr": lr, "weight_decay": decay} for (lr, decay), params in groups.items()],
        fused=True,
    )


def make_scheduler(optimizer: torch.optim.Optimizer, warmup: float, step_count: int, first_step: int) -> LambdaLR:
    """Return a linear warm-up and decay over `step_count` steps, set to the 0-based `first_step`.

    `warmup` is the fraction of the steps before the peak. The schedule has no other state, so a run can resume.
    """
    warmup_steps = int(step_count * warmup)
    get_factor, *_ = get_linear_schedule_with_warmup(optimizer, warmup_steps, step_count).lr_lambdas
    # transformers' warm-up starts at a rate of 0, which wastes a step, so it is shifted by one.
    return LambdaLR(optimizer, lambda step: get_factor(step + (step < warmup_steps)), last_epoch=first_step - 1)
