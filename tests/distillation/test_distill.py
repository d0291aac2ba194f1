import shutil
from dataclasses import replace

import pytest
import tiny

from sentkit.data.stored_splits import read_stored_split
from sentkit.data.trained_texts import TrainedTexts
from sentkit.distillation import shapes
from sentkit.distillation.shapes import EncoderShape
from sentkit.engines.build import build_engine
from sentkit.engines.settings import BuildSettings
from sentkit.io.model_files import locate_private_file
from sentkit.modeling.storage import load_config
from sentkit.runtime.model_directory import TRAIN_SAMPLE, VALID_SPLIT, ModelDirectory
from sentkit.serving.evaluate import evaluate
from sentkit.triton.server import run_server
from sentkit_client import Client


def test_the_search_finds_a_student_that_passes_the_gates_and_is_served(cli, tmp_path, exported_model, monkeypatch):
    monkeypatch.setattr(shapes, "_CANDIDATES", shapes._CANDIDATES[2::2])  # each trial takes seconds to export
    (tmp_path / "posts.txt").write_text("\n".join(tiny.SAMPLE.texts), "utf-8")
    # The tiny teacher does not generalise, so the validation posts are variants of the posts that it memorised.
    posts, validation_path = read_stored_split(exported_model, TRAIN_SAMPLE), tmp_path / "validation.jsonl"
    replace(posts, texts=[f"{text} ." for text in posts.texts]).write_file(validation_path)
    options = ["--epochs=8", "--learning-rate=3e-3", "--max-drop=3", "--min-agreement=95", "--valid", validation_path]
    options.append("--generated-per-post=2")
    teacher_files = sorted(exported_model.path.rglob("*"))
    result = cli(
        "distill", exported_model.path, tmp_path / "posts.txt", "--out", tmp_path / "student", *options, "--json"
    )
    report = result.json()
    assert (report["failures"], report["posts"], report["texts"]) == ([], 200, 180)
    student = ModelDirectory(tmp_path / "student")
    assert str(EncoderShape.from_config(load_config(student))) == report["student"]
    assert [(trial["passed"], "bigrams" in trial["student"]) for trial in report["trials"]] == [(True, True)]
    assert report["training_texts"] == 600
    trained_texts, teacher_texts = TrainedTexts.load(student), TrainedTexts.load(exported_model)
    assert trained_texts.find_rows(tiny.SAMPLE.texts).all()
    assert not teacher_texts.find_rows(tiny.SAMPLE.texts).all()
    assert trained_texts.is_complete == teacher_texts.is_complete
    tiny.check_reference(student, [f"{text} ." for text in posts.texts])
    assert sorted(exported_model.path.rglob("*")) == teacher_files

    limits = {"max_drop": 5, "min_agreement": 95}
    build_engine(student, BuildSettings("pytorch", "fp32", **limits)).raise_if_refused()
    assert [engine.key for engine in student.manifest.engines] == ["onnxruntime-int8", "pytorch-fp32"]
    with run_server(student, tiny.ANY_PORT) as server, Client(server.url) as client:
        scores = evaluate(client, locate_private_file(exported_model.path, TRAIN_SAMPLE))
    assert min(head.macro_f1 for head in scores.values()) > 0.9

    spent = student.manifest.distillation.model_copy(update={"drops": {"label": {"accuracy": 5.5}}})
    student.manifest = student.manifest.model_copy(update={"distillation": spent})
    [failure] = build_engine(student, BuildSettings("pytorch", "fp32", **limits)).failures
    assert "5.50 points below the teacher's" in failure


def test_rejected_student_is_not_written_and_a_wider_gate_saves_it_without_retraining(
    cli, tmp_path, int8_model, posts_file
):
    command = ["distill", int8_model.path, posts_file, "--out", tmp_path / "student", "--epochs=1", "--json"]
    command += ["--layers=1", "--generated-per-post=0", "--learning-rate=1"]  # a rate that destroys the accuracy
    rejected = cli(*command)
    assert (rejected.status, "No model was written" in rejected.err) == (1, True)
    assert not (tmp_path / "student").exists()

    report = rejected.json()
    assert (report["posts"], report["texts"]) == (180, 20)
    max_drop = max(head[key] for head in report["heads"].values() for key in ("drop_points", "accuracy_drop_points"))
    min_agreement = min(100 * head["agreement"] for head in report["heads"].values())
    accepted = cli(*command, f"--max-drop={max_drop}", f"--min-agreement={min_agreement}")
    assert (accepted.status, "Using the trained student" in accepted.err) == (0, True)
    assert "Quantising the teacher" not in rejected.err
    assert [path.name for path in tmp_path.iterdir()] == ["student"]
    student_split, teacher_split = (
        locate_private_file(path, VALID_SPLIT) for path in (tmp_path / "student", int8_model.path)
    )
    assert student_split.read_bytes() == teacher_split.read_bytes()
    page = (tmp_path / "student/reports/distill.html").read_text(encoding="utf-8")
    assert (report["heads"]["label"]["flipped"] > 0, "largest change first" in page) == (True, False)


@pytest.mark.parametrize(
    ("data", "output_name", "option", "message"),
    [
        (TRAIN_SAMPLE, "student", "--layers=3", "--layers 3 must be at most 2"),
        (TRAIN_SAMPLE, "student", "--hidden-size=40", "--hidden-size 40 must be at most 32"),
        (TRAIN_SAMPLE, "student", "--time-budget=0", "--time-budget 0"),
        (TRAIN_SAMPLE, "model", "--overwrite", "which is an input"),
        (TRAIN_SAMPLE, "student", "--epochs=0", "--epochs 0 is invalid"),
        (VALID_SPLIT, "student", "--seed=1", "Use other posts"),
    ],
)
def test_distill_rejects_invalid_input_and_writes_nothing(
    cli, tmp_path, exported_model, data, output_name, option, message
):
    teacher_path = shutil.copytree(exported_model.path, tmp_path / "model")
    result = cli(
        "distill", teacher_path, locate_private_file(teacher_path, data), "--out", tmp_path / output_name, option
    )
    assert (result.status, message in result.err) == (2, True)
    assert [path.name for path in tmp_path.iterdir()] == ["model"]
