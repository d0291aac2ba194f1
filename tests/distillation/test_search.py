import math
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.distillation.gate import check_student
from sentkit.distillation.report import StudentResult
from sentkit.distillation.search import bisect_candidates, select_result
from sentkit.distillation.settings import DistillSettings
from sentkit.distillation.shapes import EncoderShape, list_student_shapes
from sentkit.distillation.time_limit import TimeLimit
from sentkit.engines.comparison_page import BenchmarkResult
from sentkit.evaluation.comparison import HeadComparison
from sentkit.evaluation.gate import check_total_drop
from sentkit.runtime.manifest import Distillation

BERT_BASE = EncoderShape(12, 768, 12, 64, 3072)
HEAD = HeadComparison(
    agreement=1.0,
    largest_probability_change=0,
    flipped=0,
    flips=[],
    labelled_texts=100,
    drop_points=0.0,
    drop_interval=(-5, 5),
    accuracy_drop_points=0.0,
    accuracy_drop_interval=(-5, 5),
)


def make_result(passed, texts_per_second, agreement, labelled_texts):
    speed = BenchmarkResult.model_construct(texts_per_second=texts_per_second, agreement=agreement)
    heads = {"label": replace(HEAD, agreement=agreement, labelled_texts=labelled_texts)}
    return StudentResult.model_construct(passed=passed, heads=heads, speed=speed)


@given(st.integers(1, 12), st.integers(0, 12))
def test_bisection_tries_the_first_passing_candidate_within_the_announced_trial_count(count, first_passing):
    calls = []
    bisect_candidates(count, lambda index, remaining: calls.append((index, remaining)) or index >= first_passing)
    assert min(first_passing, count - 1) in dict(calls)
    assert all(len(calls) - position <= remaining for position, (_, remaining) in enumerate(calls))
    assert calls[0][1] == math.ceil(math.log2(count + 1))
    assert first_passing < count or calls[-1] == (count - 1, 1)  # the last resort gets all the remaining time


@pytest.mark.parametrize(
    ("measurements", "labelled_texts", "settings", "expected_index"),
    [
        ([(True, 100, 0.92), (True, 300, 0.88), (False, 900, 0.87)], 100, {}, 1),
        ([(False, 100, 0.82), (False, 300, 0.84)], 100, {}, 1),
        ([(False, 100, 0.95), (True, 50, 0.9)], 100, {}, 1),
        ([(True, 100, 0.92), (True, 300, 0.88)], 0, {}, 0),
        ([(True, 100, 0.92), (True, 300, 0.905), (True, 900, 0.89)], 0, {}, 1),
        ([(True, 100, 0.98), (True, 300, 0.96), (True, 900, 0.95)], 0, {}, 1),
        ([(True, 100, 0.92), (True, 300, 0.88)], 0, {"min_agreement": 88}, 1),
    ],
    ids=str,
)
def test_the_fastest_student_is_selected_only_if_its_drop_is_confirmed(
    measurements, labelled_texts, settings, expected_index
):
    results = [make_result(*measurement, labelled_texts) for measurement in measurements]
    assert select_result(results, DistillSettings(**settings)) == expected_index


@given(st.integers(1, 24), st.integers(1, 16), st.sampled_from([8, 26, 32, 64]), st.integers(1, 4096))
def test_candidates_are_distinct_valid_and_in_order_of_size(layers, heads, head_size, neurons):
    teacher = EncoderShape(layers, heads * head_size, heads, head_size, neurons)
    shapes = list_student_shapes(teacher, DistillSettings())
    sizes = [
        shape.layers * shape.hidden_size * (2 * shape.attention_heads * head_size + shape.neurons) for shape in shapes
    ]
    assert len(set(shapes)) == len(shapes) > 0
    assert all(shape.hidden_size % head_size == 0 for shape in shapes)
    assert all(shape.attention_heads * head_size <= shape.hidden_size <= teacher.hidden_size for shape in shapes)
    assert sizes[0] == min(sizes)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"layers": 6}, EncoderShape(6, 768, 3, 64, 384)),
        ({"hidden_size": 256, "layers": 4, "neurons": 512}, EncoderShape(4, 256, 4, 64, 512)),
        ({"hidden_size": 312, "bigrams": True}, EncoderShape(12, 312, 6, 52, 384, True)),
    ],
    ids=str,
)
def test_a_requested_size_gives_one_shape(settings, expected):
    assert list_student_shapes(BERT_BASE, DistillSettings(**settings)) == [expected]


def test_time_limit_ends_the_steps_and_counts_restored_time_in_its_parent():
    time_limit, fractions = TimeLimit(4000, parent := TimeLimit(math.inf)), []
    for _, fraction in time_limit.track_steps(range(100), "Testing"):
        fractions.append(fraction)
        time_limit.add_seconds(1000)
    assert fractions == pytest.approx([0, 0.25, 0.5, 0.75], abs=0.01)
    assert parent.get_elapsed_seconds() >= 4000
    assert list(TimeLimit(math.inf).track_steps(range(2, 4), "Testing")) == [(2, 0.5), (3, 0.75)]
    assert list(TimeLimit(-1).track_steps(range(9), "Testing")) == [(0, 0)]


@pytest.mark.parametrize(
    ("student_limit", "engine_limit", "engine_drop", "failure_count"),
    [(1, 1, 0.3, 0), (1, 1, 0.4, 1), (2, 1, 0.4, 0), (1, 2, 0.4, 0)],
)
def test_a_student_and_its_engine_share_the_larger_limit(
    teacher, student_limit, engine_limit, engine_drop, failure_count
):
    distillation = Distillation(max_drop=student_limit, drops={"label": {"macro-F1": 0.7, "accuracy": 0.1}})
    manifest = teacher.manifest.model_copy(update={"distillation": distillation})
    heads = {"label": replace(HEAD, drop_points=engine_drop, accuracy_drop_points=engine_drop)}
    assert len(list(check_total_drop(manifest, heads, engine_limit))) == failure_count


@pytest.mark.parametrize(
    ("measurements", "settings", "expected_failure"),
    [
        ({"drop_points": 1.0, "accuracy_drop_points": 1.0, "agreement": 0.85}, {}, None),
        ({"drop_points": 1.01}, {}, "The macro-F1 of"),
        ({"accuracy_drop_points": 1.01}, {}, "The accuracy of"),
        ({"agreement": 0.849}, {}, "under the 85% needed"),
        ({"agreement": 0.92}, {"min_agreement": 95}, "under the 95% needed"),
        ({"agreement": 0.7, "drop_points": 3.0}, {"max_drop": 3}, None),
        ({"agreement": 0.69}, {"max_drop": 3}, "under the 70% needed"),
        ({"agreement": 0.84, "labelled_texts": 0}, {"max_drop": 100}, "under the 85% needed"),
    ],
    ids=str,
)
def test_student_gate_fails_just_beyond_each_limit(measurements, settings, expected_failure):
    failures = check_student({"label": replace(HEAD, **measurements)}, DistillSettings(**settings))
    assert [expected_failure in failure for failure in failures] == ([True] if expected_failure else [])
