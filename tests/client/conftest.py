"""A proxy that delays, fails and records calls to the real Triton, and a second Triton that tests may disturb."""

import json
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import grpc
import psutil
import pytest
from tritonclient.grpc import service_pb2

from sentkit.triton import installation
from sentkit.triton.process import TritonProcess
from sentkit.triton.repository import write_repository
from sentkit.triton.server import find_free_ports
from sentkit.triton.settings import EnsembleSettings, ServerSettings
from sentkit_client import Client
from sentkit_client.health import PROBE_REQUEST_ID


class Proxy(grpc.GenericRpcHandler):
    """Holds the methods in `blocked_methods` ("*" for all), and fails inferences with `errors`, one each."""

    def __init__(self, upstream_url, address, credentials):
        self.blocked_methods, self.errors, self.delay_seconds = set(), [], 0
        self.requests, self.headers, self.methods = [], [], []
        self._channel = grpc.insecure_channel(upstream_url)
        self._server = grpc.server(ThreadPoolExecutor(64), [self])
        add_port = self._server.add_secure_port if credentials else self._server.add_insecure_port
        self.port = add_port(address, *[credentials] * bool(credentials))
        self.url = f"{address.partition(':')[0]}:{self.port}"
        self._server.start()

    def service(self, details):
        def forward_request(payload, context):
            method = details.method.rpartition("/")[2]
            self.methods.append(method)
            if method == "ModelInfer":
                request = service_pb2.ModelInferRequest.FromString(payload)
                if request.id != PROBE_REQUEST_ID:
                    self.headers.append(dict(details.invocation_metadata))
                    self.requests.append(request)
                    if self.errors:
                        context.abort(*self.errors.pop(0))
                time.sleep(self.delay_seconds)
            while self.blocked_methods & {"*", method} and context.is_active():
                time.sleep(0.01)
            try:
                return self._channel.unary_unary(details.method)(payload)
            except grpc.RpcError as error:
                context.abort(error.code(), error.details())

        return grpc.unary_unary_rpc_method_handler(forward_request)

    def stop(self):
        self._server.stop(0).wait()
        self._channel.close()


@pytest.fixture
def start_proxy(server):
    with ExitStack() as stack:

        def start(address="127.0.0.1:0", credentials=None):
            proxy = Proxy(server.url, address, credentials)
            stack.callback(proxy.stop)
            return proxy

        yield start


@pytest.fixture
def proxy(start_proxy):
    return start_proxy()


@pytest.fixture
def client(server):
    with Client(server.url) as client:
        yield client


@pytest.fixture
def wait_until():
    def wait(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.01)

    return wait


@pytest.fixture(scope="session")
def second_server(int8_model):
    """Its `url`, `process`, ensemble `config`, and the `spans` that it has exported over OTLP/HTTP, as JSON."""
    spans = []

    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            for group in json.loads(self.rfile.read(int(self.headers["Content-Length"])))["resourceSpans"]:
                spans.extend([span for scope in group["scopeSpans"] for span in scope["spans"]])
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Length: 0\r\n\r\n")

    workspace, ports = Path(tempfile.mkdtemp(prefix="replica-")), find_free_ports(ServerSettings(port=0))
    repository = workspace / "models"
    write_repository(int8_model, int8_model.manifest.engines[-1], repository, EnsembleSettings())
    for directory in {module.parent for module in repository.rglob("*.py")}:
        (directory / "__pycache__").touch()  # otherwise the bytecode makes Triton reload the steps
    with ThreadingHTTPServer(("127.0.0.1", 0), Collector) as collector:
        threading.Thread(target=collector.serve_forever, daemon=True).start()
        trace_options = [
            "mode=opentelemetry",
            "level=TIMESTAMPS",
            "rate=1000000000",
            "opentelemetry,bsp_schedule_delay=100",
        ]
        trace_options.append(f"opentelemetry,url=http://127.0.0.1:{collector.server_port}/v1/traces")
        flags = ["--model-control-mode=poll", "--repository-poll-secs=1", "--allow-http=false", "--allow-metrics=false"]
        flags += ["--grpc-address=127.0.0.1", f"--grpc-port={ports['grpc']}"]
        flags += [f"--trace-config={option}" for option in trace_options]
        triton = TritonProcess(installation.prepare_bundled_installation(workspace), workspace, repository, flags)
        try:
            triton.wait_until_listening()
            children = psutil.Process(triton.process.pid).children(recursive=True)
            process = next(child for child in children if child.name() == "tritonserver")
            config = repository / "sentiment/config.pbtxt"
            yield SimpleNamespace(url=f"127.0.0.1:{ports['grpc']}", process=process, config=config, spans=spans)
        finally:
            triton.kill()
            collector.shutdown()
