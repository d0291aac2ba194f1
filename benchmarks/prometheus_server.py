"""A real Prometheus that scrapes a local server, and evaluates the shipped rules with shorter durations."""

import json
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from sentkit.triton.admin import wait_until
from sentkit.triton.settings import LOOPBACK

RULES_PATH = Path(__file__).parents[1] / "build/helm/sentkit/files/alerts.yaml"
_SECONDS_BY_UNIT = {"m": 60, "h": 3600, "d": 86400}
_DURATION_PATTERN = re.compile(r"(\[|offset |for: |interval: )(\d+)([mhd])\b")
_TIMEOUT_SECONDS = 60


def scale_durations(rules: str, scale_duration: Callable[[int], float]) -> str:
    """Return the text `rules`, with `scale_duration` applied to the seconds of each of its durations."""
    return _DURATION_PATTERN.sub(
        lambda match: f"{match[1]}{1000 * scale_duration(int(match[2]) * _SECONDS_BY_UNIT[match[3]]):.0f}ms", rules
    )


@dataclass(frozen=True)
class Prometheus:
    """The HTTP API at `url`."""

    url: str

    def run_query(self, expression: str) -> list[tuple[dict[str, str], float]]:
        """Return the labels and the current value of each series of `expression`."""
        results = self._fetch_data("query", query=expression)["result"]
        return [(result["metric"], float(result["value"][1])) for result in results]

    def fetch_firing_alerts(self) -> set[str]:
        """Return the names of the alerts that are firing. Raise RuntimeError if a rule failed to evaluate."""
        rules = [rule for group in self._fetch_data("rules")["groups"] for rule in group["rules"]]
        if errors := {rule["name"]: rule["lastError"] for rule in rules if rule.get("lastError")}:
            raise RuntimeError(f"Rules failed to evaluate: {errors}")
        return {rule["name"] for rule in rules if rule.get("state") == "firing"}

    def has_scraped(self) -> bool:
        """Return whether Prometheus has started, and its latest scrape succeeded."""
        try:
            return bool(self.run_query("up == 1"))
        except (requests.ConnectionError, RuntimeError):
            return False

    def _fetch_data(self, endpoint: str, **parameters: str) -> Any:
        with requests.Session() as session:
            session.trust_env = False  # no proxy for loopback
            response = session.get(f"{self.url}/api/v1/{endpoint}", params=parameters, timeout=_TIMEOUT_SECONDS)
        if not response.ok:
            raise RuntimeError(f"Prometheus returned {response.status_code} for {parameters}: {response.text}")
        return response.json()["data"]


@contextmanager
def run_prometheus(program: str, metrics_url: str, scale_duration: Callable[[int], float]) -> Iterator[Prometheus]:
    """Run `program` on loopback, scraping `metrics_url` twice a second. The block starts after the first scrape."""
    target = {"targets": [urlsplit(metrics_url).netloc], "labels": {"namespace": "local", "pod": "server"}}
    config = {
        "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
        "rule_files": [RULES_PATH.name],
        "scrape_configs": [{"job_name": "sentkit", "static_configs": [target]}],
    }
    with socket.create_server((LOOPBACK, 0)) as listener:
        address = f"{LOOPBACK}:{listener.getsockname()[1]}"
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, RULES_PATH.name).write_text(scale_durations(RULES_PATH.read_text("utf-8"), scale_duration))
        Path(directory, "prometheus.yaml").write_text(json.dumps(config))
        flags = ["--config.file=prometheus.yaml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        with subprocess.Popen([program, *flags, "--log.level=error"], cwd=directory) as process:
            try:
                prometheus = Prometheus(f"http://{address}")
                if not wait_until(prometheus.has_scraped, _TIMEOUT_SECONDS):
                    raise RuntimeError(f"Prometheus did not scrape {metrics_url} within {_TIMEOUT_SECONDS} s.")
                yield prometheus
            finally:
                process.kill()
