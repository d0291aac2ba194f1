import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special
from sklearn.metrics import f1_score

from sentkit.evaluation.calibration import calibrated
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.postprocess import compute_probabilities, predict_targets
from sentkit.runtime.tasks.labels import NO_LABEL


def make_manifest(*heads):
    return Manifest(base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=heads)


TERNARY_HEAD = Head(name="three", labels=["a", "b", "c"])
ONE_HEAD, TWO_HEADS = make_manifest(TERNARY_HEAD), make_manifest(TERNARY_HEAD, Head(name="two", labels=["x", "y"]))


def make_calibrated_logits(text_count, priors, seed=0):
    """Return logits whose softmax is the true probability of manifest label, and labels drawn from it."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(text_count, len(priors))) * 1.5 + np.log(priors)
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)[:, None]


def predict_from_logits(manifest, logits):
    return predict_targets(manifest, compute_probabilities(manifest, logits))


@given(arrays(np.float32, (4, 5), elements=st.floats(-50, 50, width=32)), st.floats(0.2, 20))
def test_temperature_divides_only_the_logits_of_its_head(logits, temperature):
    manifest = make_manifest(TERNARY_HEAD.model_copy(update={"temperature": temperature}), TWO_HEADS.heads[1])
    expected = np.hstack([special.softmax(logits[:, :3] / temperature, axis=1), special.softmax(logits[:, 3:], axis=1)])
    assert compute_probabilities(manifest, logits) == pytest.approx(expected, abs=1e-4)


def test_prediction_maximises_the_ratio_of_probability_to_threshold():
    manifest = make_manifest(TERNARY_HEAD.model_copy(update={"thresholds": (0.6, 0.3, 0.1)}), TWO_HEADS.heads[1])
    probabilities = np.array([[0.5, 0.3, 0.2, 0.6, 0.4], [0.9, 0.05, 0.05, 0.4, 0.6]])
    assert predict_targets(manifest, probabilities).tolist() == [[2, 0], [0, 1]]


def test_calibrated_recovers_each_heads_temperature_despite_missing_labels():
    ternary_logits, ternary_targets = make_calibrated_logits(4000, [0.3, 0.3, 0.4])
    binary_logits, binary_targets = make_calibrated_logits(4000, [0.5, 0.5], seed=1)
    binary_targets[::2] = NO_LABEL
    logits, targets = np.hstack([3 * ternary_logits, binary_logits / 2]), np.hstack([ternary_targets, binary_targets])
    fitted = calibrated(TWO_HEADS, logits, targets, thresholds=False)
    assert [head.temperature for head in fitted.heads] == pytest.approx([3, 0.5], rel=0.1)
    assert calibrated(fitted, logits, targets, thresholds=False) == fitted


def test_calibrated_does_not_change_a_head_without_errors_or_labels():
    logits, _ = make_calibrated_logits(200, [0.2] * 5)
    targets = np.stack([logits[:, :3].argmax(axis=1), np.full(200, NO_LABEL)], axis=1)
    assert calibrated(TWO_HEADS, logits, targets, thresholds=True) == TWO_HEADS


@given(st.data(), st.integers(0, 6))
def test_calibrated_gives_a_valid_regularised_manifest_on_a_tiny_sample(data, text_count):
    logits = data.draw(arrays(np.float32, (text_count, 3), elements=st.floats(-8, 8, width=32)))
    targets = data.draw(arrays(np.int64, (text_count, 1), elements=st.integers(NO_LABEL, 2)))
    fitted = calibrated(ONE_HEAD, logits, targets, thresholds=True)
    assert Manifest.model_validate_json(fitted.model_dump_json()) == fitted
    assert 0.6 < fitted.heads[0].temperature < 12
    assert fitted.heads[0].thresholds is None


def test_thresholds_improve_held_out_macro_f1_for_a_rare_class():
    priors = [0.9, 0.08, 0.02]
    fitted = calibrated(ONE_HEAD, *make_calibrated_logits(3000, priors), thresholds=True)
    logits, y_true = make_calibrated_logits(20_000, priors, seed=1)
    before, after = (
        f1_score(y_true, predict_from_logits(manifest, logits), average="macro") for manifest in (ONE_HEAD, fitted)
    )
    assert after > before + 0.02


def test_thresholds_are_rarely_accepted_for_balanced_classes():
    fits = [calibrated(ONE_HEAD, *make_calibrated_logits(200, [1 / 3] * 3, seed), thresholds=True) for seed in range(8)]
    assert sum(fit.heads[0].thresholds is not None for fit in fits) <= 1
