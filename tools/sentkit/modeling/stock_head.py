"""The head of any stock sequence classifier, run by the classifier's own code."""

from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutput
from transformers.utils import ModelOutput

from sentkit.modeling.architectures import allocate_weights, make_meta_classifier
from sentkit.modeling.pooling import EncoderOutput


class PassThroughEncoder(nn.Module):
    """Replaces a classifier's encoder, so that several heads share one pass. It returns the output that it is given."""

    def forward(self, *args: Any, **kwargs: Any) -> ModelOutput:
        return next(value for value in (*args, *kwargs.values()) if isinstance(value, ModelOutput))


class StockHead(nn.Module):
    """The untrained stock classifier for the encoder `config` and `label_count` logits, without its encoder."""

    def __init__(self, config: PreTrainedConfig, label_count: int) -> None:
        super().__init__()
        self.stock = make_meta_classifier(config, label_count)
        setattr(self.stock, self.stock.base_model_prefix, PassThroughEncoder())
        allocate_weights(self.stock, self.stock)

    @property
    def output(self) -> nn.Linear:
        """The layer that outputs the logits."""
        return find_output_layer(self.stock)

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        logits: Tensor = self.stock(
            attention_mask=encoder_output.token_mask.long(),
            # Every classifier passes this argument to its encoder without reading it.
            inputs_embeds=encoder_output.stock_output or BaseModelOutput(last_hidden_state=encoder_output.states),
            return_dict=True,
        ).logits
        return logits


def find_output_layer(classifier: PreTrainedModel) -> nn.Linear:
    """Return the layer of the stock `classifier` that outputs the logits."""
    encoder_modules = set(classifier.base_model.modules())
    return [
        module
        for module in classifier.modules()
        if isinstance(module, nn.Linear)
        and module.out_features == classifier.config.num_labels
        and module not in encoder_modules
    ][-1]
