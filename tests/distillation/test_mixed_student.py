"""Students of a teacher with aspects and a head of each task."""

import numpy as np
import pytest
import tiny
import torch

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.stored_splits import read_stored_split
from sentkit.distillation.inputs import read_splits
from sentkit.distillation.settings import DistillSettings
from sentkit.distillation.shapes import EncoderShape, list_student_shapes
from sentkit.distillation.teacher import TeacherScorer, run_network
from sentkit.distillation.time_limit import TimeLimit
from sentkit.distillation.trials import TrialRunner, calibrate_student
from sentkit.modeling.storage import load_config, load_network, save_model
from sentkit.runtime.aspects import TextPair
from sentkit.runtime.model_directory import TOKENIZER, VALID_SPLIT, ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer


def write_texts(path, texts):
    path.write_text("\n".join(texts), "utf-8")
    return path


def test_a_student_learns_every_task_from_posts_with_and_without_aspects(cli, tmp_path, mixed_model, mixed_posts_file):
    # The tiny teacher does not generalise, so the validation posts are variants of the posts that it memorised.
    posts = read_posts(mixed_posts_file, ReadOptions(), mixed_model.manifest)
    posts.texts[:] = [f"{text} ." for text in posts.texts]
    posts.write_file(tmp_path / "validation.jsonl")
    texts = [f"the food is {word}" for word in ("good", "bad", "late")]
    files = [mixed_posts_file, write_texts(tmp_path / "posts.txt", texts)]
    validation_files = ["--valid", tmp_path / "validation.jsonl"]
    options = ["--hidden-size=24", "--epochs=10", "--learning-rate=3e-3", "--generated-per-post=1", "--max-drop=20"]
    result = cli(
        "distill", mixed_model.path, *files, "--out", tmp_path / "student", *validation_files, *options, "--json"
    )
    report = result.json()
    assert (report["failures"], report["notes"], report["posts"], report["training_texts"]) == ([], [], 203, 406)
    assert min(head["agreement"] for head in report["heads"].values()) > 0.85
    teacher, student = mixed_model.manifest, ModelDirectory(tmp_path / "student").manifest
    assert (student.text, student.heads[1:]) == (teacher.text, teacher.heads[1:])
    assert student.distillation.drops["rating"].keys() == {"Pearson's r", "MAE"}
    assert [engine.key for engine in student.engines] == ["onnxruntime-int8"]


def test_training_pairs_are_distinct_and_generated_validation_aspects_are_not_stored(tmp_path, mixed_model):
    texts = ["Food and service were slow", "food AND service were slow", "lovely", "cold food"]
    data, valid = write_texts(tmp_path / "posts.txt", texts), write_texts(tmp_path / "valid.txt", ["COLD food"])
    splits = read_splits(mixed_model, data, valid, ReadOptions(), 0)
    assert sorted(splits.training_inputs) == [(texts[1], "food"), (texts[1], "service"), ("lovely", "lovely")]
    assert (splits.validation_posts.inputs, splits.generated_rows) == ([("COLD food", "food")], {0})
    student = ModelDirectory(mixed_model.path)
    student.path = tmp_path
    splits.stored_posts[VALID_SPLIT].write_file(tmp_path / VALID_SPLIT)
    assert read_stored_split(student, VALID_SPLIT).inputs == [("COLD food", "")]


def test_a_student_gets_its_own_temperature_only_for_a_labelled_head_without_thresholds(mixed_model, mixed_posts_file):
    manifest = mixed_model.manifest
    heads = (manifest.heads[0].model_copy(update={"temperature": 0.7, "thresholds": None}), *manifest.heads[1:])
    manifest, posts = (
        manifest.model_copy(update={"heads": heads}),
        read_posts(mixed_posts_file, ReadOptions(), manifest),
    )
    logits = 5 * np.random.default_rng(0).normal(size=(len(posts), manifest.label_count))
    label, *others = calibrate_student(manifest, logits, posts.encode_targets(heads)).heads
    assert (label.temperature > 2, tuple(others)) == (True, heads[1:])
    posts.labels.pop("label")
    assert calibrate_student(manifest, logits, posts.encode_targets(heads)) == manifest


def test_training_does_not_depend_on_the_units_of_a_regression_logit(tmp_path, mixed_model, monkeypatch):
    monkeypatch.setattr(TrialRunner, "_measure_student", lambda _, __, directory, ___: directory)  # skips the export
    monkeypatch.setattr(
        TrialRunner,
        "_create_scorer",
        lambda runner: TeacherScorer(lambda tokens: run_network(runner._teacher, tokens), runner._activations),
    )
    manifest = mixed_model.manifest.model_copy(update={"heads": mixed_model.manifest.heads[2:], "engines": ()})
    settings = DistillSettings(hidden_size=16, epochs=2, learning_rate=3e-3, generated_per_post=0)
    [shape] = list_student_shapes(EncoderShape.from_config(load_config(mixed_model)), settings)
    data = write_texts(tmp_path / "posts.txt", tiny.SAMPLE.texts[1::2])
    splits = read_splits(mixed_model, data, None, ReadOptions(), 0)
    tokens = Tokenizer.from_directory(mixed_model)([TextPair(text, "food") for text in tiny.SAMPLE.texts[:20]])
    scores = []
    for scale in (1, 1024):
        network = load_network(mixed_model).requires_grad_(False)
        del network.heads[:2]
        for parameter in network.heads[0].output.parameters():
            parameter *= scale
        tokenizer_json = mixed_model.require_file(TOKENIZER).read_text("utf-8")
        teacher = save_model(tmp_path / f"teacher-{scale}", manifest, network, tokenizer_json, {})
        runner = TrialRunner(teacher, splits, None, settings, tmp_path / f"student-{scale}")
        student = runner.run_trial(shape, runner.load_corpus(TimeLimit(1e9)), TimeLimit(1e9))
        with torch.no_grad():
            scores.append(run_network(load_network(student), tokens)[0].numpy() / scale)
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)
