"""Word attributions by occlusion: each word is removed in turn, and the text is classified again."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, cast

import numpy as np

from sentkit.evaluation.words import Word, segment_words
from sentkit.runtime.aspects import join_inputs
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import CheckError
from sentkit.runtime.manifest import MAX_WINDOWED_TOKENS, Head
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks import create_task
from sentkit.serving.bulk import Classifier, list_head_outputs
from sentkit_client import Result

_MAX_TRUNCATED_WORDS = 1024
"""More than a model reads, unless it scores windows."""
_MAX_TRIALS_PER_ROUND = 128
_DECIMALS = 3
_MIN_RELATIVE_WEIGHT = 0.01  # with _DECIMALS, it drops the FP32 rounding errors of a score


@dataclass(frozen=True)
class WordWeight:
    word: str
    start: int
    end: int
    weight: float
    """The drop in the predicted label's log-odds, or in the score, without the word. Negative means a rise."""
    label: str | None = None
    """For a multilabel head, the predicted label that the weight is for."""


Explanation = dict[str, list[WordWeight]]
_Classify = Callable[[list[str]], list[Result]]


class _Target(NamedTuple):
    """A predicted `label` of the head `head_name` or, if that is None, its score."""

    head_name: str
    label: str | None


def explain(model: Classifier, text: str, result: Result, *, aspect: str | None = None) -> Explanation:
    """Return, for each head, the words of `text` by descending absolute weight in the `result` that `model` gave.

    A multilabel head has the words for each predicted label in turn. Every trial has the whole `aspect`, if the model
    takes one. A long text is first scored in spans of words, and then only the top spans' words are.
    """

    def classify_texts(texts: list[str]) -> list[Result]:
        return model.classify(join_inputs(texts, None if aspect is None else [aspect] * len(texts)))

    explanation: Explanation = {name: [] for name in result.heads}
    if not (targets := _list_targets(result)):
        return explanation
    words, baseline = _select_scored_words(classify_texts, text)
    # Fewer trials for a text that is scored in windows keep the total token count bounded.
    max_trial_count = _MAX_TRIALS_PER_ROUND * _MAX_TRUNCATED_WORDS // max(len(words), _MAX_TRUNCATED_WORDS)
    indices = list(range(len(words)))
    if len(words) > max_trial_count:
        span_size = math.ceil(len(words) / max_trial_count)
        spans = [slice(start, start + span_size) for start in range(0, len(words), span_size)]
        span_weights = np.abs(_score_spans(classify_texts, text, result, baseline, words, spans))
        # Each target's weights are relative to its largest, because a score has units.
        relative_weights = span_weights / np.maximum(span_weights.max(axis=0), np.finfo(float).tiny)
        ranking = np.argsort(-relative_weights.max(axis=1), kind="stable")
        indices = sorted([index for span_index in ranking for index in indices[spans[span_index]]][:max_trial_count])
    word_spans = [slice(index, index + 1) for index in indices]
    weights = _score_spans(classify_texts, text, result, baseline, words, word_spans)
    for target, column in zip(targets, weights.T, strict=True):
        prediction = result.heads[target.head_name]
        label = target.label if prediction.task == "multilabel" else None
        pairs = zip((words[index] for index in indices), _round_weights(column, prediction.score), strict=True)
        word_weights = [WordWeight(word.text, word.start, word.end, weight, label) for word, weight in pairs if weight]
        explanation[target.head_name] += sorted(word_weights, key=lambda word: -abs(word.weight))
    return explanation


def _list_targets(result: Result) -> list[_Target]:
    return [
        _Target(name, label)
        for name, prediction in result.heads.items()
        for label in (prediction.labels if prediction.score is None else [None])
    ]


def _round_weights(weights: FloatArray, score: float | None) -> list[float]:
    """Round away the noise in `weights`. For a `score`, the decimals follow its units."""
    decimals = _DECIMALS
    if score is not None and (magnitude := np.abs(weights).max(initial=abs(score) * _MIN_RELATIVE_WEIGHT)):
        decimals -= math.floor(math.log10(magnitude))
    return [round(weight, decimals) for weight in weights.tolist()]


def _keep_both_ends(words: list[Word], max_count: int) -> list[Word]:
    trailing_count = max_count // 4
    return words if len(words) <= max_count else words[: max_count - trailing_count] + words[-trailing_count:]


def _select_scored_words(classify_texts: _Classify, text: str) -> tuple[list[Word], Result]:
    """Return the words of `text`, without those in the middle that the model does not score, and their result."""
    words = segment_words(text)
    end_words = _keep_both_ends(words, _MAX_TRUNCATED_WORDS)
    (result,) = classify_texts([_join_words(text, end_words)])
    if len(end_words) == len(words) or result.truncated:
        return end_words, result
    words = _keep_both_ends(words, MAX_WINDOWED_TOKENS + _MAX_TRUNCATED_WORDS)
    return words, classify_texts([_join_words(text, words)])[0]


def _score_spans(
    classify_texts: _Classify, text: str, result: Result, baseline: Result, words: list[Word], spans: list[slice]
) -> FloatArray:
    """Return the [spans, targets] drop from `baseline` in each target of `result`, without each span."""
    trials = [_join_words(text, words[: span.start] + words[span.stop :]) for span in spans]
    results = [baseline, *classify_texts(trials)]
    if any(trial.release != result.release for trial in results):
        raise CheckError("The server changed its release during an explanation. Run again after the update.")
    values = np.stack([_compute_target_values(results, target) for target in _list_targets(result)], 1)
    return np.asarray(values[0] - values[1:])


def _join_words(text: str, words: Sequence[Word]) -> str:
    """Join `words` with their spacing in `text`. A gap becomes a space if the words around it would merge."""
    parts: list[str] = []
    end = 0
    for word in words:
        separator = text[end : word.start]
        if separator.strip():
            needs_space = separator[-1].isspace() or (word.text[0].isascii() and word.text[0].isalnum())
            separator = " " if parts and needs_space else ""
        parts += [separator, word.text]
        end = word.end
    return "".join(parts)


def _compute_target_values(results: Sequence[Result], target: _Target) -> FloatArray:
    """Return each result's score, or its log-odds of the label. Unlike a probability, they do not saturate near 1."""
    predictions = [result.heads[target.head_name] for result in results]
    outputs = np.array(list(map(list_head_outputs, predictions)))
    if target.label is None:
        return outputs[:, 0]
    head = Head(
        name=target.head_name, labels=tuple(predictions[0].probabilities), task=cast(TaskName, predictions[0].task)
    )
    return create_task(head).compute_log_odds(outputs, head.labels.index(target.label))
