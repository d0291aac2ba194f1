"""Queues on the real Triton. They form behind a paused engine step, so no test depends on the machine's speed."""

import queue
import threading
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pytest
from scenarios import find_step_process, measure_memory_mb, pause_processes, send_at_fixed_rate
from tiny import ANY_PORT
from tritonclient.grpc import InferenceServerClient, InferInput, InferRequestedOutput

from sentkit.triton.admin import wait_until
from sentkit.triton.server import run_server
from sentkit.triton.settings import EnsembleSettings
from sentkit_client import Client, DeadlineError, OverloadedError

LONG_TEXTS = ["good " * 90] * 64
MAX_QUEUE = 6


class RequestSender:
    """Sends requests that reach the engine step's queue in order."""

    def __init__(self, server):
        self._server, self._triton, self._responses = server, InferenceServerClient(server.url), queue.SimpleQueue()
        self._request_count = 0

    def send_request(self, texts, timeout=None):
        tensor = InferInput("TEXT", [len(texts), 1], "BYTES").set_data_from_numpy(np.array([texts], object).T)
        expected_count = self._fetch_preprocessed_count() + len(texts)
        callback = partial(self._record_response, self._request_count)
        self._triton.async_infer(self._server.name, [tensor], callback, timeout=timeout)
        self._request_count += 1
        assert wait_until(lambda: self._fetch_preprocessed_count() >= expected_count, 60)

    def collect_errors(self):
        """Return each request's error message or None, by its index, in the order of the responses."""
        with self._triton:
            return dict(self._responses.get(timeout=60) for _ in range(self._request_count))

    def _record_response(self, index, result, error):
        self._responses.put((index, error and error.message()))

    def _fetch_preprocessed_count(self):
        statistics = self._triton.get_inference_statistics(f"preprocess-{self._server.engine.release}")
        return statistics.model_stats[0].inference_count


@pytest.fixture(scope="module")
def server(int8_model):
    settings = EnsembleSettings(max_queue=MAX_QUEUE, max_batch_tokens=1000, max_wait=60)
    with run_server(int8_model, ANY_PORT, settings) as triton_server:
        yield triton_server


def test_full_queue_rejects_requests_before_the_engine_reaches_them_and_the_server_recovers(server):
    sender, initial_memory = RequestSender(server), measure_memory_mb(server)
    with pause_processes(find_step_process(server, "engine")):
        for _ in range(MAX_QUEUE):
            sender.send_request(LONG_TEXTS)
        outcomes = send_at_fixed_rate(server.url, LONG_TEXTS, request_rate=400, seconds=0.5)
        assert {error_type for error_type, _ in outcomes} == {OverloadedError}
    assert set(sender.collect_errors().values()) == {None}
    with Client(server.url, retries=0) as client:
        assert len(client.classify(LONG_TEXTS)) == len(LONG_TEXTS)
    assert measure_memory_mb(server)[0] < initial_memory[0] + 200


def test_expired_request_is_dropped_and_a_short_one_overtakes_long_ones(server):
    sender = RequestSender(server)
    with pause_processes(find_step_process(server, "engine")):
        sender.send_request(["the paused step has taken this one"])
        for texts, timeout in ((LONG_TEXTS, None), (LONG_TEXTS, 10_000), (LONG_TEXTS, 60_000_000), (["short"], None)):
            sender.send_request(texts, timeout)
        time.sleep(0.1)
    errors = sender.collect_errors()
    assert list(errors)[:2] == [0, 4]
    assert {index for index, error in errors.items() if error} == {2}
    assert "request's timeout expired" in errors[2]


def test_calls_that_have_timed_out_hold_no_slot(server):
    sender = RequestSender(server)
    with Client(server.url, timeout=0.5, retries=0) as client:
        assert wait_until(client.ready, 60)
        with pause_processes(find_step_process(server, "engine")):
            for _ in range(MAX_QUEUE):
                sender.send_request(["expires"], timeout=1000)
            with pytest.raises(DeadlineError):  # and not OverloadedError
                client.classify("good")
    assert all("request's timeout expired" in error for error in sender.collect_errors().values())


def test_requests_that_never_reach_the_engine_do_not_keep_their_slots(server):
    tensor = InferInput("TEXT", [1, 1], "BYTES").set_data_from_numpy(np.array([["good"]], object))
    with InferenceServerClient(server.url) as triton, Client(server.url, retries=0) as client:

        def can_classify():
            with suppress(OverloadedError):
                return bool(client.classify("good"))

        with pause_processes(find_step_process(server, "engine")):
            for _ in range(MAX_QUEUE):
                triton.infer(server.name, [tensor], outputs=[InferRequestedOutput("TRUNCATED")], client_timeout=60)
            assert not can_classify()
        assert wait_until(can_classify, 30)  # half of the queue timeout


def test_queue_timeout_rejects_a_request(int8_model):
    with run_server(int8_model, ANY_PORT, EnsembleSettings(max_wait=1)) as server:
        sender = RequestSender(server)
        with pause_processes(find_step_process(server, "engine")):
            sender.send_request(["good"])
            time.sleep(1.1)
        assert "queue timeout expired" in sender.collect_errors()[0]


def test_shutdown_completes_pending_requests(int8_model):
    with run_server(int8_model, ANY_PORT, EnsembleSettings(max_wait=60)) as server:
        sender, engine_step = RequestSender(server), find_step_process(server, "engine")
        engine_step.suspend()
        for _ in range(12):
            sender.send_request(LONG_TEXTS)
        threading.Timer(2, engine_step.resume).start()
    assert list(sender.collect_errors().values()) == [None] * 12
