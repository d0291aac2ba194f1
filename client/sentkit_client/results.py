"""The description of a model, and its predictions."""

import json
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

# Enough for the tokenizer to work on one request while the engine works on another.
MIN_IN_FLIGHT = 3
MAX_UNKNOWN_FRACTION = 0.5
"""A text with a higher fraction is mostly unknown tokens."""


@dataclass(frozen=True, slots=True)
class Prediction:
    """One head's prediction."""

    label: str
    """For a multilabel head, `labels` as a JSON array. For a regression head, `score` as text."""
    confidence: float
    """The probability of `label`, or of a multilabel head's least certain decision. NaN for a regression head."""
    probabilities: dict[str, float]
    """Empty for a regression head."""
    uncertain: bool
    """Whether the confidence is under the client's `min_confidence`, or the text is mostly unknown tokens."""
    score: float | None = None
    """A regression head's prediction, in the units of its column."""
    task: str = "multiclass"

    @property
    def labels(self) -> list[str]:
        """The predicted labels, in the head's order: any number for a multilabel head, and none for a regression."""
        if self.task == "multilabel":
            return list(json.loads(self.label))
        return [self.label] if self.task == "multiclass" else []

    @property
    def entropy(self) -> float:
        """In nats: 0 for a one-hot distribution, and the log of the label count for a uniform one.

        For a multilabel head, it is the sum of the labels' binary entropies. For a regression head, it is 0.
        """
        probabilities = list(self.probabilities.values())
        if self.task == "multilabel":
            probabilities += [1 - p for p in probabilities]
        return sum(-p * math.log(p) for p in probabilities if p > 0)


@dataclass(frozen=True, slots=True)
class Result:
    """Every head's prediction for one text. The attributes of `Prediction`, except `uncertain`, are the first's."""

    heads: dict[str, Prediction]
    truncated: bool
    """Whether part of the text was not scored, because it exceeded the model's token limit."""
    release: str
    unknown_token_fraction: float = 0.0
    """The fraction of the text's tokens that are unknown to the model. It is 0 if the server does not report it."""

    @property
    def mostly_unknown(self) -> bool:
        """Whether over half of the text's tokens are unknown, which makes every prediction uncertain."""
        return self.unknown_token_fraction > MAX_UNKNOWN_FRACTION

    @property
    def _first_head(self) -> Prediction:
        return next(iter(self.heads.values()))

    @property
    def label(self) -> str:
        return self._first_head.label

    @property
    def labels(self) -> list[str]:
        return self._first_head.labels

    @property
    def score(self) -> float | None:
        return self._first_head.score

    @property
    def confidence(self) -> float:
        return self._first_head.confidence

    @property
    def probabilities(self) -> dict[str, float]:
        return self._first_head.probabilities

    @property
    def entropy(self) -> float:
        return self._first_head.entropy

    @property
    def uncertain(self) -> bool:
        """Whether any head's prediction is uncertain."""
        return any(head.uncertain for head in self.heads.values())


@dataclass(frozen=True)
class ModelInfo:
    heads: Mapping[str, Sequence[str]]
    """Each head's labels, in the order of the probabilities."""
    release: str
    """Changes whenever the model or its engine does."""
    max_batch_size: int
    max_text_bytes: int
    max_in_flight: int = field(default=MIN_IN_FLIGHT, compare=False, repr=False)
    """The requests that one call may have pending at a replica, given the length of its queues."""
    tasks: Mapping[str, str] = field(default_factory=dict)
    """The task of each head: "multiclass", "multilabel" or "regression"."""
    aspect_column: str | None = None
    """If the model takes an aspect with each text, the name of the column that had them in training."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tasks", {name: self.tasks.get(name, "multiclass") for name in self.heads})

    def build_results(
        self,
        labels: Iterable[Sequence[str]],
        probabilities: Iterable[Sequence[float]],
        truncated: Iterable[bool],
        min_confidence: float,
        unknown_fractions: Iterable[float] | None = None,
    ) -> list[Result]:
        """Return a result for each row of `labels`, `probabilities`, `truncated` and `unknown_fractions`.

        A prediction is uncertain if its confidence is below `min_confidence`, or its text is mostly unknown tokens.
        """
        results, truncated = [], list(truncated)
        if unknown_fractions is None:
            unknown_fractions = [0.0] * len(truncated)
        rows = zip(labels, probabilities, truncated, unknown_fractions, strict=True)
        for label_row, probability_row, is_truncated, unknown_fraction in rows:
            heads, start = {}, 0
            for (head, label_names), label in zip(self.heads.items(), label_row, strict=True):
                by_label = dict(zip(label_names, probability_row[start : start + len(label_names)], strict=True))
                task, score = self.tasks[head], None
                if task == "multiclass":
                    confidence = by_label[label]
                elif task == "multilabel":
                    predicted = json.loads(label)
                    confidence = min(p if name in predicted else 1 - p for name, p in by_label.items())
                else:
                    confidence, by_label, score = math.nan, {}, probability_row[start]
                is_uncertain = confidence < min_confidence or unknown_fraction > MAX_UNKNOWN_FRACTION
                heads[head] = Prediction(label, confidence, by_label, is_uncertain, score, task)
                start += len(label_names)
            results.append(Result(heads, is_truncated, self.release, unknown_fraction))
        return results
