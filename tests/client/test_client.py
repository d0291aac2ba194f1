import asyncio
import itertools
import json
import multiprocessing
import pickle
import socket
import subprocess
import sys
from collections import deque
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.stats
import tiny
from hypothesis import given
from hypothesis import strategies as st
from replicas import fetch_request_count
from tritonclient.grpc import service_pb2
from tritonclient.grpc.model_config_pb2 import ModelParameter

from sentkit.serving.local import LocalModel
from sentkit.triton.admin import connect_to_triton
from sentkit_client import (
    TLS,
    AsyncClient,
    Client,
    DeadlineError,
    InvalidInputError,
    ModelNotFoundError,
    UnavailableError,
    wire,
)

TEXTS = tiny.SAMPLE.texts


@pytest.fixture
def bound_socket():
    """A loopback socket that refuses connections until it listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
def bound_url(bound_socket):
    return f"127.0.0.1:{bound_socket.getsockname()[1]}"


def get_labels(results):
    return [result.label for result in results]


def test_classify_returns_one_result_with_every_head_for_a_string(client):
    result = client.classify("I love this phone")
    assert list(result.heads) == ["label", "语言"]
    assert result.confidence == result.probabilities[result.label] == max(result.probabilities.values())
    assert result.label == result.heads["label"].label
    assert client.classify([]) == []


def test_classify_returns_a_long_list_in_order_and_matches_the_local_model(client, int8_model):
    texts = [*TEXTS * 3, "好" * 20_000, "", "lone surrogate \ud83d", "nul \0 inside\0"]
    actual, expected = client.classify(iter(texts)), LocalModel(int8_model.path).classify(texts)
    assert get_labels(actual) == get_labels(expected)
    assert [result.confidence for result in actual] == pytest.approx([row.confidence for row in expected], abs=0.01)


def test_client_is_thread_safe_from_its_first_call(client):
    with ThreadPoolExecutor(16) as pool:
        assert get_labels(pool.map(client.classify, TEXTS)) == get_labels(client.classify(TEXTS))


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a", None], r"texts\[1\]=None is invalid"),
        (["a"] * 99 + ["x" * 70_000], r"texts\[99\] has 70000 bytes"),
        (b"bytes", "texts=b'bytes'.*not bytes"),
        (None, "texts=None.*not NoneType"),
    ],
)
def test_invalid_text_error_names_its_index_in_the_whole_list(client, texts, message):
    with pytest.raises(InvalidInputError, match=message):
        client.classify(texts)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame, pl.DataFrame, pl.LazyFrame, pa.table, pa.record_batch, dict, MappingProxyType, set]
)
def test_table_mapping_and_set_are_rejected(client, convert):
    texts = convert({"text": ["a", "b"]})
    for call in (lambda: client.classify(texts), lambda: list(client.stream(texts))):
        with pytest.raises(InvalidInputError, match=type(texts).__name__):
            call()


@pytest.mark.parametrize("convert", [pd.Series, pl.Series, np.array, pa.array, tuple])
def test_series_and_array_are_accepted(client, convert):
    expected = get_labels(client.classify(TEXTS[:20]))
    assert (
        get_labels(client.classify(convert(TEXTS[:20]))) == get_labels(client.stream(convert(TEXTS[:20]))) == expected
    )


@pytest.mark.parametrize("name", ["other", "postprocess-{}"])
def test_wrong_model_name_raises_model_not_found(server, name):
    name = name.format(server.engine.release)
    with Client(server.url, model=name) as client, pytest.raises(ModelNotFoundError, match=f'model="{name}"'):
        client.classify("a")


def test_closed_port_is_unavailable_and_unresponsive_port_times_out(bound_socket, bound_url):
    with Client(bound_url, retries=1) as client, pytest.raises(UnavailableError, match=bound_url) as raised:
        client.classify("a")
    copy = pickle.loads(pickle.dumps(raised.value))  # its cause, gRPC's error, cannot be pickled
    assert (type(copy), str(copy)) == (UnavailableError, str(raised.value))
    bound_socket.listen()
    with Client(bound_url, timeout=0.3) as client, pytest.raises(DeadlineError, match=r"timeout=0\.3"):
        client.classify("a")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"url": "http://name"}, 'url="http://name" is invalid.*HOST:PORT'),
        ({"url": []}, r"url=\[\] is invalid"),
        ({"url": None}, "url=None is invalid"),
        ({"timeout": 0}, "timeout=0 is invalid"),
        ({"timeout": "5"}, 'timeout="5" is invalid'),
        ({"retries": -1}, "retries=-1 is invalid"),
        ({"min_confidence": 1.5}, r"min_confidence=1\.5 is invalid.*from 0 to 1"),
        ({"in_flight": 1.5}, r"in_flight=1\.5 is invalid.*an integer"),
        ({"tls": "ca.pem"}, r'tls="ca\.pem" is invalid'),
        ({"tls": TLS(cert="client.pem")}, r"tls=.*client\.pem.*both cert and key"),
        ({"tls": TLS(ca="missing.pem")}, r"tls file .*missing\.pem"),
    ],
)
def test_constructor_error_names_the_parameter_and_its_value(bound_url, arguments, message):
    with pytest.raises(InvalidInputError, match=message):
        Client(**{"url": bound_url} | arguments)


def test_url_attribute_joins_the_addresses(bound_url):
    assert Client([bound_url] * 2).url == Client(f"{bound_url}, {bound_url}").url == f"{bound_url},{bound_url}"


def test_pickled_clients_keep_their_settings_in_a_spawned_worker(server):
    with (
        Client(server.url, min_confidence=1) as client,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        unused_state, expected = pickle.dumps(client), client.classify(TEXTS[:5])
        assert len(pickle.dumps(client)) == len(unused_state)
        actual = pool.submit(client.classify, TEXTS[:5]).result(120)
        assert get_labels(actual) == get_labels(expected)
        assert all(result.uncertain for result in actual)
        with pytest.raises(ModelNotFoundError, match='model="other"'):
            pool.submit(Client(server.url, model="other").info).result(120)
        # The worker cannot import this module, so the coroutine is created by an expression.
        variables = {"client": AsyncClient(server.url), "text": TEXTS[0]}
        future = pool.submit(eval, "__import__('asyncio').run(client.classify(text))", variables)
        assert future.result(120).label == expected[0].label


def test_forked_worker_classifies_unless_its_parent_had_a_call_in_progress(server):
    command = [sys.executable, Path(__file__).with_name("fork_workers.py"), server.url]
    outcomes = json.loads(subprocess.run(command, stdout=subprocess.PIPE, timeout=300, check=True).stdout)
    assert outcomes["before the first call"] == outcomes["while connected"] == [server.engine.release] * 3
    assert outcomes["after close"][1:] == [server.engine.release] * 2
    assert "closed" in outcomes["after close"][0]
    assert ['get_context("spawn")' in outcome for outcome in outcomes["during a call"]] == [True] * 3
    assert outcomes["during a probe"] == [server.engine.release] * 3
    for outcome in outcomes["under load"]:
        assert outcome == server.engine.release or 'get_context("spawn")' in outcome
    assert outcomes["parent"] == server.engine.release


def test_result_has_uncertainty_truncation_entropy_and_release(server, client):
    with Client(server.url, min_confidence=1) as strict_client:
        short, long = strict_client.classify(["I love this phone", "I love this phone " * 200])
    known, unknown = client.classify(["I love this phone", "ꯁꯂ"])
    assert [(result.unknown_token_fraction, result.uncertain) for result in (known, unknown)] == [(0, False), (1, True)]
    assert client.ready()
    assert client.info().release == short.release == server.engine.release
    assert (short.truncated, long.truncated, short.uncertain) == (False, True, True)
    assert short.entropy == pytest.approx(scipy.stats.entropy(list(short.probabilities.values())), abs=1e-5)


@pytest.mark.parametrize(("in_flight", "expected"), [(None, 9), (2, 2)])
def test_list_uses_the_max_in_flight_of_the_server_unless_in_flight_is_set(server, monkeypatch, in_flight, expected):
    monkeypatch.setattr("sentkit_client.window.TARGET_LATENCY_SECONDS", 1e6)
    pending, pending_counts = deque(), []
    with Client(server.url, in_flight=in_flight) as client:
        for call in client._submit_batches(TEXTS * 4, None, client.info(), client._create_context(), pending, []):
            pending_counts.append(len(pending))
            call.wait()
    assert max(pending_counts) == expected


def test_description_without_max_in_flight_gives_the_minimum():
    description = {"release": "a", "heads": [], "max_batch_size": 64, "max_text_bytes": 10}
    config = {"platform": "ensemble", "parameters": {"sentkit": ModelParameter(string_value=json.dumps(description))}}
    assert wire.parse_model_info(service_pb2.ModelConfigResponse(config=config)).max_in_flight == 3


def test_stream_reads_a_bounded_number_of_texts_ahead(client):
    counter = itertools.count()
    texts = (TEXTS[index % 200] for index in counter)
    assert get_labels(itertools.islice(client.stream(texts), 1000)) == get_labels(client.classify(TEXTS)) * 5
    assert next(counter) <= 1000 + 4 * 64


def test_stream_yields_every_result_before_an_invalid_text(client):
    results = []
    with pytest.raises(InvalidInputError, match=r"texts\[3\]=4"):
        for result in client.stream(["a", "b", "c", 4, "e"]):
            results.append(result)
    assert len(results) == 3


def test_concurrent_texts_are_batched_and_an_invalid_or_cancelled_one_affects_no_other(server, client):
    async def classify_concurrently():
        async with AsyncClient(server.url) as async_client:
            texts = ["cancelled", "x" * 70_000, *TEXTS * 5]
            tasks = [asyncio.create_task(async_client.classify(text)) for text in texts]
            await asyncio.sleep(0)
            tasks[0].cancel()
            return await asyncio.gather(*tasks, return_exceptions=True)

    initial_count = fetch_request_count(server.url)
    cancelled, rejected, *results = asyncio.run(classify_concurrently())
    assert fetch_request_count(server.url) - initial_count < 500
    assert (type(cancelled), type(rejected)) == (asyncio.CancelledError, InvalidInputError)
    assert get_labels(results) == get_labels(client.classify(TEXTS)) * 5


def test_async_client_matches_the_sync_client(server, client):
    async def generate_texts():
        for text in TEXTS:
            yield text

    async def call_every_method():
        async with AsyncClient(server.url) as async_client:
            assert await async_client.ready()
            assert await async_client.info() == client.info()
            streamed = [result async for result in async_client.stream(generate_texts())]
            classified = await async_client.classify(TEXTS)
        assert not await async_client.ready()
        return [get_labels(streamed), get_labels(classified)]

    assert asyncio.run(call_every_method()) == [get_labels(client.classify(TEXTS))] * 2


@pytest.mark.parametrize("was_connected", [True, False])
def test_closed_client_rejects_calls(client, was_connected):
    if was_connected:
        client.classify("a")
    client.close()
    with pytest.raises(InvalidInputError, match="closed"):
        client.classify("a")
    assert not client.ready()


def test_metadata_with_a_line_break_is_rejected(server):
    with Client(server.url, metadata={"token": "a\r\nb: c"}) as client, pytest.raises(InvalidInputError, match="ASCII"):
        client.classify("a")


@given(st.lists(st.integers(0, 40_000).map(bytes), max_size=30), st.integers(1, 8))
def test_batches_hold_each_text_once_within_the_count_and_byte_limits(texts, max_batch_size):
    batches = list(wire.batch_by_length(texts, max_batch_size))
    assert sorted(index for batch in batches for index in batch) == list(range(len(texts)))
    for batch in batches:
        assert 0 < len(batch) <= max_batch_size
        assert len(batch) == 1 or sum(len(texts[index]) for index in batch) <= wire.MAX_REQUEST_BYTES


def test_model_without_aspects_rejects_one(client, int8_model):
    for classifier in (client, LocalModel(int8_model.path)):
        for texts, aspects in (("good", "food"), ([("good", "food")], None)):
            with pytest.raises(InvalidInputError, match="takes no aspects"):
                classifier.classify(texts, aspects=aspects)


def test_description_of_a_multiclass_model_has_no_key_for_tasks_or_aspects(server):
    with connect_to_triton(server.access) as triton:
        description = json.loads(triton.get_model_config(server.name).config.parameters["sentkit"].string_value)
    assert list(description) == ["release", "heads", "max_batch_size", "max_text_bytes", "max_in_flight"]
    assert [list(head) for head in description["heads"]] == [["name", "labels"]] * 2
