"""`train --base` with a sentkit model or a fine-tuned checkpoint."""

import json
import shutil

import numpy as np
import pytest
import tiny

import sentkit
from sentkit.data.stored_splits import read_stored_split
from sentkit.data.trained_texts import TrainedTexts
from sentkit.io.model_files import PRIVATE_ID_FILE
from sentkit.modeling.storage import load_network
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import TOKENIZER, TRAIN_SAMPLE, VALID_SPLIT, ModelDirectory
from sentkit.training.classifier import Classifier
from sentkit.training.fine_tuning import FineTuning

# One step that changes no weight, so that the new model shows what the run started from.
NO_TRAINING = {"epochs": 1, "batch_size": 1000, "learning_rate": 1e-12}
TEXTS = tiny.SAMPLE.texts[::20]


def make_records(labels, column="label"):
    return [
        {"text": f"{text} {index} new", column: labels[index % len(labels)]}
        for index, text in enumerate(tiny.SAMPLE.texts[:30])
    ]


def compute_logits(path, inputs=TEXTS):
    directory = ModelDirectory(path)
    tokenizer_json = (directory.path / TOKENIZER).read_text("utf-8")
    return Classifier(directory.manifest, load_network(directory), tokenizer_json).compute_logits(inputs)


@pytest.fixture
def fitted_posts(monkeypatch):
    """The posts of each call of `fit_network`."""
    calls, fit_network = [], FineTuning.fit_network
    monkeypatch.setattr(
        FineTuning, "fit_network", lambda self, posts, *args: calls.append(posts) or fit_network(self, posts, *args)
    )
    return calls


def test_model_keeps_its_heads_cleaner_and_vocabulary_and_takes_a_new_label(tmp_path, exported_model):
    records = [*make_records(["POSITIVE", "advert"]), {"text": "囧囧", "label": "advert"}]
    settings = {"base": exported_model.path, "replacements": {"gr8": "great"}, "validation_posts": records[:2]}
    model = sentkit.train_model(records, tmp_path / "model", **settings, **NO_TRAINING)
    old, new = exported_model.manifest, ModelDirectory(model.path).manifest
    assert model.labels == {"label": ("negative", "positive", "advert"), "语言": old.heads[1].labels}
    assert new.text.cleaner == old.text.cleaner.model_copy(update={"replacements": {"gr8": "great"}})
    assert np.delete(compute_logits(model.path), 2, axis=1) == pytest.approx(compute_logits(exported_model), abs=0.05)
    fractions = [
        sentkit.load_model(path, pytorch=True).classify("囧").unknown_token_fraction
        for path in (exported_model, model.path)
    ]
    assert fractions == [1, 0]


def test_every_task_and_the_aspects_continue(tmp_path, mixed_model):
    records = [record | {"target": "food"} for record in make_records([["meal", "fresh"]], "topics")]
    model = sentkit.train_model(records, tmp_path / "model", base=mixed_model.path, **NO_TRAINING)
    assert model.labels["topics"] == ("english", "good", "meal", "fresh")
    assert ModelDirectory(model.path).manifest.heads[2].score_scale == pytest.approx(
        mixed_model.manifest.heads[2].score_scale, rel=0.1
    )
    inputs = read_stored_split(mixed_model, VALID_SPLIT).inputs[:8]
    actual = np.delete(compute_logits(model.path, inputs), 5, axis=1)
    assert actual == pytest.approx(compute_logits(mixed_model, inputs), abs=0.05)


def test_corrections_replace_stored_labels_and_no_post_changes_its_split(tmp_path, exported_model, fitted_posts):
    trained, held_out = (read_stored_split(exported_model, name) for name in (TRAIN_SAMPLE, VALID_SPLIT))
    corrected_texts = [*trained.texts[:60], *held_out.texts[:3]]
    records = [{"text": text, "label": "advert"} for text in corrected_texts]
    # With another seed, the content of some of these training posts would hold them out.
    model = sentkit.train_model(records, tmp_path / "model", base=exported_model.path, seed=7, **NO_TRAINING)
    validation_posts = read_stored_split(ModelDirectory(model.path), VALID_SPLIT)
    for posts, old_posts in ((fitted_posts[0], trained), (validation_posts, held_out)):
        expected = dict(zip(old_posts.texts, old_posts.labels["label"], strict=True))
        expected |= {text: "advert" for text in corrected_texts if text in expected}
        assert sorted(zip(posts.texts, posts.labels["label"], strict=True)) == sorted(expected.items())
    assert TrainedTexts.load(ModelDirectory(model.path)).find_rows(trained.texts).all()


def test_head_without_labels_is_trained_on_its_own_predictions(tmp_path, exported_model, fitted_posts):
    base = shutil.copytree(exported_model.path, tmp_path / "base", ignore=shutil.ignore_patterns(PRIVATE_ID_FILE))
    settings = {"base": base, "label_columns": ["mood"], **NO_TRAINING}
    model = sentkit.train_model(make_records(["positive", "negative"], "mood"), tmp_path / "model", **settings)
    assert list(model.labels) == ["label", "语言", "mood"]
    results = sentkit.load_model(base, pytorch=True).classify(fitted_posts[0].texts)
    assert fitted_posts[0].labels["语言"] == [result.heads["语言"].label for result in results]
    assert set(read_stored_split(ModelDirectory(model.path), TRAIN_SAMPLE).labels["语言"]) == {""}


def test_model_that_is_worse_than_its_base_fails(tmp_path, exported_model, posts_file):
    opposites = {"positive": "negative", "negative": "positive"}
    pairs = zip(tiny.SAMPLE.texts, tiny.SAMPLE.labels["label"], strict=True)
    records = [{"text": text, "label": opposites[label]} for text, label in pairs]
    settings = {"epochs": 2, "batch_size": 32, "learning_rate": 3e-3, "validation_posts": posts_file}
    report = sentkit.train_model(records, tmp_path / "model", base=exported_model.path, **settings).report
    assert report.base_score > 0.9
    assert report.floor_macro_f1 > 0.9  # the base's baseline, because one fitted on the opposite labels is worse
    assert any('"label" is below that of the base' in failure for failure in report.failures)


@pytest.mark.parametrize(
    ("architecture", "id2label", "labels", "expected"),
    [
        ("bert", {0: "POSITIVE", 1: "NEGATIVE"}, ["negative", "positive"], ("positive", "negative")),
        ("bert", {0: "LABEL_0", 1: "LABEL_1"}, ["1", "0"], ("0", "1")),
        ("albert", {0: "up", 1: "down"}, ["down", "flat", "up"], ("up", "down", "flat")),
    ],
    ids=["letter-case", "placeholders", "padded-path"],
)
def test_checkpoint_keeps_its_head_under_the_names_of_the_posts(tmp_path, architecture, id2label, labels, expected):
    base = tiny.save_checkpoint(tmp_path / "base", architecture, id2label=id2label)
    settings = {"base": base, "cleaner": "none", "label_columns": ["mood"], **NO_TRAINING}
    model = sentkit.train_model(make_records(labels, "mood"), tmp_path / "model", **settings)
    assert model.labels == {"mood": expected}
    exponentials = np.exp(compute_logits(model.path)[:, :2])
    stock = tiny.compute_stock_probabilities(base, TEXTS, 96)
    assert exponentials / exponentials.sum(1, keepdims=True) == pytest.approx(stock, abs=0.03)
    assert not TrainedTexts.load(ModelDirectory(model.path)).is_complete


def test_other_labels_get_a_new_head_with_a_warning(cli, tmp_path, exported_model):
    (path := tmp_path / "posts.json").write_text(json.dumps(make_records(["pos", "neg"])))
    command = ["train", path, "--base", exported_model.path, "--epochs=1", "--batch-size=200", "--no-check", "--out"]
    result = cli(*command, tmp_path / "model")
    assert "Training a new head" in result.err
    assert "--label-map neg=negative" in result.err
    assert ModelDirectory(tmp_path / "model").manifest.heads[0].labels == ("neg", "pos")
    assert "Training a new head" not in cli(*command, tmp_path / "alone", "--new-heads", "--layers=1").err
    assert [head.labels for head in ModelDirectory(tmp_path / "alone").manifest.heads] == [("neg", "pos")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"revision": "main"}, "does not apply"),
        ({"max_length": 500}, "from 3 to 96"),
        ({"aspect_column": "text"}, "aspect"),
    ],
    ids=["revision", "max_length", "aspect_column"],
)
def test_setting_that_the_model_cannot_take_is_an_error(tmp_path, exported_model, settings, message):
    with pytest.raises(InputError, match=message):
        sentkit.train_model(make_records(["positive"]), tmp_path / "model", base=exported_model.path, **settings)
