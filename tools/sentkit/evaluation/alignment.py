"""The heads that two models have in common, and each model's outputs in the label space of those heads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from sentkit.data.labels import create_label_matcher
from sentkit.runtime.manifest import Head
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.labels import normalize_name
from sentkit.runtime.tasks.multilabel import DEFAULT_THRESHOLD

_MIN_PROBABILITY = 1e-30
_ABSENT_LABEL_LOGIT = -100.0  # below the log of _MIN_PROBABILITY


@dataclass(frozen=True)
class HeadMapping:
    """The conversion of the outputs of a model's head `source` to logits of the uncalibrated head `target`."""

    source: Head
    target: Head
    labels: tuple[str, ...]
    """For each label of `source`, that of `target`."""

    def convert_outputs(self, outputs: FloatArray) -> FloatArray:
        """Return logits from which `target` predicts what `source` does from its [texts, labels] `outputs`."""
        if self.target.task == "regression":
            return (outputs - self.target.score_offset) / (self.target.score_scale or 1.0)
        if self.target.task == "multilabel":
            rows = np.vstack([outputs, self.source.thresholds or [DEFAULT_THRESHOLD] * len(self.labels)])
            task = create_task(self.source)
            log_odds = np.column_stack([task.compute_log_odds(rows, index) for index in range(len(self.labels))])
            source_logits = log_odds[:-1] - log_odds[-1]
        else:
            source_logits = np.log(np.maximum(outputs, _MIN_PROBABILITY) / (self.source.thresholds or 1.0))
        logits = np.full((len(outputs), len(self.target.labels)), _ABSENT_LABEL_LOGIT)
        for label_id, column in zip(map(self.target.labels.index, self.labels), source_logits.T, strict=True):
            logits[:, label_id] = np.maximum(logits[:, label_id], column)  # a label map can merge labels
        return logits


@dataclass(frozen=True)
class HeadPair:
    """A head of the old model and its counterpart in the new one. Their common target has the labels of both."""

    old: HeadMapping
    new: HeadMapping

    @property
    def head(self) -> Head:
        return self.old.target


def match_heads(old_heads: Sequence[Head], new_heads: Sequence[Head], label_map: Mapping[str, str]) -> list[HeadPair]:
    """Return the heads that correspond, in the order of `new_heads`.

    Two heads correspond if they have the same task and name. Of the others, two correspond if each is the only one that
    has the task and a label of the other. Every score has the same label, so that applies to a regression head only if
    no other head is unmatched.

    Args:
        old_heads: The heads of the old model.
        new_heads: Those of the new model.
        label_map: Renames the labels of both.
    """
    candidates = [_pair_heads(old, new, label_map) for new in new_heads for old in old_heads if old.task == new.task]
    pairs = [pair for pair in candidates if pair.old.source.name == pair.new.source.name]

    def add_unique_pairs(options: Sequence[HeadPair]) -> None:
        options = [option for option in options if not any(_share_head(option, pair) for pair in pairs)]
        pairs.extend(option for option in options if sum(_share_head(option, other) for other in options) == 1)

    add_unique_pairs(
        [pair for pair in candidates if normalize_name(pair.old.source.name) == normalize_name(pair.new.source.name)]
    )
    is_only_pair = len(old_heads) == len(new_heads) == len(pairs) + 1
    add_unique_pairs(
        [
            pair
            for pair in candidates
            if (is_only_pair if pair.head.task == "regression" else set(pair.old.labels) & set(pair.new.labels))
        ]
    )
    return [pair for pair in candidates if pair in pairs]


def _share_head(first: HeadPair, second: HeadPair) -> bool:
    return first.old.source == second.old.source or first.new.source == second.new.source


def _pair_heads(old: Head, new: Head, label_map: Mapping[str, str]) -> HeadPair:
    """Return the pair of `old` and `new`, whose target has the name and the spellings of `new`."""
    new_labels = _rename_labels(new, label_map)
    match_label = create_label_matcher(new_labels)
    old_labels = tuple(match_label(label) or label for label in _rename_labels(old, label_map))
    # The scale of a score is the old head's, as it is in the gate of a release.
    target = create_task(old, calibrated=False).head.model_copy(
        update={"name": new.name, "labels": tuple(dict.fromkeys(new_labels + old_labels))}
    )
    return HeadPair(HeadMapping(old, target, old_labels), HeadMapping(new, target, new_labels))


def _rename_labels(head: Head, label_map: Mapping[str, str]) -> tuple[str, ...]:
    """Return the labels of `head` after `label_map`. One that is a value of the map already has its new name."""
    match_key, match_value = create_label_matcher(label_map), create_label_matcher(label_map.values())

    def rename_label(label: str) -> str:
        key = None if head.task == "regression" or match_value(label) else match_key(label)
        return label if key is None else " ".join(label_map[key].split()) or label

    return tuple(map(rename_label, head.labels))
