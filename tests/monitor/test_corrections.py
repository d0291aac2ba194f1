"""`review --apply`, `export` and `rescore`."""

import csv
import io
import json
import os
import shlex
import signal

import pytest
import xlsxwriter

from sentkit.data.label_files import check_label_file_destination
from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.monitor import rescore, store
from sentkit.monitor.check import check_topics
from sentkit.monitor.export import export_corrections
from sentkit.monitor.report import build_report
from sentkit.monitor.rescore import rescore_posts
from sentkit.monitor.review import export_review
from sentkit.monitor.review_apply import apply_review
from sentkit.monitor.settings import ApplySettings, CheckSettings, ReportSettings, RescoreSettings, ReviewSettings
from sentkit.runtime.errors import InputError
from sentkit.serving.error_file import write_error_file
from sentkit.serving.evaluate import score_posts

BRANDS = ["Acme=acme", "Zenith=zenith"]
CONTRAST = "Acme negative anger 0.1; Zenith positive joy 0.9"


def load_report(database_url, **options):
    return build_report(database_url, ReportSettings(**options))


def count_labels(database_url, **options):
    return {name: count for name, count in load_report(database_url, **options).labels.items() if count}


@pytest.fixture
def read_queue(tmp_path):
    """A function that returns the rows of a new review file, by text or, if they have aspects, by aspect."""

    def read_rows(database_url, **options):
        export_review(database_url, tmp_path / "queue.csv", ReviewSettings(**options), overwrite=True)
        with (tmp_path / "queue.csv").open(encoding="utf-8-sig", newline="") as file:
            return {row.get("target") or row["text"]: row for row in csv.DictReader(file)}

    return read_rows


@pytest.fixture
def write_review(write_csv):
    return lambda rows: write_csv(next(iter(rows.values())), *(row.values() for row in rows.values()))


@pytest.fixture
def apply_edits(read_queue, write_review):
    """A function that applies a review file with `edits`, the new cells of each row."""

    def apply_rows(database_url, edits, rows=None, **options):
        rows = {key: row | edits.get(key, {}) for key, row in (rows or read_queue(database_url)).items()}
        return apply_review(database_url, write_review(rows), ApplySettings(**options))

    return apply_rows


def test_correction_wins_for_every_repost_and_leaves_the_queue(
    database_url, run_monitor, ingest_texts, read_queue, write_review
):
    ingest_texts(database_url, ["#a negative", "#a  negative ", "#a positive", "#a [UNK]"])
    assert check_topics(database_url, CheckSettings(threshold=0.15, min_posts=1)).alert.topics
    rows = read_queue(database_url)
    rows["#a negative"]["label"], rows["#a [UNK]"]["label"] = " Neutral", "positive"
    path = write_review(rows)
    expected = {"rows": 3, "corrected": 2, "confirmed": 0, "unchanged": 1, "emptied": 0, "posts": 3}
    assert run_monitor("review", "--apply", path, "--json").json() == expected | {"not_stored": 0}
    assert "1 rows are unchanged, and stay model-labelled" in run_monitor("review", "--apply", path).out

    ingest_texts(database_url, ["#a negative"])
    report = load_report(database_url)
    assert (report.labels, report.corrected) == ({"negative": 0, "positive": 2, "neutral": 3}, 4)
    assert not check_topics(database_url, CheckSettings(threshold=0.15, min_posts=1)).alert.topics
    assert list(read_queue(database_url)) == list(read_queue(database_url, head="emotions")) == ["#a positive"]

    assert run_monitor("review", "--apply", path, "--confirm-unchanged", "--json").json()["confirmed"] == 1
    with pytest.raises(InputError, match="other than corrected ones"):
        read_queue(database_url)


def save_as_workbook(path, table):
    with xlsxwriter.Workbook(path, {"strings_to_numbers": True, "strings_to_formulas": False}) as workbook:
        sheet = workbook.add_worksheet()
        for index, row in enumerate(table):
            sheet.write_row(index, 0, row)


def save_as_text(path, table, delimiter, encoding):
    if delimiter == ";":
        table = [[cell.replace(".", ",") if cell.startswith("0.") else cell for cell in row] for row in table]
    csv.writer(buffer := io.StringIO(), delimiter=delimiter).writerows(table)
    path.write_bytes(buffer.getvalue().encode(encoding, "replace"))


@pytest.mark.parametrize(
    ("name", "text_format"),
    [("a.xlsx", None), ("a.csv", (",", "gbk")), ("a.csv", (";", "cp1252")), ("a.txt", ("\t", "utf-16"))],
    ids=["workbook", "gbk", "semicolons", "utf-16"],
)
def test_review_file_is_read_as_excel_saves_it(sqlite, ingest_texts, read_queue, tmp_path, name, text_format):
    texts = ["=等了两个小时😡，外卖还是没有送到\nanger 0.123456789", "这家店的服务态度真的很好😀 joy fear 0.75"]
    ingest_texts(sqlite, texts, labels=("-1.0", "+1", "0"))
    first, second = read_queue(sqlite).values()
    first |= {"label": "1", "emotions": "fear, JOY", "valence": "0.25"}
    table = [list(row)[::-1] for row in (first, second.values(), first.values())]
    save_as_text(tmp_path / name, table, *text_format) if text_format else save_as_workbook(tmp_path / name, table)
    result = apply_review(sqlite, tmp_path / name, ApplySettings())
    assert (result.corrected, result.unchanged) == (1, 1)
    assert count_labels(sqlite) == {"+1": 1, "0": 1}
    assert count_labels(sqlite, head="emotions") == {"fear": 2, "joy": 2}
    assert load_report(sqlite, head="valence").mean_score == 0.5


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ({"label": "negtive"}, 'row 2: "negtive" is not a label of the head "label" .* add allow_new_labels'),
        ({"emotions": "joy|rage"}, '"rage" is not a label'),
        ({"valence": "high"}, '"high" in row 2 .* is not a finite number'),
        ({"review_key": "r1-0-00000000"}, "row 2: review_key .* matches no stored post"),
        ({"review_key": "", "text": "c"}, "row 2: no stored post has this text"),
        ({"review_key": "", "text": "a", "label": "positive"}, "row 2 has the same text as .*row 1"),
    ],
    ids=range(6),
)
def test_invalid_row_stores_no_correction(sqlite, ingest_texts, apply_edits, cells, message):
    ingest_texts(sqlite, ["a", "b"])
    with pytest.raises(InputError, match=message):
        apply_edits(sqlite, {"a": {"label": "negative"}, "b": cells})
    assert count_labels(sqlite) == {"neutral": 2}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Give either --out"),
        ("--apply a.csv --limit 3", "--limit goes with --out"),
        ("--out a.csv --confirm-unchanged", "--confirm-unchanged goes with --apply"),
        ("--apply a.csv", "does not exist"),
    ],
)
def test_review_rejects_invalid_usage_and_creates_no_database(cli, tmp_path, arguments, message):
    result = cli("monitor", "review", "--db", tmp_path / "posts.db", *arguments.split())
    assert (result.status, message in result.err, list(tmp_path.iterdir())) == (2, True, [])


def test_new_and_emptied_labels_keep_the_check_working(sqlite, ingest_texts, read_queue, apply_edits, caplog):
    ingest_texts(sqlite, ["a", "b", "c negative anger", "d"])
    rows = read_queue(sqlite)
    edits = {"a": {"label": "spam"}, "b": {"label": "angry"}, "c negative anger": {"label": "", "emotions": ""}}
    assert apply_edits(sqlite, edits, rows, allow_new_labels=True).emptied == 1
    (topic,) = check_topics(sqlite, CheckSettings(threshold=0.15, min_posts=1)).alert.topics
    assert (topic.posts, topic.negative, list(read_queue(sqlite))) == (3, 1, ["d"])
    assert (count_labels(sqlite, head="emotions"), load_report(sqlite, head="emotions").selected) == ({}, 4)

    apply_edits(sqlite, {}, rows)
    assert ("4 unchanged cells differ" in caplog.text, load_report(sqlite).selected) == (True, 3)
    apply_edits(sqlite, {}, rows, confirm_unchanged=True)
    assert count_labels(sqlite) == {"negative": 1, "neutral": 3}


@pytest.mark.parametrize("version", [1, 2])
def test_review_file_without_keys_migrates_and_corrects_an_earlier_database(
    database_url, load_dump, write_csv, version
):
    path = write_csv(["text", "label"], ["positive Café #acme", "negative"], ["neutral", "neutral"])
    result = apply_review(load_dump(database_url, version), path, ApplySettings())
    assert (result.corrected, result.unchanged, count_labels(database_url, topics=["acme"])) == (1, 1, {"negative": 2})


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".parquet"])
def test_export_has_only_the_corrected_cells_of_each_task(sqlite, ingest_texts, apply_edits, tmp_path, suffix):
    ingest_texts(sqlite, [CONTRAST] * 2, brands=BRANDS, aspect_column="target")
    edits = {"Acme": {"emotions": "joy; anger", "valence": "3"}, "Zenith": {"label": "neutral", "emotions": "[]"}}
    apply_edits(sqlite, edits)
    assert count_labels(sqlite, aspects=["Acme"]) == {"negative": 2}
    exported = export_corrections(sqlite, path := tmp_path / f"corrections{suffix}")
    options = ReadOptions(
        label_columns=list(exported.tasks), tasks=exported.tasks, aspect_column=exported.aspect_column
    )
    posts = read_posts(path, options)
    assert posts.inputs == [(CONTRAST, "Acme"), (CONTRAST, "Zenith")]
    assert posts.labels == {"label": ["", "neutral"], "emotions": ['["anger", "joy"]', "[]"], "valence": ["3.0", ""]}


def test_rescore_keeps_corrections_and_does_not_turn_unchanged_rows_into_them(
    database_url, ingest_texts, read_queue, apply_edits, make_keyword_classifier, tmp_path
):
    ingest_texts(database_url, ["a bad", "b bad", "c bad"], labels=("negative", "positive", "unclear"))
    rows = read_queue(database_url)
    apply_edits(database_url, {"a bad": {"label": "positive", "valence": "2"}}, rows)
    classifier = make_keyword_classifier(heads=["label"], release="r2", labels=("BAD", "POSITIVE"))
    results = [rescore_posts(database_url, classifier, RescoreSettings()) for _ in range(2)]
    assert [(result.rescored, result.up_to_date) for result in results] == [(3, 0), (0, 3)]
    report = load_report(database_url)
    assert (report.labels, report.releases, report.negative) == ({"BAD": 2, "POSITIVE": 1}, ["r2"], 2)

    assert apply_edits(database_url, {"b bad": {"label": "positive"}}, rows).corrected == 1
    assert count_labels(database_url) == {"BAD": 1, "POSITIVE": 2}
    assert export_corrections(database_url, tmp_path / "out.csv").tasks == {
        "label": "multiclass",
        "valence": "regression",
    }

    classifier = make_keyword_classifier(release="r3", renames={"label": "polarity"})
    rescore_posts(database_url, classifier, RescoreSettings())
    assert count_labels(database_url) == {"positive": 2, "neutral": 1}
    assert load_report(database_url, head="valence").mean_score == 1


def test_rescore_gives_each_brand_its_own_label(sqlite, ingest_texts, apply_edits, make_keyword_classifier, caplog):
    ingest_texts(sqlite, [CONTRAST, "acme sarcasm", "no brand", "acme"], [2, 2, 2, 1], brands=BRANDS[:1])
    apply_edits(sqlite, {"acme sarcasm": {"label": "negative"}})
    classifier = make_keyword_classifier(aspect_column="target", release="r2")
    result = rescore_posts(sqlite, classifier, RescoreSettings(brands=BRANDS[1:], since="2024-03-02"))
    assert (result.rescored, result.skipped, "1 posts keep their labels" in caplog.text) == (2, 1, True)
    assert result.with_brands == 1
    assert count_labels(sqlite, topics=["Acme"]) == {"negative": 2, "neutral": 1}
    assert count_labels(sqlite, topics=["Zenith"]) == {"positive": 1}
    assert rescore_posts(sqlite, classifier, RescoreSettings(brands=BRANDS)).rescored == 1

    result = rescore_posts(sqlite, make_keyword_classifier(release="r3"), RescoreSettings())
    assert (result.rescored, result.skipped, load_report(sqlite).selected) == (1, 3, 5)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_rescore_resumes_after_a_kill(database_url, ingest_texts, make_keyword_classifier, monkeypatch):
    ingest_texts(database_url, [f"{index} bad" for index in range(5)])
    classifier = make_keyword_classifier(release="r2", labels=("bad", "good"))
    monkeypatch.setattr(rescore, "BATCH_SIZE", 2)
    if not (pid := os.fork()):
        try:  # killed in the second batch, after it has deleted the old predictions
            steps = iter([store.insert_predictions, lambda *_: os.kill(os.getpid(), signal.SIGKILL)])
            store.insert_predictions = lambda *arguments: next(steps)(*arguments)
            rescore_posts(database_url, classifier, RescoreSettings())
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == -signal.SIGKILL
    assert count_labels(database_url) == {"neutral": 3, "bad": 2}
    rescore_posts(database_url, classifier, RescoreSettings())
    assert (count_labels(database_url), classifier.inputs) == ({"bad": 5}, ["2 bad", "3 bad", "4 bad"])


def test_feedback_loop_runs_with_a_real_model_of_every_task(cli, sqlite, mixed_model, mixed_posts_file, tmp_path):
    def run_command(command, *arguments):
        result = cli("monitor", command, "--db", sqlite, *arguments)
        assert result.status == 0, result.err
        return result

    ingested = run_command("ingest", mixed_posts_file, "--model", mixed_model.path, "--json").json()
    assert run_command("report", "--head", "rating", "--json").json()["selected"] == ingested["aspects"] > 0
    rescored = run_command("rescore", "--model", mixed_model.path, "--json").json()
    assert (rescored["rescored"], rescored["up_to_date"]) == (0, ingested["stored"])
    run_command("review", "--out", path := tmp_path / "review.jsonl", "--limit", 40)
    rows = [json.loads(line) for line in path.read_text("utf-8").splitlines()]
    for index, row in enumerate(rows):
        row |= {"label": "ab"[index % 2], "topics": ["x", "y"][: index % 3], "rating": index % 5}
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    run_command("review", "--apply", path, "--allow-new-labels")
    command = shlex.split(run_command("export", "--out", tmp_path / "corrections.csv").out.splitlines()[-1])[1:]
    paths = {"MODEL": mixed_model.path, "NEW": tmp_path / "next"}
    result = cli(*(paths.get(word, word) for word in command), "--epochs=1", "--batch-size=64", "--no-check")
    assert result.status == 0, result.err
    assert run_command("rescore", "--model", tmp_path / "next", "--json").json()["rescored"] == ingested["stored"]
    assert run_command("report", "--json").json()["corrected"] >= len(rows)


def test_file_of_errors_stores_only_the_edited_labels_of_stored_posts(
    sqlite, ingest_texts, make_keyword_classifier, write_review, tmp_path
):
    ingest_texts(sqlite, ["a negative 😡", "b negative", "c negative"])
    texts = ["a negative 😡", "b negative", "c negative", "absent negative"]
    posts = [{"text": text, "label": "positive", "valence": 0.5 if "a" in text[0] else None} for text in texts]
    destination = check_label_file_destination("errors_path", tmp_path / "errors.csv", [], overwrite=False)
    write_error_file(destination, score_posts(make_keyword_classifier(), posts, ReadOptions()), 10)
    with destination.path.open(encoding="utf-8-sig", newline="") as file:
        rows = {row["text"].split()[0]: row for row in csv.DictReader(file)}
    rows["a"] |= {"text": "a negative ?", "label": "neutral"}
    rows["b"]["label"] = rows["absent"]["label"] = "negative"
    result = apply_review(sqlite, write_review(rows), ApplySettings())
    assert (result.corrected, result.unchanged, result.not_stored) == (2, 1, 1)
    assert count_labels(sqlite) == {"neutral": 1, "negative": 2}
    result = apply_review(sqlite, write_review(rows), ApplySettings(confirm_unchanged=True))
    assert (result.emptied, count_labels(sqlite)) == (0, {"neutral": 1, "negative": 1, "positive": 1})
    with pytest.raises(InputError, match=r"No post of .* is stored"):
        apply_review(sqlite, write_review({"absent": rows["absent"]}), ApplySettings())
