"""`compare`, on models with known errors and then on real ones."""

import itertools
import json
import re
import shutil

import numpy as np
import pytest
from fake_models import LABEL_HEAD, SCORE_HEAD, SET_HEAD, FakeModel
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import f1_score

import sentkit
from sentkit.data.posts import Posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.alignment import match_heads
from sentkit.evaluation.settings import CompareSettings
from sentkit.io.manifest import write_manifest
from sentkit.io.model_files import PRIVATE_ID_FILE
from sentkit.runtime.manifest import Head
from sentkit.runtime.model_directory import MANIFEST, TRAIN_SAMPLE, ModelDirectory
from sentkit.runtime.tasks import create_task
from sentkit.serving import compare_speed
from sentkit.serving.compare import compare_models
from sentkit.triton.release_gate import ReleaseGate

LABELS = LABEL_HEAD.labels
TEXTS = [f"post {index}" for index in range(400)]
POSTS = [{"text": text, "label": LABELS[index % 2]} for index, text in enumerate(TEXTS)]


def predict_label(text, errors=(), labels=LABELS):
    index = int(text[5:])
    return labels[(index + (index in errors)) % 2]


@pytest.fixture(autouse=True)
def _few_timing_rounds(monkeypatch):
    monkeypatch.setattr(compare_speed, "_MIN_SECONDS", 0)


@pytest.fixture
def make_model(tmp_path):
    """A function that returns a model that is wrong on the posts whose indices are in `errors`."""
    paths = (tmp_path / f"model{index}" for index in itertools.count())

    def create_model(errors=(), predict=None, **options):
        return FakeModel(next(paths), predict or (lambda text: [predict_label(text, errors)]), **options)

    return create_model


def run_release_gate(old, new):
    gate = ReleaseGate.from_source(POSTS, ReadOptions(), old.manifest, new.manifest)
    gate.exclude_overlap(ModelDirectory(old.path), ModelDirectory(new.path)).check_accuracy(old, new, 1)


def run_comparison(old, new, posts=POSTS, **settings):
    return compare_models(old, new, posts, ReadOptions.from_keywords(settings), CompareSettings.from_keywords(settings))


@pytest.mark.parametrize(
    ("errors", "verdict", "worse", "message"),
    [
        (range(100), "passed", False, None),
        (range(40), "passed", False, None),
        (range(160), "failed", True, r"is worse.*falls by 15\.00 points"),
        (range(100, 200), "inconclusive", False, None),
        (range(100, 202), "inconclusive", False, None),
        (range(100, 212), "inconclusive", True, r"falls by 3\.00 points.*more posts would decide"),
    ],
    ids=["equal", "better", "worse", "equal within noise", "lower within the limit", "lower within noise"],
)
def test_verdict_equals_that_of_a_release_and_a_drop_over_the_limit_is_refused(
    make_model, errors, verdict, worse, message
):
    old, new = make_model(range(100)), make_model(errors)
    report = run_comparison(old, new)
    assert (report.verdict, report.worse, bool(report.failures)) == (verdict, worse, worse)
    if message:
        with pytest.raises(sentkit.GateError, match=message):
            report.raise_if_refused()
    else:
        assert any("would refuse" in warning for warning in report.warnings) == (verdict == "inconclusive")
    try:
        run_release_gate(old, new)
        release_verdict = "passed"
    except sentkit.GateError as error:
        release_verdict = "inconclusive" if "cannot show" in str(error) else "failed"
    assert release_verdict == verdict
    assert bool(run_comparison(old, new, strict=True).failures) == (verdict != "passed")


def test_report_has_the_scores_labels_and_posts_of_each_distinct_input(make_model):
    old_errors, new_errors = {0, 2, 4, 5}, {5, 7}
    report = run_comparison(make_model(old_errors), make_model(new_errors), POSTS[:60] * 2)
    head, y_true = report.heads["label"], [post["label"] for post in POSTS[:60]]
    old_f1, new_f1 = (
        f1_score(y_true, [predict_label(text, errors) for text in TEXTS[:60]], average=None)
        for errors in (old_errors, new_errors)
    )
    score = head.scores["macro_f1"]
    assert (report.texts, report.skipped_rows, report.warnings[:-1]) == (60, 60, [])
    assert (score.old, score.new) == pytest.approx((old_f1.mean(), new_f1.mean()))
    assert score.improvement_points == pytest.approx(100 * (score.new - score.old))
    assert score.improvement_interval[0] < score.improvement_points < score.improvement_interval[1]
    assert [head.labels[label].improvement_points for label in LABELS] == pytest.approx(100 * (new_f1 - old_f1))
    assert [post.text for post in head.fixed] == ["post 0", "post 2", "post 4"]
    assert [(post.text, post.label, post.old, post.new) for post in head.broken] == [("post 7", "up", "up", "down")]


def test_overlap_is_excluded_so_that_memorised_posts_cannot_hide_a_drop(make_model):
    old = make_model(range(200), trained=TEXTS[:10], validated=TEXTS[280:300])
    trained = [text.upper() for text in TEXTS[:200]]
    new = make_model(range(300, 340), trained=trained, validated=TEXTS[290:305])
    report = run_comparison(old, new)
    assert (report.verdict, report.texts, report.excluded_texts) == ("failed", 185, 215)
    assert [vars(model.overlap) for model in (report.old, report.new)] == [
        {"trained_texts": 10, "validated_texts": 20, "is_complete": True},
        {"trained_texts": 200, "validated_texts": 15, "is_complete": True},
    ]
    assert "new model was trained on 200 and validated on 15. 215 are excluded" in report.warnings[0]
    with pytest.raises(sentkit.GateError, match="worse than the live release"):
        run_release_gate(old, new)


def test_release_gate_refuses_posts_that_the_model_was_trained_on(make_model):
    with pytest.raises(sentkit.GateError, match="are training posts"):
        run_release_gate(make_model(range(100)), make_model(trained=TEXTS[5:]))


@pytest.mark.parametrize(
    ("old_options", "new_options", "verdict", "is_refused", "message"),
    [
        ({}, {"trained": TEXTS[5:]}, "inconclusive", True, "include training posts"),
        ({}, {"validated": TEXTS}, "inconclusive", False, "only one model was validated on"),
        ({"validated": TEXTS}, {"validated": TEXTS}, "passed", False, "validated on 400. All are scored"),
        ({"trained": None}, {}, "passed", False, "no complete record of what the old model was"),
    ],
    ids=["trained", "one validated", "both validated", "unknown"],
)
def test_overlap_that_cannot_be_excluded_is_reported(
    make_model, old_options, new_options, verdict, is_refused, message
):
    report = run_comparison(make_model(range(100), **old_options), make_model(**new_options))
    assert (report.verdict, bool(report.failures), report.worse, report.texts) == (verdict, is_refused, False, 400)
    assert message in " ".join(report.failures + report.warnings)


@pytest.mark.parametrize(("match_count", "is_refused"), [(2, False), (40, True)])
def test_many_matches_in_a_sample_of_the_training_posts_refuse_the_model(make_model, match_count, is_refused):
    new = make_model(trained=None)
    sample = TEXTS[:match_count] + [f"other {index}" for index in range(2048 - match_count)]
    Posts.from_inputs("", sample).write_file(new.path / TRAIN_SAMPLE)
    report = run_comparison(make_model(range(100)), new)
    assert (bool(report.failures), report.excluded_texts) == (is_refused, match_count)


@pytest.mark.parametrize("column", ["old name", "new name"])
def test_heads_are_compared_across_names_spellings_orders_and_new_labels(make_model, column):
    old = make_model(heads=[Head(name="old name", labels=LABELS)])
    new = make_model(
        predict=lambda text: [predict_label(text, labels=("Down", "UP")) if text.startswith("post") else "spam"],
        heads=[Head(name="new name", labels=("UP", "spam", "Down"))],
    )
    posts = [{"text": post["text"], column: post["label"]} for post in POSTS]
    posts += [{"text": f"spam {index}", column: "spam"} for index in range(40)]
    report = run_comparison(old, new, posts)
    head = report.heads["new name"]
    assert (report.verdict, head.old_name, len(head.fixed), head.broken) == ("passed", "old name", 40, [])
    assert (head.labels["spam"].old_f1, head.labels["spam"].new_f1, head.labels["spam"].support) == (0, 1, 40)
    assert "the old model lacks the labels spam" in report.warnings[-1]
    assert run_comparison(new, old, posts).verdict == "failed"


def test_label_map_renames_the_labels_of_a_model(make_model):
    labels = ("LABEL_0", "LABEL_1")
    old = make_model(predict=lambda text: [predict_label(text, (), labels)], heads=[Head(name="label", labels=labels)])
    with pytest.raises(sentkit.InputError, match=r"cannot be compared.*label_map"):
        run_comparison(old, make_model())
    report = run_comparison(old, make_model(), label_map={"LABEL_0": "down", "LABEL_1": "up"})
    assert report.heads["label"].scores["accuracy"].old == 1
    # A map that swaps the labels of the data must not swap those of the models too.
    swapped = run_comparison(make_model(), make_model(), label_map={"down": "up", "up": "down"})
    assert swapped.heads["label"].scores["accuracy"].new == 0


@pytest.mark.parametrize(
    ("old_heads", "new_heads", "expected"),
    [
        ([SCORE_HEAD], [SCORE_HEAD.model_copy(update={"name": "stars"})], [("rating", "stars")]),
        ([SCORE_HEAD, SET_HEAD], [SCORE_HEAD.model_copy(update={"name": "stars"})], []),
        ([LABEL_HEAD], [Head(name="label", labels=LABELS, task="multilabel")], []),
        ([LABEL_HEAD, Head(name="b", labels=LABELS)], [Head(name="c", labels=LABELS)], []),
        ([LABEL_HEAD, Head(name="b", labels=LABELS)], [Head(name="B", labels=LABELS)], [("b", "B")]),
        (
            [LABEL_HEAD, Head(name="b", labels=LABELS)],
            [Head(name="c", labels=LABELS), LABEL_HEAD],
            [("b", "c"), ("label", "label")],
        ),
    ],
    ids=["renamed score", "ambiguous score", "other task", "ambiguous labels", "letter case", "by elimination"],
)
def test_a_renamed_head_is_matched_only_if_it_is_unambiguous(old_heads, new_heads, expected):
    assert [(pair.old.source.name, pair.head.name) for pair in match_heads(old_heads, new_heads, {})] == expected


@given(st.sampled_from(["multiclass", "multilabel"]), st.permutations("abcd"), st.integers(0, 1000))
def test_aligned_logits_keep_the_decisions_of_a_calibrated_head(task, labels, seed):
    rng = np.random.default_rng(seed)
    old = Head(name="h", task=task, labels=labels[:3], thresholds=rng.uniform(0.1, 0.9, 3), temperature=2)
    (pair,) = match_heads([old], [Head(name="h", task=task, labels=("d", "c", "b"))], {})
    outputs, old_task, common_task = rng.uniform(0.01, 0.99, (20, 3)), create_task(old), create_task(pair.head)
    expected = common_task.parse_labels(old_task.format_labels(old_task.predict_targets(outputs)))
    assert (common_task.predict_from_logits(pair.old.convert_outputs(outputs)) == expected).all()


def predict_pair(pair, blind_heads=()):
    """Return the true values of SET_HEAD and SCORE_HEAD. Those in `blind_heads` assume the aspect "food"."""
    topic, rated = ("food" if name in blind_heads else pair[1] for name in ("topics", "rating"))
    return [topic], int(pair[0][5:]) + 100.0 * (rated == "price")


PAIR_POSTS = [
    {"text": text, "brand": aspect, "topics": topics, "rating": rating}
    for text, aspect in itertools.product(TEXTS[:50], SET_HEAD.labels)
    for topics, rating in [predict_pair((text, aspect))]
]


def test_one_worse_head_refuses_a_model_whose_other_head_is_better(make_model):
    heads = (SET_HEAD, SCORE_HEAD)
    old = make_model(predict=lambda pair: predict_pair(pair, ["topics"]), heads=heads, aspect_column="brand")
    new = make_model(predict=lambda pair: predict_pair(pair, ["rating"]), heads=heads, aspect_column="entity")
    report = run_comparison(old, new, PAIR_POSTS)
    summaries = [(head.verdict, len(head.fixed), len(head.broken)) for head in report.heads.values()]
    assert (report.worse, summaries) == (True, [("passed", 50, 0), ("failed", 0, 50)])
    mae = report.heads["rating"].scores["mae"]
    assert (mae.old, mae.new, mae.improvement_points < 0) == (0, 50, True)
    assert {post.aspect for post in report.heads["rating"].broken} == {"price"}


def test_a_dropped_head_is_refused_unless_allowed_and_only_one_model_needs_aspects(make_model):
    old = make_model(predict=lambda text: predict_pair((text, "food")), heads=(SET_HEAD, SCORE_HEAD))
    new = make_model(predict=lambda pair: predict_pair(pair)[:1], heads=[SET_HEAD], aspect_column="brand")
    report = run_comparison(old, new, PAIR_POSTS)
    assert (report.verdict, report.dropped_heads, report.heads["topics"].verdict) == ("failed", ["rating"], "passed")
    assert run_comparison(old, new, PAIR_POSTS, allow_new_labels=True).verdict == "passed"


def test_timing_warms_up_each_function_and_alternates_their_order():
    calls = []
    compare_speed.measure_in_turn([lambda: calls.append("a"), lambda: calls.append("b")])
    assert "".join(calls) == "ab" + "ab" + "ba" + "ab"


def test_command_exits_1_for_a_worse_model_and_writes_its_report(cli, int8_model, posts_file, tmp_path):
    # Without private files, the posts that the tiny model memorised count as unseen.
    old, new = (
        shutil.copytree(int8_model.path, tmp_path / name, ignore=shutil.ignore_patterns(PRIVATE_ID_FILE))
        for name in ("old", "new")
    )
    label_head, language_head = int8_model.manifest.heads
    heads = (label_head.model_copy(update={"labels": label_head.labels[::-1]}), language_head)
    write_manifest(int8_model.manifest.model_copy(update={"heads": heads, "engines": ()}), new / MANIFEST)
    markup = tmp_path / "markup.jsonl"
    markup.write_text(json.dumps({"text": "<script>\x1b[2J terrible", "label": "negative"}))
    result = cli("compare", old, new, posts_file, markup, "--json", "--html", tmp_path / "page.html")
    report, page = result.json(), (tmp_path / "page.html").read_text(encoding="utf-8")
    assert (result.status, report["verdict"], report["texts"]) == (1, "failed", 201)
    assert (report["old"]["runner"], report["new"]["runner"]) == ("onnxruntime int8", "pytorch fp32")
    assert min(report[name][key] for name in ("old", "new") for key in ("texts_per_second", "latency_ms")) > 0
    assert re.search(r"no complete record.*runners differ.*is worse.*--max-drop is 1", result.err, re.DOTALL)
    assert ("&lt;script&gt;" in page, "<script>" in page, "Broken posts" in page) == (True, False, True)

    result = cli("compare", new, old, posts_file, "--pytorch")
    assert (result.status, "onnxruntime" in result.out) == (0, False)
    assert re.search(r"Verdict: passed.*label: macro-F1.*Speed.*By label.*Fixed posts", result.out, re.DOTALL)
    result = cli("compare", old, new, posts_file, "--html", posts_file, "--overwrite")
    assert (result.status, "which is an input" in result.err) == (2, True)


def test_library_finds_the_training_posts_of_a_real_model_with_every_task(mixed_model, mixed_posts_file):
    with sentkit.load_model(mixed_model.path) as model:
        report = sentkit.compare_models(model, mixed_model.path, mixed_posts_file)
    assert (report.new.overlap.trained_texts, report.verdict, report.worse) == (200, "inconclusive", False)
    assert [head.task for head in report.heads.values()] == ["multiclass", "multilabel", "regression"]
    assert {score.improvement_points for head in report.heads.values() for score in head.scores.values()} == {0}
    with pytest.raises(sentkit.GateError, match="not shown to be as good"):
        report.raise_if_refused()
