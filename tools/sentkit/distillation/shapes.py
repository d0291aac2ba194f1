"""The shapes of encoders, and the candidates for a student."""

import copy
from dataclasses import dataclass, replace
from typing import Self

from transformers import BertConfig, PreTrainedConfig

from sentkit.distillation.settings import DistillSettings
from sentkit.modeling.architectures import (
    ARCHITECTURES,
    ATTENTION_HEAD_COUNT_KEY,
    get_attention_head_count,
    get_max_length,
    is_prunable,
)
from sentkit.modeling.bigrams import BIGRAM_START_KEY
from sentkit.runtime.errors import InputError, ParameterError

_MIN_HIDDEN_SIZE = 16
# The most layers, and the divisors of the teacher's hidden size, attention heads and neurons. Fastest first.
_CANDIDATES = ((4, 6, 6, 12), (6, 3, 6, 12), (12, 3, 6, 8), (12, 2, 4, 6), (24, 1, 4, 8))


@dataclass(frozen=True)
class EncoderShape:
    """The sizes of an encoder. `attention_heads` and `neurons` are those of each layer."""

    layers: int
    hidden_size: int
    attention_heads: int
    head_size: int
    neurons: int
    bigrams: bool = False

    @classmethod
    def from_config(cls, config: PreTrainedConfig) -> Self:
        """Return the shape of the encoder `config` or, if it cannot be pruned, of a BERT of its size."""
        architecture = ARCHITECTURES.get(config.model_type)
        return cls(
            config.num_hidden_layers,
            config.hidden_size,
            get_attention_head_count(config),
            config.hidden_size // config.num_attention_heads,
            getattr(config, architecture.feed_forward_size_key) if architecture else 4 * config.hidden_size,
            hasattr(config, BIGRAM_START_KEY),
        )

    def make_config(self, teacher_config: PreTrainedConfig, start_id: int) -> PreTrainedConfig:
        """Return a copy of `teacher_config` with this shape, or a BERT's if the teacher cannot be pruned.

        `start_id` is the first token of each text.
        """
        if is_prunable(teacher_config):
            config = copy.deepcopy(teacher_config)
        else:
            config = BertConfig(
                vocab_size=teacher_config.vocab_size,
                pad_token_id=getattr(teacher_config, "pad_token_id", None),
                max_position_embeddings=get_max_length(teacher_config),
            )
        if hasattr(config, "embedding_size"):
            config.embedding_size = self.hidden_size
        for key in (ATTENTION_HEAD_COUNT_KEY, BIGRAM_START_KEY):
            vars(config).pop(key, None)
        config.num_hidden_layers, config.hidden_size = self.layers, self.hidden_size
        config.num_attention_heads = self.hidden_size // self.head_size
        config.update({ARCHITECTURES[config.model_type].feed_forward_size_key: self.neurons})
        if self.attention_heads < config.num_attention_heads:
            config.update({ATTENTION_HEAD_COUNT_KEY: self.attention_heads})
        if self.bigrams:
            config.update({BIGRAM_START_KEY: start_id})
        return config

    def __str__(self) -> str:
        return (
            f"{self.layers} layers of width {self.hidden_size}, {self.attention_heads} attention heads and "
            f"{self.neurons} neurons{', with bigrams' if self.bigrams else ''}"
        )


def list_student_shapes(teacher: EncoderShape, settings: DistillSettings) -> list[EncoderShape]:
    """Return the one shape that `settings` request or, if they set no size, the candidates from the fastest."""
    if not teacher.layers:
        raise InputError("This model has no encoder layers, so it cannot be distilled.")
    if settings.layers or settings.hidden_size or settings.attention_heads or settings.neurons:
        return [_make_requested_shape(teacher, settings)]
    shapes = []
    for max_layers, hidden_divisor, head_divisor, neuron_divisor in _CANDIDATES:
        hidden_size = max(teacher.hidden_size // hidden_divisor, min(_MIN_HIDDEN_SIZE, teacher.hidden_size))
        hidden_size = -(-hidden_size // teacher.head_size) * teacher.head_size
        shapes.append(
            replace(
                teacher,
                layers=min(teacher.layers, max_layers),
                hidden_size=hidden_size,
                attention_heads=max(1, teacher.attention_heads // head_divisor),
                neurons=max(1, teacher.neurons // neuron_divisor),
                bigrams=hidden_size < teacher.hidden_size if settings.bigrams is None else settings.bigrams,
            )
        )
    return list(dict.fromkeys(shapes))


def _make_requested_shape(teacher: EncoderShape, settings: DistillSettings) -> EncoderShape:
    def select_size(name: str, default: int, maximum: int) -> int:
        if (size := getattr(settings, name) or default) > maximum:
            raise ParameterError(name, size, f"must be at most {maximum} for this model.")
        return max(1, size)

    hidden_size = select_size("hidden_size", teacher.hidden_size, teacher.hidden_size)
    head_size = max(size for size in range(1, teacher.head_size + 1) if hidden_size % size == 0)
    max_heads = min(teacher.attention_heads, hidden_size // head_size)
    # A narrow student keeps every attention head that fits, which is the stock form.
    default_heads = max_heads if hidden_size < teacher.hidden_size else teacher.attention_heads // 4
    return EncoderShape(
        select_size("layers", teacher.layers, teacher.layers),
        hidden_size,
        select_size("attention_heads", default_heads, max_heads),
        head_size,
        select_size("neurons", teacher.neurons // 8, teacher.neurons),
        bool(settings.bigrams),
    )
