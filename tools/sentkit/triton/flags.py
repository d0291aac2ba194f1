"""The command-line flags that `serve` gives Triton, and the check of those that a user adds."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from sentkit.runtime.errors import InputError, format_parameter

_RESERVED_FLAGS = {
    "sentkit loads the models itself": (
        "id model-repository model-store model-control-mode repository-poll-secs load-model model-config-name "
        "model-namespacing strict-readiness exit-on-error backend-directory help"
    ),
    "sentkit reads Triton's log": "log-file log-info",
    "sentkit's own calls have no credentials. Use the container for that": (
        "grpc-use-ssl grpc-use-ssl-mutual grpc-restricted-protocol"
    ),
    "sentkit chooses where Triton listens. Use {listen_parameters}": (
        "allow-grpc allow-http allow-metrics allow-sagemaker allow-vertex-ai grpc-address grpc-port http-address "
        "http-port metrics-address metrics-port reuse-grpc-port reuse-http-port sagemaker-port vertex-ai-port"
    ),
}
_RESERVED_BACKEND_SETTINGS = ("shm-region-prefix-name", "backend-directory")


def check_user_flags(flags: Sequence[str]) -> None:
    """Raise InputError for an item of `flags` that is malformed, or would override what sentkit manages."""
    listen_parameters = ", ".join(map(format_parameter, ("host", "port", "http_port", "metrics_port")))
    for flag in flags:
        if not (match := re.fullmatch(r"--([a-z][a-z0-9-]*)(=[^\0]*)?", flag)):
            raise InputError(f'"{flag}" is not a flag of Triton. Write each as one argument, like --log-verbose=1.')
        for reason, names in _RESERVED_FLAGS.items():
            if any(name.startswith(match[1]) for name in names.split()):  # Triton accepts abbreviated flags
                cause = reason.format(listen_parameters=listen_parameters)
                raise InputError(f"{flag} cannot be passed to Triton, because {cause}.")
        if "backend-config".startswith(match[1]) and any(setting in flag for setting in _RESERVED_BACKEND_SETTINGS):
            raise InputError(f"{flag} cannot be passed to Triton, because sentkit sets that itself.")


def list_server_flags(workspace_path: Path, host: str, ports: Mapping[str, int]) -> list[str]:
    """Return the flags of a Triton in `workspace_path` that listens on `host`. `ports` is by Triton's service name."""
    return [
        f"--id={workspace_path}",  # how `sentkit release` finds the workspace
        # Triton polls the repository. Its API for loading models would run any caller's code, so it stays off.
        "--model-control-mode=poll",
        "--repository-poll-secs=1",
        "--strict-readiness=false",  # a release that is loading beside the live one is no reason to be unready
        # The server drains its requests first. After a text with no length prefix, Triton can never unload that step.
        "--exit-timeout-secs=5",
        f"--allow-http={'http' in ports}",
        *(f"--{service}-address={host}" for service in ports),
        *(f"--{service}-port={port}" for service, port in ports.items()),
    ]
