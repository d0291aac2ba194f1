"""The real Triton, called with plain tritonclient."""

import json
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tiny
import transformers
import tritonclient.grpc as triton
from tiny import ANY_PORT

from sentkit.modeling.importer import import_checkpoint
from sentkit.serving.local import LocalModel
from sentkit.triton.server import run_server
from sentkit.triton.settings import EnsembleSettings, ServerSettings

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def send_request(url, texts):
    tensor = triton.InferInput("TEXT", [len(texts), 1], "BYTES")
    tensor.set_data_from_numpy(np.array([[text] for text in texts], object))
    with triton.InferenceServerClient(url) as client:
        return client.infer("sentiment", [tensor], client_timeout=60)


def fetch_engine_counts(server):
    with triton.InferenceServerClient(server.url) as client:
        stats = client.get_inference_statistics(f"engine-{server.engine.release}").model_stats[0]
    return np.array([stats.inference_stats.success.count, stats.execution_count])


def test_tritonclient_reads_the_heads_labels_and_probabilities(server, int8_model):
    with triton.InferenceServerClient(server.url) as client:
        heads = json.loads(client.get_model_config("sentiment").config.parameters["sentkit"].string_value)["heads"]
    assert heads == [
        {"name": "label", "labels": ["negative", "positive"]},
        {"name": "语言", "labels": ["中文", '英文 "en"']},
    ]
    texts = ["I love this phone", "又下雨又堵车，心情糟透了", ""]
    response = send_request(server.url, texts)
    expected = [
        [head.label for head in result.heads.values()] for result in LocalModel(int8_model.path).classify(texts)
    ]
    assert [[label.decode() for label in row] for row in response.as_numpy("LABEL")] == expected
    np.testing.assert_allclose(response.as_numpy("PROBS").reshape(3, 2, 2).sum(axis=2), 1, atol=1e-6)


def test_batched_requests_of_different_lengths_match_unbatched_ones(server):
    requests = [tiny.SAMPLE.texts[start % 190 :][: 1 + start % 7] for start in range(120)]
    unbatched = [send_request(server.url, texts).as_numpy("PROBS") for texts in requests]
    initial_counts = fetch_engine_counts(server)
    with ThreadPoolExecutor(24) as pool:
        batched = list(pool.map(lambda texts: send_request(server.url, texts).as_numpy("PROBS"), requests))
    request_count, execution_count = fetch_engine_counts(server) - initial_counts
    assert execution_count < request_count
    np.testing.assert_allclose(np.concatenate(batched), np.concatenate(unbatched), atol=0.01)


def test_batched_single_requests_each_get_their_own_outputs(server, int8_model):
    texts = [text if index % 3 else f"{text} " * 100 for index, text in enumerate(tiny.SAMPLE.texts[::2])]
    with ThreadPoolExecutor(24) as pool:
        responses = list(pool.map(lambda text: send_request(server.url, [text]), texts))
    for response, result in zip(responses, LocalModel(int8_model.path).classify(texts), strict=True):
        assert response.as_numpy("LABEL").tolist() == [[head.label.encode() for head in result.heads.values()]]
        assert response.as_numpy("TRUNCATED").tolist() == [[result.truncated]]
        assert json.loads(response.as_numpy("RELEASE").item())["release"] == server.engine.release


@pytest.mark.parametrize(
    ("invalid_text", "message"),
    [(b"caf\xe9", "Item 1 is not UTF-8"), (b"x" * 70_000, "Item 1 has 70000")],
    ids=["bytes", "size"],
)
def test_invalid_text_fails_only_its_request(server, invalid_text, message):
    expected = send_request(server.url, ["fine"]).as_numpy("PROBS")
    with ThreadPoolExecutor(16) as pool:
        calls = [pool.submit(send_request, server.url, ["fine", invalid_text][: 1 + index % 2]) for index in range(64)]
    for accepted, rejected in zip(calls[::2], calls[1::2], strict=True):
        np.testing.assert_allclose(accepted.result().as_numpy("PROBS"), expected, atol=1e-3)
        assert rejected.exception().status() == "StatusCode.INVALID_ARGUMENT"
        assert message in rejected.exception().message()


def test_server_with_cache_serves_http_and_metrics_and_logs_no_text(int8_model, caplog):
    caplog.set_level("DEBUG", "sentkit")
    texts = ["a private post", "讨厌", "a private post", "", "third"]
    with run_server(int8_model, ServerSettings(port=0, http_port=0), EnsembleSettings(cache=2)) as server:
        body = json.dumps({"inputs": [{"name": "TEXT", "datatype": "BYTES", "shape": [5, 1], "data": texts}]}).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        responses = [json.load(opener.open(f"{server.http_url}/v2/models/sentiment/infer", body)) for _ in range(2)]
        metrics = opener.open(server.metrics_url).read().decode()
    expected = [
        value
        for result in LocalModel(int8_model.path).classify(texts)
        for head in result.heads.values()
        for value in head.probabilities.values()
    ]
    for response in responses:
        (actual,) = (output["data"] for output in response["outputs"] if output["name"] == "PROBS")
        assert actual == pytest.approx(expected, abs=0.01)
    assert 'nv_inference_request_success{model="sentiment",version="1"} 3' in metrics
    assert f'nv_inference_queue_duration_us{{model="engine-{server.engine.release}"' in metrics
    assert "Started GRPCInferenceService" in caplog.text
    assert caplog.text.count("loading: engine") == 1
    assert "private" not in caplog.text + metrics


@pytest.mark.network
@pytest.mark.no_gpu
def test_public_model_on_triton_matches_transformers(tmp_path):
    try:
        texts = [*tiny.SAMPLE.texts[::5], "", "It’s [SEP] ＯＫ 😂", "dull, " * 400]
        # Two of the six layers have the same operators, and export in a third of the time.
        model = transformers.AutoModelForSequenceClassification.from_pretrained(SST2, n_layers=2)
        transformers.AutoTokenizer.from_pretrained(SST2).save_pretrained(name := str(tmp_path / "original"))
    except OSError:
        pytest.skip("huggingface.co cannot be reached")
    model.save_pretrained(name)
    expected = tiny.compute_stock_probabilities(name, texts, 512)
    assert expected[:, 0].std() > 0.01
    with run_server(import_checkpoint(name, tmp_path / "model"), ANY_PORT) as server:
        assert server.engine.precision == "fp32"
        np.testing.assert_allclose(send_request(server.url, texts).as_numpy("PROBS"), expected, atol=1e-3)
