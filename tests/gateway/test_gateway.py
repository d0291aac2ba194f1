"""gRPC and REST through the gateway. The tests are in one file, so that they share one server."""

import http.client
import json
import queue
import ssl
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2, service_pb2_grpc

from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.triton.settings import EnsembleSettings
from sentkit_client import AuthenticationError, Client, UnavailableError

TEXTS = ["I love this phone", "又下雨又堵车，心情糟透了"]
MAX_BATCH_SIZE = EnsembleSettings().max_batch_size
GENERATE_PATH, INFER_PATH = "/v2/models/sentiment/generate", "/v2/models/sentiment/infer"
MANAGEMENT_METHODS = (
    *("RepositoryIndex", "RepositoryModelLoad", "RepositoryModelUnload", "TraceSetting", "LogSettings"),
    *(f"{kind}SharedMemory{action}" for kind in ("System", "Cuda") for action in ("Status", "Register", "Unregister")),
)


def build_request(texts):
    tensor = {"name": "TEXT", "datatype": "BYTES", "shape": [len(texts), 1], "contents": {"bytes_contents": texts}}
    return service_pb2.ModelInferRequest(model_name="sentiment", inputs=[tensor])


def start_pending_call(channel, timeout=120):
    """Open a ModelInfer call, and return its future and a function that sends its request."""
    messages = queue.SimpleQueue()
    method = channel.stream_unary("/inference.GRPCInferenceService/ModelInfer")
    future = method.future(iter(messages.get, None), timeout=timeout)
    # The calls share a connection, so the gateway has the first once it has responded to the second.
    service_pb2_grpc.GRPCInferenceServiceStub(channel).ServerLive(service_pb2.ServerLiveRequest(), timeout=120)

    def send_request():
        messages.put(build_request([b"ok"]).SerializeToString())
        messages.put(None)

    return future, send_request


def list_client_ports(server_port, processes):
    connections = [connection for process in processes for connection in process.net_connections("tcp")]
    return {item.laddr.port for item in connections if item.raddr and item.raddr.port == server_port}


def assert_management_is_closed(channel):
    for method in MANAGEMENT_METHODS:
        with pytest.raises(grpc.RpcError) as error:
            channel.unary_unary(f"/inference.GRPCInferenceService/{method}")(b"", timeout=60)
        assert "is restricted" in error.value.details(), method


def send_http_request(gateway, path, body=None, headers=None, has_certificate=True):
    """Return the status and the JSON of the response. With a `body`, the method is POST."""
    context = ssl.create_default_context(cafile=gateway.tls.ca)
    if has_certificate:
        context.load_cert_chain(gateway.tls.cert, gateway.tls.key)
    body = json.dumps(body) if isinstance(body, dict) else body
    connection = http.client.HTTPSConnection(gateway.address, gateway.http_port, timeout=120, context=context)
    with closing(connection):
        connection.request("GET" if body is None else "POST", path, body, headers or {})
        response = connection.getresponse()
        return response.status, json.loads(response.read() or "null")


@pytest.fixture
def stub(gateway):
    with gateway.open_channel() as channel:
        yield service_pb2_grpc.GRPCInferenceServiceStub(channel)


def test_largest_valid_request_passes_and_a_larger_one_is_rejected_by_the_gateway(stub):
    text = b"good".ljust(MAX_TEXT_BYTES)
    response = stub.ModelInfer(build_request([text] * MAX_BATCH_SIZE), timeout=120)
    assert response.outputs[0].shape[0] == MAX_BATCH_SIZE
    with pytest.raises(grpc.RpcError) as error:
        stub.ModelInfer(build_request([text] * (MAX_BATCH_SIZE + 2)), timeout=120)
    assert error.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert "The request exceeds the limit" in error.value.details()
    assert stub.ModelInfer(build_request([b"ok"]), timeout=120).outputs


def test_compression_and_streaming_are_rejected_because_the_limit_cannot_apply(stub):
    request = build_request([b"ok " * 1000])
    for send_request, expected in (
        (lambda: stub.ModelInfer(request, compression=grpc.Compression.Gzip, timeout=60), "compression"),
        (lambda: list(stub.ModelStreamInfer(iter([request]), timeout=60)), "Call ModelInfer"),
    ):
        with pytest.raises(grpc.RpcError, match=expected) as error:
            send_request()
        assert error.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_grpc_management_apis_are_closed(gateway):
    with gateway.open_channel() as channel:
        assert_management_is_closed(channel)


def test_triton_listens_only_on_loopback(gateway):
    connections = gateway.find_child("tritonserver").net_connections("tcp")
    addresses = {item.laddr.ip.removeprefix("::ffff:") for item in connections if item.status == psutil.CONN_LISTEN}
    assert addresses == {"127.0.0.1"}


def test_both_protocols_require_tls_and_a_trusted_certificate(gateway, certificate_directory):
    untrusted_paths = {"cert": certificate_directory / "untrusted.pem", "key": certificate_directory / "untrusted.key"}
    for tls, expected in (
        (False, UnavailableError),
        (replace(gateway.tls, cert=None, key=None), AuthenticationError),
        (replace(gateway.tls, **untrusted_paths), AuthenticationError),
    ):
        with Client(gateway.url, tls=tls, retries=0) as client, pytest.raises(expected):
            client.classify("ok")
    assert send_http_request(gateway, GENERATE_PATH, {"TEXT": "ok"}, has_certificate=False)[0] == 401
    with closing(http.client.HTTPConnection(gateway.address, gateway.http_port, timeout=60)) as connection:
        connection.request("POST", GENERATE_PATH, '{"TEXT": "ok"}')
        assert connection.getresponse().status == 400


def test_bench_measures_over_mutual_tls_although_management_is_closed(cli, tool, gateway, posts_file, tmp_path):
    tool("perf_analyzer")
    tls_options = [f"--tls-{name}={getattr(gateway.tls, name)}" for name in ("ca", "cert", "key")]
    options = ("--input", posts_file, "--out", tmp_path, "--concurrency", 2, "--seconds", 0.3, "--json")
    result = cli("bench", "--url", gateway.url, *tls_options, *options)
    assert result.status == 0, result.err
    assert (result.json()["proxied"], "engine" in result.json()["levels"][0]["steps"]) == (False, True)


def test_probe_passes_without_tls_on_loopback(gateway, package_directory):
    command = [sys.executable, "-I", "-S", package_directory / "healthcheck.py", "golden", str(gateway.http_port)]
    subprocess.run(command, check=True)


def test_pending_call_survives_pings_and_the_connection_age_while_new_calls_reconnect(gateway):
    ping_options = (("grpc.keepalive_time_ms", 100), ("grpc.http2.max_pings_without_data", 0))
    with gateway.open_channel(*ping_options) as channel:
        future, send_request = start_pending_call(channel)
        stub, client_ports = service_pb2_grpc.GRPCInferenceServiceStub(channel), set()
        initial_ports = list_client_ports(gateway.grpc_port, [psutil.Process()])

        def has_reconnected_twice():
            for call in [stub.ModelInfer.future(build_request([b"ok"]), timeout=120) for _ in range(8)]:
                call.result()
            client_ports.update(list_client_ports(gateway.grpc_port, [psutil.Process()]))
            return len(client_ports - initial_ports) >= 2

        gateway.wait_until(has_reconnected_twice)
        send_request()
        assert future.result()


def test_cancelled_call_is_closed_at_triton(gateway):
    command = gateway.find_child("tritonserver").cmdline()
    triton_port = next(int(flag.partition("=")[2]) for flag in command if flag.startswith("--grpc-port="))
    workers = gateway.find_child("nginx").children()
    with gateway.open_channel() as channel:
        future, send_request = start_pending_call(channel)
        upstream_ports = list_client_ports(triton_port, workers)
        future.cancel()
        gateway.wait_until(lambda: upstream_ports - list_client_ports(triton_port, workers))
        send_request()  # ends the thread that reads the messages


def test_rest_returns_the_predictions_of_grpc(gateway):
    with Client(gateway.url, tls=gateway.tls) as client:
        expected = [head.label for result in client.classify(TEXTS) for head in result.heads.values()]
    status, response = send_http_request(gateway, GENERATE_PATH, {"TEXT": TEXTS})
    assert (status, response["LABEL"]) == (200, expected)
    tensor = {"name": "TEXT", "datatype": "BYTES", "shape": [2, 1], "data": TEXTS}
    status, response = send_http_request(gateway, INFER_PATH, {"id": "request-1", "inputs": [tensor]})
    assert (status, response["id"]) == (200, "request-1")
    assert {output["name"]: output["data"] for output in response["outputs"]}["LABEL"] == expected
    assert send_http_request(gateway, "/v2/models/sentiment/config")[1]["max_batch_size"] == MAX_BATCH_SIZE
    assert send_http_request(gateway, "/v2/health/ready")[0] == 200


def test_rest_accepts_a_chunked_body_that_nginx_buffers_in_a_file(gateway):
    body = json.dumps({"TEXT": ["good".ljust(MAX_TEXT_BYTES)] * 20}).encode()
    status, response = send_http_request(gateway, GENERATE_PATH, iter([body]))
    assert (status, len(response["TRUNCATED"])) == (200, 20)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        *((path, body) for path in (GENERATE_PATH, INFER_PATH) for body in ("", "text", '{"TEXT": "a"', "[]", "{}")),
        *((GENERATE_PATH, f'{{"TEXT": {value}}}') for value in ("5", "null", '["a", 5]', "[]", "{}", r'"\ud83d"')),
        (GENERATE_PATH, '{"text": "a"}'),
        (GENERATE_PATH, '{"TEXT": "a", "parameters": 5}'),
        (GENERATE_PATH, b'{"TEXT": "\xba\xc3"}'),
        (INFER_PATH, '{"inputs": 5}'),
        (INFER_PATH, '{"inputs": [5]}'),
        (INFER_PATH, '{"inputs": [{"name": "TEXT"}]}'),
        (INFER_PATH, '{"id": 5, "inputs": []}'),
        *(
            (INFER_PATH, f'{{"inputs": [{{"name": "TEXT", "datatype": "BYTES", "shape": {shape}, "data": {data}}}]}}')
            for shape, data in (
                ("[1, 1]", "[5]"),
                ("[2, 1]", '["a"]'),
                ("[1, 1]", '["a", "b"]'),
                ("[1]", '["a"]'),
                ("[-1, 1]", '["a"]'),
                ('"1"', '["a"]'),
            )
        ),
    ],
)
def test_rest_responds_to_bad_json_with_status_400(gateway, path, body):
    status, response = send_http_request(gateway, path, body)
    assert (status, bool(response["error"])) == (400, True), response


def test_rest_rejects_a_large_or_compressed_body(gateway):
    assert send_http_request(gateway, GENERATE_PATH, "", {"Content-Length": str(300 << 20)})[0] == 413
    assert send_http_request(gateway, INFER_PATH, "{}", {"Content-Encoding": "gzip"})[0] == 415


def test_rest_closes_the_management_apis_and_the_inner_models(gateway, package_directory):
    inner_models = [path.parent.name for path in package_directory.glob("*-*/config.pbtxt")]
    assert len(inner_models) >= 3
    paths = [f"/v2/models/{name}{suffix}" for name in inner_models for suffix in ("", "/infer", "/generate", "/config")]
    paths += [f"/v2/repository/{suffix}" for suffix in ("index", "models/sentiment/load", "models/sentiment/unload")]
    paths += ["/v2/systemsharedmemory/status", "/v2/cudasharedmemory/status", "/v2/logging", "/v2/trace/setting"]
    paths += ["/v2/models/sentiment/trace/setting", "/v2/models/stats", f"/v2/models/sentiment/../{inner_models[0]}"]
    for path in [*paths, "/triton/v2/logging"]:
        for body in (None, "{}"):
            status, response = send_http_request(gateway, path, body)
            assert (status, "NAME is one of: sentiment." in response["error"]) == (404, True), path


def test_sigterm_closes_the_ports_and_completes_a_pending_call(start_gateway):
    with start_gateway() as gateway, gateway.open_channel() as channel:
        with pytest.raises(ConnectionRefusedError):
            http.client.HTTPConnection(gateway.address, gateway.http_port).connect()
        future, send_request = start_pending_call(channel)
        descendants = psutil.Process(gateway.process.pid).children(recursive=True)
        gateway.process.terminate()
        gateway.wait_until(lambda: not gateway.is_listening())
        send_request()
        assert future.result()
        assert gateway.process.wait(120) == 0
    assert psutil.wait_procs(descendants, 60)[1] == []


def test_direct_grpc_keeps_tls_and_closed_apis_and_exits_with_nginx(start_gateway):
    with start_gateway("--grpc-gateway=false", has_mutual_tls=True) as gateway:
        connections = gateway.find_child("tritonserver").net_connections("tcp")
        assert gateway.grpc_port in {connection.laddr.port for connection in connections}
        with gateway.open_channel() as channel:
            assert_management_is_closed(channel)
        tls = replace(gateway.tls, cert=None, key=None)
        with Client(gateway.url, tls=tls, retries=0) as client, pytest.raises(UnavailableError):
            client.classify("ok")
        gateway.find_child("nginx").terminate()
        assert gateway.process.wait(120) == 1


@pytest.mark.usefixtures("start_gateway")
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--http-address=0.0.0.0", "use --rest-address"),
        ("--grpc-use-ssl=yes", "expected true or false"),
        ("--grpc-use-ssl-mutual=true", "needs --grpc-server-cert"),
        ("--grpc-use-ssl=true --grpc-server-cert=missing.pem --grpc-server-key=missing.key", "missing.pem"),
        ("--rest-address=127.0.0.2 --grpc-restricted-protocol=health,inference:token=a", "would bypass"),
        ("--model-repository=missing", "has no sentkit ensemble"),
    ],
)
def test_invalid_flags_are_reported_before_triton_starts(entry_point, flags, expected):
    result = subprocess.run([*entry_point, *flags.split()], capture_output=True, text=True, timeout=60)
    assert result.returncode
    assert expected in result.stderr
    assert "Traceback" not in result.stderr
