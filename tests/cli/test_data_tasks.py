"""`sentkit data` on label sets, scores and aspects."""

import csv
import json
from collections import Counter

import pytest
from tiny import SAMPLE, save_checkpoint

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.modeling.importer import import_checkpoint

TEXTS = SAMPLE.texts
TASKS = {"topics": "multilabel", "rating": "regression"}
TASK_OPTIONS = ("--task", "topics=multilabel", "--task", "rating=regression")


def write_csv(path, *rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(rows)
    return path


def test_inspect_reports_label_sets_scores_and_aspects(cli, tmp_path):
    path = write_csv(
        tmp_path / "posts.csv",
        ["text", "brand", "topics", "rating"],
        *([TEXTS[0], "A", "seat|Crew", "1"], [TEXTS[0], "B", "crew", "2"], [TEXTS[0], "a", "crew|seat", "3"]),
        *([TEXTS[1], "A", "", ""], [TEXTS[2], "B", "NA", "6"]),
    )
    arguments = ("data", "inspect", path, "--no-tokens", "--aspect-column", "brand", *TASK_OPTIONS)
    (file,) = cli(*arguments, "--json").json()["files"]
    topics, rating = file["labels"].values()
    assert (file["duplicates"], file["near_duplicates"]) == (1, 0)
    assert file["aspects"] == {"column": "brand", "distinct": 2, "counts": {"A": 3, "B": 2}, "texts_with_several": 1}
    assert (topics["counts"], topics["set_sizes"]) == ({"crew": 3, "seat": 2}, {"0": 1, "1": 1, "2": 2})
    assert (topics["missing"], topics["conflicts"]) == (1, [])
    assert (rating["scores"]["mean"], rating["scores"]["median"], rating["missing"]) == (3, 2.5, 1)
    assert rating["conflicts"] == [{"text": TEXTS[0], "labels": {"1.0": 1, "3.0": 1}, "aspect": "A"}]
    stdout = cli(*arguments).out
    assert all(text in stdout for text in ("1.25 labels per post", "(empty set)", "1 posts have no score", "2 aspects"))


@pytest.mark.parametrize("extra_options", [(), ("--parquet",)], ids=["jsonl", "parquet"])
@pytest.mark.parametrize("is_ambiguous", [False, True], ids=["kept", "rewritten"])
def test_the_splits_are_read_as_the_whole_file_is(cli, tmp_path, extra_options, is_ambiguous):
    # Only the first row shows that "1,250" has a decimal comma.
    ratings = ["0,5", *["1,250" if is_ambiguous else "1,25"] * 59]
    rows = [[TEXTS[row], ["a|b", "", "b"][row % 3], rating] for row, rating in enumerate(ratings)]
    path, label_map = write_csv(tmp_path / "posts.csv", ["text", *TASKS], *rows), {"a": "c"} if is_ambiguous else {}
    options = [*TASK_OPTIONS, *extra_options, *(["--label-map", "a=c"] if is_ambiguous else [])]
    result = cli("data", "split", path, "--out", tmp_path / "splits", *options)
    assert "(empty set)" in result.out
    assert "--task topics=multilabel" in result.err

    def read_rows(source, **options):
        posts = read_posts(source, ReadOptions(tasks=TASKS, **options))
        return list(zip(posts.texts, *posts.labels.values(), strict=True))

    report = json.loads((tmp_path / "splits/sentkit-split.json").read_text())
    paths = [tmp_path / "splits" / part["file"] for part in report["parts"].values()]
    assert sorted(row for path in paths for row in read_rows(path)) == sorted(read_rows(path, label_map=label_map))
    labels = [label for _, cell, _ in read_rows(paths[2]) for label in json.loads(cell) or ["[]"]]
    assert report["parts"]["test"]["labels"]["topics"] == Counter(labels)
    assert set(labels) == {"b", label_map.get("a", "a"), "[]"}
    if not extra_options:
        assert ('"a|b", "rating": "1,25"' in paths[0].read_text(encoding="utf-8")) != is_ambiguous


def test_split_names_the_task_if_the_training_split_alone_implies_another(cli, tmp_path):
    rows = [[TEXTS[row], f"{row % 12}.5"] for row in range(12)]
    path = write_csv(tmp_path / "posts.csv", ["text", "rating"], *rows)
    assert "--task" not in cli("data", "split", path, "--out", tmp_path / "a").err
    assert "--task rating=regression" in cli("data", "split", path, "--out", tmp_path / "b", "--ratios", "1:3:3").err


def test_drift_finds_a_change_of_aspects_alone(cli, tmp_path):
    paths = [write_csv(tmp_path / f"{name}.csv", ["text", "brand"], *([text, name] for text in TEXTS)) for name in "AB"]
    report = cli("data", "drift", *paths, "--aspect-column", "brand", "--json").json()
    assert (report["drifted"], report["features"][0]) == (True, {"text": "aspect: a", "shares": [1, 0]})


def test_agreement_of_label_sets_is_the_mean_kappa_of_the_labels(cli, tmp_path):
    rows = [["a|b", "b|a"], ["a", "a|b"], ["b", ""], ["", ""], ["NA", "a"]]
    path = write_csv(tmp_path / "labels.csv", ["ann", "bob", "id"], *([*row, 1] for row in rows))
    arguments = (
        "data",
        "agreement",
        path,
        "--label-column",
        "ann",
        "--label-column",
        "bob",
        "--task",
        "ann=multilabel",
    )
    report = cli(*arguments, "--json").json()
    assert (report["label_kappas"], report["kappa"], report["rows"]) == ({"a": 1, "b": 0}, 0.5, 4)
    assert report["pairs"][0]["agreed_share"] == 0.5
    assert "mean over the labels" in cli(*arguments).out


def test_agreement_of_scores_counts_a_constant_offset_as_disagreement(cli, tmp_path):
    path = write_csv(tmp_path / "labels.csv", ["ann", "bob"], *([row + 0.5, row + 2.5] for row in range(7)))
    arguments = ("data", "agreement", path, "--label-column", "ann", "--label-column", "bob")
    (pair,) = cli(*arguments, "--json").json()["pairs"]
    assert (pair["pearson"], pair["mae"], pair["kappa"]) == pytest.approx((1, 2, 2 / 3))
    assert "Pearson's r" in cli(*arguments).out


def test_inspect_counts_the_tokens_of_aspects_and_takes_tasks_from_a_model(cli, tmp_path, base):
    manifest_path = import_checkpoint(save_checkpoint(tmp_path / "original"), tmp_path / "model").path / "sentkit.json"
    manifest, aspect_column = json.loads(manifest_path.read_bytes()), "brand"
    manifest["text"]["aspect"] = {"column": aspect_column, "separator_id": 3}
    manifest["heads"] = [{"name": "rating", "labels": ["score"], "task": "regression"}]
    manifest_path.write_text(json.dumps(manifest))
    path = write_csv(tmp_path / "posts.csv", ["text", aspect_column, "rating"], ["good", "the the", "4"])

    def inspect_file(*options):
        return cli("data", "inspect", path, "--label-column", "rating", "--json", *options).json()["files"][0]

    alone, paired = inspect_file("--base", base), inspect_file("--base", base, "--aspect-column", aspect_column)
    assert paired["tokens"]["lengths"]["max"] == alone["tokens"]["lengths"]["max"] + 3
    file = inspect_file("--model", manifest_path.parent)
    assert (file["labels"]["rating"]["task"], file["aspects"]["counts"]) == ("regression", {"the the": 1})
