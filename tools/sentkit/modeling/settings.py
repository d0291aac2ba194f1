"""The settings of `import_model`."""

from collections.abc import Sequence
from dataclasses import dataclass

from sentkit.runtime.choices import Preset, TaskName, Truncation
from sentkit.settings import Settings, declare_setting


def declare_truncation(default: str) -> Truncation | None:
    """Return the field `truncation`, which training and import share. Its help ends with the `default`."""
    choices = "For a long text: keep its start, its end or both, or score all of it in windows."
    return declare_setting(None, f"{choices} By default, {default}.")


def declare_revision() -> str | None:
    """Return the field `revision`, which training and import share."""
    return declare_setting(None, "The checkpoint's branch, tag or commit on the hub. By default, main.", metavar="NAME")


@dataclass(frozen=True)
class ImportSettings(Settings):
    """How a Hugging Face classifier is converted."""

    labels: Sequence[str] = declare_setting((), "New label names, in the order of their ids.", metavar="A,B,...")
    max_length: int | None = declare_setting(
        None, "Tokens after which a text is truncated. By default, the checkpoint's limit.", ge=3
    )
    truncation: Truncation | None = declare_truncation("as the checkpoint does")
    revision: str | None = declare_revision()
    cleaner: Preset = declare_setting(
        "auto",
        "The text normalisation that the model was trained with. cardiffnlp writes @user and http, bertweet writes "
        "@USER and HTTPURL, and auto is only what its tokenizer does.",
    )
    task: TaskName | None = declare_setting(None, "What the logits mean. By default, the checkpoint's problem_type.")
    aspect_column: str | None = declare_setting(
        None, "For a model of text pairs: the name of the column with the second text, the aspect.", metavar="NAME"
    )
