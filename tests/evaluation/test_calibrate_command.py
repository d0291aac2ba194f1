import json
import shutil

import pytest
from kill_states import check_kill_states
from tiny import SAMPLE

from sentkit.engines.store import find_current_graph, save_engine
from sentkit.model import Model
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.serving import calibrate
from sentkit.triton.tuned_settings import TunedSettings, TuningResult, read_tuning_results, save_tuning_result


def write_records(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")
    return path


@pytest.fixture
def biased_posts(imported_model, tmp_path):
    """Posts whose labels, in other spellings, need a threshold at the median of `imported_model`'s probabilities."""
    with Model(imported_model.path) as model:
        probabilities = [result.probabilities["up"] for result in model.classify(SAMPLE.texts)]
    cutoff = sorted(probabilities)[len(probabilities) // 2]
    rows = zip(SAMPLE.texts, probabilities, strict=True)
    records = [{"text": text, "mood": "good" if probability > cutoff else "bad"} for text, probability in rows]
    return write_records(tmp_path / "posts.jsonl", records)


def test_calibrate_fits_an_imported_model_and_keeps_its_engine_graph_and_tuning(
    cli, imported_model, biased_posts, tmp_path
):
    old = ModelDirectory(shutil.copytree(imported_model.path, tmp_path / "model"))
    (old_engine,) = old.manifest.engines
    fields = {"cpus": 1, "budget_ms": 9, "batch_size": 1, "replica_request_rate": 1, "settings": TunedSettings()}
    save_tuning_result(old, TuningResult(engine=old_engine.key, release_prefix=old_engine.release_prefix, **fields))
    arguments = old.path, biased_posts, "--label-column", "mood", "--label-map", "good=up", "--label-map", "bad=down"
    result = cli("calibrate", *arguments[:4])
    assert (result.status, "--label-map" in result.err) == (2, True)
    with check_kill_states(old.path / MANIFEST):
        report = cli("calibrate", *arguments, "--json").json()

    head, new = report["heads"]["label"], ModelDirectory(old.path)
    (engine,) = new.manifest.engines
    scores = cli("evaluate", *arguments, "--json").json()  # loading the engine replays its golden texts
    assert scores["runner"] == engine.name
    assert scores["heads"]["label"]["macro_f1"] == engine.accuracy["label"].macro_f1
    assert (
        head["before"]["macro_f1"] + 0.1
        < head["after"]["macro_f1"]
        == pytest.approx(engine.accuracy["label"].macro_f1, abs=0.05)
    )
    assert old_engine.release != engine.release == report["engines"][engine.key]["release"]
    assert engine.golden != old_engine.golden
    assert find_current_graph(new, "fp32")
    assert [result.release_prefix for result in read_tuning_results(new)] == [engine.release_prefix]
    assert new.manifest.reference.heads["label"].label_fractions["up"] == pytest.approx(0.5, abs=0.15)
    with pytest.raises(InputError, match="during this build"):  # a build that started before the calibration
        save_engine(old, old_engine, b"")
    assert ModelDirectory(old.path).manifest == new.manifest


def test_calibrate_rescales_a_score_and_leaves_a_head_without_labels(cli, mixed_model, mixed_posts_file, tmp_path):
    path = shutil.copytree(mixed_model.path, tmp_path / "model")
    records = [json.loads(line) for line in mixed_posts_file.read_bytes().splitlines()]
    records = [record | {"rating": record["rating"] / 100 - 3, "label": ""} for record in records]
    with Model(path) as model:
        assert model.evaluate_dataset(records).mae > 10
        report = model.calibrate_heads(records)
        assert model.evaluate_dataset(records).mae == pytest.approx(report.heads["rating"].after["mae"], abs=0.01)
        assert model.runner_name == "onnxruntime int8"
    assert list(report.heads) == ["topics", "rating"]
    assert ModelDirectory(path).manifest.heads[0] == mixed_model.manifest.heads[0]
    assert "Jaccard" in cli("calibrate", path, mixed_posts_file).out


def test_calibrate_names_the_engine_to_rebuild_and_does_not_revive_it(cli, model, posts_file):
    (model.path / model.manifest.engines[0].file).write_bytes(b"")
    result = cli("calibrate", model.path, posts_file, "--json")
    assert result.status == 0
    assert "sentkit build-engine" in result.json()["engines"]["onnxruntime-int8"]["error"]
    assert ModelDirectory(model.path).manifest.engines == model.manifest.engines


def test_calibrate_writes_nothing_for_too_few_posts_or_a_replaced_model(cli, model, posts_file, tmp_path, monkeypatch):
    few_posts = write_records(tmp_path / "few.jsonl", [{"text": "good", "label": "positive"}] * 19)
    result = cli("calibrate", model.path, few_posts)
    assert (result.status, "at least 20 posts" in result.err) == (2, True)
    measure_reference = calibrate.compute_reference_distributions

    def replace_model(*arguments):
        (model.path / "encoder.json").write_text("{}")
        return measure_reference(*arguments)

    monkeypatch.setattr(calibrate, "compute_reference_distributions", replace_model)
    result = cli("calibrate", model.path, posts_file)
    assert (result.status, "was replaced" in result.err) == (2, True)
    assert ModelDirectory(model.path).manifest == model.manifest
