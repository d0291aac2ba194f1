"""The trial run of an encoder on the padded path, whose stock code sentkit knows nothing about."""

import torch
from torch import Tensor

from sentkit.modeling.network import Network
from sentkit.modeling.torch_runner import convert_to_torch
from sentkit.runtime.errors import InputError
from sentkit.runtime.packing import PackedBatch, build_input_tensors

_RELATIVE_TOLERANCE = 1e-4
_SHORT_LENGTH, _LONG_LENGTH = 5, 24


def prepare_padded_network(name: str, network: Network) -> None:
    """Freeze the parameters of `network` that no logit depends on, which DDP would reject.

    Raise InputError if the encoder of the checkpoint `name` fails on a padded batch, or if padding changes its output.
    """
    config = network.encoder.config
    prefix = f'{name} has the architecture "{config.model_type}", which'
    sequence = torch.linspace(config.vocab_size // 4, config.vocab_size // 2, _LONG_LENGTH).long().tolist()
    long_sequence = sequence[: network.max_length]
    short_sequence = long_sequence[:-1][:_SHORT_LENGTH]
    was_training = network.training
    try:
        outputs = [_run_batch(network.eval(), batch) for batch in ([short_sequence], [short_sequence, long_sequence])]
    except Exception as error:  # stock code raises any type for an input that it lacks
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise InputError(
            f"{prefix} fails on token ids and a mask with {network.layer_count} layers "
            f"({type(error).__name__}: {cause}). Choose another encoder."
        ) from error
    finally:
        network.train(was_training)
    for alone, padded in zip(*outputs, strict=True):
        if not (alone - padded).abs().max() <= _RELATIVE_TOLERANCE * alone.abs().max().clamp(min=1):
            raise InputError(
                f"{prefix} does not mask padding, so a text's prediction would depend on the other texts in its "
                "batch. Choose another encoder."
            )
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    if (logits := outputs[0][0]).requires_grad:
        gradients = torch.autograd.grad(logits, parameters, torch.ones_like(logits), allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is not None)


def _run_batch(network: Network, sequences: list[list[int]]) -> tuple[Tensor, Tensor]:
    """Return the logits and the last hidden states of the first of `sequences`."""
    states: list[Tensor] = []
    input_tensors = build_input_tensors(PackedBatch.from_sequences(sequences))
    with network.encoder.register_forward_hook(lambda _, __, output: states.append(output.last_hidden_state)):
        logits = network(**convert_to_torch(input_tensors, network.encoder.device))
    return logits[0], states[0][0, : len(sequences[0])]
