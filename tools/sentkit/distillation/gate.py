"""A student's gate. It uses point estimates: a student changes too many labels for an engine's confidence bounds."""

from collections.abc import Iterator, Mapping

from sentkit.distillation.report import StudentResult
from sentkit.distillation.settings import DistillSettings
from sentkit.evaluation.comparison import HeadComparison, format_drop
from sentkit.evaluation.gate import GateLimits

# Two models of equal accuracy disagree on many ambiguous posts, so this is far below an engine's minimum.
_DEFAULT_MIN_AGREEMENT = 85.0
DROP_PER_DISAGREEMENT = 0.25  # a student's accuracy falls by up to a quarter of the labels that it changes
_TOLERANCE = 1e-9  # a value equal to the limit passes despite floating-point rounding


def is_drop_confirmed(result: StudentResult, settings: DistillSettings) -> bool:
    """Return whether `result` passed, and labels or a high agreement show that each head's drop is within the limit."""
    min_agreement = settings.min_agreement
    if min_agreement is None:
        min_agreement = 100 - settings.max_drop / DROP_PER_DISAGREEMENT
    return result.passed and all(
        head.labelled_texts or 100 * head.agreement >= min_agreement - _TOLERANCE for head in result.heads.values()
    )


def check_student(heads: Mapping[str, HeadComparison], settings: DistillSettings) -> Iterator[str]:
    """Yield a message for each limit of `settings` that a head exceeds."""
    max_drop = settings.max_drop
    for name, head in heads.items():
        for metric, drop in head.get_drops().items():
            if drop.value > max_drop + _TOLERANCE:
                yield f"{format_drop(name, metric, drop.value)}, over the {max_drop:g} allowed."
        min_agreement = settings.min_agreement
        if min_agreement is None:
            engine_min_agreement = GateLimits(max_drop).get_min_agreement() if head.labelled_texts else 100
            min_agreement = min(_DEFAULT_MIN_AGREEMENT, engine_min_agreement)
        if 100 * head.agreement < min_agreement - _TOLERANCE:
            yield (
                f'The agreement of "{name}" with the teacher is {head.agreement:.1%}, '
                f"under the {min_agreement:g}% needed."
            )
