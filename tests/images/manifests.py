"""The compose file and the Helm chart, as rendered by the real programs."""

import json
import subprocess
from pathlib import Path
from typing import Any

import yaml

BUILD_DIRECTORY = Path(__file__).parents[2] / "build"
CHART_DIRECTORY = BUILD_DIRECTORY / "helm/sentkit"


def render_chart(helm: str, values: str | dict[str, Any]) -> dict[str, Any]:
    """Return the chart's resources by kind, with "Canary" for the canary's Deployment.

    `values` has the syntax of `helm --set`, or the contents of a values file.
    """
    options = ["--set", values] if isinstance(values, str) else ["--values", "-"]
    command = [helm, "template", "test", CHART_DIRECTORY, *options]
    manifests = subprocess.check_output(command, input=json.dumps(values), text=True)
    return {
        "Canary" if resource["metadata"]["name"] == "test-canary" else resource["kind"]: resource
        for resource in yaml.safe_load_all(manifests)
    }


def render_compose_services(docker_compose: str, *override_files: str) -> dict[str, Any]:
    options = [*(f"--file={BUILD_DIRECTORY / name}" for name in ("compose.yaml", *override_files)), "--profile", "*"]
    return json.loads(subprocess.check_output([docker_compose, *options, "config", "--format", "json"]))["services"]
