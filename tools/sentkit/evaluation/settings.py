"""The settings of evaluations and comparisons, and the one that all gates share."""

from dataclasses import dataclass

from sentkit.settings import Settings, declare_setting

DEFAULT_MAX_DROP = 1.0


def declare_max_drop() -> float:
    """Return the field for a `max_drop` setting."""
    return declare_setting(
        DEFAULT_MAX_DROP,
        "The largest accepted drop in a head's score, such as macro-F1.",
        metavar="POINTS",
        ge=-100,
        le=100,
    )


@dataclass(frozen=True)
class ErrorFileSettings(Settings):
    max_errors: int = declare_setting(200, "The largest number of posts in the file of errors.", ge=1)


@dataclass(frozen=True)
class CompareSettings(Settings):
    """When `compare_models` refuses the new model."""

    max_drop: float = declare_max_drop()
    strict: bool = declare_setting(
        False,
        "Also refuse a model that scores no worse if the verdict is inconclusive, as a release does.",
        option="--strict",
    )
    allow_new_labels: bool = declare_setting(
        False, "Accept a new model that lacks a head of the old one.", option="--allow-new-labels"
    )
