"""`sentkit serve` as a process: how it starts, fails and exits."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest
import scenarios
from serve_process import list_running, list_server_files
from tiny import ANY_PORT

from sentkit.io.manifest import write_manifest
from sentkit.runtime.errors import CheckError, ParameterError
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.triton import installation
from sentkit.triton.admin import wait_until
from sentkit.triton.process import TritonProcess
from sentkit.triton.server import run_server
from sentkit.triton.server_directory import create_server_directory
from sentkit.triton.settings import ServerSettings
from sentkit_client import Client


@pytest.mark.parametrize(
    ("target", "signal_number", "status"),
    [
        ("sentkit", signal.SIGINT, 0),
        ("sentkit", signal.SIGTERM, 0),
        ("sentkit", signal.SIGKILL, -signal.SIGKILL),
        ("tritonserver", signal.SIGKILL, 1),  # without restarts
    ],
)
def test_serve_prints_its_release_listens_on_loopback_and_cleans_up(
    int8_model, tmp_path, target, signal_number, status
):
    with subprocess.Popen(
        [sys.executable, "-m", "sentkit", "serve", int8_model.path, "--port", "0", "--no-restart"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "LC_ALL": "C", "PATH": "/usr/bin:/bin", "TMPDIR": str(tmp_path)},
    ) as process:
        try:
            url = re.search(r"ready at (\S+)", process.stdout.readline())[1]
            release = int8_model.manifest.engines[-1].release
            assert process.stdout.readline().startswith(f'"sentiment" is release {release}. It is from ')
            with Client(url) as client:
                assert client.classify("这家店的牛肉面太好吃了").heads["语言"].label == "中文"
            children = psutil.Process(process.pid).children(recursive=True)
            connections = [connection for child in children for connection in child.net_connections()]
            addresses = [connection.laddr.ip for connection in connections if connection.status == "LISTEN"]
            assert [address.removeprefix("::ffff:") for address in addresses] == ["127.0.0.1"] * 2
            directory = min(tmp_path.glob("sentkit-*"))
            assert len(list_server_files(directory)) > 2
            next((child for child in children if child.name() == target), process).send_signal(signal_number)
            stdout, stderr = process.communicate(timeout=120)
        finally:
            process.kill()
    assert (process.returncode, stdout) == (status, "")
    assert re.fullmatch("Error: Triton stopped: .*\n" if status == 1 else "", stderr)
    wait_until(lambda: not (list_running(children) or list_server_files(directory)), 60)
    assert (list_running(children), list_server_files(directory)) == ([], [])


def test_check_host_allows_a_public_address_only_from_triton_2_59_1(tmp_path):
    with pytest.raises(ParameterError, match=r'host="0\.0\.0\.0".*vulnerabilities.*container'):
        installation.prepare_bundled_installation(tmp_path).check_host("0.0.0.0")
    triton = installation.Installation(tmp_path / "bin/tritonserver", tmp_path)
    (tmp_path / "TRITON_VERSION").write_text("2.59.0\n")
    with pytest.raises(ParameterError):
        triton.check_host("0.0.0.0")
    (tmp_path / "TRITON_VERSION").write_text("2.59.1\n")
    triton.check_host("0.0.0.0")


def test_run_server_uses_the_named_binary_and_tolerates_a_temporary_path_with_spaces(int8_model, tmp_path, monkeypatch):
    bundled = installation.prepare_bundled_installation(tmp_path)
    for name in ("bin", "临时 files"):
        (tmp_path / name).mkdir()
    binary = shutil.copy(bundled.binary, tmp_path / "bin")
    monkeypatch.setenv("LD_LIBRARY_PATH", bundled.build_environment()["LD_LIBRARY_PATH"])
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "临时 files"))
    with run_server(int8_model, ServerSettings(port=0, tritonserver=Path(binary))) as server:
        triton = scenarios.list_server_processes(server)[0]
        assert triton.exe() == binary
        assert "--grpc-http2-min-recv-ping-interval-without-data=10000" in triton.cmdline()


def test_serve_reports_a_port_in_use_in_one_line(cli, int8_model):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
        result = cli("serve", int8_model.path, "--port", port)
    assert result.status == 2
    assert result.err == f"Error: --port {port} cannot be bound on 127.0.0.1: it is in use.\n"


def test_run_server_fails_and_cleans_up_if_the_golden_outputs_differ(model, monkeypatch):
    engine = model.manifest.engines[-1]
    golden = tuple(sample.model_copy(update={"probabilities": (0.5,) * 4}) for sample in engine.golden)
    engines = (engine.model_copy(update={"golden": golden}),)
    write_manifest(model.manifest.model_copy(update={"engines": engines}), model.path / MANIFEST)
    monkeypatch.setattr("sentkit.triton.server.TritonProcess", spy := Mock(wraps=TritonProcess))
    message = f"Triton did not start: .*golden texts.*build-engine {model.path} --runtime"
    with pytest.raises(CheckError, match=message), run_server(ModelDirectory(model.path), ANY_PORT):
        pass
    assert list_server_files(Path(str(spy.call_args.args[1]).rpartition("-")[0])) == []


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("--grpc-address=127.0.0.2", "where Triton listens. Use --host, --port"),
        ("--metrics-addr=127.0.0.2", "where Triton listens"),
        ("--model-control-mode=explicit", "loads the models itself"),
        ("--log-file=triton.log", "reads Triton's log"),
        ("--grpc-use-ssl=true", "no credentials"),
        ("--backend-config=python,shm-region-prefix-name=other", "sets that itself"),
        ("-v", "is not a flag of Triton"),
    ],
)
def test_serve_rejects_a_triton_flag_that_sentkit_manages(cli, tmp_path, flag, cause):
    result = cli("serve", tmp_path / "absent", "--port", "0", "--", "--log-verbose=1", flag)
    assert (result.status, flag in result.err, cause in result.err) == (2, True, True)


def test_server_restarts_a_stalled_triton_and_raises_when_restarts_keep_failing(model, monkeypatch, caplog):
    monkeypatch.setattr("sentkit.triton.liveness.STALL_TIMEOUT_SECONDS", 0)
    monkeypatch.setattr("sentkit.triton.liveness._PROBE_TIMEOUT_SECONDS", 0.2)
    monkeypatch.setattr("sentkit.triton.server._CHECK_INTERVAL_SECONDS", 0.05)
    monkeypatch.setattr("sentkit.triton.server.RESTART_DELAYS_SECONDS", (0, 0))
    with run_server(model, ANY_PORT) as server:
        processes = scenarios.list_server_processes(server)
        next(step for step in processes if "/engine-" in " ".join(step.cmdline())).suspend()
        monkeypatch.setattr("sentkit.triton.server.TritonProcess", Mock(side_effect=OSError("no memory")))
        with pytest.raises(CheckError, match=r"2 restarts in a row have failed\. no memory"):
            server.wait()
    assert 'no longer classifies, and was stopped. No request to "sentiment" has succeeded' in caplog.text
    assert wait_until(lambda: not list_running(processes), 60)


def test_new_server_leaves_the_directory_of_a_running_one(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (tmp_path / "sentkit-checkout-1").mkdir()
    with create_server_directory() as running_directory, create_server_directory():
        assert running_directory.is_dir()
    assert [path.name for path in tmp_path.iterdir()] == ["sentkit-checkout-1"]
