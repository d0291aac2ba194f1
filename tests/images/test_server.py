"""The server image, with the restrictions of the compose file and with the arguments of the Helm chart."""

import http.client
import json
import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any

import numpy as np
import pytest
import tiny
from images.base_image import TENSORRT_VERSION
from images.manifests import BUILD_DIRECTORY, render_chart, render_compose_services
from images.podman import Container, run_podman, start_container

from sentkit.triton.process import read_flags
from sentkit.triton.repository import TEMPLATES
from sentkit_client import Client

HTTP_PORT, GRPC_PORT, METRICS_PORT = 8000, 8001, 8002
STARTUP_TIMEOUT_SECONDS = 300
# Published ports are forwarded to the container's own address, so a server bound to its loopback is unreachable.
NETWORK_OPTION = "--network=slirp4netns:port_handler=slirp4netns"


def get_compose_options(*override_files: str) -> list[str]:
    """Translate the compose file's `cpu` service to `podman run` options."""
    service = render_compose_services("docker-compose", *override_files)["cpu"]
    return [
        f"--read-only={service['read_only']}",
        "--read-only-tmpfs=false",  # Unlike Docker, Podman would add writable mounts.
        f"--init={service['init']}",
        f"--shm-size={service['shm_size']}",
        f"--stop-timeout={service['stop_grace_period'].removesuffix('s')}",
        *(f"--tmpfs={path}" for path in service["tmpfs"]),
        *(f"--cap-drop={capability}" for capability in service["cap_drop"]),
        *(f"--security-opt={option}" for option in service["security_opt"]),
        *(f"--publish=127.0.0.1::{port['target']}" for port in service["ports"]),
    ]


def wait_until_healthy(container: Container) -> None:
    """Run the image's HEALTHCHECK until it passes."""
    deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
    while run_podman("healthcheck", "run", container.name, check=False).returncode:
        state = container.get_state()
        if not state["Running"] or time.monotonic() > deadline:
            pytest.fail(f"The container did not become healthy: {state}\n{container.get_logs()[-6000:]}")
        time.sleep(0.5)


@contextmanager
def start_server(image: str, options: Sequence[str], arguments: Sequence[str] = ()) -> Iterator[Container]:
    with start_container(image, [NETWORK_OPTION, *options], arguments) as container:
        wait_until_healthy(container)
        yield container


def fetch_text(address: str, path: str, body: str | None = None) -> str:
    with closing(http.client.HTTPConnection(address, timeout=10)) as connection:
        connection.request("GET" if body is None else "POST", path, body)
        return connection.getresponse().read().decode()


def find_process(container: Container, name: str) -> str:
    """Return the pid of one process named `name`."""
    paths = container.run_command("sh", "-c", f"grep -lsx {name} /proc/[0-9]*/comm", check=False).stdout.split()
    return paths[0].split("/")[2]


def fetch_engine_metric(container: Container, name: str) -> float:
    metrics = fetch_text(container.get_address(METRICS_PORT), "/metrics")
    (value,) = re.findall(rf'^{name}{{.*model="engine-.*}} (\S+)$', metrics, re.MULTILINE)
    return float(value)


@pytest.fixture(scope="module")
def description(package_directory) -> dict[str, Any]:
    return json.loads((package_directory / "sentkit-package.json").read_bytes())


@pytest.fixture(scope="module")
def compose_container(server_image) -> Iterator[Container]:
    with start_server(server_image, get_compose_options()) as container:
        yield container


@pytest.fixture
def client(compose_container, description) -> Iterator[Client]:
    with Client(compose_container.get_address(GRPC_PORT), model=description["name"]) as client:
        yield client


def test_sdk_returns_the_golden_probabilities_of_the_package(client, description):
    results = client.classify([sample["text"] for sample in description["golden"]])
    actual = [[value for head in result.heads.values() for value in head.probabilities.values()] for result in results]
    expected = [sample["probabilities"] for sample in description["golden"]]
    assert np.abs(np.subtract(actual, expected)).max(axis=1).mean() <= description["tolerance"]
    assert {result.release for result in results} == {description["release"]}


def test_metrics_count_the_classified_texts(compose_container, client):
    initial_count = fetch_engine_metric(compose_container, "nv_inference_request_success")
    assert len(client.classify(tiny.SAMPLE.texts)) == len(tiny.SAMPLE.texts)
    assert fetch_engine_metric(compose_container, "nv_inference_request_success") > initial_count


@pytest.mark.parametrize("name", ["tritonserver", "nginx"])
def test_process_runs_unprivileged(compose_container, name):
    status = compose_container.run_command("cat", f"/proc/{find_process(compose_container, name)}/status").stdout
    assert re.search(r"^Uid:\t1000\t", status, re.MULTILINE)


def test_triton_has_the_nvidia_environment(compose_container):
    pid = find_process(compose_container, "tritonserver")
    environment = compose_container.run_command("cat", f"/proc/{pid}/environ").stdout.split("\0")
    assert "LD_LIBRARY_PATH=/usr/local/cuda/compat/lib.real" in environment


def test_triton_and_the_gateway_get_the_shared_and_the_container_flags(compose_container):
    pid = find_process(compose_container, "tritonserver")
    arguments = compose_container.run_command("cat", f"/proc/{pid}/cmdline").stdout.split("\0")
    flags = read_flags(TEMPLATES / "triton.flags") + read_flags(BUILD_DIRECTORY / "container.flags")
    assert set(flags) - set(arguments) == {"--grpc-max-connection-age=60000"}
    nginx_config = compose_container.run_command("sh", "-c", "cat /tmp/gateway-*/nginx.conf").stdout
    assert "keepalive_time 60000ms;" in nginx_config


def test_rest_override_serves_inference_only(server_image, description):
    arguments = render_compose_services("docker-compose", "compose.rest.yaml")["cpu"]["command"]
    with start_server(server_image, get_compose_options("compose.rest.yaml"), arguments) as container:
        address, path = container.get_address(HTTP_PORT), f"/v2/models/{description['name']}/generate"
        assert "LABEL" in json.loads(fetch_text(address, path, '{"TEXT": "The battery lasts all day"}'))
        assert "Not found" in fetch_text(address, "/v2/repository/index", "{}")


def test_healthcheck_fails_when_the_probabilities_differ_from_the_golden_ones(server_image, description, tmp_path):
    samples = [sample | {"probabilities": [2.0] * len(sample["probabilities"])} for sample in description["golden"]]
    (tmp_path / "description.json").write_text(json.dumps(description))
    (tmp_path / "description.json").chmod(0o644)
    mount_option = f"--volume={tmp_path}/description.json:/models/sentkit-package.json:ro"
    with start_server(server_image, [*get_compose_options(), mount_option]) as container:
        (tmp_path / "description.json").write_text(json.dumps(description | {"golden": samples}))
        assert run_podman("healthcheck", "run", container.name, check=False).returncode == 1
        assert "golden texts" in container.get_state()["Health"]["Log"][-1]["Output"]


def test_server_exits_with_status_0_on_sigterm_while_a_client_is_connected(server_image, description):
    with (
        start_server(server_image, get_compose_options()) as container,
        Client(container.get_address(GRPC_PORT), model=description["name"]) as client,
    ):
        client.classify("The battery lasts all day")
        run_podman("stop", container.name)
        assert container.get_state()["ExitCode"] == 0
        assert "successfully unloaded" in container.get_logs()


def test_chart_arguments_expose_grpc_and_metrics_but_not_http(server_image, description):
    pod = render_chart("helm", "autoscaling.enabled=true")["Deployment"]["spec"]["template"]["spec"]
    (spec,) = pod["containers"]
    options = [
        *("--read-only", "--read-only-tmpfs=false", "--cap-drop=ALL", "--security-opt=no-new-privileges"),
        *(f"--tmpfs={mount['mountPath']}" for mount in spec["volumeMounts"]),
        *(f"--publish=127.0.0.1::{port}" for port in (HTTP_PORT, GRPC_PORT, METRICS_PORT)),
        "--user={runAsUser}:{runAsGroup}".format(**pod["securityContext"]),
    ]
    with start_server(server_image, options, spec["args"]) as container:
        for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
            container.run_command(*spec[probe]["exec"]["command"])
        with Client(container.get_address(GRPC_PORT), model=description["name"]) as client:
            assert client.classify("The battery lasts all day").release == description["release"]
        # The autoscaling rule in docs/deployment.md divides the first metric by the second.
        assert fetch_engine_metric(container, "nv_inference_queue_duration_us") > 0
        assert fetch_engine_metric(container, "nv_inference_request_success") > 0
        with pytest.raises(ConnectionError):
            fetch_text(container.get_address(HTTP_PORT), "/v2/health/live")
        # A pod has no init process, so the entry point receives SIGTERM as PID 1.
        run_podman("stop", "--time=45", container.name)
        assert container.get_state()["ExitCode"] == 0


def test_server_build_requires_the_tensorrt_version_of_the_base_image(
    build_target, package_directory, description, tmp_path
):
    package_copy = shutil.copytree(package_directory, tmp_path / "package")

    def build_with_version(runtime_version: str) -> str:
        (package_copy / "sentkit-package.json").write_text(
            json.dumps(description | {"runtime_version": runtime_version})
        )
        return build_target("server", package_copy, tag="tensorrt")

    run_podman("rmi", build_with_version(f"tensorrt {TENSORRT_VERSION}"))
    with pytest.raises(RuntimeError, match=rf"tensorrt 11\.0\.0\.114.*tensorrt {TENSORRT_VERSION}.*builder image"):
        build_with_version("tensorrt 11.0.0.114")
