"""Engines of a model with aspects and a head of each task."""

import shutil

import numpy as np
import pytest
import tiny

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.engines.build import build_candidate
from sentkit.engines.candidate import Candidate
from sentkit.engines.datasets import Datasets
from sentkit.engines.export import _check_graph, export_onnx
from sentkit.engines.invariance import check_batch_invariance
from sentkit.engines.onnx_model import load_onnx, serialize_onnx
from sentkit.engines.quantization.search import compute_relative_error
from sentkit.engines.settings import BuildSettings
from sentkit.io.model_files import PRIVATE_ID_FILE
from sentkit.modeling.storage import load_network
from sentkit.runtime import aspects
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.engine import load_engine
from sentkit.runtime.errors import CheckError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer

SCORE_UNITS = [(1e-6, 0.0), (1e6, 0.0), (1.0, 1e4)]


@pytest.fixture
def model(tmp_path, mixed_model):
    return ModelDirectory(shutil.copytree(mixed_model.path, tmp_path / "model"))


@pytest.fixture
def text_file(tmp_path):
    (tmp_path / "posts.txt").write_text("\n".join(tiny.SAMPLE.texts[1::2]), "utf-8")
    return tmp_path / "posts.txt"


def set_score_units(model, scale, offset):
    *heads, rating = model.manifest.heads
    heads.append(rating.model_copy(update={"score_scale": scale, "score_offset": offset}))
    model.manifest = model.manifest.model_copy(update={"heads": tuple(heads)})


def shift_rating(onnx_model, shift):
    return tiny.replace_weights(
        onnx_model, lambda name, array: array + np.float32(shift) if name == "heads.2.output.bias" else array
    )


def test_an_engine_stores_the_metrics_of_each_task_and_only_bundled_aspects(mixed_model):
    [engine] = mixed_model.manifest.engines
    measured = {
        name: {key for key, value in accuracy if value is not None} - {"texts", "agreement", "drop_points"}
        for name, accuracy in engine.accuracy.items()
    }
    assert measured == {"label": {"macro_f1"}, "topics": {"macro_f1", "jaccard"}, "rating": {"pearson", "mae"}}
    assert not {None, "food"} & {golden.aspect for golden in (*engine.golden, *engine.golden_tokens)}
    page = (mixed_model.path / "reports/onnxruntime-int8.html").read_text("utf-8")
    assert all(title in page for title in ("Jaccard, FP32", "MAE, FP32", "Mean of macro-F1 and Pearson"))


def test_an_engine_is_rejected_after_the_marking_of_aspects_changes(mixed_model, monkeypatch):
    arguments = mixed_model, mixed_model.manifest.engines[0], Tokenizer.from_directory(mixed_model)
    load_engine(*arguments).close()
    monkeypatch.setattr(aspects, "_mark_aspect", lambda text, *_: text)
    with pytest.raises(CheckError, match="token ids of the golden text"):
        load_engine(*arguments)


def test_a_verdict_on_generated_pairs_says_so_and_they_are_no_reference(cli, model, text_file):
    (model.path / PRIVATE_ID_FILE).unlink()
    options = ["--runtime=onnxruntime", "--max-drop=20", "--no-search", "--json"]
    report = cli("build-engine", model.path, "--calibration", text_file, *options).json()
    assert (report["verdict"], report["generated_aspects"]) == ("passed", report["texts"])
    assert 'posts with the column "target" as --eval' in report["notes"][-1]
    assert Datasets(model, BuildSettings(calibration=text_file), ReadOptions()).find_reference_texts() == []


def test_calibration_files_with_and_without_aspects_share_no_text_with_the_evaluation(
    model, text_file, mixed_posts_file, tmp_path
):
    evaluation_path = tmp_path / "evaluation.csv"
    evaluation_path.write_text("text,target\n" + "".join(f'"{text}",price\n' for text in tiny.SAMPLE.texts[:20]))
    settings = BuildSettings(calibration=[text_file, mixed_posts_file], evaluation=evaluation_path)
    evaluation, tuning = Datasets(model, settings, ReadOptions()).split_evaluation_and_tuning()
    assert not set(evaluation.texts) & set(tuning.calibration.texts)
    assert [tuning.calibration.aspects.count(aspect) for aspect in ("", "food", "service")] == [90, 90, 90]


def test_labelled_evaluation_posts_need_their_aspects(cli, model, posts_file):
    result = cli("build-engine", model.path, "--runtime=onnxruntime", "--eval", posts_file)
    assert (result.status, 'its column "target"' in result.err) == (2, True)


def test_an_engine_with_shifted_scores_fails_and_its_report_lists_the_pairs(model, mixed_posts_file, cpu_builder):
    posts = read_posts(mixed_posts_file, ReadOptions(), model.manifest)
    candidate = Candidate(shift_rating(load_onnx(export_onnx(model)), 1), posts)
    report = build_candidate(model, candidate, cpu_builder, BuildSettings(precision="fp32"))
    assert (report.verdict, 'The MAE of "rating" rises' in report.failures[0]) == ("failed", True)
    table = report.to_page().tables[-1]
    assert table.columns[:3] == ["Text", "Aspect", "Head"]
    assert {tuple(row[1:3]) for row in table.rows} == {("food", "rating"), ("service", "rating")}


@pytest.mark.parametrize(("scale", "offset"), SCORE_UNITS)
def test_the_export_check_does_not_depend_on_the_units_of_a_score(model, scale, offset):
    graph, network = load_onnx(export_onnx(model)), load_network(model)
    set_score_units(model, scale, offset)
    _check_graph(model, network, serialize_onnx(shift_rating(graph, 1e-4)))
    with pytest.raises(CheckError, match="differ from PyTorch"):
        _check_graph(model, network, serialize_onnx(shift_rating(graph, 1e-3)))


@pytest.mark.parametrize(("scale", "offset"), SCORE_UNITS)
@pytest.mark.parametrize(("shift", "is_invariant"), [(1e-3, True), (1e-2, False)])
def test_the_batch_invariance_check_does_not_depend_on_the_units_of_a_score(model, scale, offset, shift, is_invariant):
    class BatchDependentRunner(OnnxRunner):
        def run_batch(self, input_tensors):
            logits = super().run_batch(input_tensors)
            logits[:, -1] += shift * (len(logits) > 1)
            return logits

    graph_path = export_onnx(model)
    set_score_units(model, scale, offset)
    tokens = Tokenizer.from_directory(model)([aspects.TextPair(text, "food") for text in tiny.SAMPLE.texts[:20]])
    with BatchDependentRunner(model.manifest, graph_path) as runner:
        assert (not list(check_batch_invariance(runner, tokens))) == is_invariant


def test_the_sensitivity_of_a_layer_gives_each_head_the_same_weight(mixed_model):
    manifest = mixed_model.manifest
    logits = np.tile([[-1.0], [1.0]], manifest.label_count) * np.r_[np.ones(manifest.label_count - 1), 1000]
    for columns in manifest.head_slices:
        changed_logits = logits.copy()
        changed_logits[:, columns] *= 1.1
        assert compute_relative_error(manifest, changed_logits, logits) == pytest.approx(0.01)
