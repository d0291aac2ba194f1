"""How posts are read and split."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import ParameterError
from sentkit.settings import Settings, declare_seed, declare_setting

SPLIT_NAMES = ("train", "valid", "test")


@dataclass(frozen=True)
class ReadOptions(Settings):
    """Which columns of a file or frame hold the posts, and how they are decoded."""

    text_column: str | None = declare_setting(
        None, "The column of texts, by name or number. By default, detected.", metavar="COLUMN"
    )
    label_columns: Sequence[str] = declare_setting(
        (),
        "One column for each head, by name or number. By default, detected.",
        option="--label-column",
        metavar="COLUMN",
    )
    tasks: Mapping[str, TaskName] = declare_setting(
        {},
        "The task of a label column: multiclass, multilabel or regression. By default, inferred from its cells.",
        option="--task",
        metavar="COLUMN=TASK",
    )
    aspect_column: str | None = declare_setting(
        None,
        "The column of the entity or topic toward which each text is classified, by name or number. "
        "By default, the model's.",
        metavar="COLUMN",
    )
    label_map: Mapping[str, str] = declare_setting(
        {},
        "Labels to rename. An empty NEW is a missing label, and NA=NA keeps a null word as a class.",
        metavar="OLD=NEW",
    )
    encoding: str | None = declare_setting(None, "The encoding of a text file. By default, detected.", metavar="NAME")
    group_column: str | None = declare_setting(
        None, "Keep posts that share a value in this column, such as a user, in one split.", metavar="COLUMN"
    )


@dataclass(frozen=True)
class SplitSettings(ReadOptions):
    """The settings of `write_splits`."""

    ratios: str | Sequence[float] = declare_setting(
        "8:1:1", "The relative sizes of the splits. One of size 0 is not written.", metavar="TRAIN:VALID:TEST"
    )
    parquet: bool = declare_setting(False, "Write Parquet instead of JSONL.", option="--parquet")
    seed: int = declare_seed()

    def parse_ratios(self) -> dict[str, float]:
        """Return the positive `ratios` by the split's name, or raise ParameterError."""
        items = re.split(r"\s*[:：,/]\s*", self.ratios.strip()) if isinstance(self.ratios, str) else self.ratios
        if len(items) != len(SPLIT_NAMES) or not all(
            re.fullmatch(r"\d{0,9}\.?\d{1,9}", item) if isinstance(item, str) else item >= 0 for item in items
        ):
            raise ParameterError("ratios", self.ratios, "is invalid. Write train:valid:test, like 8:1:1.")
        ratios = {name: float(item) for name, item in zip(SPLIT_NAMES, items, strict=True) if float(item)}
        if "train" not in ratios or len(ratios) < 2:
            raise ParameterError("ratios", self.ratios, "is invalid. Only one of valid and test may be 0.")
        return ratios


@dataclass(frozen=True)
class CorrectSettings(ReadOptions):
    """The settings of `write_corrected_posts`."""

    allow_new_labels: bool = declare_setting(
        False, "Accept a corrected label that the model does not have.", option="--allow-new-labels"
    )


TEXT_SETTINGS = ReadOptions.select_fields("text_column", "aspect_column", "encoding")
LABEL_SETTINGS = ReadOptions.select_fields(exclude=["tasks", "group_column"])
