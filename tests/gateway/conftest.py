"""The entry point of the server image, with the real nginx in front of the real Triton, outside a container."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil
import pytest
import trustme
from images.manifests import BUILD_DIRECTORY

from sentkit.triton.installation import prepare_bundled_installation
from sentkit.triton.package import write_package
from sentkit.triton.repository import TEMPLATES
from sentkit_client import TLS

# Stands for a pod's address. 127.0.0.1 has the probes' listener.
PUBLIC_ADDRESS = "127.0.0.2"
NJS_MODULE_PATH = Path("/usr/lib/nginx/modules/ngx_http_js_module.so")


@dataclass(frozen=True)
class Gateway:
    process: subprocess.Popen
    grpc_port: int
    http_port: int
    tls: TLS | None
    address: str = PUBLIC_ADDRESS

    @property
    def url(self):
        return f"{self.address}:{self.grpc_port}"

    def open_channel(self, *options):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *options]
        if not self.tls:
            return grpc.insecure_channel(self.url, options)
        return grpc.secure_channel(self.url, grpc.ssl_channel_credentials(*self.tls.read_files()), options)

    def is_listening(self):
        with socket.socket() as connection:
            return connection.connect_ex(("127.0.0.1", self.http_port)) == 0

    def find_child(self, name):
        children = psutil.process_iter(["ppid", "name"])
        return next((child for child in children if child.info == {"ppid": self.process.pid, "name": name}), None)

    def wait_until(self, condition):
        deadline = time.monotonic() + 120
        while not condition():
            assert self.process.poll() is None, "the entry point has exited"
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture(scope="session")
def package_directory(int8_model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("gateway") / "package"
    write_package(int8_model, directory)
    return directory


@pytest.fixture(scope="session")
def certificate_directory(tmp_path_factory):
    directory, authority = tmp_path_factory.mktemp("certificates"), trustme.CA()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    for name, issuer in (("server", authority), ("client", authority), ("untrusted", trustme.CA())):
        certificate = issuer.issue_cert(PUBLIC_ADDRESS)
        certificate.private_key_pem.write_to_path(directory / f"{name}.key")
        certificate.cert_chain_pems[0].write_to_path(directory / f"{name}.pem")
    return directory


@pytest.fixture(scope="session")
def entry_point(package_directory):
    """The command of the server image, on the package."""
    flag_files = (f"@{TEMPLATES}/triton.flags", f"@{BUILD_DIRECTORY}/container.flags")
    script_path = BUILD_DIRECTORY / "gateway/start_server.py"
    return [sys.executable, "-B", script_path, *flag_files, f"--model-repository={package_directory}"]


@pytest.fixture(scope="session")
def start_gateway(entry_point, certificate_directory, tmp_path_factory):
    if not (shutil.which("nginx") and NJS_MODULE_PATH.exists()):
        reason = "needs nginx on the PATH, with its njs module: run `.ci/install-packages gateway`"
        (pytest.fail if os.environ.get("SENTKIT_REQUIRE_TOOLS") else pytest.skip)(reason)
    triton = prepare_bundled_installation(tmp_path_factory.mktemp("triton"))
    environment = triton.build_environment()
    environment["PATH"] += f"{os.pathsep}{triton.binary.parent}"

    @contextmanager
    def run_entry_point(*flags, has_mutual_tls=False):
        with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
            grpc_port, http_port = first.getsockname()[1], second.getsockname()[1]
        command = [
            *(*entry_point, f"--backend-directory={triton.backend_directory}", "--allow-metrics=false"),
            *(f"--grpc-address={PUBLIC_ADDRESS}", f"--grpc-port={grpc_port}", f"--http-port={http_port}", *flags),
        ]
        tls = None
        if has_mutual_tls:
            tls = TLS(*(certificate_directory / name for name in ("ca.pem", "client.pem", "client.key")))
            command += ["--grpc-use-ssl=true", "--grpc-use-ssl-mutual=true", f"--grpc-root-cert={tls.ca}"]
            command += [f"--grpc-server-cert={certificate_directory}/server.pem"]
            command += [f"--grpc-server-key={certificate_directory}/server.key"]
        with subprocess.Popen(command, env=environment) as process:
            try:
                gateway = Gateway(process, grpc_port, http_port, tls)
                # The check of nginx's configuration, which precedes Triton, also opens the ports briefly.
                gateway.wait_until(lambda: gateway.find_child("tritonserver"))
                gateway.wait_until(gateway.is_listening)
                yield gateway
            finally:
                process.terminate()

    return run_entry_point


@pytest.fixture(scope="module")
def gateway(start_gateway):
    """With mutual TLS, REST and a short connection age."""
    flags = (f"--rest-address={PUBLIC_ADDRESS}", "--grpc-max-connection-age=500")
    with start_gateway(*flags, has_mutual_tls=True) as running_gateway:
        yield running_gateway
