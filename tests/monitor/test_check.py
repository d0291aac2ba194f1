import base64
import hashlib
import hmac
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from sentkit.monitor import check, incidents, webhook
from sentkit.monitor.alert import Alert, TopicAlert
from sentkit.monitor.check import check_topics
from sentkit.monitor.settings import CheckSettings
from sentkit.monitor.webhook import Webhook

NOON = "2024-03-01 12:00"
SINCE = "2024-03-01T00:00:00+00:00"
THRESHOLD_OPTIONS = ("--since", SINCE, "--threshold", 0.15)
THRESHOLD_SETTINGS = CheckSettings(since=SINCE, threshold=0.15)
MENTIONS = '外卖😡 <!channel> <at user_id="all">&</at> @all [a](b)'


def make_rows(topic, negative_count, positive_count, posted_at=NOON):
    return [[posted_at, topic, "negative"]] * negative_count + [[posted_at, topic, "positive"]] * positive_count


@pytest.fixture
def check_with_webhook(cli, sqlite, ingest_rows, receiver):
    """A function that runs `monitor check` with a webhook, on a database with one incident."""
    ingest_rows(sqlite, make_rows(MENTIONS, 10, 10))

    def run_webhook_check(webhook_format, *responses):
        receiver.responses = [(*response, {})[:3] for response in responses]
        options = [*THRESHOLD_OPTIONS, "--webhook", receiver.url, "--webhook-format", webhook_format]
        result = cli("monitor", "check", "--db", sqlite, *options)
        assert result.status == 1
        assert "T0KEN" not in result.out + result.err
        assert b"T0KEN" not in Path(sqlite.removeprefix("sqlite:///")).read_bytes()
        return result

    return run_webhook_check


def test_check_exits_1_only_over_the_threshold_with_enough_posts(run_monitor, database_url, ingest_rows):
    ingest_rows(database_url, make_rows("equal", 3, 17) + make_rows("few", 19, 0))
    result = run_monitor("check", *THRESHOLD_OPTIONS)
    expected = f"0 of 1 topics are over 15% negative. 1 more have under 20 posts.\nThe window starts at {SINCE}.\n"
    assert (result.status, result.out) == (0, expected)
    assert run_monitor("check", *THRESHOLD_OPTIONS, "--min-posts", 19).status == 1
    assert run_monitor("check", "--since", SINCE, "--threshold", 0.149).status == 1
    assert run_monitor("check", *THRESHOLD_OPTIONS, "--negative", "POSITIVE").status == 1
    ingest_rows(database_url, make_rows("", 5, 15, datetime.now(UTC) - timedelta(hours=2)))
    recent = run_monitor("check", "--threshold", 0.15, "--since", "3h", "--json")
    assert recent.json()["topics"] == [{"topic": "(no topic)", "posts": 20, "negative": 5, "negative_share": 0.25}]
    empty = run_monitor("check", "--threshold", 0.15, "--since", "90m")
    assert (recent.status, empty.status, "No post is in this window" in empty.err) == (1, 0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("", "Cannot infer which of the labels up, down are negative"),
        ("--negative dwon", "--negative dwon is not a label (labels: up, down)"),
        ("--threshold 15", "--threshold 15.0 is invalid. It should be less than 1"),
        ("--threshold nan", "--threshold nan is invalid"),
        ("--min-posts 0", "--min-posts 0 is invalid"),
        ("--webhook 127.0.0.1/T0KEN", "Cannot parse --webhook."),
        ("--webhook http://[T0KEN", "Cannot parse --webhook."),
        ("--max-age 3", "--max-age 3 is not a positive duration"),
        ("--since 2099-01-01", "is in the future"),
        ("--webhook-format slack", "Give --webhook"),
    ],
)
def test_check_exits_2_on_invalid_input_without_showing_the_token(cli, sqlite, ingest_rows, arguments, message):
    ingest_rows(sqlite, [[NOON, "a", "up"]], labels=("up", "down"))
    result = cli("monitor", "check", "--db", sqlite, *arguments.split())
    assert (result.status, message in result.err, "T0KEN" in result.err) == (2, True, False), result.err


def test_check_notifies_each_incident_once(cli, database_url, ingest_rows, receiver):
    def run_check(since=SINCE, threshold=0.15):
        receiver.requests.clear()
        options = ["--since", since, "--threshold", threshold, "--webhook", receiver.url]
        status = cli("monitor", "check", "--db", database_url, *options).status
        return status, [topic["topic"] for request in receiver.requests for topic in request.json["topics"]]

    ingest_rows(database_url, make_rows("a", 10, 10))
    assert (
        cli("monitor", "check", *THRESHOLD_OPTIONS, "--db", database_url).status == 1
    )  # records no incident without a webhook
    assert [run_check(), run_check()] == [(1, ["a"]), (1, [])]
    assert [run_check(threshold=0.9), run_check()] == [(0, []), (1, [])]  # each threshold has its incidents
    ingest_rows(database_url, make_rows("b", 20, 0))
    assert run_check() == (1, ["b"])
    ingest_rows(database_url, make_rows("a", 0, 80))
    assert run_check() == (1, [])
    ingest_rows(database_url, make_rows("a", 30, 0))
    assert run_check() == (1, ["a"])
    ingest_rows(database_url, make_rows("a", 2, 0, "2024-03-02") + make_rows("b", 2, 0, "2024-03-02"))
    assert [run_check(since="2024-03-02"), run_check()] == [(0, []), (1, [])]  # too few posts do not end one


def test_concurrent_checks_send_one_message(database_url, ingest_rows, receiver):
    ingest_rows(database_url, make_rows("a", 20, 0))
    with ThreadPoolExecutor(4) as pool:
        results = list(
            pool.map(lambda _: check_topics(database_url, THRESHOLD_SETTINGS, Webhook(receiver.url)), range(4))
        )
    assert (sorted(result.notified for result in results), len(receiver.requests)) == ([(), (), (), ("a",)], 1)


def test_next_check_sends_an_undelivered_incident(database_url, ingest_rows, receiver):
    ingest_rows(database_url, make_rows("a", 20, 0))
    receiver.responses = [*[(500, "", {})] * 3, (204, "", {})]
    results = [check_topics(database_url, THRESHOLD_SETTINGS, Webhook(receiver.url)) for _ in range(3)]
    outcomes = [(result.notified, bool(result.undelivered)) for result in results]
    assert outcomes == [((), True), (("a",), False), ((), False)]


@pytest.mark.parametrize(
    ("webhook_format", "response", "attempt_count", "message"),
    [
        ("json", (None, ""), 3, "no connection"),
        ("json", (404, "Cannot POST /hook/T0KEN"), 1, "HTTP 404"),
        ("json", (302, "", {"Location": "/elsewhere"}), 1, "HTTP 302"),
        ("slack", (429, "", {"Retry-After": "600"}), 1, "HTTP 429"),
        ("slack", (410, "channel_is_archived"), 1, "channel_is_archived"),
        ("dingtalk", (200, {"errcode": 310000, "errmsg": "sign not match"}), 1, "SENTKIT_WEBHOOK_SECRET"),
        ("dingtalk", (200, {"errcode": 130101, "errmsg": "send too fast"}), 1, "20 messages a minute"),
        ("dingtalk", (200, "<html>"), 1, "not in the format dingtalk"),
        ("wecom", (200, {"errcode": 93000, "errmsg": "invalid webhook url"}), 1, "still in the group"),
        ("wecom", (200, {"errcode": 45009, "errmsg": "api freq out of limit"}), 1, "20 messages a minute"),
        ("json", (200, {"errcode": 40035}), 1, "error 40035. Check --webhook and --webhook-format"),
        ("feishu", (200, {"code": 19024, "msg": "Key Words Not Found"}), 1, "keyword"),
        ("feishu", (200, {"code": 11232, "msg": "frequency limited"}), 3, "busy"),
    ],
)
def test_delivery_error_is_reported_and_retried_only_if_transient(
    check_with_webhook, receiver, webhook_format, response, attempt_count, message
):
    assert message in check_with_webhook(webhook_format, response).err
    assert (len(receiver.requests), receiver.delays) == (attempt_count, [1, 3][: attempt_count - 1])


def test_slack_receives_escaped_text_after_the_retry_after_delay(check_with_webhook, receiver):
    assert "Notified of 1" in check_with_webhook("slack", (429, "", {"Retry-After": "7"}), (200, "ok")).out
    assert receiver.delays == [7]
    body = receiver.requests[1].json
    assert body["mrkdwn"] is False
    assert body["text"].splitlines() == [
        f"sentkit: negative share over 15% since {SINCE}",
        '- 外卖😡 &lt;!channel&gt; &lt;at user_id="all"&gt;&amp;&lt;/at&gt; @all [a](b): 50.0% (10 of 20 posts)',
    ]


def test_dingtalk_is_signed_in_the_query_in_milliseconds(check_with_webhook, receiver, monkeypatch):
    monkeypatch.setenv("SENTKIT_WEBHOOK_SECRET", "SECT0KEN")
    assert "Notified of 1" in check_with_webhook("dingtalk", (200, {"errcode": 0, "errmsg": "ok"})).out
    (request,) = receiver.requests
    query = {name: value for name, (value,) in parse_qs(urlsplit(request.path).query).items()}
    expected = hmac.new(b"SECT0KEN", f"{query['timestamp']}\nSECT0KEN".encode(), hashlib.sha256).digest()
    assert (query["access_token"], base64.b64decode(query["sign"])) == ("T0KEN", expected)
    assert int(query["timestamp"]) / 1000 == pytest.approx(time.time(), abs=60)
    assert (request.json["msgtype"], request.headers["Content-Type"]) == ("text", "application/json; charset=utf-8")
    assert set(request.json["text"]["content"]) & set("外😡<@[") == set("外😡")


def test_feishu_is_signed_in_the_body_in_seconds(check_with_webhook, receiver, monkeypatch):
    monkeypatch.setenv("SENTKIT_WEBHOOK_SECRET", "T0KEN")
    assert "Notified of 1" in check_with_webhook("feishu", (200, {"code": 0, "msg": "success", "data": {}})).out
    body = receiver.requests[0].json
    expected = hmac.new(f"{body['timestamp']}\nT0KEN".encode(), b"", hashlib.sha256).digest()
    assert (body["msg_type"], base64.b64decode(body["sign"])) == ("text", expected)
    assert int(body["timestamp"]) == pytest.approx(time.time(), abs=60)
    assert set(body["content"]["text"]) & set("外😡<@[") == set("外😡")


def test_message_truncates_many_and_long_topics(check_with_webhook, receiver, sqlite, ingest_rows):
    ingest_rows(sqlite, [post for index in range(40) for post in make_rows(f"{index}{'😡' * 190}", 20, 0)])
    assert "Notified of 41" in check_with_webhook("feishu", (200, {"code": 0})).out
    (request,) = receiver.requests
    assert len(request.raw) < 20_000
    lines = request.json["content"]["text"].splitlines()
    assert (len(lines), lines[1], lines[-1]) == (22, f"- 0{'😡' * 79}: 100.0% (20 of 20 posts)", "and 21 more")


def test_check_reads_urls_from_the_environment_and_keeps_its_json_keys(cli, sqlite, ingest_rows, receiver, monkeypatch):
    ingest_rows(sqlite, make_rows("a", 10, 10) + make_rows("b", 1, 0))
    monkeypatch.setenv("SENTKIT_DB", sqlite)
    monkeypatch.setenv("SENTKIT_WEBHOOK", receiver.url)
    topics = [{"topic": "a", "posts": 20, "negative": 10, "negative_share": 0.5}]
    alert = {"threshold": 0.15, "min_posts": 20, "since": SINCE, "topics": topics}
    expected = {"passed": False, **alert, "judged": 1, "too_small": 1, "notified": ["a"], "undelivered": None}
    expected |= {"mostly_unknown": 0, "without_history": 0, "without_baseline": 0, "notified_stale": False}
    assert cli("monitor", "check", "--json", *THRESHOLD_OPTIONS).json() == expected
    text = f"sentkit: negative share over 15% since {SINCE}\n- a: 50.0% (10 of 20 posts)"
    assert receiver.requests[0].json == {"text": text, **alert}


def test_webhook_format_is_inferred_from_the_host():
    hosts = ["hooks.slack.com", "OAPI.dingtalk.com", "open.feishu.cn", "127.0.0.1/open.feishu.cn"]
    assert [Webhook(f"https://{host}/x").format for host in hosts] == ["slack", "dingtalk", "feishu", "json"]
    hosts = ["oapi.dingtalk.io", "qyapi.weixin.qq.com."]
    assert [Webhook(f"https://{host}/x").format for host in hosts] == ["dingtalk", "wecom"]


def test_wecom_message_fits_in_2048_bytes(check_with_webhook, receiver, sqlite, ingest_rows):
    ingest_rows(sqlite, [post for index in range(9) for post in make_rows(f"{index}{'<@' * 90}", 20, 0)])
    assert "Notified of 10" in check_with_webhook("wecom", (200, {"errcode": 0, "errmsg": "ok"})).out
    body = receiver.requests[0].json
    content = body["text"]["content"]
    assert (body["msgtype"], content.splitlines()[-1], "<@" in content) == ("text", "and 3 more", False)
    assert len(content.encode()) <= 2048


def reject_filtered_text(body):
    return 200, {"errcode": 430102 if "filtered" in body["text"]["content"] else 0}, {}


@pytest.mark.parametrize(("filtered_count", "accepted_count"), [(1, 0), (1, 5), (3, 17), (30, 30)])
def test_content_filter_withholds_only_names_and_stays_under_the_rate_limit(receiver, filtered_count, accepted_count):
    names = ["filtered"] * filtered_count + ["accepted"] * accepted_count
    topics = [TopicAlert(index, name, 100 + index, 50) for index, name in enumerate(names)]
    receiver.responses = [reject_filtered_text]
    delivery = Webhook(receiver.url, "dingtalk").send_alert(Alert(0.15, 20, None, topics, stale="no posts"))
    assert (delivery.error, delivery.pending.is_empty, len(receiver.requests) < 20) == (None, True, True)
    assert sorted(topic.id for message in delivery.messages for topic in message.topics) == list(range(len(names)))
    texts = [request.json["text"]["content"] for request in receiver.requests]
    accepted_text = "\n".join(text for text in texts if "filtered" not in text)
    assert (accepted_text.count("is stale"), "(name withheld): 50.0% (50 of 100" in accepted_text) == (1, True)
    if filtered_count < 10:
        assert accepted_text.count("- accepted") == accepted_count


def test_filtered_incident_is_not_sent_again(sqlite, ingest_rows, receiver):
    def run_check():
        receiver.requests.clear()
        result = check_topics(sqlite, THRESHOLD_SETTINGS, Webhook(receiver.url, "dingtalk"))
        return sorted(result.notified), result.undelivered, len(receiver.requests)

    ingest_rows(sqlite, make_rows("filtered", 20, 0) + make_rows("a", 20, 0))
    receiver.responses = [reject_filtered_text] * 3 + [(404, "", {})]
    assert run_check()[0] == ["a"]
    receiver.responses = [reject_filtered_text]
    assert [run_check(), run_check()] == [(["filtered"], None, 2), ([], None, 0)]
    ingest_rows(sqlite, make_rows("b", 20, 0))
    receiver.responses = [(200, {"errcode": 430104}, {})]
    assert ("It is not sent again" in run_check()[1], run_check()) == (True, ([], None, 0))


def test_ingest_succeeds_while_a_message_is_in_flight(database_url, ingest_rows, receiver):
    def ingest_before_response(_):
        stored_counts.append(ingest_rows(database_url, make_rows("b", 1, 0)).stored)
        return 200, "", {}

    ingest_rows(database_url, make_rows("a", 20, 0))
    stored_counts, receiver.responses = [], [ingest_before_response]
    assert check_topics(database_url, THRESHOLD_SETTINGS, Webhook(receiver.url)).notified == ("a",)
    assert stored_counts == [1]


def test_deadline_ends_a_response_that_never_completes(monkeypatch):
    def send_header_bytes():
        with server.accept()[0] as connection:
            connection.sendall(b"HTTP/1.1 200 OK\r\nX-Slow: ")
            while not is_finished.wait(0.02):
                connection.sendall(b"x")

    monkeypatch.setattr(webhook, "DEADLINE_SECONDS", 0.3)
    alert, is_finished = Alert(0.15, 20, None, [], stale="no posts"), threading.Event()
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=send_header_bytes, daemon=True).start()
        delivery = Webhook(f"http://127.0.0.1:{server.getsockname()[1]}").send_alert(alert)
        is_finished.set()
    assert (delivery.pending, "no complete response within 0.3 s" in delivery.error) == (alert, True)


def test_next_check_sends_the_incident_of_a_killed_check(database_url, ingest_rows, receiver, monkeypatch):
    ingest_rows(database_url, make_rows("a", 20, 0))
    monkeypatch.setattr(incidents, "CLAIM_SECONDS", 1)
    receiver.responses = [(404, "", {}), (200, "", {})]
    with monkeypatch.context() as patch:  # a killed check never releases its claim
        patch.setattr(check, "release_claim", lambda *arguments: None)
        check_topics(database_url, THRESHOLD_SETTINGS, Webhook(receiver.url))
    results = [check_topics(database_url, THRESHOLD_SETTINGS, Webhook(receiver.url)) for _ in range(2)]
    assert [(result.notified, result.undelivered) for result in results] == [(("a",), None), ((), None)]
