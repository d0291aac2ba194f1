"""Short forms of benchmarks/resilience.py."""

import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import tiny
from malformed_requests import send_malformed_requests
from scenarios import (
    count_changed_results,
    find_step_process,
    generate_load,
    list_server_processes,
    measure_memory_mb,
    pause_processes,
)
from tiny import ANY_PORT

from sentkit.triton.admin import wait_until
from sentkit.triton.repository import STEPS
from sentkit.triton.server import run_server
from sentkit.triton.settings import ServerSettings
from sentkit_client import Client

TEXTS = tiny.SAMPLE.texts


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_no_call_fails_when_one_of_two_replicas_is_killed(server, imported_model):
    with (
        run_server(imported_model, ServerSettings(port=0, restart=False)) as second_server,
        Client([server.url, second_server.url]) as client,
        generate_load(client, TEXTS) as calls,
    ):
        calls.wait_for_results(500)
        list_server_processes(second_server)[0].kill()
        calls.wait_for_results(1000)
    assert calls.errors == []
    assert {result.release for _, result in calls.results[:500]} == {
        server.engine.release,
        second_server.engine.release,
    }
    assert {result.release for _, result in calls.results[-200:]} == {server.engine.release}


def test_no_call_fails_when_one_of_two_replicas_shuts_down(server, imported_model):
    with ExitStack() as stack:
        second_server = stack.enter_context(run_server(imported_model, ANY_PORT))
        with Client([server.url, second_server.url]) as client, generate_load(client, TEXTS) as calls:
            calls.wait_for_results(200)
            stack.close()
            calls.wait_for_results(200)
    assert calls.errors == []


def test_malformed_requests_fail_no_valid_call_and_change_no_prediction(server, int8_model):
    with Client(server.url, retries=0) as client:
        expected = dict(zip(TEXTS, client.classify(TEXTS), strict=True))
        with generate_load(client, TEXTS, 4) as calls:
            label_count = int8_model.manifest.label_count
            statuses = dict(send_malformed_requests(server.url, server.name, server.engine.release, label_count, 12))
    assert (calls.errors, count_changed_results(calls, expected)) == ([], 0)
    assert calls.results
    assert {kind for (_, kind), counts in statuses.items() if "OK" in counts} == {
        "unusual parameters",
        "no special tokens, and an unknown slot",
    }


def test_pause_of_each_step_fails_no_call(server):
    with Client(server.url, retries=0) as client, ThreadPoolExecutor() as pool, ExitStack() as stack:
        expected = client.classify("good")
        pauses = [stack.enter_context(ExitStack()) for _ in STEPS]
        for pause, step in zip(pauses, STEPS, strict=True):
            pause.enter_context(pause_processes(find_step_process(server, step)))
        call = pool.submit(client.classify, "good")
        for pause in pauses:
            time.sleep(1.3)  # Triton's health check allows 1 s
            assert not call.done()
            pause.close()
        assert call.result() == expected


def test_triton_dies_with_its_supervisor_and_leaves_no_files(int8_model):
    with run_server(int8_model, ANY_PORT) as server:
        processes = list_server_processes(server)
        (workspace,) = (Path(flag[5:]) for flag in processes[0].cmdline() if flag.startswith("--id="))
        psutil.Process(processes[0].ppid()).kill()
        assert wait_until(lambda: not any(map(is_alive, processes)), 30)
    assert [*Path("/dev/shm").glob(f"{workspace.name}*"), *filter(Path.exists, [workspace])] == []


def test_stream_returns_every_result_with_constant_server_memory(server):
    with Client(server.url) as client:
        assert sum(1 for _ in client.stream(TEXTS * 25)) == 5000
        resident, shared = measure_memory_mb(server)
        assert sum(1 for _ in client.stream(TEXTS * 150)) == 30_000
    assert measure_memory_mb(server)[0] < resident + 20
    assert measure_memory_mb(server)[1] <= shared
    assert len(list_server_processes(server)) == 1 + 2 * len(STEPS)


def test_serve_recovers_when_a_python_step_dies(int8_model):
    command = [sys.executable, "-m", "sentkit", "serve", int8_model.path, "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[4]
            children = psutil.Process(process.pid).children(recursive=True)
            next(step for step in children if "/engine-" in " ".join(step.cmdline())).send_signal(signal.SIGKILL)
            with Client(url, retries=1000, timeout=90) as client:
                assert client.classify("a").release == int8_model.manifest.engines[-1].release
            assert process.poll() is None
        finally:
            process.terminate()
