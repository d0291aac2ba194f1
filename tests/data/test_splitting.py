import json

import pytest

from sentkit.data.settings import SplitSettings
from sentkit.data.splitting import write_splits


@pytest.mark.parametrize(("cell", "label_columns"), [("+1", ()), ([1], ()), ({"value": True}, ["label.value"])])
def test_write_splits_applies_the_label_map_to_any_notation(tmp_path, cell, label_columns):
    records = [{"user": {"id": text, "age": 30}, "text": text, "label": cell} for text in ("tea", "rain", "bus", "ink")]
    settings = SplitSettings(label_columns=label_columns, label_map={"1": "up"}, group_column="user.id", ratios="1:1:0")
    write_splits(records, tmp_path / "splits", settings)
    row = json.loads((tmp_path / "splits/train.jsonl").read_text().splitlines()[0])
    assert list(row.values()) == [row["text"], 30, row["text"], "up"]


@pytest.mark.parametrize("make_cell", [str, lambda label: ["common", label]], ids=["multiclass", "multilabel"])
def test_write_splits_leaves_out_held_out_posts_whose_label_has_no_training_post(tmp_path, caplog, make_cell):
    labels = ["common"] * 80 + [f"rare {index}" for index in range(20)]
    records = [{"text": chr(0x4E00 + row), "label": make_cell(label)} for row, label in enumerate(labels)]
    report = write_splits(records, tmp_path / "splits", SplitSettings(ratios="1:1:0"))
    train, valid = report.parts.values()
    untrained_labels = set(labels) - train.labels["label"].keys()
    assert valid.labels["label"].keys() == {"common"}
    assert report.left_out == {"a label that no training post has": len(untrained_labels)}
    assert train.posts + valid.posts + len(untrained_labels) == 100
    assert f'has the label "{min(untrained_labels)}"' in caplog.text
