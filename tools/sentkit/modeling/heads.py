"""Classification heads, which map the encoder's output to the logits of one label column."""

from collections.abc import Callable

from torch import Tensor, nn
from transformers import PreTrainedConfig

from sentkit.modeling.architectures import ARCHITECTURES
from sentkit.modeling.hierarchy import HierarchicalPooler
from sentkit.modeling.pooling import (
    HIDDEN_SIZE,
    AttentionPooler,
    ConvolutionPooler,
    EncoderOutput,
    MeanPooler,
    Pooler,
    RecurrentPooler,
)
from sentkit.modeling.recurrent import Recurrent
from sentkit.modeling.stock_head import StockHead
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.manifest import Head


class ClsHead(nn.Module):
    """The first token's vector through two linear layers, as in the stock sequence classifiers."""

    def __init__(self, dense: nn.Linear, activation: Callable[[Tensor], Tensor], output: nn.Linear) -> None:
        super().__init__()
        self.dense = dense
        self.activation = activation
        self.dropout = nn.Dropout(0.1)
        self.output = output

    def forward(self, first_tokens: Tensor) -> Tensor:
        logits: Tensor = self.output(self.dropout(self.activation(self.dense(first_tokens))))
        return logits


class PooledHead(nn.Module):
    """A pooler over all tokens, followed by one linear layer."""

    def __init__(self, pooler: Pooler, dropout: float, label_count: int) -> None:
        super().__init__()
        self.pooler = pooler
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(pooler.output_size, label_count)

    def forward(self, encoder_output: EncoderOutput) -> Tensor:
        logits: Tensor = self.output(self.dropout(self.pooler(encoder_output)))
        return logits


def make_head(head: Head, config: PreTrainedConfig) -> ClsHead | StockHead | PooledHead:
    """Return an untrained module for `head`, on the encoder `config`."""
    input_size, label_count = config.hidden_size, len(head.labels)
    if head.kind == "cls" and config.model_type not in ARCHITECTURES:
        return StockHead(config, label_count)
    if head.kind == "cls":
        return ClsHead(
            nn.Linear(input_size, input_size),
            ARCHITECTURES[config.model_type].activation,
            nn.Linear(input_size, label_count),
        )
    poolers: dict[HeadKind, tuple[Callable[[], Pooler], float]] = {
        "mean": (lambda: MeanPooler(input_size), 0.1),
        "attention": (lambda: AttentionPooler(input_size), 0.3),
        "han": (lambda: HierarchicalPooler(input_size, config.vocab_size), 0.3),
        "rtb": (lambda: ConvolutionPooler(input_size, with_gru=True), 0.0),
        "textcnn": (lambda: ConvolutionPooler(input_size), 0.5),
        "lstm": (lambda: RecurrentPooler(Recurrent("LSTM", input_size, HIDDEN_SIZE, bidirectional=False)), 0.3),
        "bilstm": (lambda: RecurrentPooler(Recurrent("LSTM", input_size, HIDDEN_SIZE)), 0.3),
        "bigru": (lambda: RecurrentPooler(Recurrent("GRU", input_size, HIDDEN_SIZE)), 0.3),
        "bigru-attention": (lambda: AttentionPooler(input_size, Recurrent("GRU", input_size, HIDDEN_SIZE)), 0.3),
    }
    make_pooler, dropout = poolers[head.kind]
    return PooledHead(make_pooler(), dropout, label_count)
