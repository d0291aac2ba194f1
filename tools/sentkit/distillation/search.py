"""The search for the fastest student that passes the gate: a bisection of the candidate shapes."""

from collections.abc import Callable, Sequence

from sentkit.distillation.gate import DROP_PER_DISAGREEMENT, is_drop_confirmed
from sentkit.distillation.report import StudentResult
from sentkit.distillation.settings import DistillSettings


def bisect_candidates(candidate_count: int, run_trial: Callable[[int, int], bool]) -> None:
    """Find the lowest index for which `run_trial` returns True, assuming that it does for every higher one.

    `run_trial` takes the index, and the most trials that can still be run, including this one.
    """
    low, high = 0, candidate_count
    while low < high:
        index = (low + high - 1) // 2  # of two candidates the faster is first, so that no time is left after a failure
        low, high = (low, index) if run_trial(index, (high - low).bit_length()) else (index + 1, high)


def select_result(results: Sequence[StudentResult], settings: DistillSettings) -> int:
    """Return the index of the fastest result with a confirmed drop.

    If there is none, it is the fastest that passed and is about as close to the teacher as any other. If none passed,
    it is the closest.
    """
    agreements = {index: 100 * result.speed.agreement for index, result in enumerate(results)}
    if not (passed := [index for index, result in enumerate(results) if result.passed]):
        return max(agreements, key=agreements.__getitem__)
    # A slower student must be worth half of the accepted drop.
    min_agreement = max(agreements[index] for index in passed) - max(0, settings.max_drop) / 2 / DROP_PER_DISAGREEMENT
    confirmed = [index for index in passed if is_drop_confirmed(results[index], settings)]
    candidates = confirmed or [index for index in passed if agreements[index] >= min_agreement]
    return max(candidates, key=lambda index: results[index].speed.texts_per_second)
