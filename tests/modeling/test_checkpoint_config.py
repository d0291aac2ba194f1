"""What config.json says about a classifier: its class, its task and its labels."""

import pytest
from checkpoint_edits import ABSENT, compute_stock_logits, edit_json, import_and_compare

from sentkit.modeling.importer import import_checkpoint
from sentkit.runtime.errors import InputError

LABELS = {0: "joy", 1: "anger", 2: "fear"}
PLACEHOLDERS = {index: f"LABEL_{index}" for index in LABELS}


def invert_labels(labels):
    return {label: index for index, label in labels.items()}


@pytest.mark.parametrize(
    ("fields", "expected_labels"),
    [
        ({"id2label": ABSENT, "label2id": ABSENT}, PLACEHOLDERS),
        ({"id2label": None, "label2id": {"fear": 2, "joy": 0, "anger": 1}}, LABELS),
        ({"id2label": PLACEHOLDERS, "label2id": invert_labels(LABELS)}, LABELS),
        ({"label2id": invert_labels(PLACEHOLDERS), "return_dict": False, "output_hidden_states": True}, LABELS),
        ({"label2id": {"JOY": "0", "ANG": "1", "FEAR": "2"}, "architectures": ["BertForMaskedLM"]}, LABELS),
    ],
)
def test_labels_come_from_the_map_that_names_them(make_checkpoint, fields, expected_labels):
    directory = make_checkpoint(id2label=LABELS)
    expected = compute_stock_logits(directory)
    edit_json(directory / "config.json", **fields)
    assert import_and_compare(directory, expected).manifest.heads[0].labels == tuple(expected_labels.values())


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"label2id": {"anger": 0, "joy": 1, "fear": 2}}, "contradicts itself"),
        ({"label2id": {"low": 0, "medium": 1, "high": 2}}, "contradicts itself"),
        ({"id2label": {0: "no", 1: "yes"}, "label2id": None}, "has 3 logits"),
    ],
)
def test_inconsistent_labels_are_refused_until_they_are_named(make_checkpoint, tmp_path, fields, message):
    directory = make_checkpoint(id2label=LABELS)
    edit_json(directory / "config.json", **fields)
    with pytest.raises(InputError, match=f"{message}.*with labels"):
        import_checkpoint(str(directory), tmp_path / "model")
    assert import_checkpoint(str(directory), tmp_path / "model", labels=list("abc")).manifest.label_count == 3


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"architectures": ["BertForTokenClassification"]}, "not a classifier of whole texts"),
        ({"architectures": ["MeanPoolingBert"]}, "the class MeanPoolingBert"),
        ({"auto_map": {"AutoModelForSequenceClassification": "custom.Model"}}, "the class custom.Model"),
        ({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}}, "runs no code"),
        ({"model_type": ABSENT}, "no model_type"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "quantized"),
        ({"hidden_size": "wide"}, "hidden_size|configuration"),
    ],
)
def test_checkpoint_of_another_class_is_refused_and_its_code_does_not_run(make_checkpoint, tmp_path, fields, message):
    directory = make_checkpoint()
    (directory / "custom.py").write_text(f"import os; os.mkdir({str(tmp_path / 'created')!r})")
    edit_json(directory / "config.json", **fields)
    with pytest.raises(InputError, match=message):
        import_checkpoint(str(directory), tmp_path / "model")
    assert list(tmp_path.iterdir()) == [directory]


@pytest.mark.parametrize(
    ("labels", "problem_type", "settings", "expected_heads"),
    [
        (LABELS, "multi_label_classification", {}, {"label": "multilabel"}),
        (LABELS, None, {"task": "multilabel"}, {"label": "multilabel"}),
        (LABELS, "regression", {}, dict.fromkeys(LABELS.values(), "regression")),
        ({0: "LABEL_0"}, None, {}, {"label": "regression"}),
        ({0: "LABEL_0"}, "regression", {"labels": ["valence"]}, {"valence": "regression"}),
        ({0: "LABEL_0"}, None, {"task": "multilabel"}, {"label": "multilabel"}),
    ],
)
def test_problem_type_selects_the_task(make_checkpoint, labels, problem_type, settings, expected_heads):
    directory = make_checkpoint(id2label=labels)
    edit_json(directory / "config.json", problem_type=problem_type)
    heads = import_and_compare(directory, compute_stock_logits(directory), **settings).manifest.heads
    assert {head.name: head.task for head in heads} == expected_heads


def test_import_command_reports_the_path_and_the_outputs(cli, make_checkpoint, tmp_path):
    directory = make_checkpoint(id2label={0: "LABEL_0"})
    command = ["import", directory, "--out", tmp_path / "model"]
    assert "needs two logits" in cli(*command, "--task", "multiclass").err
    assert "--revision v1 applies to a hub name" in cli(*command, "--revision", "v1").err
    result = cli(*command)
    assert (result.status, "packed path" in result.err, "a score for label" in result.out) == (0, True, True)
