from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.io.model_files import locate_private_file
from sentkit.modeling.storage import load_network
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import TRAIN_SAMPLE, VALID_SPLIT
from sentkit.serving.evaluate import evaluate
from sentkit.serving.local import LocalModel
from sentkit.training.recipe import Recipe
from sentkit.training.report import TrainingReport
from sentkit.training.train import train
from sentkit.training.trainer import make_epoch_batches

REPORT_WITHOUT_TRACKERS = """{
  "recipe": {
    "base": "base", "layers": 4, "head": "cls", "epochs": 3, "batch_size": 32, "learning_rate": null,
    "max_length": null, "seed": 0, "cleaner": "auto", "truncation": "head", "number": null,
    "replacements": {"u": "you"}, "stop_words": "stop.txt", "head_learning_rate": null, "layer_decay": 1.0,
    "weight_decay": 0.01, "warmup": 0.1, "accumulation": 1, "gradient_checkpointing": false, "patience": 2,
    "class_weights": "none", "label_smoothing": 0.0, "focal_gamma": 0.0, "loss_weights": {}, "fgm": 0.0,
    "fgm_from_epoch": 1, "ema": 0.0, "dropout": null, "thresholds": false, "folds": null
  },
  "posts": 180,
  "validation_posts": 20,
  "history": {"step": 18, "seconds": 1.5, "losses": [0.7, 0.5, 0.4], "scores": [0.6, 0.8, 0.7]},
  "floor_macro_f1": 0.75,
  "folds": []
}"""


def test_train_fits_a_head_for_each_label_column(exported_model):
    scores = evaluate(LocalModel(exported_model.path), locate_private_file(exported_model.path, TRAIN_SAMPLE))
    assert list(scores) == ["label", "语言"]
    assert all(head.macro_f1 > 0.9 for head in scores.values())


def test_train_holds_out_a_tenth_of_the_posts(exported_model):
    training_texts, validation_texts = (
        read_posts(locate_private_file(exported_model.path, name), ReadOptions()).texts
        for name in (TRAIN_SAMPLE, VALID_SPLIT)
    )
    assert (len(training_texts), len(validation_texts)) == (180, 20)
    assert not set(training_texts) & set(validation_texts)


def test_layers_keeps_the_first_encoder_layers(tmp_path, base, posts_file):
    recipe = Recipe(base=base, layers=1, epochs=1, learning_rate=1e-9)
    network = load_network(train([posts_file], tmp_path / "model", recipe))
    (layer,) = network.layers
    original = type(network.encoder).from_pretrained(base).encoder.layer[0]
    torch.testing.assert_close(layer.state_dict(), original.state_dict())


def test_training_report_loads_a_stored_report_without_report_to():
    report = TrainingReport.model_validate_json(REPORT_WITHOUT_TRACKERS)
    stored_defaults = {"epochs": 3, "batch_size": 32, "truncation": "head", "patience": 2}
    assert report.recipe == Recipe(
        **stored_defaults, base="base", layers=4, replacements={"u": "you"}, stop_words=Path("stop.txt")
    )
    assert report.format_summary() == ["Validation macro-F1: 0.8000 after epoch 2 (TF-IDF baseline: 0.7500)"]


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        ("text,label\na,x\nb,X\n", {}, "has 1 distinct labels"),
        ("text,mood\na,x\nb,y\n", {}, 'label_columns="label" is not in'),
        ("text,label\na,x\nb,y\n", {"layers": 3}, "layers=3 must be from 0 to 2"),
        ("text,label\na,x\nb,y\n", {"max_length": 97}, "max_length=97 must be from 3 to 96"),
        ("text,label\na,x\nb,y\n", {"folds": 2}, "folds=2 is too many"),
        ("text,label\na,x\nb,y\n", {"loss_weights": {"tone": 3}}, 'unknown head "tone". The heads are: label'),
    ],
)
def test_train_rejects_invalid_input_and_writes_nothing(tmp_path, base, content, settings, message):
    (tmp_path / "posts.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        train([tmp_path / "posts.csv"], tmp_path / "model", Recipe(base=base, **settings))
    assert [path.name for path in tmp_path.iterdir()] == ["posts.csv"]


@given(st.lists(st.integers(2, 99), min_size=1, max_size=200), st.integers(1, 9))
def test_make_epoch_batches_partitions_the_rows_into_the_expected_batch_count(lengths, batch_size):
    batches = make_epoch_batches(np.array(lengths), batch_size, np.random.default_rng(0))
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert len(batches) == -(-len(lengths) // batch_size)
