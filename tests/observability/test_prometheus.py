"""The steps' metrics, the alerts and the dashboard, with a real Prometheus. A short form of benchmarks/alerts.py."""

import json
import logging
import re
import shutil
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import grpc
import pytest
import requests
import tiny
import yaml
from alerts import INVALID_TEXT, Traffic, observe_alerts
from counting_client import CountingClient
from prometheus_server import RULES_PATH, run_prometheus
from tiny import ANY_PORT

from sentkit.io.manifest import write_manifest
from sentkit.runtime.distributions import compute_reference_distributions
from sentkit.runtime.engine import load_engine
from sentkit.runtime.limits import PROBE_REQUEST_ID
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.triton.admin import wait_until
from sentkit.triton.server import run_server
from sentkit.triton.settings import EnsembleSettings
from sentkit_client import Client

ENGLISH_TEXTS = [text for text in tiny.SAMPLE.texts if text.isascii()]
# The tiny vocabulary lacks most of these characters.
CHINESE_TEXTS = ["鳄鱼潜伏沼泽", "琥珀镶嵌翡翠", "骆驼穿越戈壁滩", *tiny.SAMPLE.texts[-3:]]
TIMEOUT_SECONDS = 60
# A busy machine can cause these. For the last, the steps' counters lag behind Triton's by more than its scaled `for`.
TIMING_ALERTS = {"SentkitHighLatency", "SentkitServerDown", "SentkitReplicaDown", "SentkitUnclassifiedFailures"}
SCALED_SECONDS = {300: 3, 900: 1, 3600: 3, 86400: 600}


@pytest.fixture(scope="module")
def english_model(int8_model, tmp_path_factory):
    """`int8_model` with ENGLISH_TEXTS as its reference."""
    model = ModelDirectory(shutil.copytree(int8_model.path, tmp_path_factory.mktemp("english") / "model"))
    tokenizer = Tokenizer.from_directory(model)
    with load_engine(model, model.manifest.engines[-1], tokenizer) as runner:
        logits = runner.compute_logits(tokenizer(ENGLISH_TEXTS))
    reference = compute_reference_distributions(model.manifest, tokenizer, ENGLISH_TEXTS, logits)
    write_manifest(model.manifest.model_copy(update={"reference": reference}), model.path / MANIFEST)
    return ModelDirectory(model.path)


@pytest.fixture(scope="module")
def deployment(english_model, tool):
    """A server with two instances of the outer steps and a short queue, its Prometheus, and its only client."""
    program, settings = tool("prometheus"), EnsembleSettings(max_queue=2, front_instances=2)
    with ExitStack() as stack:
        server = stack.enter_context(run_server(english_model, ANY_PORT, settings))
        prometheus = stack.enter_context(
            run_prometheus(program, server.metrics_url, lambda seconds: SCALED_SECONDS.get(seconds, 0.5))
        )
        client = CountingClient(stack.enter_context(grpc.insecure_channel(server.url)), server.name, english_model)
        yield SimpleNamespace(server=server, prometheus=prometheus, client=client)


def read_autoscaling_query():
    manual = (Path(__file__).parents[2] / "docs/deployment.md").read_text("utf-8")
    (rule,) = yaml.safe_load(re.search(r"```yaml\n(rules:.*?)```", manual, re.DOTALL)[1])["rules"]["custom"]
    return rule["metricsQuery"].replace("<<.GroupBy>>", "pod").replace("<<.LabelMatchers>>", 'namespace="local"')


def test_each_kind_of_traffic_fires_only_its_own_alert(deployment, caplog):
    prometheus, client = deployment.prometheus, deployment.client
    traffic = Traffic(client, ENGLISH_TEXTS, 50)

    def collect_alerts(send_requests, is_complete):
        alerts = observe_alerts(prometheus, send_requests, TIMEOUT_SECONDS, is_complete)
        client.collect_responses()
        return alerts.keys() - TIMING_ALERTS

    steady_samples = []

    def has_no_drift(_):
        # A scrape during an export can raise a score once, so this waits for all four to be negative together.
        query = "count(max by (statistic) (sentkit:drift:score) < 0) == 4"
        steady_samples.extend(prometheus.run_query(query))
        return bool(steady_samples)

    assert collect_alerts(traffic.send_steady, has_no_drift) == set()
    assert steady_samples
    with caplog.at_level(logging.WARNING, "sentkit"):
        assert collect_alerts(traffic.send_invalid, lambda alerts: "SentkitBadInput" in alerts) == {"SentkitBadInput"}
        assert wait_until(lambda: "invalid_input=" in caplog.text, TIMEOUT_SECONDS)
    assert f"Requests to sentiment (release {deployment.server.engine.release}) failed: " in caplog.text

    assert collect_alerts(traffic.send_burst, lambda alerts: "SentkitOverload" in alerts) == {"SentkitOverload"}
    # The engine's queue is nearly empty, so only the rejections can raise the metric over the chart's target.
    ((_, milliseconds),) = prometheus.run_query(read_autoscaling_query())
    assert milliseconds > 50

    expected = {"SentkitUnknownTokens", "SentkitLabelDrift"}
    alerts = collect_alerts(Traffic(client, CHINESE_TEXTS, 50).send_steady, expected.issubset)
    assert alerts - {"SentkitConfidenceDrift"} == expected
    assert client.find_mismatches(prometheus, TIMEOUT_SECONDS) == {}
    # SentkitUnclassifiedFailures depends on this ratio.
    query = 'sum(nv_inference_request_failure{model="sentiment"}) / sum(sentkit_request_failures_total) >= 1 < 2.5'
    assert wait_until(lambda: bool(prometheus.run_query(query)), TIMEOUT_SECONDS)


def test_counters_equal_the_counts_of_the_client_and_omit_probes(deployment):
    prometheus, client = deployment.prometheus, deployment.client
    assert client.send_uncounted(["good"], id=PROBE_REQUEST_ID) == grpc.StatusCode.OK
    assert client.send_uncounted([INVALID_TEXT], id=PROBE_REQUEST_ID) == grpc.StatusCode.INVALID_ARGUMENT
    for texts in (ENGLISH_TEXTS[:64], CHINESE_TEXTS, ["good " * 200], [INVALID_TEXT]):
        client.send_texts(texts)
        client.collect_responses()
    client.send_texts(["good"], parameters={"timeout": {"int64_param": 1}})
    client.collect_responses()

    assert client.find_mismatches(prometheus, TIMEOUT_SECONDS) == {}
    for series in (
        ("predictions_total", "语言", '英文 "en"'),
        ("predictions_total", "语言", "中文"),
        ("truncated_texts_total",),
        ("mostly_unknown_texts_total",),
        ("request_failures_total", "deadline"),
    ):
        assert client.counts[series], series
    request_count = client.counts["request_duration_seconds_count",]
    query = (
        f'sum(sentkit_request_duration_seconds_bucket{{le="+Inf"}}) == {request_count}'
        f" and sum(sentkit_request_duration_seconds_sum) / {request_count} > 0 < {TIMEOUT_SECONDS}"
    )
    assert wait_until(lambda: bool(prometheus.run_query(query)), TIMEOUT_SECONDS)


def test_every_dashboard_query_returns_data_for_the_release(deployment):
    prometheus, release = deployment.prometheus, deployment.server.engine.release
    dashboard = json.loads(RULES_PATH.with_name("dashboard.json").read_bytes())
    variables = {"__rate_interval": "1m", "namespace": ".*", "job": "sentkit", "model": "sentiment", "release": release}
    queries = {target["expr"]: None for panel in dashboard["panels"] for target in panel.get("targets", [])}
    for variable in dashboard["templating"]["list"][1:]:
        selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        queries[f'{selector} and on ({label}) {{__name__="sentkit_texts_total", {label}!=""}}'] = None

    def remove_successful_queries(_):
        for query in list(queries):
            results = prometheus.run_query(re.sub(r"\$(\w+)", lambda match: variables[match[1]], query))
            if any(abs(value) >= 0 for _, value in results):  # not NaN
                assert "nv_inference" in query or {labels["release"] for labels, _ in results} == {release}
                del queries[query]
        return not queries

    assert len(queries) > 20
    traffic = Traffic(deployment.client, ENGLISH_TEXTS, 50)
    observe_alerts(prometheus, traffic.send_steady, TIMEOUT_SECONDS, remove_successful_queries)
    assert list(queries) == []


def test_server_without_step_metrics_classifies_and_exports_only_those_of_triton(int8_model):
    with (
        run_server(int8_model, ANY_PORT, EnsembleSettings(step_metrics=False)) as plain_server,
        Client(plain_server.url) as client,
        grpc.insecure_channel(plain_server.url) as channel,
    ):
        assert len(client.classify(ENGLISH_TEXTS)) == len(ENGLISH_TEXTS)
        status = CountingClient(channel, plain_server.name, int8_model).send_uncounted([INVALID_TEXT])
        assert status == grpc.StatusCode.INVALID_ARGUMENT
        metrics = requests.get(plain_server.metrics_url, timeout=TIMEOUT_SECONDS).text
    assert "nv_inference_request_success{" in metrics
    assert "sentkit_" not in metrics
