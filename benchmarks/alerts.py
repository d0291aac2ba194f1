"""Which alerts fire for each kind of traffic, with a real Prometheus and the shipped rules at 120 times their speed.

python benchmarks/alerts.py MODEL POSTS OTHER_POSTS

POSTS are like the validation posts of MODEL, and OTHER_POSTS are in another language. It needs `prometheus` on PATH.
The exit status is 1 if an alert is missing or unexpected, or if a counter differs from the client's count.
"""

import itertools
import random
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import grpc
import typer
from counting_client import CountingClient, fetch_counts
from prometheus_server import Prometheus, run_prometheus

from sentkit.data.sources import open_table
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton.server import run_server
from sentkit.triton.settings import ServerSettings

DRIFT_ALERTS = {"SentkitLabelDrift", "SentkitConfidenceDrift", "SentkitTruncationDrift", "SentkitUnknownTokens"}
INVALID_TEXT = "caf\udce9"
"""It is sent as Latin-1."""

_SPEEDUP, _STEP_SECONDS, _RECOVERY_TIMEOUT_SECONDS = 120, 0.1, 60


class Traffic:
    """Cycles through `texts`. Each method is one step of a scenario, and sends requests of `batch_size` texts."""

    def __init__(self, client: CountingClient, texts: Sequence[str], batch_size: int) -> None:
        self._client, self._texts, self._batch_size = client, itertools.cycle(texts), batch_size

    def send_steady(self) -> None:
        """Send one request, and wait for it."""
        self._client.send_texts(self._take_batch())
        self._client.collect_responses()

    def send_invalid(self) -> None:
        """Send a valid request, and two that are not UTF-8."""
        for _ in range(2):
            self._client.send_texts([INVALID_TEXT])
        self.send_steady()

    def send_malformed(self) -> None:
        """Send a valid request, and four with no length prefix."""
        for _ in range(4):
            self._client.send_uncounted(["the food was great"], has_length_prefix=False)
        self.send_steady()

    def send_burst(self) -> None:
        """Start 20 requests, and do not wait for them."""
        for _ in range(20):
            self._client.send_texts(self._take_batch())

    def _take_batch(self) -> list[str]:
        return list(itertools.islice(self._texts, self._batch_size))


def observe_alerts(
    prometheus: Prometheus,
    send_requests: Callable[[], None],
    seconds: float,
    is_complete: Callable[[set[str]], bool] = lambda _: False,
) -> dict[str, float]:
    """Call `send_requests` up to 10 times a second, for `seconds` or until `is_complete` accepts the firing alerts.

    Returns:
        The seconds after which each alert started to fire. Those that were already firing are left out.
    """
    start_time, firing_alerts = time.monotonic(), prometheus.fetch_firing_alerts()
    initial_alerts, delays = firing_alerts, dict[str, float]()
    while (step_time := time.monotonic()) < start_time + seconds and not is_complete(firing_alerts):
        send_requests()
        firing_alerts = prometheus.fetch_firing_alerts()
        delays = dict.fromkeys(firing_alerts - initial_alerts, time.monotonic() - start_time) | delays
        time.sleep(max(0, step_time + _STEP_SECONDS - time.monotonic()))
    return delays


def _read_texts(path: Path) -> list[str]:
    texts = [text for text in open_table(path).iter_texts() if text]
    return random.Random(0).sample(texts, len(texts))


def main(model: Path, posts_path: Path, other_posts_path: Path) -> None:
    if not (program := shutil.which("prometheus")):
        raise typer.BadParameter("prometheus is not on PATH. Install it with `.ci/install-packages prometheus`.")
    model_directory, has_failed = ModelDirectory(model), False
    texts, other_texts = _read_texts(posts_path), _read_texts(other_posts_path)
    reference = model_directory.manifest.reference
    print(f"On {get_cpu_name()}, with a reference of {reference.text_count if reference else 0} posts.\n")
    print("| Traffic | Minutes | Alerts, and their delay in minutes | Drift scores | Expected |\n|---|---|---|---|---|")
    with ExitStack() as stack:
        server_stack = stack.enter_context(ExitStack())
        server = server_stack.enter_context(run_server(model_directory, ServerSettings(port=0)))
        prometheus = stack.enter_context(run_prometheus(program, server.metrics_url, lambda value: value / _SPEEDUP))
        client = CountingClient(stack.enter_context(grpc.insecure_channel(server.url)), server.name, model_directory)
        traffic, other_traffic = Traffic(client, texts, 4), Traffic(client, other_texts, 4)

        def run_scenario(
            name: str, send: Callable[[], None], minutes: int, required: set[str], optional: Sequence[str] = ()
        ) -> None:
            """Print one row. One of the `required` alerts must fire, and no others but the `optional` ones."""
            nonlocal has_failed
            delays = observe_alerts(prometheus, send, 60 * minutes / _SPEEDUP)
            is_expected = delays.keys() <= {*required, *optional} and (not required or bool(required & delays.keys()))
            has_failed |= not is_expected
            alerts = ", ".join(f"{alert} {seconds * _SPEEDUP / 60:.0f}" for alert, seconds in delays.items())
            scores = prometheus.run_query("max by (statistic) (sentkit:drift:score)")
            cell = ", ".join(sorted(f"{labels['statistic']} {score:.2f}" for labels, score in scores))
            print(
                f"| {name} | {minutes} | {alerts or 'none'} | {cell} | {'yes' if is_expected else 'NO'} |", flush=True
            )

        run_scenario("Steady", traffic.send_steady, 80, set())
        for scenario in (
            ("Not UTF-8", traffic.send_invalid, 16, {"SentkitBadInput"}, []),
            ("No length prefix", traffic.send_malformed, 16, {"SentkitUnclassifiedFailures"}, []),
            ("Overload", Traffic(client, texts, 16).send_burst, 20, {"SentkitOverload"}, ["SentkitHighLatency"]),
        ):
            run_scenario(*scenario)
            observe_alerts(prometheus, traffic.send_steady, _RECOVERY_TIMEOUT_SECONDS, lambda alerts: not alerts)
        run_scenario(
            "Another language",
            other_traffic.send_steady,
            90,  # the window of an hour, and the 15 minutes for which a drift must last
            DRIFT_ALERTS - {"SentkitTruncationDrift"},
            [*DRIFT_ALERTS],
        )
        mismatches, counts = client.find_mismatches(prometheus, 10), fetch_counts(prometheus)
        run_scenario("The server stops", server_stack.close, 14, {"SentkitServerDown"}, ["SentkitReplicaDown"])
    print(f"\n{len(counts) - len(mismatches)} of {len(counts)} counters equal the client's. Mismatches: {mismatches}")
    totals = {" ".join(series): count for series, count in counts.items() if series[0].endswith("_total")}
    print(", ".join(f"{name} {count:.0f}" for name, count in sorted(totals.items())))
    if has_failed or mismatches:
        raise typer.Exit(1)


if __name__ == "__main__":
    typer.run(main)
