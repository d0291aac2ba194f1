"""The encoder architectures that run on packed tokens, and the few ways in which they differ.

Any other encoder takes the padded path, which needs no description of its modules.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from transformers import AutoModel, AutoModelForSequenceClassification, PreTrainedConfig, PreTrainedModel
from transformers.initialization import no_init_weights

from sentkit.modeling.bigrams import BIGRAM_START_KEY, BigramEmbedding

ATTENTION_HEAD_COUNT_KEY = "sentkit_attention_heads"
"""The configuration key of a pruned encoder's attention head count. Pruning does not change the head size."""
# The graph holds [texts, heads, length, length] attention scores. For 64 texts and 16 heads, this is the largest power
# of 2 that keeps them under TensorRT's limit of 2 ** 31 elements.
_MAX_ATTENTION_LENGTH = 1024


@dataclass(frozen=True)
class Block:
    """The submodule paths, within a transformer layer, of an attention or feed-forward block."""

    input_projections: tuple[str, ...]
    output_projection: str
    layer_norm: str
    """It normalises the sum of the block's input and its output projection."""


@dataclass(frozen=True)
class ArchitectureSpec:
    """The submodule paths and configuration keys of an architecture with BERT's layers."""

    layers: str
    """The list of transformer layers, within the encoder."""
    dense: str
    """The first of a stock sequence classifier's two linear layers."""
    activation: Callable[[Tensor], Tensor]
    output: str
    """The second of those linear layers."""
    attention: Block
    """Its input projections are the query, the key and the value."""
    feed_forward: Block
    feed_forward_size_key: str
    """The configuration key of the feed-forward block's intermediate size."""
    positions_skip_padding: bool = False
    """Positions count from the padding id, and do not count padding tokens."""


_BERT = ArchitectureSpec(
    layers="encoder.layer",
    dense="bert.pooler.dense",
    activation=torch.tanh,
    output="classifier",
    attention=Block(
        ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention.output.dense",
        "attention.output.LayerNorm",
    ),
    feed_forward=Block(("intermediate.dense",), "output.dense", "output.LayerNorm"),
    feed_forward_size_key="intermediate_size",
)
_ROBERTA = replace(_BERT, dense="classifier.dense", output="classifier.out_proj", positions_skip_padding=True)
_DISTILBERT = ArchitectureSpec(
    layers="transformer.layer",
    dense="pre_classifier",
    activation=torch.relu,
    output="classifier",
    attention=Block(("attention.q_lin", "attention.k_lin", "attention.v_lin"), "attention.out_lin", "sa_layer_norm"),
    feed_forward=Block(("ffn.lin1",), "ffn.lin2", "output_layer_norm"),
    feed_forward_size_key="hidden_dim",
)

ARCHITECTURES = {
    "bert": _BERT,
    "roberta": _ROBERTA,
    "xlm-roberta": _ROBERTA,
    "camembert": _ROBERTA,
    "distilbert": _DISTILBERT,
    "ernie": replace(_BERT, dense="ernie.pooler.dense"),
    "electra": replace(_BERT, dense="classifier.dense", activation=nn.functional.gelu, output="classifier.out_proj"),
}


def is_packed(config: PreTrainedConfig) -> bool:
    """Whether the encoder `config` runs on packed tokens. Otherwise it runs on a padded batch."""
    return config.model_type in (*ARCHITECTURES, "modernbert")


def is_prunable(config: PreTrainedConfig) -> bool:
    """Whether the encoder `config` has BERT's layers, and embeddings of the same width."""
    return (
        config.model_type in ARCHITECTURES
        and getattr(config, "embedding_size", config.hidden_size) == config.hidden_size
    )


def set_layer_count(config: PreTrainedConfig, layer_count: int) -> None:
    """Restrict the encoder `config` to its first `layer_count` layers."""
    config.num_hidden_layers = layer_count
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:layer_count]


def get_attention_head_count(config: PreTrainedConfig) -> int:
    """Return the attention heads in each layer of the encoder `config`, after any pruning."""
    return int(getattr(config, ATTENTION_HEAD_COUNT_KEY, config.num_attention_heads))


def make_encoder(config: PreTrainedConfig) -> PreTrainedModel:
    """Return the encoder for `config`, with uninitialised weights."""
    with no_init_weights():
        encoder = AutoModel.from_config(config)
        configure_pooler(encoder)
        if not (architecture := ARCHITECTURES.get(config.model_type)):
            return encoder
        hidden_size = config.hidden_size
        if (start_id := getattr(config, BIGRAM_START_KEY, None)) is not None:
            encoder.set_input_embeddings(BigramEmbedding(config.vocab_size, hidden_size, start_id))
        if (
            attention_size := hidden_size // config.num_attention_heads * get_attention_head_count(config)
        ) < hidden_size:
            for layer in encoder.get_submodule(architecture.layers):
                for name in architecture.attention.input_projections:
                    layer.set_submodule(name, nn.Linear(hidden_size, attention_size))
                layer.set_submodule(architecture.attention.output_projection, nn.Linear(attention_size, hidden_size))
    return encoder


def make_meta_classifier(config: PreTrainedConfig, label_count: int = 2) -> PreTrainedModel:
    """Return the stock sequence classifier for the encoder `config` on the meta device, which allocates no weights."""
    config = copy.deepcopy(config)
    config.problem_type, config.num_labels = None, label_count
    with torch.device("meta"):
        return AutoModelForSequenceClassification.from_config(config, attn_implementation="eager", dtype=torch.float32)


def allocate_weights(module: nn.Module, classifier: PreTrainedModel) -> None:
    """Give `module`, a part of the meta `classifier`, newly initialised weights on the CPU."""
    for submodule in module.to_empty(device="cpu").modules():
        if reset_parameters := getattr(submodule, "reset_parameters", None):
            reset_parameters()
        elif list(submodule.parameters(recurse=False)):
            classifier._init_weights(submodule)


def configure_pooler(encoder: PreTrainedModel) -> None:
    """Give `encoder` a pooler only on the padded path, and only if its stock classifier's encoder has one."""
    classifier = None if is_packed(encoder.config) else make_meta_classifier(encoder.config)
    if not (classifier and (pooler := getattr(classifier.base_model, "pooler", None))):
        encoder.pooler = None
    elif getattr(encoder, "pooler", None) is None:
        allocate_weights(pooler, classifier)
        encoder.pooler = pooler


def get_max_length(config: PreTrainedConfig) -> int:
    """Return the maximum token count of a text for the encoder `config`."""
    if architecture := ARCHITECTURES.get(config.model_type):
        reserved_count = config.pad_token_id + 1 if architecture.positions_skip_padding else 0
        return int(config.max_position_embeddings - reserved_count)
    position_count = getattr(config, "max_position_embeddings", _MAX_ATTENTION_LENGTH)
    for name, module in make_meta_classifier(config).named_modules():
        if name.endswith(".position_embeddings") and getattr(module, "padding_idx", None) is not None:
            position_count -= module.padding_idx + 1  # positions count from the padding id
    return int(min(position_count, _MAX_ATTENTION_LENGTH))
