"""The gate on synthetic logits. `benchmarks/gate.py` measures its error rates on real engines."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import softmax

from sentkit.data.posts import Posts
from sentkit.evaluation.disagreement import compute_confirmable_rate, estimate_disagreements
from sentkit.evaluation.gate import GateLimits, check_heads, combine_verdicts
from sentkit.runtime.manifest import Head, Manifest, TextSettings

LABELS = ("a", "b", "c")
MANIFEST = Manifest(
    base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=(Head(name="h", labels=LABELS),)
)
# Standard deviations of the logits' noise. They change about 1%, 4% and 18% of the labels.
GOOD_NOISE, MEDIUM_NOISE, BAD_NOISE = 0.06, 0.25, 1.2
DEFAULT_LIMITS = GateLimits(max_drop=1)


def make_logits(text_count, noise, seed=0, bias=0.0):
    rng = np.random.default_rng(seed)
    reference = rng.normal(0, 2.5, (text_count, 3)) + bias
    return reference, reference + rng.normal(0, noise, reference.shape)


def run_gate(reference, engine, labelled, limits=DEFAULT_LIMITS):
    rng = np.random.default_rng(1)
    labels = [rng.choice(LABELS, p=row) for row in softmax(reference, axis=1)] if labelled else None
    posts = Posts("", [""] * len(reference), {"h": labels} if labelled else {})
    objections = check_heads(MANIFEST, posts, reference, engine, limits)[1]
    return combine_verdicts(objections), objections


def count_verdicts(text_count, noise):
    return Counter(run_gate(*make_logits(text_count, noise, seed), labelled=False)[0] for seed in range(200))


@pytest.mark.parametrize("text_count", [30, 150, 1000])
def test_gate_rarely_gives_a_wrong_verdict_without_labels(text_count):
    good, bad = count_verdicts(text_count, GOOD_NOISE), count_verdicts(text_count, MEDIUM_NOISE)
    assert max(good["failed"], bad["passed"]) <= 4
    assert good["passed"] >= {30: 50, 150: 180, 1000: 190}[text_count]


@pytest.mark.parametrize("noise", [GOOD_NOISE, MEDIUM_NOISE, BAD_NOISE])
def test_disagreement_estimate_is_close_to_the_true_rate(noise):
    reference, engine = make_logits(200_000, noise)
    estimate = estimate_disagreements(MANIFEST, reference[:5000], engine[:5000])["h"].overall
    assert estimate.value == pytest.approx((reference.argmax(1) != engine.argmax(1)).mean(), rel=0.15)


@given(st.integers(1, 50), st.floats(0, 3), st.floats(0.01, 100))
def test_disagreement_bounds_are_ordered_and_do_not_depend_on_the_scale_of_the_logits(text_count, noise, scale):
    reference, engine = make_logits(text_count, noise)
    unscaled, scaled = (
        estimate_disagreements(MANIFEST, reference * factor, engine * factor)["h"] for factor in (1, scale)
    )
    assert 0 <= unscaled.overall.low <= unscaled.overall.value <= unscaled.overall.high <= unscaled.balanced.high <= 1
    assert scaled.balanced.value == pytest.approx(unscaled.balanced.value, abs=1e-9)


@pytest.mark.parametrize(
    ("text_count", "noise", "limits", "expected"),
    [
        (60, GOOD_NOISE / 2, DEFAULT_LIMITS, "passed"),
        (2000, BAD_NOISE, DEFAULT_LIMITS, "failed"),
        (150, MEDIUM_NOISE, DEFAULT_LIMITS, "inconclusive"),
        (10_000, MEDIUM_NOISE, DEFAULT_LIMITS, "passed"),  # the labels show what the disagreement cannot
        (10_000, MEDIUM_NOISE, GateLimits(1, min_agreement=99), "failed"),
        (100, 0, GateLimits(0, min_agreement=100), "passed"),
    ],
)
def test_gate_gives_the_expected_verdict_with_labels(text_count, noise, limits, expected):
    assert run_gate(*make_logits(text_count, noise), labelled=True, limits=limits)[0] == expected


@pytest.mark.parametrize("text_count", [40, 400])
def test_an_engine_at_the_confirmable_rate_usually_passes(text_count):
    unit_rate = estimate_disagreements(MANIFEST, *make_logits(50_000, GOOD_NOISE))["h"].balanced.value
    noise = GOOD_NOISE * compute_confirmable_rate(0.02, text_count) / unit_rate
    assert 160 <= count_verdicts(text_count, noise)["passed"] < 200


def test_min_agreement_can_widen_the_limit_where_there_are_no_labels():
    logits = make_logits(2000, MEDIUM_NOISE)
    assert run_gate(*logits, labelled=False)[0] == "failed"
    assert run_gate(*logits, labelled=False, limits=GateLimits(1, min_agreement=94))[0] == "passed"


def test_an_engine_that_loses_a_rare_label_fails():
    reference, _ = make_logits(3000, 0, bias=np.array([0, 0, -5]))
    engine = reference - [0, 0, 0.7]
    assert (reference.argmax(1) != engine.argmax(1)).mean() < 0.015
    assert run_gate(reference, engine, labelled=False)[0] == "failed"


def test_a_bias_against_a_label_that_the_sample_never_predicts_does_not_pass():
    reference, _ = make_logits(30, 0)
    reference[:, 2] = reference[:, :2].max(axis=1) - 6
    assert run_gate(reference, reference - [0, 0, 1.5], labelled=False)[0] != "passed"


def test_the_requested_text_count_usually_decides_the_verdict():
    verdicts = []
    for seed in range(100):
        reference, engine = make_logits(20_000, 1.3 * GOOD_NOISE, seed)
        verdict, objections = run_gate(reference[:30], engine[:30], labelled=False)
        if verdict == "inconclusive":
            total = 30 + max(objection.additional_texts for objection in objections)
            verdicts.append(run_gate(reference[:total], engine[:total], labelled=False)[0])
    assert verdicts.count("passed") > 0.7 * len(verdicts) > 10
