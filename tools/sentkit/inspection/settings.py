"""The settings of `sentkit data inspect`, `drift` and `agreement`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sentkit.data.settings import ReadOptions
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.settings import declare_seed, declare_setting


@dataclass(frozen=True)
class StatisticsSettings(ReadOptions):
    """The settings of `compute_statistics`."""

    model: Path | None = declare_setting(None, "Count tokens with this model's tokenizer.", metavar="DIRECTORY")
    base: str | Path | None = declare_setting(
        None, "Count tokens as training from this encoder would. By default, chosen by language.", metavar="NAME"
    )
    tokens: bool = declare_setting(True, "Count tokens, which may download a tokenizer.")
    seed: int = declare_seed()

    def __post_init__(self) -> None:
        super().__post_init__()
        if sum(map(bool, (self.model, self.base, not self.tokens))) > 1:
            raise InputError(
                f"Set only one of {format_parameter('model')}, {format_parameter('base')} "
                f"and {format_parameter('tokens', False)}."
            )


@dataclass(frozen=True)
class DriftSettings(ReadOptions):
    """The settings of `measure_drift`."""

    seed: int = declare_seed()


@dataclass(frozen=True)
class AgreementSettings(ReadOptions):
    """The settings of `measure_agreement`."""

    label_columns: Sequence[str] = declare_setting(
        (), "One column for each annotator, at least two.", option="--label-column", metavar="COLUMN"
    )
