import shutil

import pytest
import tiny
from kill_states import read_tree

from sentkit.data.settings import ReadOptions
from sentkit.data.stored_splits import read_stored_split
from sentkit.engines.datasets import Datasets
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.floor import Floor
from sentkit.io.model_files import (
    DATA_HOME_VARIABLE,
    PRIVATE_ID_FILE,
    TRAINED_TEXTS_FILE,
    get_private_directory,
    get_private_root,
)
from sentkit.runtime.model_directory import TRAIN_SAMPLE, VALID_SPLIT, ModelDirectory


def test_a_model_directory_holds_no_posts(int8_model):
    files = read_tree(int8_model.path)
    assert "floor.npz" not in files
    del files["sentkit.json"]  # its golden texts are from the bundled sample, on which this model was trained
    content = b"".join(files.values())
    assert not [text for text in tiny.SAMPLE.texts if " " in text and text.encode() in content]
    assert set(read_tree(get_private_directory(int8_model.path))) == {
        TRAIN_SAMPLE,
        VALID_SPLIT,
        "floor.npz",
        TRAINED_TEXTS_FILE,
    }
    assert get_private_root().stat().st_mode & 0o077 == 0


def test_a_moved_model_finds_its_splits(model, tmp_path):
    assert len(read_stored_split(ModelDirectory(model.path.rename(tmp_path / "renamed")), VALID_SPLIT)) == 20
    assert Floor.load(tmp_path / "renamed")


def test_splits_inside_a_model_directory_are_used(model):
    shutil.copytree(get_private_directory(model.path), model.path, dirs_exist_ok=True)
    (model.path / PRIVATE_ID_FILE).unlink()
    assert len(read_stored_split(model, TRAIN_SAMPLE)) == 180


def test_an_id_cannot_name_another_directory(model):
    (model.path / PRIVATE_ID_FILE).write_text(str(get_private_directory(model.path)))
    assert not read_stored_split(model, VALID_SPLIT)


def test_on_another_machine_commands_say_what_to_pass(cli, model, posts_file, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(DATA_HOME_VARIABLE, str(tmp_path / "other"))
    for arguments, option in (
        (["build-engine", model.path, "--runtime=onnxruntime"], "--calibration"),
        (["distill", model.path, posts_file, "--out", tmp_path / "student"], "--valid"),
    ):
        result = cli(*arguments)
        assert (result.status, option in result.err, "not copied" in result.err) == (2, True, True)
    # A prepared graph, whose tuning texts are given, needs no posts.
    assert Datasets(model, BuildSettings(), ReadOptions()).get_evaluation_posts(["key"]).source == "the bundled sample"
    assert "measured on bundled texts" in caplog.text


@pytest.mark.parametrize("command", ["train", "distill"])
def test_an_unwritable_data_directory_is_rejected_before_training(cli, model, posts_file, monkeypatch, command):
    monkeypatch.setenv(DATA_HOME_VARIABLE, str(posts_file))
    result = cli(command, *([model.path] if command == "distill" else []), posts_file, "--out", f"{model.path}-2")
    assert (result.status, DATA_HOME_VARIABLE in result.err) == (2, True)
    assert [path.name for path in model.path.parent.iterdir()] == ["model"]
