"""The thresholds of a multilabel head, for the highest expected sum of macro-F1 and Jaccard.

A search for the best F1 on the validation posts overfits: a few posts decide each threshold. Here every post counts.
A regularised logistic regression turns each label's logits into probabilities, for which the optimum has a closed form.
"""

import numpy as np

from ..packing import FloatArray, IntArray

# Standard deviations of the Gaussian priors of a (slope, intercept): of all labels around (1, 0), and of each label.
_SHARED_PRIOR_STDS, _LABEL_PRIOR_STDS = (1.0, 2.0), (0.15, 0.4)
_JACCARD_WEIGHT = 1.0
_MIN_SLOPE = 0.05
# F1 rewards guessing a rare label that the model has not learnt, so a threshold is at least twice the label's
# frequency, clipped to this range.
_THRESHOLD_FLOOR_RANGE = (0.05, 0.2)
_MAX_NEWTON_STEPS, _FIXED_POINT_STEPS = 50, 20
_MIN_STEP = 1e-4


def compute_sigmoid(logits: FloatArray) -> FloatArray:
    """Return the logistic function of `logits`, without overflow."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits)))


def fit_logit_thresholds(logits: FloatArray, y_true: IntArray) -> FloatArray:
    """Return the logit from which each label is predicted. Both arrays are [texts, labels], with at least one text."""
    means = logits.mean(axis=0)
    shared = _fit_logistic(logits.reshape(-1, 1), y_true.reshape(-1, 1), np.array([[1.0, 0.0]]), _SHARED_PRIOR_STDS)
    # Centred, so that a label's slope does not move its frequency.
    prior = np.column_stack([np.full_like(means, shared[0, 0]), shared[0, 0] * means + shared[0, 1]])
    slopes, intercepts = _fit_logistic(logits - means, y_true, prior, _LABEL_PRIOR_STDS).T
    slopes = np.maximum(slopes, _MIN_SLOPE)
    thresholds = _find_optimal_thresholds(compute_sigmoid((logits - means) * slopes + intercepts))
    return np.asarray((np.log(thresholds / (1 - thresholds)) - intercepts) / slopes + means)


def _fit_logistic(
    logits: FloatArray, y_true: IntArray, prior: FloatArray, prior_stds: tuple[float, float]
) -> FloatArray:
    """Return each column's (slope, intercept) of maximum posterior probability around `prior`, by Newton's method."""
    features, precisions = np.stack([logits.T, np.ones_like(logits.T)], axis=2), np.power(prior_stds, -2.0)
    signs = 1 - 2 * y_true.T

    def compute_losses(parameters: FloatArray) -> FloatArray:
        log_losses = np.logaddexp(0, signs * (features @ parameters[..., None])[..., 0]).sum(axis=1)
        return np.asarray(log_losses + np.square(parameters - prior) @ precisions / 2)

    parameters, losses = prior, compute_losses(prior)
    for _ in range(_MAX_NEWTON_STEPS):
        probabilities = compute_sigmoid(features @ parameters[..., None])
        gradients = ((probabilities - y_true.T[..., None]) * features).sum(axis=1) + (parameters - prior) * precisions
        hessians = (probabilities * (1 - probabilities) * features).transpose(0, 2, 1) @ features + np.diag(precisions)
        steps = np.linalg.solve(hessians, gradients[..., None])[..., 0]
        if np.abs(steps).max() < _MIN_STEP:
            break
        # A full step overshoots where the sigmoids saturate.
        while (overshoots := (next_losses := compute_losses(parameters - steps)) > losses + _MIN_STEP).any():
            steps[overshoots] /= 2
        parameters, losses = parameters - steps, next_losses
    return parameters


def _find_optimal_thresholds(probabilities: FloatArray) -> FloatArray:
    """Return, for each label, the probability at which one more prediction leaves the expected score unchanged."""
    label_count = probabilities.shape[1]
    frequencies = probabilities.mean(axis=0)
    thresholds = min_thresholds = np.clip(2 * frequencies, *_THRESHOLD_FLOOR_RANGE)
    for step in range(_FIXED_POINT_STEPS):
        y_pred = probabilities >= thresholds
        intersections = probabilities * y_pred
        totals = np.maximum(frequencies + y_pred.mean(axis=0), 1e-9)
        f1 = np.maximum(2 * intersections.mean(axis=0) / totals, frequencies)
        # A prediction with the probability p adds (2p - F1) / total to its label's F1,
        # and (p - (1 - p) Jaccard) / union to its text's Jaccard.
        unions = np.maximum(1, (probabilities + y_pred - intersections).sum(axis=1))
        jaccard = float((intersections.sum(axis=1) / unions).mean())
        f1_weights, jaccard_weight = 1 / (label_count * totals), _JACCARD_WEIGHT / unions.mean()
        optima = (f1_weights * f1 + jaccard_weight * jaccard) / (2 * f1_weights + jaccard_weight * (1 + jaccard))
        # A shrinking step, because the optimum oscillates where many probabilities are almost equal.
        thresholds = thresholds + (np.maximum(optima, min_thresholds) - thresholds) * 2 / (step + 2)
    return np.asarray(thresholds)
