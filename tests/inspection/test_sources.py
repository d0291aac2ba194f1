"""The functions behind `sentkit data`, called from Python."""

from dataclasses import replace

import pytest
from tiny import SAMPLE

from sentkit.data.settings import SplitSettings
from sentkit.data.splitting import write_splits
from sentkit.data.writer import write_rows
from sentkit.inspection.agreement import measure_agreement
from sentkit.inspection.drift import measure_drift
from sentkit.inspection.settings import AgreementSettings, StatisticsSettings
from sentkit.inspection.statistics import compute_statistics
from sentkit.runtime.errors import InputError, ParameterError

RECORDS = [
    {"text": text, "label": label, "relabel": label if index % 4 else "positive"}
    for index, (text, label) in enumerate(zip(SAMPLE.texts, SAMPLE.labels["label"], strict=True))
]


@pytest.fixture
def path(tmp_path):
    write_rows(tmp_path / "posts.jsonl", list(RECORDS[0]), lambda: (list(record.values()) for record in RECORDS))
    return str(tmp_path / "posts.jsonl")


def test_write_splits_gives_the_same_files_for_a_str_path_and_records(path, tmp_path):
    for name, source, ratios in (("a", path, "3:1:0"), ("b", RECORDS, (0.75, 0.25, 0))):
        report = write_splits(source, str(tmp_path / name), SplitSettings(ratios=ratios))
        assert {name: split.posts for name, split in report.parts.items()} == pytest.approx(
            {"train": 150, "valid": 50}, abs=12
        )
    assert (tmp_path / "a/valid.jsonl").read_bytes() == (tmp_path / "b/valid.jsonl").read_bytes()


def test_reports_are_equal_for_a_str_path_and_records(path):
    from_path, from_records = (
        compute_statistics(source, StatisticsSettings(tokens=False)).files[0] for source in (path, RECORDS)
    )
    assert replace(from_path, file="the list") == from_records
    settings = AgreementSettings(label_columns=["label", "relabel"])
    assert replace(measure_agreement(path, settings), file="the list") == measure_agreement(RECORDS, settings)
    drift = measure_drift(path, RECORDS)
    assert (drift.files, drift.auc) == ((path, "the list"), pytest.approx(0.5))


@pytest.mark.parametrize("ratios", [(8, 1), (8, -1, 1), (0, 1, 1), (1, 0, 0), (1, float("nan"), 1), "8:x:1"])
def test_write_splits_rejects_invalid_ratios(tmp_path, ratios):
    with pytest.raises(ParameterError, match=r"^ratios="):
        write_splits(RECORDS, tmp_path / "splits", SplitSettings(ratios=ratios))


def test_statistics_settings_reject_a_tokenizer_without_tokens():
    with pytest.raises(InputError, match="only one of model, base and tokens=False"):
        StatisticsSettings(base="name", tokens=False)
