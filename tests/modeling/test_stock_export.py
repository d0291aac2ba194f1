import numpy as np
import pytest
import tiny
import transformers

import sentkit
from sentkit.io.manifest import write_manifest
from sentkit.modeling.importer import import_checkpoint
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.aspects import TextPair
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer

TEXTS = tiny.SAMPLE.texts[::10]


def import_with_head_settings(tmp_path, architecture, **head_settings):
    directory = import_checkpoint(tiny.save_checkpoint(tmp_path / "original", architecture), tmp_path / "model")
    heads = (directory.manifest.heads[0].model_copy(update=head_settings),)
    write_manifest(directory.manifest.model_copy(update={"heads": heads}), directory.path / MANIFEST)
    return sentkit.load_model(directory.path)


def classify_with_pipeline(path):
    return transformers.pipeline("text-classification", str(path))(TEXTS, truncation=True, batch_size=4)


@pytest.mark.parametrize("architecture", ["bert", "roberta", "xlm-roberta", "distilbert"])
def test_the_pipeline_reproduces_the_labels_and_calibrated_confidences(tmp_path, architecture):
    model = import_with_head_settings(tmp_path, architecture, temperature=2.5)
    outputs, results = classify_with_pipeline(model.export_transformers(tmp_path / "stock")), model.classify(TEXTS)
    assert [output["label"] for output in outputs] == [result.label for result in results]
    np.testing.assert_allclose([output["score"] for output in outputs], [r.confidence for r in results], atol=1e-4)


def test_the_pipeline_reproduces_labels_that_thresholds_decide(tmp_path):
    model = import_with_head_settings(tmp_path, "bert")
    median = float(np.median([result.probabilities["positive"] for result in model.classify(TEXTS[1:])]))
    (tmp_path / "thresholded").mkdir()
    model = import_with_head_settings(tmp_path / "thresholded", "bert", thresholds=(median + 1e-3, 1 - median))
    labels = [output["label"] for output in classify_with_pipeline(model.export_transformers(tmp_path / "stock"))]
    assert labels == [result.label for result in model.classify(TEXTS)]
    assert 8 <= labels.count("positive") <= 12


@pytest.mark.parametrize(
    ("architecture", "head_settings"),
    [
        ("bert", {"task": "multilabel", "temperature": 0.5, "thresholds": (0.3, 0.8)}),
        ("roberta", {"task": "regression", "labels": ("score",), "score_scale": 20.0, "score_offset": 50.0}),
    ],
)
def test_the_pipeline_reproduces_each_task_on_cleaned_pairs(make_checkpoint, tmp_path, architecture, head_settings):
    original = make_checkpoint(architecture, id2label=dict(enumerate(head_settings.get("labels", "ab"))))
    directory = import_checkpoint(str(original), tmp_path / "model", aspect_column="target", cleaner="twitter")
    head = directory.manifest.heads[0].model_copy(update=head_settings)
    text_settings = directory.manifest.text.model_copy(update={"resegment_words": True})  # as in a trained model
    manifest = directory.manifest.model_copy(update={"heads": (head,), "text": text_settings})
    write_manifest(manifest, directory.path / MANIFEST)
    model, texts = sentkit.load_model(directory.path), ["@Acme good♡ @Bob", "a [SEP] </s> ＢＡＤ", "很好 http://a.io"]
    with TorchRunner(manifest, load_network(directory)) as runner:
        tokens = Tokenizer.from_directory(ModelDirectory(directory.path))([TextPair(text, "Acme") for text in texts])
        expected = compute_probabilities(manifest, runner.compute_logits(tokens))
    if head.thresholds:  # the odds are divided by those of the threshold, which moves it to 0.5
        thresholds = np.array(head.thresholds)
        expected = expected * (1 - thresholds) / (expected * (1 - thresholds) + (1 - expected) * thresholds)

    pipeline = transformers.pipeline("text-classification", str(model.export_transformers(tmp_path / "stock")))
    outputs = pipeline(model.clean_texts(texts, "Acme"), top_k=None)
    scores = [[item["score"] for item in sorted(output, key=lambda item: item["label"])] for output in outputs]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert model.clean_texts(texts[0], ["Acme"]) == {"text": "Acme good♡", "text_pair": "Acme"}
    for aspects, message in [(None, "takes an aspect"), (["a"], "Expected 3 aspects"), ([1, 2, 3], "must be a string")]:
        with pytest.raises(InputError, match=message):
            model.clean_texts(texts, aspects)


def test_export_replaces_an_earlier_export_only_with_overwrite(cli, tmp_path, imported_model):
    command = ["export", imported_model.path, "--format=transformers", "--out", tmp_path / "stock"]
    results = [cli(*command), cli(*command), cli(*command, "--overwrite")]
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "stock").unk_token == "[UNK]"
    assert ([result.status for result in results], "--overwrite" in results[1].err) == ([0, 2, 0], True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--format=transformers", "--out=stock"], "has 2 heads"),
        (["--format=transformers"], "--out"),
        (["--out=stock"], "--format transformers"),
    ],
)
def test_export_rejects_invalid_input_and_writes_nothing(cli, tmp_path, monkeypatch, exported_model, options, message):
    monkeypatch.chdir(tmp_path)
    result = cli("export", exported_model.path, *options)
    assert (result.status, message in result.err, list(tmp_path.iterdir())) == (2, True, [])
