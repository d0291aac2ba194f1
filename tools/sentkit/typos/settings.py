"""The settings of `sentkit data typos`."""

from dataclasses import dataclass
from pathlib import Path

from sentkit.data.settings import ReadOptions
from sentkit.settings import declare_setting


@dataclass(frozen=True)
class TypoSettings(ReadOptions):
    """The settings of `propose_replacements`."""

    model: str | Path = declare_setting(
        "google-bert/bert-base-chinese",
        "The masked language model that verifies each candidate: a hub name or a directory.",
        metavar="NAME",
    )
    min_count: int = declare_setting(1, "Skip a phrase that occurs fewer times than this.", ge=1)
    max_candidates: int = declare_setting(
        5000, "Verify at most this many phrases, the most frequent first. It bounds the run time.", ge=1
    )


TYPO_SETTINGS = TypoSettings.select_fields("text_column", "encoding", "model", "min_count", "max_candidates")
