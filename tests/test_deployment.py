"""The files in build/, checked with helm, docker-compose and the Kubernetes schemas. tests/images runs the images."""

import importlib.metadata
import json
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml
from images.manifests import BUILD_DIRECTORY, CHART_DIRECTORY, render_chart, render_compose_services

ALL_FEATURES = "gpu=true,gpusPerPod=4,autoscaling.enabled=true,tls.secretName=certs,tls.mutual=true"
# Kubernetes rejects an upgrade that changes a Deployment's selector.
STABLE_SELECTOR = {"app.kubernetes.io/name": "sentkit", "app.kubernetes.io/instance": "test"}
RTX_VERSION = importlib.metadata.version("tensorrt_rtx")


@pytest.mark.parametrize("values", ["gpu=false", ALL_FEATURES])
def test_chart_renders_valid_kubernetes_resources(tool, values):
    subprocess.run([tool("helm"), "lint", "--strict", CHART_DIRECTORY, "--set", values], check=True)
    resources = render_chart(tool("helm"), values)
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.34", strict=True)

    has_all_features = values == ALL_FEATURES
    optional_kinds = {"HorizontalPodAutoscaler"} if has_all_features else set()
    assert resources.keys() == {"Deployment", "Service", "PodDisruptionBudget", *optional_kinds}
    assert ("replicas" in resources["Deployment"]["spec"]) != has_all_features
    pod = resources["Deployment"]["spec"]["template"]
    (container,) = pod["spec"]["containers"]
    assert resources["Service"]["spec"]["clusterIP"] == "None"
    assert resources["Service"]["spec"]["selector"] == STABLE_SELECTOR
    assert resources["Deployment"]["spec"]["selector"]["matchLabels"] == STABLE_SELECTOR
    assert STABLE_SELECTOR.items() <= pod["metadata"]["labels"].items()
    assert [port["name"] for port in resources["Service"]["spec"]["ports"]] == ["grpc", "metrics"]
    assert not any(flag.startswith(("--rest-address", "--grpc-gateway")) for flag in container["args"])
    assert {"name": "shm", "mountPath": "/dev/shm"} in container["volumeMounts"]
    assert container["resources"]["limits"].get("nvidia.com/gpu") == (4 if has_all_features else None)
    assert ("--grpc-use-ssl-mutual=true" in container["args"]) == has_all_features
    assert {"--http-address=127.0.0.1", "--metrics-address=0.0.0.0"} <= set(container["args"])
    assert "command" not in container, "`command` would replace the entry point that sets up CUDA compatibility"
    assert container["livenessProbe"]["exec"]["command"][1:] == ["/models/healthcheck.py", "live"]


@pytest.mark.parametrize(
    ("values", "max_surge", "max_unavailable"),
    [
        ("gpu=false", 1, 0),
        ("gpu=true", 0, 1),
        ("gpu=true,rollingUpdate.maxSurge=1,rollingUpdate.maxUnavailable=0", 1, 0),
        ("gpu=true,rollingUpdate.maxUnavailable=100%", 0, "100%"),
    ],
)
def test_gpu_rollout_needs_no_free_gpu_unless_overridden(tool, values, max_surge, max_unavailable):
    strategy = render_chart(tool("helm"), values)["Deployment"]["spec"]["strategy"]
    assert strategy["rollingUpdate"] == {"maxSurge": max_surge, "maxUnavailable": max_unavailable}


def test_chart_applies_the_usual_values_to_the_stable_and_the_canary_pods(tool):
    spread_constraint = {"maxSkew": 2, "topologyKey": "zone", "whenUnsatisfiable": "DoNotSchedule"}
    node_term = {"matchExpressions": [{"key": "pool", "operator": "Exists"}]}
    pod_values = {
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "inference"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [node_term]}}
        },
        "topologySpreadConstraints": [spread_constraint],
        "priorityClassName": "high",
        "runtimeClassName": "nvidia",
    }
    container_values = {
        "imagePullPolicy": "Always",
        "env": [{"name": "NOTE", "value": 'a: "b" {{ c }}'}],
        "envFrom": [{"secretRef": {"name": "settings"}}],
    }
    monitor_values = {
        "interval": "15s",
        "scrapeTimeout": "5s",
        "relabelings": [{"targetLabel": "team", "replacement": "nlp"}],
        "metricRelabelings": [{"action": "labeldrop", "regex": "version"}],
    }
    values = {
        **pod_values,
        **container_values,
        "canary": {"image": "example.com/server:next"},
        "resources": {"requests": {"cpu": "500m"}, "limits": {"memory": "8Gi"}},
        "extraArgs": ["--log-verbose=1", "--id=a: b"],
        "extraVolumes": [{"name": "cache", "emptyDir": {}}],
        "extraVolumeMounts": [{"name": "cache", "mountPath": "/cache"}],
        "podAnnotations": {"owner": "nlp"},
        "podLabels": {"team": "nlp"},
        "podSecurityContext": {"runAsUser": 2000, "runAsGroup": None},
        "securityContext": {"readOnlyRootFilesystem": False},
        "service": {"annotations": {"dns": "public"}, "labels": {"team": "nlp"}},
        "serviceAccount": {"create": True, "annotations": {"role": "reader"}, "automount": True},
        "serviceMonitor": {"enabled": True, "labels": {"release": "prometheus"}, **monitor_values},
        "podDisruptionBudget": {"maxUnavailable": "50%"},
        "rest": {"enabled": True},
        "grpcGateway": False,
    }
    resources = render_chart(tool("helm"), values)
    monitor, service = resources.pop("ServiceMonitor"), resources["Service"]
    for resource in resources.values():
        kubernetes_validate.validate(resource, "1.34", strict=True)

    for track in ("Deployment", "Canary"):
        metadata, pod = (resources[track]["spec"]["template"][key] for key in ("metadata", "spec"))
        (container,) = pod["containers"]
        assert {key: pod[key] for key in pod_values} == pod_values
        assert {key: container[key] for key in container_values} == container_values
        assert container["resources"] == {"requests": {"cpu": "500m"}, "limits": {"cpu": "4", "memory": "8Gi"}}
        assert container["args"][-4:] == ["--rest-address=0.0.0.0", "--grpc-gateway=false", *values["extraArgs"]]
        assert {"name": "http", "containerPort": 8000} in container["ports"]
        assert pod["volumes"][2:] == values["extraVolumes"]
        assert container["volumeMounts"][2:] == values["extraVolumeMounts"]
        assert (metadata["annotations"], metadata["labels"]["team"]) == ({"owner": "nlp"}, "nlp")
        assert pod["securityContext"].keys() == {"runAsNonRoot", "runAsUser", "seccompProfile"}
        assert pod["securityContext"]["runAsUser"] == 2000
        assert container["securityContext"]["readOnlyRootFilesystem"] is False
        assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]}
        assert pod["serviceAccountName"] == resources["ServiceAccount"]["metadata"]["name"]
        assert pod["automountServiceAccountToken"] is True
    assert resources["ServiceAccount"]["metadata"]["annotations"] == {"role": "reader"}
    assert resources["PodDisruptionBudget"]["spec"]["maxUnavailable"] == "50%"
    assert (service["metadata"]["annotations"], service["metadata"]["labels"]["team"]) == ({"dns": "public"}, "nlp")
    assert {"name": "http", "port": 8000, "targetPort": "http"} in service["spec"]["ports"]
    assert monitor["metadata"]["labels"]["release"] == "prometheus"
    assert monitor["spec"]["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert monitor["spec"]["endpoints"] == [{"port": "metrics", **monitor_values}]
    assert monitor["spec"]["podTargetLabels"] == ["track"]


def test_existing_service_account_is_used_and_not_created(tool):
    resources = render_chart(tool("helm"), "serviceAccount.name=shared,podDisruptionBudget.enabled=false")
    assert resources.keys() == {"Deployment", "Service"}
    pod = resources["Deployment"]["spec"]["template"]["spec"]
    assert (pod["serviceAccountName"], pod["automountServiceAccountToken"]) == ("shared", False)


def test_canary_shares_the_service_but_not_the_selector_or_the_autoscaler(tool):
    resources = render_chart(tool("helm"), "image=old,canary.image=new,canary.replicas=3,autoscaling.enabled=true")
    stable, canary = resources["Deployment"]["spec"], resources["Canary"]["spec"]

    def list_selected_tracks(selector):
        pod_labels = [spec["template"]["metadata"]["labels"] for spec in (stable, canary)]
        return [labels["track"] for labels in pod_labels if selector.items() <= labels.items()]

    assert list_selected_tracks(resources["Service"]["spec"]["selector"]) == ["stable", "canary"]
    assert list_selected_tracks(stable["selector"]["matchLabels"]) == ["stable"]
    assert list_selected_tracks(canary["selector"]["matchLabels"]) == ["canary"]
    assert [spec["template"]["spec"]["containers"][0]["image"] for spec in (stable, canary)] == ["old", "new"]
    assert (stable.get("replicas"), canary["replicas"]) == (None, 3)
    assert resources["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == "test"
    # Adding or removing a canary must not restart the stable pods.
    assert stable == render_chart(tool("helm"), "image=old,autoscaling.enabled=true")["Deployment"]["spec"]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("replicaCount=3", "replicaCount"),
        ("tls.secretname=certs", "secretname"),
        ("resources.limit.cpu=1", "limit"),
        ("env.NAME=value", "env"),
        ("memory=4GB", "memory"),
        ("canary.replicas=-1", "replicas"),
        ("podLabels.track=blue", "podLabels has track"),
        ("tls.mutual=true", "needs tls.secretName"),
    ],
)
def test_chart_rejects_an_unknown_or_invalid_value(tool, values, expected):
    result = subprocess.run(
        [tool("helm"), "template", CHART_DIRECTORY, "--set", values], capture_output=True, text=True
    )
    assert result.returncode
    assert expected in result.stderr


def test_schema_and_values_file_have_the_same_keys():
    schema = json.loads((CHART_DIRECTORY / "values.schema.json").read_bytes())["properties"]
    defaults = yaml.safe_load((CHART_DIRECTORY / "values.yaml").read_bytes())
    assert schema.keys() - {"global"} == defaults.keys()
    for key, value in defaults.items():
        if value and "properties" in schema[key]:
            assert (schema[key]["properties"].keys(), schema[key]["additionalProperties"]) == (value.keys(), False)


def test_compose_override_adds_rest_on_loopback(tool):
    default_services = render_compose_services(tool("docker-compose"))
    services = render_compose_services(tool("docker-compose"), "compose.rest.yaml")
    for name in ("cpu", "gpu"):
        assert {port["target"] for port in default_services[name]["ports"]} == {8001, 8002}
        assert {port["target"] for port in services[name]["ports"]} == {8000, 8001, 8002}
        assert {port["host_ip"] for port in services[name]["ports"]} == {"127.0.0.1"}
        assert services[name]["command"] == ["--rest-address=0.0.0.0"]


def test_compose_file_is_valid_and_publishes_on_loopback(tool):
    services = render_compose_services(tool("docker-compose"))
    assert services.keys() == {"cpu", "gpu", "builder"}
    dockerfile = (BUILD_DIRECTORY / "Dockerfile").read_text()
    assert all(f" AS {service['build']['target']}\n" in dockerfile for service in services.values())
    for name in ("cpu", "gpu"):
        assert {port["host_ip"] for port in services[name]["ports"]} == {"127.0.0.1"}
        assert int(services[name]["shm_size"]) == 1 << 30


@pytest.mark.parametrize(("value", "expected"), [("", 1), ("2", 2), ("all", -1)])
def test_compose_file_reserves_the_gpu_count(tool, monkeypatch, value, expected):
    monkeypatch.setenv("GPU_COUNT", value)
    resources = render_compose_services(tool("docker-compose"))["gpu"]["deploy"]["resources"]
    assert resources["reservations"]["devices"][0]["count"] == expected


def test_compose_file_passes_one_base_image_to_every_service(tool, monkeypatch):
    monkeypatch.setenv("TRITON_IMAGE", "localhost/triton:custom")
    services = render_compose_services(tool("docker-compose"))
    assert {service["build"]["args"]["TRITON_IMAGE"] for service in services.values()} == {"localhost/triton:custom"}


@pytest.mark.parametrize(
    ("runtime_version", "is_accepted"),
    [
        (f"tensorrt {RTX_VERSION}", True),
        ("onnxruntime 1.32.0", True),
        ("tensorrt 11.0.0.114", False),
        (f"tensorrt {RTX_VERSION}0", False),
        (f"tensorrt_rtx {RTX_VERSION}", False),
    ],
)
@pytest.mark.parametrize("has_several_models", [False, True])
def test_tensorrt_check_compares_the_package_with_the_library(
    tmp_path, runtime_version, is_accepted, has_several_models
):
    # TensorRT-RTX exports the same version functions as TensorRT.
    library_files = importlib.metadata.files("tensorrt_rtx_cu13_libs")
    library_path = next(file.locate() for file in library_files if file.name.startswith("libtensorrt_rtx.so"))
    description_path = tmp_path / "sentkit-package.json"
    model = {"runtime_version": runtime_version}
    description = {"models": [{"runtime_version": "onnxruntime 1.32.0"}, model]} if has_several_models else model
    description_path.write_text(json.dumps(description))
    command = [sys.executable, BUILD_DIRECTORY / "tensorrt_version.py", "--check", description_path]
    result = subprocess.run([*command, "--library", library_path], capture_output=True, text=True)
    assert result.returncode == (0 if is_accepted else 1), result.stderr
    if not is_accepted:
        assert f"built with {runtime_version}, but the base image has tensorrt {RTX_VERSION}," in result.stderr
