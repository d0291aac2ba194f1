"""A packaged repository on the real Triton, started as the container starts it."""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import threading
import venv
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import trustme

from sentkit.io.manifest import write_manifest
from sentkit.runtime.errors import InputError
from sentkit.triton import installation
from sentkit.triton.model_set import assign_names, divide_cores
from sentkit.triton.package import write_package
from sentkit.triton.process import TritonProcess, read_flags
from sentkit.triton.server import find_free_ports
from sentkit.triton.settings import EnsembleSettings, ServerSettings
from sentkit_client import TLS, AuthenticationError, Client, UnavailableError

ROOT = Path(__file__).parents[2]
TOKEN_HEADER = "Triton-GRPC-Protocol-Token"


@pytest.fixture
def package_directory(int8_model, tmp_path):
    write_package(int8_model, tmp_path / "package")
    return tmp_path / "package"


def run_probe(package_directory, mode, port):
    """Return the probe's error message. `-S` hides all installed packages, which would slow its startup."""
    command = [sys.executable, "-I", "-S", package_directory / "healthcheck.py", mode, str(port)]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == bool(process.stderr)
    return process.stderr


@contextmanager
def serve_package(repository, *flags):
    """Yield the gRPC URL and the HTTP port of a Triton with the server image's flags."""
    workspace, ports = Path(tempfile.mkdtemp(prefix="package-")), find_free_ports(ServerSettings(port=0, http_port=0))
    addresses = [f"--{service}-address=127.0.0.1" for service in ports]
    flags = [*read_flags(ROOT / "build/container.flags"), *addresses, *flags]
    flags += [f"--{service}-port={port}" for service, port in ports.items()]
    triton = TritonProcess(installation.prepare_bundled_installation(workspace), workspace, repository, flags)
    try:
        triton.wait_until_listening()
        yield f"127.0.0.1:{ports['grpc']}", str(ports["http"])
    finally:
        triton.stop()


@pytest.mark.network
def test_package_serves_without_sentkit_and_its_probes_detect_failures(package_directory, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    venv.create(tmp_path / "bare", symlinks=True)
    python = tmp_path / "bare/bin/python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile", "--retries", "1"]
    if subprocess.run([*pip, "-c", ROOT / "constraints.txt", "-r", package_directory / "requirements.txt"]).returncode:
        (pytest.fail if os.environ.get("SENTKIT_REQUIRE_TOOLS") else pytest.skip)("the requirements did not install")
    assert subprocess.run([python, "-c", "import sentkit"], cwd=tmp_path, capture_output=True).returncode == 1
    monkeypatch.setattr(sys, "executable", str(python))

    with serve_package(package_directory) as (url, http_port), Client(url) as client:
        assert client.classify("又下雨又堵车，心情糟透了").heads["语言"].label == "中文"
        assert [run_probe(package_directory, mode, http_port) for mode in ("golden", "live")] == ["", ""]
        description = json.loads((package_directory / "sentkit-package.json").read_bytes())
        for golden in description["golden"]:
            golden["probabilities"].reverse()
        (package_directory / "sentkit-package.json").write_text(json.dumps(description))
        assert "golden texts" in run_probe(package_directory, "golden", http_port)


@pytest.mark.parametrize(
    ("error", "is_live"),
    [("Exceeds maximum queue size", True), ("Request timeout expired", True), ("Stub died", False)],
)
def test_only_the_live_probe_tolerates_overload(package_directory, error, is_live):
    request_ids = []

    class ErrorHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            request_ids.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["id"])
            self.wfile.write(f"HTTP/1.0 503 Unavailable\r\n\r\n{json.dumps({'error': error})}".encode())

    with HTTPServer(("127.0.0.1", 0), ErrorHandler) as server:
        for mode in ("live", "golden"):
            threading.Thread(target=server.handle_request, daemon=True).start()
            expected = "" if mode == "live" and is_live else f"{error}\n"
            assert run_probe(package_directory, mode, server.server_port) == expected
    assert request_ids == ["sentkit-probe"] * 2


def test_probe_fails_if_the_port_is_closed(package_directory):
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        assert "does not respond" in run_probe(package_directory, "live", bound_socket.getsockname()[1])


def test_client_and_its_pickled_copy_pass_mutual_tls_and_metadata(package_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    for name, identity in (("server", "127.0.0.1"), ("client", "client.example")):
        certificate = authority.issue_cert(identity)
        certificate.private_key_pem.write_to_path(tmp_path / f"{name}.key")
        certificate.cert_chain_pems[0].write_to_path(tmp_path / f"{name}.pem")
    flags = [
        *("--grpc-use-ssl=true", "--grpc-use-ssl-mutual=true", f"--grpc-root-cert={tmp_path}/ca.pem"),
        *(f"--grpc-server-cert={tmp_path}/server.pem", f"--grpc-server-key={tmp_path}/server.key"),
        "--grpc-restricted-protocol=inference:token=right",
    ]
    mutual_tls = TLS(tmp_path / "ca.pem", tmp_path / "client.pem", tmp_path / "client.key")

    def classify_text(tls, token):
        with Client(url, tls=tls, metadata=lambda: {TOKEN_HEADER: token}, retries=0) as client:
            return client.classify("I love this phone")

    with serve_package(package_directory, *flags) as (url, _):
        assert classify_text(mutual_tls, "right").label in ("positive", "negative")
        client = Client(url, tls=TLS("ca.pem", "client.pem", "client.key"), metadata={TOKEN_HEADER: "right"})
        monkeypatch.chdir(package_directory)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            assert pool.submit(client.classify, "I love this phone").result(120).label in ("positive", "negative")
        with pytest.raises(AuthenticationError):
            classify_text(mutual_tls, "wrong")
        for incomplete_tls in (False, True, replace(mutual_tls, cert=None, key=None)):
            with pytest.raises(UnavailableError):
                classify_text(incomplete_tls, "right")


def test_gpu_package_needs_a_plan_and_has_the_native_step(cli, model, tmp_path):
    arguments = ("package", model.path, "--out", tmp_path / "gpu", "--runtime", "tensorrt")
    assert "has no tensorrt engine" in cli(*arguments).err
    # Packaging copies the engine's file, whatever its content.
    plan = model.manifest.engines[-1].model_copy(update={"runtime": "tensorrt"})
    write_manifest(
        model.manifest.model_copy(update={"engines": (plan, *model.manifest.engines)}), model.path / "sentkit.json"
    )
    assert cli(*arguments).status == 0
    assert (tmp_path / f"gpu/plan-{plan.release}/1/model.plan").exists()
    assert "onnxruntime" not in (tmp_path / "gpu/requirements.txt").read_text()
    assert "--overwrite" in cli(*arguments).err


def test_overwrite_rejects_a_directory_that_is_not_a_package(cli, int8_model, tmp_path):
    for name in ("healthcheck.py", "package.json", "requirements.txt"):
        (tmp_path / name).write_text("user data")
    assert "is not a package" in cli("package", int8_model.path, "--out", tmp_path, "--overwrite").err
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"] * 3


def test_package_of_several_models_serves_and_probes_each(cli, int8_model, model, imported_model, tmp_path):
    output_directory = tmp_path / "package"
    assert "over HTTP" in cli("package", int8_model.path, model.path, "--out", output_directory).err
    models = (f"first={int8_model.path}", model.path, f"other={imported_model.path}")
    arguments = ("package", *models, "--out", output_directory)
    assert cli(*arguments).status == 0
    assert cli(*arguments, "--overwrite").status == 0
    releases = [directory.manifest.engines[-1].release for directory in (int8_model, model, imported_model)]
    assert len(list(output_directory.glob("engine-*"))) == 2  # the first two models share their steps
    requirements = (output_directory / "requirements.txt").read_text().split()
    assert len(requirements) == len(set(requirements))
    with serve_package(output_directory) as (url, http_port):
        for name, release in zip(("first", "model", "other"), releases, strict=True):
            with Client(url, model=name) as client:
                assert client.classify("a").release == release
        assert [run_probe(output_directory, mode, http_port) for mode in ("golden", "live")] == ["", ""]
        config_path = output_directory / "other/config.pbtxt"
        config = config_path.read_text()
        config_path.write_text(config.replace("max_batch_size: 64", "max_batch_size: 2"))
        assert run_probe(output_directory, "golden", http_port) == ""
        config_path.write_text(config.replace("max_batch_size: 64", "max_batch_size: 900"))
        assert run_probe(output_directory, "golden", http_port).startswith("other: A request of max_batch_size=900")
        assert run_probe(output_directory, "live", http_port) == ""


@pytest.mark.parametrize(
    ("models", "expected"),
    [
        (["models/one"], ["sentiment"]),
        (["mine=models/one"], ["mine"]),
        (["models/情感 v1/", "models/lr=0.1/best", "b=other/best"], ["情感 v1", "best", "b"]),
        (["a/best", "b/best"], 'Two models are named "best".*NAME=b/best'),
        (["a", "b=./a"], "is given twice"),
        (["a", "b (1)"], "cannot name a model"),
        (["a", "engine-0123456789ab"], "cannot name a model"),
        ({"../a": "a"}, "cannot name a model"),
        ([], "is empty"),
    ],
)
def test_assign_names_uses_directory_names_or_explains_why_it_cannot(models, expected):
    if isinstance(expected, list):
        assert list(assign_names(models, EnsembleSettings())) == expected
    else:
        with pytest.raises(InputError, match=expected):
            assign_names(models, EnsembleSettings())


@pytest.mark.parametrize(
    ("keywords", "model_count", "expected"),
    [
        ({"cpus": 8}, 1, (8, None)),
        ({"cpus": 8}, 2, (4, 4)),
        ({"cpus": 2}, 3, (1, 1)),
        ({"cpus": 8, "engine_instances": 2}, 2, (4, 2)),
        ({"cpus": 8, "threads": 8}, 2, (4, 8)),
    ],
)
def test_divide_cores_gives_each_model_an_equal_share(keywords, model_count, expected):
    settings = divide_cores(EnsembleSettings(**keywords), model_count)
    assert (settings.cpus, settings.threads) == expected
