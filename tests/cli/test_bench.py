import itertools
import json
import selectors
import shlex
import shutil
import socket
import socketserver
import threading
from collections import Counter
from contextlib import contextmanager, suppress

import pytest
import tiny
from kill_states import check_kill_states, read_tree

from sentkit.triton import admin
from sentkit.triton.bench_counters import summarize_counters
from sentkit.triton.perf_analyzer import MIN_P99_SAMPLES, Measurement
from sentkit.triton.server import run_server

CSV_HEADER = "Concurrency,Inferences/Second,p50 latency,p95 latency,p99 latency"


@pytest.fixture
def bench(cli, tool, server, posts_file, tmp_path):
    def run_bench(*options, url=server.url, program=None):
        program = program or tool("perf_analyzer")
        return cli(
            "bench", "--url", url, "--input", posts_file, "--out", tmp_path, "--perf-analyzer", program, *options
        )

    return run_bench


def write_program(path, request_count=1000, prologue=""):
    """Write a program with perf_analyzer's output, for the outcomes that a real run cannot be made to have."""
    path.write_text(
        f'#!/bin/sh\n{prologue}\nfor last; do :; done\necho "Request count: {request_count}"\n'
        f'printf "{CSV_HEADER}\\n1,$$,1,2,200000\\n" > "$last"\n'
    )
    path.chmod(0o755)
    return path


@contextmanager
def run_balancer(urls):
    """Yield the address of a round-robin TCP load balancer over `urls`."""
    backends = itertools.cycle([tuple(url.split(":")) for url in urls])

    class ForwardingHandler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(next(backends)) as backend, suppress(OSError):
                peers = {self.request: backend, backend: self.request}
                for connection in peers:
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with selectors.DefaultSelector() as selector:
                    for connection in peers:
                        selector.register(connection, selectors.EVENT_READ)
                    while data := (source := selector.select()[0][0].fileobj).recv(65536):
                        peers[source].sendall(data)

    class Balancer(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Balancer(("127.0.0.1", 0), ForwardingHandler) as balancer:
        threading.Thread(target=balancer.serve_forever, daemon=True).start()
        try:
            yield f"127.0.0.1:{balancer.server_address[1]}"
        finally:
            balancer.shutdown()


def fetch_request_count(server):
    with admin.connect_to_triton(server.url) as triton:
        return triton.get_inference_statistics(server.name).model_stats[0].inference_stats.success.count


def test_bench_sweeps_concurrency_on_real_texts(bench, tmp_path, monkeypatch):
    monkeypatch.setattr("sentkit.triton.perf_analyzer.MIN_P99_SAMPLES", 1)  # a busy machine completes few requests
    result = bench("--concurrency", "1,16", "--seconds", 0.4, "--budget", 60_000, "--json")
    assert result.status == 0, result.err
    report = result.json()
    sequential, concurrent = report["levels"]
    assert 0 < sequential["p50_ms"] <= sequential["p95_ms"] <= sequential["p99_ms"]
    assert list(sequential["steps"]) == ["preprocess", "engine", "postprocess"]
    assert list(sequential["batch_sizes"]) == ["1"]
    assert 0 < sequential["request_count"] <= sequential["batch_sizes"]["1"]
    assert max(map(int, concurrent["batch_sizes"])) > 1
    assert (
        report["best_concurrency"] == max(report["levels"], key=lambda level: level["texts_per_second"])["concurrency"]
    )
    assert not report["load_balanced"]
    assert concurrent["command"] in result.err
    assert str(tmp_path / "texts.json") in shlex.split(concurrent["command"])
    assert [row["TEXT"][0] for row in json.loads((tmp_path / "texts.json").read_bytes())["data"]] == tiny.SAMPLE.texts
    assert (tmp_path / "report.html").read_text().count("<circle") == 2

    result = bench("--concurrency", "2", "--batch-size", 8, "--seconds", 0.4, "--budget", 0)
    assert (result.status, result.err.splitlines()[-1]) == (1, "Error: No level meets --budget 0.0.")
    assert "No level has its p99 within 0 ms" in result.out
    assert "8.0 (8 to 8)" in result.out or "(8 to 16)" in result.out


def test_bench_sends_a_request_rate_until_requests_are_rejected(bench, tmp_path):
    result = bench("--request-rate", "2500,30", "--batch-size", 64, "--seconds", 0.2, "--budget", 60_000, "--json")
    report = result.json()
    (level,) = report["levels"]
    assert (level["request_rate"], level["concurrency"], level["p99_ms"]) == (30, None, None)
    assert 0 < level["request_count"] < MIN_P99_SAMPLES
    assert "--request-rate-range 30 --request-distribution poisson" in level["command"]
    assert (report["overloaded_at"], report["best_request_rate"], result.status) == (2500, None, 1)
    assert (tmp_path / "request-rate-30.csv").read_text().startswith("Request Rate,Inferences/Second,")
    assert "has no p99" in (tmp_path / "report.html").read_text()


def test_bench_behind_a_load_balancer_loads_every_replica_and_omits_their_counters(bench, server, int8_model):
    with run_server(int8_model, tiny.ANY_PORT) as other_server, run_balancer([server.url, other_server.url]) as url:
        initial_counts = [fetch_request_count(replica) for replica in (server, other_server)]
        result = bench("--concurrency", 16, "--seconds", 0.4, "--json", url=url)
        final_counts = [fetch_request_count(replica) for replica in (server, other_server)]
    assert result.status == 0, result.err
    (level,) = result.json()["levels"]
    assert (result.json()["load_balanced"], level["steps"], level["batch_sizes"]) == (True, {}, {})
    counts = [final - initial for initial, final in zip(initial_counts, final_counts, strict=True)]
    assert sum(counts) >= level["request_count"]
    assert min(counts) > level["request_count"] / 10


@pytest.mark.parametrize(
    ("final_counts", "is_complete"), [((110, 7), True), ((60, 7), False), ((10, 5), False), ((110, 4), False)]
)
def test_counters_are_reported_only_if_one_server_counted_every_request(final_counts, is_complete):
    keys = [("", "requests"), ("engine", "requests")]
    initial, final = (Counter(dict(zip(keys, counts, strict=True))) for counts in [(10, 5), final_counts])
    assert bool(summarize_counters(initial, final, 100)[0]) == is_complete


def test_a_rate_that_the_server_does_not_sustain_misses_any_budget():
    def make_measurement(throughput):
        values = {"requests_per_second": throughput, "texts_per_second": throughput, "request_count": 3000}
        return Measurement(request_rate=500, p50_ms=1, p95_ms=2, p99_ms=3, **values)

    assert [make_measurement(throughput).meets_budget(1e6) for throughput in (490, 400)] == [True, False]


def test_bench_fails_only_for_a_budget_that_is_given(bench, tmp_path):
    program = write_program(tmp_path / "program")
    result = bench("--concurrency", 1, program=program)
    assert result.status == 0
    assert "No level has its p99 within 100 ms" in result.out
    assert [bench("--concurrency", 1, "--budget", budget, program=program).status for budget in (199, 200)] == [1, 0]


def test_a_failed_request_counts_against_a_level_although_perf_analyzer_succeeds(bench, tmp_path):
    prologue = 'case "$*" in *"range 2 "*) echo "Thread [0] had error: connection reset" >&2; esac'
    program = write_program(tmp_path / "program", prologue=prologue)
    report = bench("--concurrency", "1,2,4", "--budget", 200, "--json", program=program).json()
    assert (len(report["levels"]), report["best_concurrency"], report["overloaded_at"]) == (1, 1, None)
    assert report["failed_level"]["error"] == "Requests failed: connection reset."
    assert bench("--concurrency", 2, program=program).status == 1


@pytest.mark.parametrize(("options", "interval"), [([], 20_000), (["--seconds", 2], 2000)])
def test_default_windows_are_extended_for_a_p99(bench, tmp_path, options, interval):
    result = bench("--request-rate", 5, "--json", *options, program=write_program(tmp_path / "program"))
    assert f"--measurement-interval {interval} " in result.json()["levels"][0]["command"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--request-rate", "0"], "--request-rate 0.0 is invalid"),
        (["--request-rate", "1:4"], "like 100,200,400"),
        (["--request-rate", "10", "--concurrency", "2"], "--concurrency 2 cannot be combined"),
    ],
)
def test_bench_rejects_an_invalid_request_rate(bench, options, message):
    result = bench(*options, program="absent")
    assert result.status == 2
    assert message in result.err


def test_bench_without_perf_analyzer_names_the_install_command(cli, server, posts_file):
    result = cli("bench", "--url", server.url, "--input", posts_file, "--perf-analyzer", "absent")
    assert result.status == 2
    assert "pip install 'perf-analyzer>=2.60'" in result.err


def test_doctor_finds_triton_and_gives_a_detail_for_every_capability(cli):
    capabilities = {capability["task"]: capability for capability in cli("doctor", "--json").json()}
    assert capabilities["Serve on Triton"]["possible"]
    assert all(capability["detail"] for capability in capabilities.values())
    assert "Serve on Triton" in cli("doctor").out


def test_bench_loses_nothing(cli, server, posts_file, tmp_path):
    program, output_directory = write_program(tmp_path / "perf_analyzer"), tmp_path / "bench"
    output_directory.mkdir()
    source = shutil.copy(posts_file, output_directory / "concurrency-1.csv")
    arguments = ["bench", "--url", server.url, "--perf-analyzer", program, "--out", output_directory, "--concurrency=1"]
    assert "which is an input" in cli(*arguments, "--input", source, "--overwrite").err
    assert "add --overwrite" in cli(*arguments, "--input", posts_file).err
    assert read_tree(output_directory) == {source.name: posts_file.read_bytes()}
    for options in (["--overwrite"], []):
        with check_kill_states(source):
            assert cli(*arguments, "--input", posts_file, *options).status == 0
