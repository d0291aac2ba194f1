"""The gate for multilabel and regression heads, on synthetic logits."""

from collections import Counter
from dataclasses import asdict

import numpy as np
import pytest
from scipy.special import expit

from sentkit.data.posts import Posts
from sentkit.evaluation.comparison import compare_heads
from sentkit.evaluation.disagreement import estimate_disagreements
from sentkit.evaluation.gate import GateLimits, check_heads, combine_verdicts
from sentkit.runtime.manifest import SCORE_LABEL, Head, Manifest, TextSettings
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tasks import create_task

# In standard deviations of the logits. The first is that of INT8 engines.
GOOD_NOISE, BAD_NOISE = 0.03, 0.5


def make_sample(head, logits, y_true):
    """Return the manifest of `head`, posts with the labels `y_true` unless that is None, and `logits`."""
    manifest = Manifest(base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=(head,))
    labels = {} if y_true is None else {head.name: create_task(head).format_labels(y_true)}
    return manifest, Posts("", [""] * len(logits), labels), logits


def make_label_sets(label_count, text_count, labelled, seed=0):
    """Return a sample of a head whose labels have frequencies from about 30% down to 1%."""
    rng = np.random.default_rng(seed)
    logits = rng.normal(np.linspace(-1.5, -6.5, label_count), 2, (text_count, label_count))
    head = Head(
        name="h", labels=tuple(map(str, range(label_count))), task="multilabel", thresholds=(0.3,) * label_count
    )
    return make_sample(head, logits, (rng.random(logits.shape) < expit(logits)).astype(int) if labelled else None)


def make_scores(text_count, labelled, scale=1.0, seed=0):
    logits, noise = np.random.default_rng(seed).normal(size=(2, text_count, 1))
    head = Head(name="h", labels=(SCORE_LABEL,), task="regression", score_scale=scale, score_offset=3 * scale)
    return make_sample(head, 0.8 * logits, scale * (3 + 0.8 * logits + 0.6 * noise)[:, 0] if labelled else None)


def add_noise(logits, noise):
    return logits + np.random.default_rng(1000).normal(0, noise * logits.std(axis=0), logits.shape)


def run_gate(sample, change_logits):
    manifest, posts, logits = sample
    return combine_verdicts(check_heads(manifest, posts, logits, change_logits(logits), GateLimits(max_drop=1))[1])


@pytest.mark.parametrize("label_count", [11, 28])
@pytest.mark.parametrize("labelled", [False, True])
def test_gate_passes_rounding_noise_in_label_sets_and_fails_a_corrupt_engine(label_count, labelled):
    sample = make_label_sets(label_count, 900, labelled)
    assert run_gate(sample, lambda logits: add_noise(logits, GOOD_NOISE)) == "passed"
    assert run_gate(sample, lambda logits: add_noise(logits, BAD_NOISE)) == "failed"
    assert run_gate(sample, lambda logits: logits - 1.5) == "failed"


def test_gate_does_not_pass_an_engine_that_loses_one_of_eleven_labels():
    assert run_gate(make_label_sets(11, 3000, labelled=False), lambda logits: logits - 20 * np.eye(11)[5]) == "failed"


def test_multilabel_disagreement_is_close_to_the_true_rate():
    manifest, posts, logits = make_label_sets(11, 20_000, labelled=False)
    engine_logits = add_noise(logits, 0.05)
    comparison = compare_heads(manifest, posts, expit(logits), expit(engine_logits))["h"]
    estimate = estimate_disagreements(manifest, logits[:3000], engine_logits[:3000])["h"]
    assert estimate.overall.value == pytest.approx(1 - comparison.agreement, rel=0.2)


@pytest.mark.parametrize(("scale", "labelled"), [(1e-3, False), (1e5, False), (1e5, True)])
def test_gate_passes_rounding_noise_in_scores_and_fails_a_shift_or_a_scale_with_the_same_r(scale, labelled):
    sample = make_scores(1000, labelled, scale)
    assert run_gate(sample, lambda logits: add_noise(logits, GOOD_NOISE)) == "passed"
    for change_logits in (lambda x: add_noise(x, BAD_NOISE), lambda x: x + 0.3, lambda x: 1.5 * x, lambda x: 0 * x):
        assert run_gate(sample, change_logits) == "failed"


def test_gate_does_not_pass_an_engine_with_a_few_very_wrong_scores():
    assert run_gate(make_scores(1000, False), lambda logits: logits + 4 * (np.arange(1000) < 5)[:, None]) != "passed"


def test_gate_does_not_fail_a_good_regression_engine_on_a_few_texts():
    samples = [make_scores(text_count, False, seed=seed) for text_count in (1, 2, 5) for seed in range(20)]
    assert Counter(run_gate(sample, lambda logits: logits + 0.02) for sample in samples) == {"inconclusive": 60}


def test_regression_comparison_reports_r_and_the_error_and_no_macro_f1():
    manifest, posts, logits = make_scores(300, True, scale=10)
    y_true = posts.encode_targets(manifest.heads)[:, 0]
    reference, engine = (compute_probabilities(manifest, array) for array in (logits, add_noise(logits, BAD_NOISE)))
    comparison = compare_heads(manifest, posts, reference, engine)["h"]
    r, reference_r = (np.corrcoef(y_true, scores[:, 0])[0, 1] for scores in (engine, reference))
    assert (comparison.score, comparison.drop_points) == pytest.approx((r, 100 * (reference_r - r)))
    assert comparison.mae_drop_points == pytest.approx(100 * (comparison.mae - comparison.reference_mae) / y_true.std())
    assert (asdict(comparison)["pearson"], comparison.macro_f1) == (comparison.score, None)
    rows = comparison.format_metrics("FP32", "engine")
    assert rows["Pearson's r, FP32 -> engine"] == f"{reference_r:.4f} -> {r:.4f}"
    assert "F1" not in "".join(rows)
