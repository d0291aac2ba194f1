"""Conversion between the models of stock transformers and a `Network`."""

import copy
from typing import NamedTuple

import torch
from torch import nn
from transformers import AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.models.auto import modeling_auto

from sentkit.modeling.architectures import ARCHITECTURES, ATTENTION_HEAD_COUNT_KEY, is_packed, make_meta_classifier
from sentkit.modeling.bigrams import BIGRAM_START_KEY
from sentkit.modeling.network import Network
from sentkit.modeling.padded_path import prepare_padded_network
from sentkit.modeling.stock_head import find_output_layer
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.manifest import Manifest

_SPARSE_ATTENTION = "has sparse attention whose pattern depends on the batch's length, so one graph cannot hold it"
_UNSUPPORTED_CAUSES = {
    **dict.fromkeys(("big_bird", "longformer", "mra", "reformer"), _SPARSE_ATTENTION),
    "funnel": "pools neighbouring tokens, padding included, so a text's prediction would depend on its batch",
    "xlnet": "classifies the last token of a batch that is padded on the left, and sentkit pads on the right",
}


class StockClassifier(NamedTuple):
    """A stock sequence classifier, and the layer within it that outputs the logits."""

    model: PreTrainedModel
    output_layer: nn.Linear


def check_architecture(name: str, config: PreTrainedConfig) -> None:
    """Raise InputError if sentkit cannot run the checkpoint `name`, whose configuration is `config`."""
    if cause := _find_architecture_error(config):
        raise InputError(
            f'{name} has the architecture "{config.model_type}", which sentkit does not support: it {cause}. '
            "Choose an encoder such as BERT, RoBERTa, ModernBERT or DeBERTa."
        )


def _find_architecture_error(config: PreTrainedConfig) -> str | None:
    model_type = config.model_type
    if model_type in _UNSUPPORTED_CAUSES:
        return _UNSUPPORTED_CAUSES[model_type]
    if getattr(config, "is_encoder_decoder", False):
        return "is an encoder-decoder"
    if getattr(config, "is_decoder", False) or (
        model_type in modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and model_type not in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    ):
        return "is a decoder"
    if model_type not in modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES:
        return "has no sequence classifier in transformers"
    position_type = getattr(config, "position_embedding_type", None) or "absolute"
    if position_type.startswith("relative_key") or (position_type != "absolute" and model_type in ARCHITECTURES):
        return f'has position_embedding_type="{position_type}", which transformers 5 ignores, with wrong predictions'
    if missing_keys := [
        key
        for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
        if not hasattr(config, key)
    ]:
        return f"is not a plain text encoder (its configuration has no {missing_keys[0]})"
    if not is_packed(config):
        try:
            make_meta_classifier(config)
        except ImportError as error:
            return f"needs another package ({' '.join(str(error).split()).partition('. ')[0]})"
    return None


def describe_path(config: PreTrainedConfig) -> str:
    """Return a sentence that says whether the encoder `config` runs on packed tokens or on a padded batch."""
    if is_packed(config):
        return f"The {config.model_type} encoder takes the packed path: its linear layers compute no padding."
    return f"The {config.model_type} encoder takes the padded path: each batch is padded to its longest text."


def create_network(encoder: PreTrainedModel, manifest: Manifest) -> Network:
    """Return a network with untrained heads on a checkpoint's `encoder`. Raise InputError if that cannot work."""
    network = Network(encoder, manifest)
    if not network.is_packed:
        prepare_padded_network(manifest.base, network)
    return network


def convert_from_stock(classifier: PreTrainedModel, manifest: Manifest) -> Network:
    """Return a network with the logits of `classifier`, which is unusable afterwards. `manifest` has one "cls" head."""
    modules = dict(classifier.named_modules())  # before Network removes the encoder's pooler
    network = create_network(classifier.base_model, manifest)
    if architecture := network.architecture:
        network.heads[0].dense, network.heads[0].output = modules[architecture.dense], modules[architecture.output]
    else:
        stock, weights = network.heads[0].get_submodule("stock"), classifier.state_dict()
        stock.load_state_dict({key: weights[key] for key in stock.state_dict()})
    return network


@torch.no_grad()
def make_stock_classifier(name: str, network: Network, manifest: Manifest) -> StockClassifier:
    """Return the stock classifier with the labels and raw logits of `network`. Raise InputError if there is none.

    `name` identifies the model in the error message.
    """
    head, *other_heads = manifest.heads
    if other_heads or head.kind != "cls":
        cause = f"{1 + len(other_heads)} heads" if other_heads else f'a "{head.kind}" head'
        raise InputError(f'{name} has {cause}, and a stock classifier has one "cls" head. Export it to ONNX instead.')
    config = copy.deepcopy(network.encoder.config)
    if hasattr(config, BIGRAM_START_KEY):
        raise InputError(
            f"{name} has bigram embeddings, which a stock encoder lacks. Export it to ONNX, or distil "
            f"a student with {format_parameter('bigrams', False)}."
        )
    vars(config).pop(ATTENTION_HEAD_COUNT_KEY, None)
    config.id2label = dict(enumerate(head.labels))
    config.label2id = {label: label_id for label_id, label in config.id2label.items()}
    classifier = AutoModelForSequenceClassification.from_config(config, attn_implementation="eager").eval()
    stock_weights = classifier.base_model.state_dict()
    for key, weight in network.encoder.state_dict().items():
        # A stock layer has all of its attention heads. Those that were pruned get zero weights.
        stock_weights[key].zero_()[tuple(map(slice, weight.shape))] = weight
    if architecture := network.architecture:
        for key, path in {"dense": architecture.dense, "output": architecture.output}.items():
            classifier.get_submodule(path).load_state_dict(network.heads[0].get_submodule(key).state_dict())
    else:
        classifier.load_state_dict(network.heads[0].get_submodule("stock").state_dict(), strict=False)
    return StockClassifier(classifier, find_output_layer(classifier))
