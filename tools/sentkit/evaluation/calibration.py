"""Each head's temperature and thresholds, or the scale of its score, fitted on validation posts."""

from collections.abc import Callable, Iterator

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.stats import linregress
from sklearn.model_selection import KFold

from sentkit.evaluation.bootstrap import Estimate, estimate_score
from sentkit.evaluation.tasks import multiclass, multilabel
from sentkit.io.progress import logger
from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.packing import FloatArray, IntArray
from sentkit.runtime.postprocess import check_finite
from sentkit.runtime.tasks import create_task, split_targets
from sentkit.runtime.tasks.base import Targets

_TEMPERATURE_BOUNDS = (0.2, 20.0)
# Standard deviations of Gaussian priors on a log scale, which regularise a fit on few posts towards no change.
_TEMPERATURE_PRIOR_STD, _THRESHOLD_PRIOR_STD = 0.5, 1.0
_SOFT_DECISION_TEMPERATURE = 0.25
_FOLD_COUNT = 5
_MIN_THRESHOLD_POSTS = 50
_MIN_SCALE_POSTS = 10
_MAX_SLOPE_P_VALUE = 0.01


def calibrated(manifest: Manifest, logits: FloatArray, targets: Targets, thresholds: bool) -> Manifest:
    """Return `manifest` with each head's temperature and thresholds replaced by fitted ones.

    A regression head gets a new `score_scale` and `score_offset` if they lower its error in cross-validation.

    Args:
        manifest: The model's manifest.
        logits: [texts, labels] logits on validation posts.
        targets: Their targets, from `Posts.encode_targets`. For multiclass heads, that is [texts, heads] label ids,
            with NO_LABEL where a label is missing.
        thresholds: Whether to fit thresholds for multiclass heads. If not, those get none. A multilabel head always
            gets them.
    """
    heads = [fit_head(*sample, thresholds) for sample in iter_head_samples(manifest, logits, targets)]
    return manifest.model_copy(update={"heads": tuple(heads)})


def iter_head_samples(
    manifest: Manifest, logits: FloatArray, targets: Targets
) -> Iterator[tuple[Head, FloatArray, Targets]]:
    """Yield each head of `manifest` with its part of `logits` and `targets`, for the texts that have its label."""
    check_finite(logits)
    heads = manifest.heads
    for head, columns, y_true in zip(heads, manifest.head_slices, split_targets(heads, targets), strict=True):
        is_labelled = create_task(head).find_labelled_rows(y_true)
        yield head, logits[is_labelled, columns].astype(np.float64), y_true[is_labelled]


def fit_head(head: Head, logits: FloatArray, y_true: Targets, thresholds: bool, *, quiet: bool = False) -> Head:
    """Return what `calibrated` makes of `head`, for the `logits` and `y_true` of its labelled texts.

    If `quiet`, the decision about a multiclass head's `thresholds` is logged at the debug level.
    """
    uncalibrated = create_task(head, calibrated=False).head
    match head.task:
        case "multiclass":
            head = _fit_temperature(uncalibrated, logits, y_true, multiclass.compute_log_loss)
            return (
                _select_thresholds(head, logits, y_true, logger.debug if quiet else logger.info) if thresholds else head
            )
        case "multilabel":
            head = _fit_temperature(uncalibrated, logits, y_true, multilabel.compute_log_loss)
            return create_task(head).fit_thresholds(logits, y_true)
        case "regression":
            return _select_scale(uncalibrated, logits, y_true)


def cross_validate(
    fit: Callable[[FloatArray, Targets], Head], logits: FloatArray, y_true: Targets
) -> tuple[Targets, FloatArray]:
    """Return each text's prediction and probabilities, by the head that `fit` returns for the other folds."""
    y_pred, probabilities = np.empty_like(y_true), np.empty_like(logits)
    for train_rows, test_rows in KFold(_FOLD_COUNT, shuffle=True, random_state=0).split(y_true):
        task = create_task(fit(logits[train_rows], y_true[train_rows]))
        probabilities[test_rows] = task.compute_probabilities(logits[test_rows])
        y_pred[test_rows] = task.predict_targets(probabilities[test_rows])
    return y_pred, probabilities


def _exceeds_standard_error(improvement: Estimate) -> bool:
    return improvement.value > improvement.standard_error


def _fit_temperature(
    head: Head, logits: FloatArray, y_true: IntArray, compute_log_loss: Callable[[FloatArray, IntArray], float]
) -> Head:
    if (create_task(head).predict_from_logits(logits) == y_true).all():  # with no error, the optimal temperature is 0
        return head

    def compute_loss(log_temperature: float) -> float:
        penalty = (log_temperature / _TEMPERATURE_PRIOR_STD) ** 2 / 2
        return penalty + compute_log_loss(logits / np.exp(log_temperature), y_true)

    result = minimize_scalar(compute_loss, bounds=np.log(_TEMPERATURE_BOUNDS), method="bounded")
    return head.model_copy(update={"temperature": round(float(np.exp(result.x)), 4)})


def _select_scale(head: Head, logits: FloatArray, y_true: FloatArray) -> Head:
    """Return `head` with the least-squares line, if that lowers the cross-validated MAE by over its standard error."""

    def fit_line(logits: FloatArray, y_true: FloatArray) -> Head:
        # A slope that the posts do not show would flatten or invert the scores.
        if not np.ptp(logits) or not (line := linregress(logits[:, 0], y_true)).pvalue < _MAX_SLOPE_P_VALUE:
            return head
        return head.model_copy(update={"score_scale": float(line.slope), "score_offset": float(line.intercept)})

    if len(y_true) < _MIN_SCALE_POSTS:
        return head
    predictions = cross_validate(fit_line, logits, y_true)[0], create_task(head).predict_from_logits(logits)
    is_accepted = _exceeds_standard_error(estimate_score(head.task, "mae", y_true, *predictions))
    return fit_line(logits, y_true) if is_accepted else head


def _select_thresholds(head: Head, logits: FloatArray, y_true: IntArray, log: Callable[..., None]) -> Head:
    """Return `head` with thresholds, if they improve the cross-validated macro-F1 by more than its standard error."""

    def fit_thresholds(logits: FloatArray, y_true: IntArray) -> Head:
        offsets = _fit_offsets(logits / head.temperature, y_true)
        return head.model_copy(update={"thresholds": multiclass.convert_offsets(offsets)})

    if len(y_true) < _MIN_THRESHOLD_POSTS:
        log("No thresholds for %s: they need %d labelled validation posts", head.name, _MIN_THRESHOLD_POSTS)
        return head
    predictions = cross_validate(fit_thresholds, logits, y_true)[0], create_task(head).predict_from_logits(logits)
    improvement = estimate_score(head.task, "macro_f1", y_true, *predictions)
    is_accepted = _exceeds_standard_error(improvement)
    log(
        "Thresholds for %s: %+.2f points of macro-F1 in cross-validation, %s",
        head.name,
        100 * improvement.value,
        "kept" if is_accepted else "not kept",
    )
    return fit_thresholds(logits, y_true) if is_accepted else head


def _fit_offsets(logits: FloatArray, y_true: IntArray) -> FloatArray:
    """Return the offset for each label's logit. Decisions are soft, so that no single post determines a boundary."""

    def compute_loss_and_gradient(offsets: FloatArray) -> tuple[float, FloatArray]:
        score, gradient = multiclass.compute_soft_score((logits + offsets) / _SOFT_DECISION_TEMPERATURE, y_true)
        prior_gradient = offsets / _THRESHOLD_PRIOR_STD**2
        # The score is weighted by the number of posts, so that the prior matters less as they grow.
        loss = prior_gradient @ offsets / 2 - len(y_true) * score
        return float(loss), prior_gradient - len(y_true) * gradient / _SOFT_DECISION_TEMPERATURE

    return np.asarray(minimize(compute_loss_and_gradient, np.zeros(logits.shape[1]), jac=True, method="L-BFGS-B").x)
