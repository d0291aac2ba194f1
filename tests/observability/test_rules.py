"""The alert rules under `promtool`, with their real durations, and the chart's resources for them."""

import json
import re
import subprocess
from dataclasses import dataclass, field, replace

import kubernetes_validate
import pytest
import yaml
from images.manifests import CHART_DIRECTORY, render_chart
from prometheus_server import RULES_PATH

CHANGE_MINUTE, END_MINUTE = 40, 105
RULES = [rule for group in yaml.safe_load(RULES_PATH.read_bytes())["groups"] for rule in group["rules"]]
ALERT_NAMES = {rule["alert"] for rule in RULES if "alert" in rule}


@dataclass(frozen=True)
class Rates:
    """The increments per minute of one step instance. The fractions are of its texts."""

    texts: float = 100
    requests: float = 100
    slow_requests: float = 0
    failures: dict = field(default_factory=dict)
    malformed_requests: float = 0
    positive_fraction: float = 0.5
    topic_fraction: float = 0.1
    """Of one label of a multilabel head, whose other label has 0.2."""
    low_score_fraction: float = 0.5
    unconfident_fraction: float = 0.2
    truncated_fraction: float = 0
    unknown_fraction: float = 0

    def list_counters(self):
        requests, texts = self.requests, self.texts
        return {
            ("texts_total", ""): texts,
            ("truncated_texts_total", ""): texts * self.truncated_fraction,
            ("unknown_token_fraction_sum", ""): texts * self.unknown_fraction,
            ("predictions_total", 'head="h",label="正面"'): texts * self.positive_fraction,
            ("predictions_total", 'head="h",label="负面"'): texts * (1 - self.positive_fraction),
            ("predictions_total", 'head="topics",label="a"'): texts * self.topic_fraction,
            ("predictions_total", 'head="topics",label="b"'): texts * 0.2,
            ("predictions_total", 'head="score",label="-inf to 0"'): texts * self.low_score_fraction,
            ("predictions_total", 'head="score",label="0 to inf"'): texts * (1 - self.low_score_fraction),
            ("confidence_count", 'head="h"'): texts,
            ("confidence_count", 'head="topics"'): texts,
            ("confidence_bucket", 'head="h",le="0.9"'): texts * self.unconfident_fraction,
            ("confidence_bucket", 'head="h",le="+Inf"'): texts,
            ("request_duration_seconds_count", ""): requests,
            ("request_duration_seconds_bucket", 'le="0.1"'): requests - self.slow_requests,
            ("request_duration_seconds_bucket", 'le="1.0"'): requests - self.slow_requests,
            ("request_duration_seconds_bucket", 'le="2.0"'): requests,
            ("request_duration_seconds_bucket", 'le="+Inf"'): requests,
            **{
                ("request_failures_total", f'cause="{cause}"'): self.failures.get(cause, 0)
                for cause in ("overload", "deadline", "invalid_input", "internal")
            },
        }


REFERENCE_GAUGES = {
    ("truncated_fraction", ""): 0,
    ("label_fraction", 'head="h",label="正面"'): 0.5,
    ("label_fraction", 'head="h",label="负面"'): 0.5,
    ("label_fraction", 'head="topics",label="a"'): 0.1,
    ("label_fraction", 'head="topics",label="b"'): 0.2,
    ("label_fraction", 'head="score",label="-inf to 0"'): 0.5,
    ("label_fraction", 'head="score",label="0 to inf"'): 0.5,
    ("confidence_fraction", 'head="h",le="0.9"'): 0.2,
    ("confidence_fraction", 'head="h",le="+Inf"'): 1,
}


@dataclass(frozen=True)
class Replica:
    """One step instance, whose rates change from `before` to `after` at CHANGE_MINUTE."""

    after: Rates = Rates()
    before: Rates = Rates()
    reference_texts: int = 2000
    reference_unknown_fraction: float = 0
    job: str = "pods"
    model: str = "sentiment"
    release: str = "stable"
    instance: str = "a"
    process: str = "1"
    event: str = ""
    """At CHANGE_MINUTE: "restart", "unload", "crash", or "delete" for a target that disappears."""

    def format_counter(self, rate_before, rate_after):
        start = 0 if self.event == "restart" else rate_before * CHANGE_MINUTE
        values = f"{start + rate_after}+{rate_after}x{END_MINUTE - CHANGE_MINUTE}"
        return f"0+{rate_before}x{CHANGE_MINUTE} {'stale' if self.event in ('unload', 'crash', 'delete') else values}"

    def format_gauge(self, value):
        return self.format_counter(0, 0).replace("0+0x", f"{value}+0x")

    def build_series(self, namespace):
        target = f'namespace="{namespace}",job="{self.job}",instance="{self.instance}"'
        labels = f'{target},model="{self.model}",release="{self.release}",process="{self.process}"'
        after, before = self.after.list_counters(), self.before.list_counters()
        series = {
            f"sentkit_{key[0]}{{{labels},{key[1]}}}": self.format_counter(before[key], after[key]) for key in after
        }
        if self.reference_texts:
            gauges = {
                ("texts", ""): self.reference_texts,
                ("unknown_token_fraction", ""): self.reference_unknown_fraction,
            }
            for (name, own_labels), value in (REFERENCE_GAUGES | gauges).items():
                series[f"sentkit_reference_{name}{{{labels},{own_labels}}}"] = self.format_gauge(value)
        series[f'nv_inference_request_failure{{{target},model="{self.model}",reason="OTHER"}}'] = self.format_counter(
            *(2 * (sum(rates.failures.values()) + rates.malformed_requests) for rates in (self.before, self.after))
        )
        last_values = {"crash": f"0+0x{END_MINUTE}", "delete": "stale"}.get(self.event, f"1+0x{END_MINUTE}")
        return series | {f"up{{{target}}}": f"1+0x{CHANGE_MINUTE} {last_values}"}


def change_rates(**rates):
    return Replica(Rates(**rates))


def keep_rates(**rates):
    return Replica(Rates(**rates), Rates(**rates))


SHIFTED = {"positive_fraction": 0.85, "unconfident_fraction": 0.5, "truncated_fraction": 0.3, "unknown_fraction": 0.3}
DRIFT = ["LabelDrift", "ConfidenceDrift", "TruncationDrift", "UnknownTokens"]
# By namespace: the replicas, and the alerts that fire at END_MINUTE, as NAME or NAME:RELEASE.
CASES = {
    "steady": ([Replica(), Replica(process="2"), Replica(instance="b", event="restart")], []),
    "idle": ([keep_rates(texts=0, requests=0), replace(keep_rates(texts=0), model="b", reference_texts=0)], []),
    "errors": ([change_rates(failures={"internal": 2})], ["Errors"]),
    "overload": ([change_rates(failures={"overload": 1000})], ["Overload"]),
    "deadlines": ([change_rates(requests=0, failures={"deadline": 5})], ["Overload"]),
    "bad-input": ([change_rates(failures={"invalid_input": 10})], ["BadInput"]),
    "malformed": ([change_rates(malformed_requests=20)], ["UnclassifiedFailures"]),
    "slow": ([change_rates(slow_requests=2)], ["HighLatency"]),
    "rare-failures": (
        [
            change_rates(
                requests=10_000,
                slow_requests=50,
                malformed_requests=200,
                failures={"internal": 50, "overload": 50, "invalid_input": 200},
            )
        ],
        [],
    ),
    "low-traffic": (
        [
            change_rates(
                texts=1,
                requests=1,
                slow_requests=1,
                failures={"internal": 0.5, "overload": 1, "invalid_input": 1},
                positive_fraction=1,
                unknown_fraction=1,
            )
        ],
        [],
    ),
    "minimum-count-across-replicas": (
        [replace(change_rates(requests=1, failures={"invalid_input": 1}), instance=name) for name in "abc"],
        ["BadInput"],
    ),
    "labels": ([change_rates(positive_fraction=0.2)], ["LabelDrift"]),
    "label-sets": ([change_rates(topic_fraction=0.4)], ["LabelDrift"]),
    "scores": ([change_rates(low_score_fraction=0.8)], ["LabelDrift"]),
    "less-confident": ([change_rates(unconfident_fraction=0.5)], ["ConfidenceDrift"]),
    "more-confident": ([change_rates(unconfident_fraction=0)], ["ConfidenceDrift"]),
    "truncation": ([change_rates(truncated_fraction=0.3)], ["TruncationDrift"]),
    "unknown": ([change_rates(unknown_fraction=0.3)], ["UnknownTokens"]),
    "unknown-as-in-reference": ([replace(keep_rates(unknown_fraction=0.3), reference_unknown_fraction=0.3)], []),
    "shifted-from-the-start": ([keep_rates(**SHIFTED)], DRIFT),
    "small-reference": (
        [replace(keep_rates(**SHIFTED), reference_texts=20, instance=name, process=name) for name in "abcd"],
        [],
    ),
    "small-sample": ([keep_rates(texts=2, positive_fraction=0.75)], []),
    "no-reference": ([replace(change_rates(**SHIFTED), reference_texts=0)], DRIFT),
    "no-reference-constant": ([replace(keep_rates(**SHIFTED), reference_texts=0)], ["UnknownTokens"]),
    "replicas-cancel-out": (
        [change_rates(positive_fraction=0.9), replace(change_rates(positive_fraction=0.1), instance="b")],
        [],
    ),
    "canary": (
        [
            keep_rates(texts=10_000, requests=10_000),
            replace(change_rates(failures={"internal": 5}, **SHIFTED), release="canary", instance="b"),
        ],
        [f"{name}:canary" for name in ("Errors", *DRIFT)],
    ),
    "two-models-and-jobs": (
        [
            change_rates(failures={"overload": 5}, positive_fraction=0.9),
            replace(keep_rates(texts=10_000, requests=10_000), model="other"),
            replace(keep_rates(texts=10_000, requests=10_000), job="other"),
        ],
        ["Overload", "LabelDrift"],
    ),
    "rolled-back": ([replace(keep_rates(**SHIFTED), release="old", event="unload"), Replica()], []),
    "scaled-down": ([Replica(), Replica(instance="b", event="delete")], []),
    "one-replica-crashed": ([Replica(), Replica(instance="b", event="crash")], ["ReplicaDown:"]),
    "all-replicas-crashed": ([Replica(event="crash")], ["ReplicaDown:", "ServerDown:"]),
    "all-replicas-deleted": ([Replica(event="delete")], ["ServerDown:"]),
}
OTHER_SERIES = {
    'up{namespace="other",job="database",instance="a"}': f"0+0x{END_MINUTE}",
    'nv_inference_request_failure{namespace="other",job="triton",model="resnet"}': f"0+1000x{END_MINUTE}",
    'up{namespace="never-started",job="sentkit",instance="a"}': f"0+0x{END_MINUTE}",
}


def run_rule_test(promtool, directory, rules_path, series, expected_alerts, minutes=(END_MINUTE,)):
    """Assert that exactly `expected_alerts`, each a namespace and an alert as in CASES, fire at each of `minutes`."""
    samples = []
    for namespace, alert in expected_alerts:
        name, release = alert.split(":") if ":" in alert else (alert, "stable")
        release_label = f',release="{release}"' if release and name != "UnclassifiedFailures" else ""
        samples.append({"labels": f'{{namespace="{namespace}",alertname="Sentkit{name}"{release_label}}}', "value": 1})
    query = 'count by (namespace, alertname, release) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": f"{minute}m", "exp_samples": samples} for minute in minutes],
    }
    (directory / "test.yaml").write_text(yaml.safe_dump({"rule_files": [str(rules_path)], "tests": [test]}))
    result = subprocess.run([promtool, "test", "rules", directory / "test.yaml"], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def build_series(*namespaces):
    return {
        name: values
        for namespace in namespaces
        for replica in CASES[namespace][0]
        for name, values in replica.build_series(namespace).items()
    }


def test_each_condition_fires_only_its_own_alerts(tool, tmp_path):
    subprocess.run([tool("promtool"), "check", "rules", "--lint-fatal", RULES_PATH], check=True)
    expected = [(namespace, alert) for namespace, (_, alerts) in CASES.items() for alert in alerts]
    assert {f"Sentkit{alert.partition(':')[0]}" for _, alert in expected} == ALERT_NAMES
    series = build_series(*CASES) | OTHER_SERIES
    run_rule_test(tool("promtool"), tmp_path, RULES_PATH, series, [*expected, ("never-started", "ReplicaDown:")])


def test_unloaded_release_fires_no_alert_while_its_counts_are_in_the_window(tool, tmp_path):
    old_release = replace(
        keep_rates(unknown_fraction=0.5), reference_unknown_fraction=0.5, release="old", event="unload"
    )
    series = old_release.build_series("a") | Replica().build_series("a")
    run_rule_test(tool("promtool"), tmp_path, RULES_PATH, series, [], [CHANGE_MINUTE + 30])


def test_chart_scopes_the_rules_to_its_own_pods_and_applies_their_values(tool, tmp_path):
    values = {"enabled": True, "labels": {"team": "nlp"}, "latencySeconds": 0.05, "disabledAlerts": ["SentkitErrors"]}
    resource = render_chart(tool("helm"), {"prometheusRule": values, "serviceMonitor": {"enabled": True}})[
        "PrometheusRule"
    ]
    assert resource["metadata"]["labels"]["team"] == "nlp"
    rules = [rule for group in resource["spec"]["groups"] for rule in group["rules"]]
    assert len(rules) == len(RULES) - 1
    for rule in rules:
        for selector in re.findall(r"\b(?:sentkit[_:][\w:]+|nv_\w+|up\b)(\{.*?\})?", rule["expr"]):
            assert selector.startswith('{namespace="default", job="test"'), rule
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump(resource["spec"]))
    replica = replace(change_rates(failures={"internal": 50, "overload": 50}), job="test")
    series = replica.build_series("default") | replica.build_series("other") | OTHER_SERIES
    expected = [("default", "Overload"), ("default", "HighLatency")]
    run_rule_test(tool("promtool"), tmp_path, tmp_path / "rules.yaml", series, expected)


def test_chart_ships_the_dashboard_and_accepts_a_selector(tool):
    selector = 'namespace="a", job=~"b|c"'
    values = {"dashboard": {"enabled": True}, "prometheusRule": {"enabled": True, "selector": selector}}
    resources = render_chart(tool("helm"), values)
    kubernetes_validate.validate(resources["ConfigMap"], "1.34", strict=True)
    assert resources["ConfigMap"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    expected = json.loads((CHART_DIRECTORY / "files/dashboard.json").read_bytes())
    assert json.loads(resources["ConfigMap"]["data"]["sentkit.json"]) == expected
    assert selector in resources["PrometheusRule"]["spec"]["groups"][0]["rules"][0]["expr"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("prometheusRule.enabled=true", "needs serviceMonitor.enabled"),
        ("prometheusRule.enabled=true,serviceMonitor.enabled=true,prometheusRule.disabledAlerts={Drift}", "has Drift"),
        ('prometheusRule.selector=pod="a"', "selector"),  # the recorded series have no such label
        ("prometheusRule.latencySeconds=100ms", "latencySeconds"),
    ],
)
def test_chart_rejects_invalid_rule_values(tool, values, expected):
    command = [tool("helm"), "template", CHART_DIRECTORY, "--set", values]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode
    assert expected in result.stderr


def test_manual_lists_every_alert():
    manual = (RULES_PATH.parents[4] / "docs/observability.md").read_text("utf-8")
    assert set(re.findall(r"^\| `(Sentkit\w+)`", manual, re.MULTILINE)) == ALERT_NAMES
