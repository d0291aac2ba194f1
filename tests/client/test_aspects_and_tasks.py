"""A model with aspects and a head of each task, on the real Triton: the SDK, the wire, the probes and the commands."""

import asyncio
import http.client
import json
import math
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
from grpc import StatusCode
from tritonclient.grpc import InferInput
from tritonclient.utils import InferenceServerException

import sentkit
from sentkit.runtime.aspects import TextPair
from sentkit.runtime.steps.admission import CLOCK_PERIOD_US, get_time_us
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.triton.admin import connect_to_triton
from sentkit.triton.golden import ProbeClient
from sentkit_client import AsyncClient, Client, InvalidInputError

# Each text occurs with two aspects, and the lengths are unsorted.
PAIRS = [(text, aspect) for text in tiny.SAMPLE.texts[::4] for aspect in ("food", "service")]
TEXTS, ASPECTS = map(list, zip(*PAIRS, strict=True))


@pytest.fixture(scope="module")
def model(mixed_model):
    return sentkit.load_model(mixed_model.path, threads=1)


@pytest.fixture(scope="module")
def server(model):
    with model.run_server(port=0, http_port=0, cache=1000, threads=1) as triton_server:
        yield triton_server


@pytest.fixture(scope="module")
def check_results(model):
    """Asserts that results are those of PAIRS in process."""
    expected_results = [model.classify(text, aspects=aspect) for text, aspect in PAIRS]
    expected_scores = np.array([result.heads["rating"].score for result in expected_results])
    tolerance = 1e-4 * expected_scores.std()
    assert np.mean(np.abs(expected_scores[::2] - expected_scores[1::2]) > tolerance) > 0.8  # the aspect matters

    def check(results):
        assert [result.heads["rating"].score for result in results] == pytest.approx(expected_scores, abs=tolerance)
        for result, expected in zip(results, expected_results, strict=True):
            for name in ("label", "topics"):
                assert result.heads[name].labels == expected.heads[name].labels
                assert result.heads[name].probabilities == pytest.approx(expected.heads[name].probabilities, abs=1e-4)

    return check


def send_tensors(triton, model_name, **columns):
    arrays = {name: np.array(column, object).reshape(-1, 1) for name, column in columns.items()}
    inputs = [InferInput(name, array.shape, "BYTES").set_data_from_numpy(array) for name, array in arrays.items()]
    return triton.infer(model_name, inputs, client_timeout=60)


def test_info_and_results_have_each_task(client, model, mixed_model):
    info, (_, topics, _) = client.info(), mixed_model.manifest.heads
    assert info == model.info()
    assert info.tasks == {"label": "multiclass", "topics": "multilabel", "rating": "regression"}
    assert info.aspect_column == mixed_model.manifest.text.aspect.column
    for result in client.classify(PAIRS):
        thresholds = zip(topics.labels, topics.thresholds or [0.5] * len(topics.labels), strict=True)
        probabilities, rating = result.heads["topics"].probabilities, result.heads["rating"]
        assert result.heads["topics"].labels == [name for name, limit in thresholds if probabilities[name] >= limit]
        assert float(rating.label) == pytest.approx(rating.score, rel=1e-5)
        assert math.isnan(rating.confidence)


def test_each_form_of_call_keeps_the_aspect_with_its_text(client, model, check_results):
    for classifier in (client, model):
        check_results(classifier.classify(TEXTS, aspects=ASPECTS))
        check_results([result for text in TEXTS[::2] for result in classifier.classify(text, aspects=ASPECTS[:2])])
        by_aspect = [classifier.classify(TEXTS[::2], aspects=aspect) for aspect in ASPECTS[:2]]
        check_results([result for results in zip(*by_aspect, strict=True) for result in results])
    check_results(list(client.stream(TEXTS, aspects=ASPECTS)))
    check_results(list(client.stream(iter(PAIRS))))


def test_async_calls_keep_the_aspect_with_its_text_when_merged_and_retried(proxy, check_results):
    async def generate_texts():
        for text in TEXTS:
            yield text

    async def call_client():
        async with AsyncClient(proxy.url) as client:
            check_results(await asyncio.gather(*(client.classify(text, aspects=aspect) for text, aspect in PAIRS)))
            assert len(proxy.requests) < len(PAIRS)
            check_results(await client.classify(TEXTS, aspects=ASPECTS))
            check_results([result async for result in client.stream(generate_texts(), aspects=ASPECTS)])

    proxy.delay_seconds, proxy.errors = 0.05, [(StatusCode.UNAVAILABLE, "restarting")] * 2
    asyncio.run(call_client())


def test_missing_aspect_fails_only_its_call_among_merged_calls(proxy, model):
    async def call_client():
        async with AsyncClient(proxy.url) as client:
            calls = [client.classify("good", aspects=aspect) for aspect in ["food", "food", None] * 6]
            return await asyncio.gather(*calls, return_exceptions=True)

    proxy.delay_seconds = 0.02
    outcomes = asyncio.run(call_client())
    assert [isinstance(outcome, InvalidInputError) for outcome in outcomes] == [False, False, True] * 6
    assert "takes an aspect with each text, and got none. Pass aspects=" in str(outcomes[2])
    with pytest.raises(InvalidInputError, match="takes an aspect with each text"):
        model.classify(["good"])


def test_stalled_replica_is_hedged_and_readmitted_by_a_probe_with_an_aspect(start_proxy, check_results, wait_until):
    stalled, healthy = start_proxy(), start_proxy()
    stalled.blocked_methods.add("ModelInfer")
    with Client([stalled.url, healthy.url], retries=0) as client:
        check_results(client.classify(PAIRS))
        request_count = len(stalled.requests)
        assert request_count
        stalled.blocked_methods.clear()
        wait_until(lambda: client.classify(PAIRS) and len(stalled.requests) > request_count)


def test_server_takes_inputs_in_either_order_and_fails_only_an_invalid_request(server, model):
    expected_score = model.classify("good", aspects="food").heads["rating"].score
    requests = [
        ({"TEXT": ["good"], "ASPECT": ["food"]}, None),
        ({"TEXT": ["a", "b"], "ASPECT": ["food", " "]}, "The aspect of item 1 is empty"),
        ({"TEXT": ["a"], "ASPECT": ["a" * 257]}, "The aspect of item 0 has 257 bytes"),
        ({"ASPECT": ["food"], "TEXT": ["good"]}, None),
        ({"TEXT": ["a"], "ASPECT": [b"\xff"]}, "The aspect of item 0 is not UTF-8"),
        ({"TEXT": ["a", "b"], "ASPECT": ["food"]}, "batch size does not match"),
        ({"TEXT": ["a"]}, "ASPECT"),
    ] * 4
    with connect_to_triton(server.access) as triton, ThreadPoolExecutor(len(requests)) as pool:
        futures = [pool.submit(send_tensors, triton, server.name, **columns) for columns, _ in requests]
        for future, (_, message) in zip(futures, requests, strict=True):
            if message:
                assert future.exception().status() == "StatusCode.INVALID_ARGUMENT"
                assert message in future.exception().message()
            else:
                assert future.result().as_numpy("PROBS")[0, -1] == pytest.approx(expected_score, rel=1e-4)


def test_engine_step_rejects_a_text_without_a_separator(server, mixed_model):
    ids = Tokenizer.from_directory(mixed_model)([TextPair("good", "food")]).flatten_ids()
    matrix = np.array([[2, -1, get_time_us() % CLOCK_PERIOD_US, 2, *ids[:2]]], np.int32)
    with connect_to_triton(server.access) as triton, pytest.raises(InferenceServerException, match="separator"):
        triton.infer(
            f"engine-{mixed_model.manifest.engines[-1].release}",
            [InferInput("tokens", matrix.shape, "INT32").set_data_from_numpy(matrix)],
            client_timeout=60,
        )


def test_rest_takes_an_aspect(server, model):
    connection = http.client.HTTPConnection(server.http_url.removeprefix("http://"), timeout=60)
    connection.request("POST", f"/v2/models/{server.name}/generate", json.dumps({"TEXT": "good", "ASPECT": "food"}))
    response = json.load(connection.getresponse())
    connection.close()
    assert response["LABEL"][:2] == [head.label for head in model.classify("good", aspects="food").heads.values()][:2]


def test_probes_send_an_aspect_and_detect_a_changed_score(server, model, mixed_model, tmp_path):
    def run_probe(mode):
        command = [sys.executable, "-I", "-S", tmp_path / "healthcheck.py", mode, server.http_url.rpartition(":")[2]]
        return subprocess.run(command, capture_output=True, text=True).stderr

    with ProbeClient(server.access, server.name) as client:
        client.send_probe()
    model.write_package(tmp_path)
    assert [run_probe("golden"), run_probe("live")] == ["", ""]
    description = json.loads((tmp_path / "sentkit-package.json").read_bytes())
    for golden in description["golden"]:
        golden["probabilities"][-1] += mixed_model.manifest.heads[-1].score_scale / 2
    (tmp_path / "sentkit-package.json").write_text(json.dumps(description))
    assert "golden texts" in run_probe("golden")


def test_predict_on_a_server_finds_the_aspect_column(cli, server, model, mixed_posts_file):
    remote_rows, local_rows = (
        cli("predict", "--input", mixed_posts_file, "--json", *options).json()
        for options in (("--url", server.url), ("--model", model.path))
    )
    assert len({row["aspect"] for row in remote_rows}) > 1
    for remote, local in zip(remote_rows, local_rows, strict=True):
        assert (remote["aspect"], remote["label"]) == (local["aspect"], local["label"])


def test_bench_sends_real_pairs(cli, tool, server, mixed_posts_file, tmp_path):
    options = ["--out", tmp_path, "--perf-analyzer", tool("perf_analyzer"), "--concurrency", "1", "--seconds", "0.3"]
    result = cli("bench", "--url", server.url, "--input", mixed_posts_file, "--batch-size", "2", *options, "--json")
    assert result.status == 0, result.err
    assert result.json()["levels"][0]["request_count"]
    assert len({step["ASPECT"][0] for step in json.loads((tmp_path / "texts.json").read_bytes())["data"]}) > 1


def test_release_refuses_a_model_that_takes_no_aspects(cli, server, int8_model):
    result = cli("release", int8_model.path, "--url", server.url)
    assert result.status == 1
    assert "takes no aspects" in result.err
    assert "--allow-new-labels" in result.err
