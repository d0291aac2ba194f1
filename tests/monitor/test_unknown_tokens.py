import json

from sqlalchemy import select

from sentkit.monitor.database import Database
from sentkit.monitor.schema import predictions

ROWS = [
    *(["2024-03-01 08:00", "a", "positive 0.8"] for _ in range(3)),
    ["2024-03-01 09:00", "a", "negative 0.7"],
    *(["2024-03-02 10:00", topic, "negative 0.99 [UNK]"] for topic in "aaaab"),
]


def test_posts_of_unknown_tokens_are_stored_and_counted_but_left_out_of_shares_and_alerts(
    cli, database_url, ingest_rows, tmp_path
):
    result = ingest_rows(database_url, ROWS)
    assert (result.stored, result.mostly_unknown) == (9, 5)
    with Database(database_url) as database, database.begin_read() as connection:
        stored_rows = connection.execute(select(predictions.c.confidence, predictions.c.mostly_unknown))
        assert set(map(tuple, stored_rows)) == {(0.7, False), (0.8, False), (0.99, True)}

    def run_command(command, *arguments):
        return cli("monitor", command, "--db", database_url, *arguments)

    report = run_command("report", "--json", "--out", tmp_path / "report.html").json()
    assert [report[key] for key in ("posts", "selected", "negative", "mostly_unknown")] == [9, 4, 1, 5]
    assert [(topic["topic"], topic["negative_share"]) for topic in report["topics"]] == [("a", 0.25)]
    assert {post["confidence"] for post in report["most_negative"] + report["least_certain"]} == {0.7, 0.8}
    assert "5 posts are mostly unknown tokens" in (tmp_path / "report.html").read_text("utf-8")
    assert run_command("report", "--topic", "b").out.startswith("1 post is mostly unknown tokens")
    assert run_command("report", "--until", "2024-03-02", "--json").json()["mostly_unknown"] == 0

    check = run_command("check", "--min-posts=1", "--threshold=0.5", "--since=2024-03-01")
    assert (check.status, "5 posts are mostly unknown tokens" in check.out) == (0, True)

    run_command("review", "--out", tmp_path / "review.jsonl")
    rows = map(json.loads, (tmp_path / "review.jsonl").read_text("utf-8").splitlines())
    assert [row["model_confidence"] for row in rows] == [0.7, 0.8, 0.99]
