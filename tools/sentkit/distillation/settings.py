"""The settings of `distill`."""

from dataclasses import dataclass

from sentkit.evaluation.settings import declare_max_drop
from sentkit.settings import Settings, declare_seed, declare_setting

REPORT_PATH = "reports/distill.html"
"""Relative to the student's model directory."""


@dataclass(frozen=True)
class DistillSettings(Settings):
    """The student's shape, its training and its gate. Unless one of the four sizes is set, the shape is searched."""

    layers: int | None = declare_setting(None, "The student's encoder layers. By default, all of the teacher's.", ge=1)
    attention_heads: int | None = declare_setting(
        None, "Attention heads in each layer. By default, all that fit a narrow student, or a quarter.", ge=1
    )
    neurons: int | None = declare_setting(
        None, "Neurons in each feed-forward block. By default, an eighth of the teacher's.", ge=1
    )
    epochs: int = declare_setting(6, "The most passes over the posts and the generated texts.", ge=1)
    batch_size: int = declare_setting(32, "Texts in each optimiser step.", ge=1)
    learning_rate: float | None = declare_setting(
        None, "The peak learning rate. By default, higher for a narrower student.", gt=0, le=1
    )
    max_drop: float = declare_max_drop()
    min_agreement: float | None = declare_setting(
        None,
        "The lowest accepted agreement with the teacher. By default 85, or less if the accepted drop is above 1.5.",
        metavar="PERCENT",
        ge=0,
        le=100,
    )
    seed: int = declare_seed()
    hidden_size: int | None = declare_setting(
        None, "The student's width. With none of the four sizes set, distill searches for the fastest shape.", ge=8
    )
    time_budget: float = declare_setting(150.0, "The time for the whole distillation.", metavar="MINUTES", gt=0)
    generated_per_post: int = declare_setting(30, "The most texts that are generated for each post.", ge=0)
    bigrams: bool | None = declare_setting(
        None, "Add hashed bigram embeddings, which stock transformers lacks. By default, to narrow searched shapes."
    )
