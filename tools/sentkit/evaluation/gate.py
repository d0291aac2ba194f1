"""The accuracy gate: whether the texts show that an engine's drop against its reference is within the limits."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sentkit.data.posts import Posts
from sentkit.evaluation.comparison import HeadComparison, compare_heads, format_drop
from sentkit.evaluation.disagreement import (
    MAX_CHANCE_CHANGES,
    Disagreement,
    estimate_disagreements,
    estimate_text_count,
)
from sentkit.evaluation.tasks import EVALUATORS
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tasks.scores import METRIC_NAMES

Verdict = Literal["passed", "failed", "inconclusive"]

MIN_TEXT_COUNT = 20
# An estimate at the limit would ask for unbounded data, although it is itself uncertain.
_MAX_GROWTH_FACTOR = 20
# Rounding changes the labels of near-ties, and almost half of the changes fix an error. Here, one in four must.
_DROP_PER_DISAGREEMENT = 0.5
_TOLERANCE_POINTS = 0.01  # an FP32 engine passes a limit of zero


@dataclass(frozen=True)
class GateLimits:
    max_drop: float
    """In points of each of a task's `gate_metrics`."""
    min_agreement: float | None = None
    """In percent. If it is None, only a sanity bound that follows `max_drop` applies."""

    def get_min_agreement(self) -> float:
        """Return `min_agreement`, or the default that `max_drop` implies, in percent."""
        # If the reference is no better than chance, a corrupt engine shows no drop.
        return min(90.0, 100 - 10 * self.max_drop) if self.min_agreement is None else self.min_agreement

    def get_max_disagreement(self, has_labels: bool) -> float:
        """Return the fraction of changed labels up to which the drop counts as within `max_drop`."""
        points = self.max_drop / _DROP_PER_DISAGREEMENT
        if not has_labels and self.min_agreement is not None:
            points = max(points, 100 - self.min_agreement)
        return (points + _TOLERANCE_POINTS) / 100


@dataclass(frozen=True)
class Objection:
    """One reason why an engine has not passed."""

    message: str
    verdict: Verdict = "failed"
    additional_texts: int = 0
    """For an inconclusive verdict: about how many more texts would decide it."""
    needs_labels: bool = False


def combine_verdicts(objections: Sequence[Objection]) -> Verdict:
    """Return the most severe verdict of `objections`, or "passed" if there are none."""
    verdicts = {objection.verdict for objection in objections}
    return "failed" if "failed" in verdicts else "inconclusive" if verdicts else "passed"


def check_heads(
    manifest: Manifest,
    posts: Posts,
    reference_logits: FloatArray,
    engine_logits: FloatArray,
    limits: GateLimits,
    comparisons: dict[str, HeadComparison] | None = None,
) -> tuple[dict[str, Disagreement], list[Objection]]:
    """Return each head's disagreement and the objections to the engine. The texts of `posts` must be distinct.

    `comparisons` is the result of `compare_heads` on the same posts, if the caller has it.
    """
    comparisons = comparisons or compare_heads(
        manifest,
        posts,
        compute_probabilities(manifest, reference_logits),
        compute_probabilities(manifest, engine_logits),
    )
    disagreements = estimate_disagreements(manifest, reference_logits, engine_logits)
    objections = [
        objection
        for name, disagreement in disagreements.items()
        for objection in check_head(name, comparisons[name], disagreement, len(posts), limits)
    ]
    if len(posts) < MIN_TEXT_COUNT and combine_verdicts(objections) != "failed":
        message = f"A verdict needs at least {MIN_TEXT_COUNT} distinct texts, and there are {len(posts)}."
        objections = [_request_texts(message, len(posts), 5 * MIN_TEXT_COUNT)]
    return disagreements, objections


def check_replacement(
    manifest: Manifest, posts: Posts, old_logits: FloatArray, new_logits: FloatArray, max_drop: float
) -> tuple[dict[str, HeadComparison], list[Objection]]:
    """Return each head's comparison, and the objections to replacing an old model with a new one.

    Both arrays of logits are those of the heads of `manifest`, for the distinct texts of `posts`.
    """
    probabilities = compute_probabilities(manifest, old_logits), compute_probabilities(manifest, new_logits)
    comparisons = compare_heads(manifest, posts, *probabilities)
    # A better model can disagree with the old one on any number of posts, so agreement is not required.
    limits = GateLimits(max_drop, min_agreement=0)
    return comparisons, check_heads(manifest, posts, old_logits, new_logits, limits, comparisons)[1]


def exceeds_max_drop(comparison: HeadComparison, max_drop: float) -> bool:
    """Return whether the point estimate of a drop in `comparison` is above `max_drop`, whatever its interval."""
    return any(drop.value > max_drop + _TOLERANCE_POINTS for drop in comparison.get_drops().values())


def check_head(
    name: str, comparison: HeadComparison, disagreement: Disagreement, text_count: int, limits: GateLimits
) -> list[Objection]:
    """Return the objections to the head `name`, which was compared on `text_count` distinct texts."""
    return [
        *_check_drop(name, comparison, disagreement, text_count, limits),
        *_check_agreement(name, comparison, disagreement, text_count, limits),
    ]


def check_total_drop(manifest: Manifest, heads: dict[str, HeadComparison], max_drop: float) -> Iterator[str]:
    """Yield a message if a student's drop and that of its engine, in `heads`, together exceed their limit.

    The limit is the larger of `max_drop` and the one that the student passed. Both drops are point estimates.
    """
    if not (distillation := manifest.distillation):
        return
    max_drop = max(max_drop, distillation.max_drop)
    for name, student_drops in distillation.drops.items():
        for metric, drop in heads[name].get_drops().items():
            if (total := student_drops.get(metric, 0) + drop.value) > max_drop + _TOLERANCE_POINTS:
                side = "above" if metric == METRIC_NAMES["mae"] else "below"
                yield (
                    f'The {metric} of "{name}" is {total:.2f} points {side} the teacher\'s, of which the engine '
                    f"loses {drop.value:.2f}, and the limit is {max_drop:g}."
                )


def _request_texts(message: str, text_count: int, required_count: float, needs_labels: bool = False) -> Objection:
    # Twice the estimate, at which a new sample would decide the verdict only half of the time.
    additional = (
        min(max(2 * required_count, 2 * text_count), _MAX_GROWTH_FACTOR * max(text_count, MIN_TEXT_COUNT)) - text_count
    )
    return Objection(message, "inconclusive", 10 * math.ceil(additional / 10), needs_labels)


def _check_drop(
    name: str, comparison: HeadComparison, disagreement: Disagreement, text_count: int, limits: GateLimits
) -> Iterator[Objection]:
    """Either the labels or the disagreement can show that the drop is within `limits.max_drop`."""
    rate, max_drop = disagreement.balanced, limits.max_drop + _TOLERANCE_POINTS
    max_rate = limits.get_max_disagreement(has_labels=bool(comparison.labelled_texts))
    rate_message = f'The estimated disagreement of "{name}" with FP32 is {rate}, and the limit is {max_rate:.1%}.'
    required_count = estimate_text_count(rate, text_count, max_rate)
    if not (drops := comparison.get_drops()):
        if rate.low > max_rate:
            yield Objection(f"{rate_message} Only labels in {format_parameter('evaluation')} can show a smaller drop.")
        elif rate.high > max_rate:
            yield _request_texts(rate_message, text_count, required_count)
        return

    metric = max(drops, key=lambda key: (drops[key].low > max_drop, drops[key].high))
    drop = drops[metric]
    drop_message = (
        f"{format_drop(name, metric, drop.value)} ({drop.low:.2f} to {drop.high:.2f}), "
        f"and the limit is {limits.max_drop:g}."
    )
    excesses = [estimate for estimate in drops.values() if estimate.value > max_drop]
    if EVALUATORS[comparison.task].has_exact_outcomes:
        contradicted = bool(excesses) and comparison.broken > MAX_CHANCE_CHANGES
    else:  # rounding makes some sets or scores worse in any sample, so only a significant drop is evidence
        contradicted = any(estimate.low > 0 for estimate in excesses)
    if drop.low > max_drop:
        yield Objection(drop_message)
    elif drop.high <= max_drop or (rate.high <= max_rate and not contradicted):
        return
    elif rate.low <= max_rate:
        yield _request_texts(drop_message if contradicted else rate_message, text_count, required_count)
    else:
        ratio = (drop.high - drop.low) / 2 / max(abs(max_drop - drop.value), _TOLERANCE_POINTS)
        labelled_count = comparison.labelled_texts
        yield _request_texts(f"{drop_message} {rate_message}", labelled_count, labelled_count * ratio**2, True)


def _check_agreement(
    name: str, comparison: HeadComparison, disagreement: Disagreement, text_count: int, limits: GateLimits
) -> Iterator[Objection]:
    rate, min_agreement = disagreement.overall, limits.get_min_agreement()
    max_rate = (100 - min_agreement + _TOLERANCE_POINTS) / 100
    message = (
        f'"{name}" agrees with FP32 on {comparison.agreement:.1%} of the texts, and must agree on '
        f"{min_agreement:g}%. The estimated disagreement is {rate}."
    )
    if rate.low > max_rate:
        yield Objection(message)
    elif max(rate.high, 1 - comparison.agreement) > max_rate:
        yield _request_texts(message, text_count, estimate_text_count(rate, text_count, max_rate))
