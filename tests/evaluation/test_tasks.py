"""Multilabel and regression heads: scores, intervals, calibration and the baseline, against SciPy and scikit-learn."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import special
from sklearn import metrics
from tiny import SAMPLE

from sentkit.evaluation.assessment import assess_head
from sentkit.evaluation.bootstrap import estimate_score
from sentkit.evaluation.calibration import calibrated
from sentkit.evaluation.floor import Floor
from sentkit.evaluation.metrics import predict_with_fitted_thresholds, score_heads
from sentkit.io.manifest import write_manifest
from sentkit.runtime.aspects import TextPair
from sentkit.runtime.distance import compute_probability_distance
from sentkit.runtime.manifest import SCORE_LABEL, Head, Manifest, TextSettings
from sentkit.runtime.model_directory import MANIFEST
from sentkit.runtime.postprocess import compute_probabilities, predict_targets
from sentkit.runtime.steps.metrics import summarize_predictions
from sentkit.runtime.tasks import create_task, join_targets
from sentkit.runtime.tasks.labels import NO_LABEL

SETS = Head(name="sets", labels=tuple("abcd"), task="multilabel")
SCORE = Head(name="score", labels=(SCORE_LABEL,), task="regression", score_scale=20, score_offset=50)


def make_manifest(*heads):
    return Manifest(base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=heads)


def make_label_sets(text_count, seed=0):
    """Return calibrated logits of a common label and three rarer ones, and labels drawn from them."""
    rng = np.random.default_rng(seed)
    logits = rng.normal([-1, -2.5, -3, -3.5], [2.5, 1.5, 1.2, 1.2], (text_count, 4))
    return logits, (rng.random(logits.shape) < special.expit(logits)).astype(int)


def score_logits(manifest, logits, targets):
    y_pred = predict_targets(manifest, compute_probabilities(manifest, logits))
    return score_heads(manifest.heads, targets, y_pred)[manifest.heads[0].name]


@settings(max_examples=10)
@given(arrays(np.int64, (2, 12, 4), elements=st.integers(0, 1)))
def test_multilabel_scores_equal_scikit_learn_on_the_labelled_rows(sets):
    sets[0, 0] = 1  # scikit-learn also averages over a label that does not occur
    y_true, y_pred = sets
    scores = score_heads([SETS], np.vstack([y_true, [NO_LABEL] * 4]), np.vstack([y_pred, [1] * 4]))["sets"]
    for average in ("macro", "micro", "weighted"):
        assert getattr(scores, f"{average}_f1") == pytest.approx(metrics.f1_score(y_true, y_pred, average=average))
    assert scores.jaccard == pytest.approx(metrics.jaccard_score(y_true, y_pred, average="samples", zero_division=1))
    assert (scores.accuracy, scores.texts) == (metrics.accuracy_score(y_true, y_pred), 12)
    for metric in ("macro_f1", "jaccard"):
        assert estimate_score("multilabel", metric, y_true, y_pred).value == pytest.approx(getattr(scores, metric))


def test_empty_sets_and_constant_scores_have_finite_scores():
    empty, constant = np.zeros((5, 4), int), np.full(5, 0.1)
    fields = assess_head(SETS, ["text"] * 5, empty, empty, empty + 0.1, empty).to_dict()
    assert (fields["macro_f1"], fields["micro_f1"], fields["jaccard"], fields["auc"]) == (1, 1, 1, None)
    assert fields["jaccard_interval"][0] < 1
    for y_true, y_pred in ((constant, np.arange(5.0)), (np.arange(5.0), constant), (constant[:1], constant[:1])):
        fields = assess_head(SCORE, ["text"] * 5, y_true, y_pred, y_pred[:, None], y_pred).to_dict()
        assert fields["pearson"] == json.loads(json.dumps(fields, allow_nan=False))["floor"]["lead_points"] == 0


@pytest.mark.parametrize("text_count", [600, 4500])  # the second is resampled in blocks
def test_intervals_equal_a_naive_bootstrap(text_count):
    rng = np.random.default_rng(0)
    counts = rng.multinomial(text_count, np.full(text_count, 1 / text_count), 4000)
    logits, y_true = make_label_sets(text_count)
    order = np.argsort(y_true.sum(axis=1))  # blocks of adjacent rows would not be alike
    y_true, y_pred = y_true[order], (logits[order] > -1.5).astype(int)
    f1 = (2 * counts @ (y_true & y_pred) / (counts @ (y_true + y_pred))).mean(axis=1)
    scores, predicted = 1e6 + 1e3 * logits[:, 0], 1e6 + 1e3 * logits[:, :2].sum(axis=1)
    r = [
        matrix[0, 1] / np.sqrt(matrix.diagonal().prod())
        for matrix in (np.cov(scores, predicted, fweights=row) for row in counts)
    ]
    for estimate, samples in (
        (estimate_score("multilabel", "macro_f1", y_true, y_pred), f1),
        (estimate_score("regression", "pearson", scores, predicted), r),
    ):
        expected = np.percentile(samples, [2.5, 97.5])
        # Both sides have sampling noise, and the pseudo-texts shift an interval on 600 texts by a few percent.
        assert estimate.get_bounds() == pytest.approx(expected, abs=0.1 * np.ptp(expected))


@pytest.mark.parametrize(("text_count", "min_gain"), [(50, 0.05), (900, 0.07)])
def test_fitted_thresholds_raise_held_out_macro_f1_and_keep_jaccard(text_count, min_gain):
    manifest, (logits, y_true) = make_manifest(SETS), make_label_sets(10_000, seed=99)
    before, fits = score_logits(manifest, 2 * logits, y_true), []
    for seed in range(5):
        fit_logits, fit_targets = make_label_sets(text_count, seed)
        fitted = calibrated(manifest, 2 * fit_logits, fit_targets, thresholds=False)
        fits.append(score_logits(fitted, 2 * logits, y_true))
        assert fitted.heads[0].temperature == pytest.approx(2, rel=0.25)
    assert np.mean([fit.macro_f1 for fit in fits]) > before.macro_f1 + min_gain
    assert np.mean([fit.jaccard for fit in fits]) > before.jaccard - 0.12


def test_a_rare_label_that_the_model_has_not_learnt_is_not_guessed():
    logits, y_true = make_label_sets(2000)
    logits[:, 3] = -3 + 0.01 * logits[::-1, 3]
    assert not predict_with_fitted_thresholds(make_manifest(SETS), logits, y_true)[:, 3].any()


@settings(max_examples=30)
@given(st.data(), st.integers(0, 12))
def test_calibrated_gives_a_valid_manifest_for_any_small_sample(data, text_count):
    logits = data.draw(arrays(np.float32, (text_count, 5), elements=st.floats(-80, 80, width=32)))
    targets = data.draw(arrays(np.float64, (text_count, 5), elements=st.sampled_from([0, 1])))
    fitted = calibrated(make_manifest(SETS, SCORE), logits, targets, thresholds=True)
    assert Manifest.model_validate_json(fitted.model_dump_json()) == fitted
    assert all(0 < threshold < 1 for threshold in fitted.heads[0].thresholds or ())


def test_calibrated_refits_a_score_only_where_that_helps():
    rng, manifest = np.random.default_rng(0), make_manifest(SCORE)
    logits, noise = rng.normal(size=(2, 400, 1))
    fitted = calibrated(manifest, logits, 30 + 10 * logits + 5 * noise, thresholds=False).heads[0]
    assert (fitted.score_scale, fitted.score_offset) == pytest.approx((10, 30), abs=0.7)
    for targets in (50 + 20 * logits + 5 * noise, 50 + 20 * noise, np.full_like(noise, np.nan)):
        assert calibrated(manifest, logits, targets, thresholds=False) == manifest


@pytest.mark.parametrize("is_imported", [False, True])
def test_distance_does_not_depend_on_the_units_of_a_score(is_imported):
    logits, distances = np.linspace(-2, 2, 9)[:, None], []
    for scale in (1, 100_000):
        manifest = make_manifest(SCORE.model_copy(update={"score_scale": 1 if is_imported else scale}))
        distances.append(compute_probability_distance(scale * (logits + 0.1), scale * logits, manifest.output_ranges))
    assert distances == pytest.approx([0.025, 0.025])
    assert compute_probability_distance([[5.0]], [[3.0]], make_manifest(SCORE).output_ranges) == 0.025


def test_saved_baseline_learns_every_task_from_aspects_and_ignores_a_later_calibration(tmp_path):
    rng, words = np.random.default_rng(0), ["great", "awful"]
    signs, inputs = rng.integers(2, size=300), []
    for index, sign in enumerate(signs):
        aspect, other = rng.permutation(["food", "staff"])
        filler = " ".join(SAMPLE.texts[index % 50].split()[:3] + ["and so on"] * 3)
        inputs.append(TextPair(f"{words[sign]} {aspect} {filler} {words[1 - sign]} {other}", aspect))
    heads = (Head(name="label", labels=words), SETS, SCORE)
    sets = np.column_stack([signs, 1 - signs, np.zeros_like(signs), np.ones_like(signs)])
    targets = join_targets([signs, sets, 1e6 + 1e5 * signs])
    targets[::7, 1:5], targets[::5, 5] = NO_LABEL, np.nan
    Floor.fit(inputs[:200], targets[:200], heads).save(tmp_path)
    write_manifest(
        make_manifest(heads[0], SETS.model_copy(update={"thresholds": (0.9,) * 4}), SCORE), tmp_path / MANIFEST
    )
    scores = score_heads(heads, targets[200:], Floor.load(tmp_path).predict(inputs[200:]))
    assert min(scores["label"].macro_f1, scores["sets"].accuracy, scores["score"].pearson) > 0.9
    assert scores["score"].mae < 3e4


def test_series_count_each_label_of_a_set_and_each_interval_of_a_score():
    manifest = make_manifest(SETS, SCORE)
    series = summarize_predictions(manifest, [np.float32([[0.9, 0.75, 0, 0, -5], [0.1, 0, 0, 0, 55]])])
    counts = {(name, *dict(labels).values()): value for (name, labels), value in series.items()}
    assert [counts["predictions_total", "sets", label] for label in "abcd"] == [1, 1, 0, 0]
    assert (counts["confidence_count", "sets"], counts["confidence_sum", "sets"]) == pytest.approx((2, 1.65))
    assert {key[2]: count for key, count in counts.items() if key[1] == "score"} == {
        "-inf to 38": 1,
        "38 to 50": 0,
        "50 to 62": 1,
        "62 to inf": 0,
    }
    assert summarize_predictions(manifest, []).keys() == series.keys()
    distant_head = SCORE.model_copy(update={"score_offset": 1e6})
    assert len(create_task(distant_head).count_labels(np.zeros(1))) == 4
