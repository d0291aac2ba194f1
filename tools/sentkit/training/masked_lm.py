"""Continued pretraining of an encoder, by masked language modelling on a team's own posts."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput

from sentkit.io.progress import logger
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.modeling.network import Network
from sentkit.modeling.pooling import EncoderOutput
from sentkit.modeling.stock_head import PassThroughEncoder
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.errors import InputError
from sentkit.runtime.packing import IntArray, PackedBatch, compute_offsets
from sentkit.runtime.windows import Windows
from sentkit.training.bases import CheckpointBase
from sentkit.training.fine_tuning import FineTuning, Weights
from sentkit.training.objective import Objective, compute_logits_autocast

# Above BERT's 15%, so that one pass predicts more tokens (Wettig et al. 2023).
_PREDICTED_FRACTION = 0.25
_MASKED_FRACTION = 0.9  # the other predicted tokens stay, because fine-tuning has no mask token


class _TokenStates(nn.Module):
    """A head that returns the [texts, max_seqlen, hidden_size] states."""

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        return encoder_output.states


class MaskedLanguageObjective(Objective):
    """The cross-entropy of `head`, the masked language model of `checkpoint`, on the token states of `network`."""

    def __init__(self, network: Network, tokens: PackedBatch, head: PreTrainedModel, checkpoint: Checkpoint) -> None:
        super().__init__(network, tokens)
        network.heads = nn.ModuleList([_TokenStates()])
        self.head, self._mask_id = head, checkpoint.tokenizer.mask_token_id
        # The head has no logit for a token that sentkit added.
        self._vocabulary_size, self._special_ids = len(checkpoint.tokenizer), checkpoint.tokenizer.all_special_ids

    def forward(self, rows: IntArray) -> Tensor:
        ids, lengths = self.tokens[rows].flatten_ids(), self.tokens.lengths[rows]
        offsets, draws = compute_offsets(lengths), torch.rand(len(ids)).numpy() / _PREDICTED_FRACTION
        is_predicted = (draws < 1) & (ids < self._vocabulary_size) & ~np.isin(ids, self._special_ids)
        masked_ids = np.where(is_predicted & (draws < _MASKED_FRACTION), self._mask_id, ids).astype(ids.dtype)
        states = compute_logits_autocast(self.network, PackedBatch(masked_ids, offsets, lengths))
        indices = np.flatnonzero(is_predicted)
        text_indices = np.arange(len(rows)).repeat(lengths)[indices]
        states = states[text_indices.tolist(), (indices - offsets[text_indices]).tolist()]
        logits = self.head(inputs_embeds=BaseModelOutput(last_hidden_state=states[None]), return_dict=True).logits[0]
        y_true = torch.tensor(ids[indices], dtype=torch.long, device=logits.device)
        return nn.functional.cross_entropy(logits, y_true, reduction="sum") / max(1, len(indices))


def pretrain_encoder(fine_tuning: FineTuning, inputs: Sequence[ModelInput], output_directory: Path) -> Weights | None:
    """Return the encoder's weights after one pass over `inputs`, or None if the base has no masked language model."""
    base, manifest = fine_tuning.base, fine_tuning.manifest
    if not isinstance(base, CheckpointBase) or not base.config.num_hidden_layers:
        return None
    if (head := _load_head(base.checkpoint)) is None:
        return None
    # With a pooling head, the last layer computes the state of every token.
    heads = (manifest.heads[0].model_copy(update={"kind": "mean"}),)
    network = fine_tuning.load_network(manifest.model_copy(update={"heads": heads}))
    tokens = Windows.from_texts(fine_tuning.tokenizer(inputs), manifest.text).tokens
    objective = MaskedLanguageObjective(network, tokens, head, base.checkpoint)
    fine_tuning.run_objective(objective, None, output_directory, "masked-lm", [], is_single_pass=True)
    return network.state_dict()


def _load_head(checkpoint: Checkpoint) -> PreTrainedModel | None:
    """Return the masked language model in `checkpoint` without its encoder, and with a frozen output layer."""
    try:
        model, missing_weights = checkpoint.load_model(AutoModelForMaskedLM)
    except InputError as error:  # it has another head, or its architecture has no such class
        logger.debug("%s", error)
        return None
    if missing_weights or checkpoint.tokenizer.mask_token_id is None or model.get_output_embeddings() is None:
        return None
    setattr(model, model.base_model_prefix, PassThroughEncoder())
    # A checkpoint cannot hold tied weights. Only those that the logits use are trained, or DDP would reject them.
    for module in model.modules():
        is_trained = not any(module.children()) and module is not model.get_output_embeddings()
        for name, parameter in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(parameter.detach().clone(), is_trained))
    return model
