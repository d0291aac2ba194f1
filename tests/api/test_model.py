import inspect
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pandas
import pytest
import tiny

import sentkit
from sentkit_client import Client, InvalidInputError

FRAME = pandas.DataFrame({"text": tiny.SAMPLE.texts, "label": tiny.SAMPLE.labels["label"]})
TEXTS = tiny.SAMPLE.texts[::20]


def test_the_public_names_are_pinned():
    assert set(sentkit.__all__) == {
        *("train_model", "load_model", "import_model", "compare_models", "Model"),
        *("run_server", "write_package", "rollback_release", "list_releases", "create_client"),
        *("SentkitError", "InputError", "ParameterError", "CheckError", "GateError"),
        "propose_replacements",
    }
    assert {name for name in vars(sentkit.Model) if not name.startswith("_")} == {
        *("classify", "info", "explain_prediction", "predict_frame", "predict_file", "evaluate_dataset"),
        *("clean_texts", "calibrate_heads"),
        *("export_onnx", "build_engine", "distill_student", "start_server", "run_server", "write_package"),
        *("activate_release", "tune_server", "export_transformers", "runner_name", "close"),
    }


def test_a_prediction_from_an_engine_imports_no_training_stack(int8_model):
    script = (
        "import sys, sentkit; sentkit.load_model(sys.argv[1]).predict_frame([{'text': 'good'}]); print(*sys.modules)"
    )
    modules = set(subprocess.check_output([sys.executable, "-c", script, int8_model.path], text=True).split())
    assert modules & {"onnxruntime", "torch", "transformers", "sklearn", "scipy", "pandas"} == {"onnxruntime"}


def test_a_dataframe_becomes_a_served_model_and_a_student(tmp_path, base, monkeypatch):
    monkeypatch.chdir(tmp_path)
    FRAME.to_csv("test.csv")
    model = sentkit.train_model(
        FRAME,
        output_directory="models/mine",
        layers=2,
        base=base,
        epochs=12,
        batch_size=32,
        learning_rate=3e-3,
        validation_posts=FRAME,
    )
    assert (model.labels, len(model.report.history.scores)) == ({"label": ("negative", "positive")}, 12)
    assert (model.predict_frame(FRAME)["predicted_label"] == FRAME["label"]).mean() > 0.95
    assert model.evaluate_dataset("test.csv").macro_f1 == model.evaluate_dataset(FRAME).macro_f1 > 0.95
    assert model.runner_name == "pytorch fp32"

    report = model.build_engine(precision="int8", runtime="onnxruntime", calibration=FRAME["text"])
    assert (report.verdict, model.runner_name) == ("passed", "onnxruntime int8")
    with model.start_server() as client:
        assert isinstance(client, Client)
        assert [result.label for result in client.classify(TEXTS)] == list(FRAME["label"][::20])
        assert model.evaluate_dataset(FRAME, client=client).runner == f"Triton at {client.url}"

    unlabelled = [{"text": f"{text} !"} for text in FRAME["text"]]
    student = model.distill_student(
        unlabelled,
        output_directory="models/small",
        attention_heads=2,
        neurons=32,
        generated_per_post=1,
        learning_rate=2e-3,
    )
    assert (student.path, student.report.passed) == (tmp_path / "models/small", True)
    assert student.evaluate_dataset(FRAME).macro_f1 > 0.95


def test_the_documented_example_calls_the_api_with_valid_keywords():
    (example,) = re.findall(
        r"```python\n(.*?)```", Path(__file__).parents[2].joinpath("docs/python.md").read_text("utf-8"), re.DOTALL
    )
    calls = re.findall(r"\b(sentkit|model)\.(\w+)\((.*)\)", example)
    assert len(calls) == 7
    for owner, name, arguments in calls:
        parameters = inspect.signature(getattr(sentkit if owner == "sentkit" else sentkit.Model, name)).parameters
        assert set(re.findall(r"(\w+)=", arguments)) <= set(parameters)


def test_import_model_takes_paths_and_label_names(tmp_path):
    checkpoint = Path(tiny.save_checkpoint(tmp_path / "checkpoint"))
    model = sentkit.import_model(checkpoint, output_directory=str(tmp_path / "model"), labels=["up", "down"])
    assert set(model.classify("good").probabilities) == {"up", "down"}
    with pytest.raises(sentkit.ParameterError, match=r"^output_directory=.* add overwrite=True"):
        sentkit.import_model(checkpoint, tmp_path / "model")


def test_a_rejected_engine_raises_with_its_report_and_is_not_stored(model):
    with pytest.raises(sentkit.GateError) as error:
        sentkit.load_model(model.path).build_engine(runtime="onnxruntime", precision="fp32", max_drop=-50)
    assert error.value.report.verdict == "failed"
    with pytest.raises(sentkit.ParameterError, match="available: onnxruntime-int8"):
        sentkit.load_model(model.path, engine="onnxruntime-fp32").classify("good")


def test_a_pickled_model_holds_no_weights_and_predicts_in_another_directory(int8_model, monkeypatch, tmp_path):
    monkeypatch.chdir(int8_model.path.parent)
    model = sentkit.load_model(int8_model.path.name, min_confidence=1.0)
    expected, content = model.classify(TEXTS), pickle.dumps(model)
    monkeypatch.chdir(tmp_path)
    assert len(content) < 1000
    assert pickle.loads(content).classify(TEXTS) == expected


def test_a_forked_worker_loads_its_own_runner(int8_model):
    script = """
import multiprocessing, sys, sentkit
model = sentkit.load_model(sys.argv[1], threads=2)
def count_results(_): return len(model.classify(["good and bad " * 20] * 64))
count_results(0)
with multiprocessing.get_context("fork").Pool(1) as pool: print(pool.map_async(count_results, [0]).get(60))
"""
    assert subprocess.check_output([sys.executable, "-c", script, int8_model.path], text=True) == "[64]\n"


def test_predict_file_takes_str_paths(int8_model, posts_file, tmp_path):
    with sentkit.load_model(int8_model.path) as model:
        model.predict_file(str(posts_file), str(tmp_path / "scored.csv"), text_column="text")
        expected = [result.label for result in model.classify(tiny.SAMPLE.texts)]
    assert pandas.read_csv(tmp_path / "scored.csv")["predicted_label"].tolist() == expected


def test_a_missing_module_names_the_extra(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.delitem(sys.modules, "sentkit.modeling.importer")
    with pytest.raises(sentkit.InputError, match=r"sentkit\[train\]"):
        sentkit.import_model("owner/name", tmp_path / "model")


def test_classify_rejects_a_frame_and_predict_frame_a_path(int8_model):
    model = sentkit.load_model(int8_model.path)
    with pytest.raises(InvalidInputError, match="not DataFrame"):
        model.classify(FRAME)
    with pytest.raises(sentkit.ParameterError, match="predict_file"):
        model.predict_frame("posts.csv")
    assert list(model.explain_prediction("I love this phone")) == list(model.labels)
