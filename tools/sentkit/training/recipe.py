"""The settings of a training run. Their names are also the keys of the TOML config."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from sentkit.modeling.settings import declare_revision, declare_truncation
from sentkit.runtime.choices import HeadKind, Preset, Truncation
from sentkit.runtime.errors import ParameterError, format_parameter
from sentkit.settings import Settings, declare_seed, declare_setting

Tracker = Literal["tensorboard", "mlflow", "wandb"]
UnlabelledMethod = Literal["masked-lm", "self-training"]


@dataclass(frozen=True)
class Recipe(Settings):
    """The settings of `train_model`."""

    base: str | Path | None = declare_setting(
        None,
        "A sentkit model or a checkpoint to continue from. By default, an encoder for the language.",
        metavar="NAME",
    )
    layers: int | None = declare_setting(
        None, "Keep only this many encoder layers; 0 keeps the embeddings. By default, all.", ge=0
    )
    head: HeadKind = declare_setting("cls", "The architecture that maps the encoder's output to logits.")
    epochs: int | None = declare_setting(None, "Passes over the posts. By default 3, or more for few posts.", ge=1)
    batch_size: int | None = declare_setting(
        None, "Posts in each forward pass. By default 32, or less for few posts.", ge=1
    )
    learning_rate: float | None = declare_setting(
        None, "The encoder's peak learning rate. By default, higher for a smaller encoder.", gt=0, le=1
    )
    max_length: int | None = declare_setting(
        None, "Tokens after which a text is truncated. By default 192, or more for long posts.", ge=3
    )
    seed: int = declare_seed()
    cleaner: Preset = declare_setting("auto", "The text normalisation; auto chooses by language.")
    truncation: Truncation | None = declare_truncation("head, or as a base model does")
    number: str | None = declare_setting(None, "Replace each number in a text with this string.", metavar="TEXT")
    replacements: Path | dict[str, str] | None = declare_setting(
        None, "Phrases and their replacements.", metavar="FILE"
    )
    stop_words: Path | tuple[str, ...] | None = declare_setting(None, "Words to remove.", metavar="FILE")
    head_learning_rate: float | None = declare_setting(
        None, "The heads' peak learning rate. By default, ten times the encoder's.", gt=0, le=1
    )
    layer_decay: float = declare_setting(1.0, "Each layer's learning rate relative to the layer above.", gt=0, le=1)
    weight_decay: float = declare_setting(0.01, "AdamW's weight decay.", ge=0)
    warmup: float = declare_setting(0.1, "The fraction of the steps in which the learning rate rises.", ge=0, lt=1)
    accumulation: int = declare_setting(1, "Batches in each optimiser step.", ge=1)
    gradient_checkpointing: bool = declare_setting(False, "Recompute activations to save memory.")
    patience: int | None = declare_setting(
        None,
        "Stop after this many epochs with no better validation score. By default 2, given 300 validation posts.",
        ge=1,
    )
    class_weights: Literal["none", "sqrt", "balanced"] = declare_setting("none", "Weight rare labels more.")
    label_smoothing: float = declare_setting(0.0, "The probability mass moved off the true label.", ge=0, lt=1)
    focal_gamma: float = declare_setting(0.0, "The exponent of the focal loss; 0 is cross-entropy.", ge=0)
    loss_weights: Literal["learned"] | dict[str, float] = declare_setting(
        {}, 'The weight of each head in the loss, or "learned".', option=False
    )
    fgm: float = declare_setting(0.0, "The norm of the adversarial perturbation of the embeddings.", ge=0)
    fgm_from_epoch: int = declare_setting(1, "The first epoch with FGM.", ge=1)
    ema: float = declare_setting(0.0, "The decay of the weights' moving average; 0 is off.", ge=0, lt=1)
    dropout: bool | None = declare_setting(None, "Use dropout. By default, only with more than one epoch.")
    thresholds: bool = declare_setting(False, "Fit a decision threshold for each label.")
    folds: int | None = declare_setting(None, "Also cross-validate, with this many folds.", ge=2, le=20)
    report_to: Sequence[Tracker] = declare_setting(
        (), "Experiment trackers that receive the settings, losses and scores."
    )
    revision: str | None = declare_revision()
    new_heads: bool = declare_setting(False, "Use only the encoder of a fine-tuned base, and train new heads.")
    replay: int | None = declare_setting(
        None, "Stored posts of a base model to train on again. By default, four for each new post.", ge=0
    )
    unlabelled_methods: Sequence[UnlabelledMethod] = declare_setting(
        get_args(UnlabelledMethod), "The methods to try on unlabelled posts. By default, both."
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layers == 0 and self.head == "cls":
            raise ParameterError(
                "head",
                self.head,
                f"needs at least one layer, got {format_parameter('layers', 0)}: without attention, [CLS] does not "
                f"depend on the input. Use {format_parameter('head', 'mean')}.",
            )
        if isinstance(self.loss_weights, dict) and min(self.loss_weights.values(), default=1) <= 0:
            raise ParameterError("loss_weights", self.loss_weights, "is invalid. Each weight should be above 0.")
