"""Detection of the polarity of a head's labels from their names."""

import re
from collections.abc import Sequence

from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.tasks.labels import make_label_key

_NEGATIVE_KEYS = {
    *("negative", "neg", "very negative", "somewhat negative", "bad", "1 star", "2 stars"),
    *("anger", "angry", "disgust", "disgusted", "fear", "fearful", "sad", "sadness", "hate", "pessimism"),
    *("负面", "负向", "负", "消极", "差评", "愤怒", "生气", "悲伤", "伤心", "恐惧", "害怕", "厌恶", "負面", "消極"),
}
_POSITIVE_KEYS = {
    *("positive", "pos", "very positive", "somewhat positive", "good", "4 stars", "5 stars"),
    *("happy", "happiness", "joy", "like", "love", "optimism", "trust"),
    *("正面", "正向", "正", "积极", "積極", "好评", "高兴", "开心", "快乐", "喜悦", "喜欢", "喜好"),
}
_NEUTRAL_KEYS = {"neutral", "neu", "neural", "none", "3 stars", "中评", "中性", "中立", "无情绪"}
_AMBIVALENT_KEYS = {"other", "others", "mixed", "surprise", "surprised", "anticipation", "惊奇", "惊讶"}
_NON_NEGATIVE_KEYS = _POSITIVE_KEYS | _NEUTRAL_KEYS | _AMBIVALENT_KEYS
_INTENSITY_BY_FIRST_WORD = {"very": 2.0, "1": 2.0, "5": 2.0, "somewhat": 0.5}
_INTEGER = re.compile(r"[+-]?\d+")


class UnknownPolarityError(InputError):
    """The negative labels cannot be inferred from the labels' names."""


def _make_polarity_key(label: str) -> str:
    """Return the label key, with "very_negative" equal to "very negative" and a Unicode minus equal to "-"."""
    return make_label_key(label).replace("_", " ").replace("−", "-")


def _infer_negative_labels(labels: Sequence[str]) -> set[str]:
    """Return the negative `labels`, or none unless all are recognised: an unknown label could be negative."""
    keys = {label: _make_polarity_key(label) for label in labels}
    if all(_INTEGER.fullmatch(key) for key in keys.values()):
        return {label for label, key in keys.items() if int(key) < 0}
    if all(key in _NEGATIVE_KEYS or key in _NON_NEGATIVE_KEYS for key in keys.values()):
        return {label for label, key in keys.items() if key in _NEGATIVE_KEYS}
    return set()


def infer_valences(labels: Sequence[str]) -> dict[str, float]:
    """Return the valence of those `labels` that have one: under 0 if negative, 0 if neutral, over 0 if positive.

    Integers have one only on a signed scale, since 0 and 1 can mean anything.
    """
    keys = {label: _make_polarity_key(label) for label in labels}
    valences = {label: float(key) for label, key in keys.items() if _INTEGER.fullmatch(key)}
    valences = valences if any(valence < 0 for valence in valences.values()) else {}
    for sign, known_keys in ((-1, _NEGATIVE_KEYS), (0, _NEUTRAL_KEYS), (1, _POSITIVE_KEYS)):
        for label, key in keys.items():
            if key in known_keys:
                valences[label] = sign * _INTENSITY_BY_FIRST_WORD.get(key.split()[0], 1.0)
    return valences


def find_negative_labels(
    labels_by_release: Sequence[Sequence[str]], negative: Sequence[str], corrected_labels: Sequence[str] = ()
) -> set[str]:
    """Return the negative labels of one head.

    Args:
        labels_by_release: The head's labels in each release.
        negative: Labels, or comma-separated lists of them. For a release that has none of these, they are inferred.
        corrected_labels: The labels of corrections. One that no release has is negative if `negative` names it or,
            without `negative`, if it is recognised as negative.
    """
    model_labels = dict.fromkeys(label for labels in labels_by_release for label in labels)
    all_labels = model_labels | dict.fromkeys(corrected_labels)
    valid_keys = set(map(_make_polarity_key, all_labels))
    requested = {
        _make_polarity_key(name): name
        for value in negative
        for name in ([value] if _make_polarity_key(value) in valid_keys else re.split("[,，]", value))
    }
    if unknown_keys := requested.keys() - valid_keys:
        problem = f"is not a label (labels: {', '.join(all_labels)[:300]}). Check it and {format_parameter('head')}."
        raise ParameterError("negative", requested[min(unknown_keys)], problem)
    negative_labels: set[str] = set()
    for labels in labels_by_release:
        matches = {label for label in labels if _make_polarity_key(label) in requested}
        if not (matches := matches or _infer_negative_labels(labels)):
            raise UnknownPolarityError(
                f"Cannot infer which of the labels {', '.join(labels)[:300]} are negative. "
                f"Name them with {format_parameter('negative')}, or choose another {format_parameter('head')}."
            )
        negative_labels |= matches
    for label in all_labels.keys() - model_labels.keys():
        if (_make_polarity_key(label) in requested) if requested else _infer_negative_labels([label]):
            negative_labels.add(label)
    return negative_labels
