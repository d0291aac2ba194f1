"""How a model is laid out for Triton, where Triton listens, and how it is benchmarked."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sentkit.evaluation.settings import declare_max_drop
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.settings import PostsSource, Settings, declare_setting

LOOPBACK = "127.0.0.1"
MAX_BATCH_SIZE = 1024
_MAX_PORT = 65535
_MAX_CONCURRENCY = 9999


@dataclass(frozen=True)
class EnsembleSettings(Settings):
    name: str = declare_setting("sentiment", "The ensemble's name on the server.", metavar="NAME")
    max_batch_size: int = declare_setting(64, "The most texts in one request.", ge=1, le=MAX_BATCH_SIZE)
    max_batch_tokens: int | None = declare_setting(
        None, "The engine merges requests up to this many tokens. By default, a quarter second of work.", ge=1
    )
    queue_delay_ms: float | None = declare_setting(
        None,
        "How long an idle engine waits for more requests to merge. By default 0.",
        option="--queue-delay",
        metavar="MS",
        ge=0,
        le=1000,
    )
    max_queue: int = declare_setting(256, "Requests that may wait. Further ones are rejected.", ge=1, le=16384)
    max_wait: float | None = declare_setting(
        None,
        "How long a request may wait for the engine. By default 3, or up to 30 for a slow engine.",
        metavar="SECONDS",
        ge=0.001,
        le=3600,
    )
    cache: int = declare_setting(0, "The number of texts whose logits each engine instance caches.", ge=0)
    cpus: int | None = declare_setting(
        None, "The cores of one replica. By default, this process's, or 4 for a package.", ge=1
    )
    front_instances: int | None = declare_setting(
        None, "Instances of the preprocess and postprocess steps. By default, chosen by the cores.", ge=1, le=64
    )
    engine_instances: int | None = declare_setting(
        None, "Instances of the engine step, on each GPU if it uses one. By default, chosen by the cores.", ge=1, le=64
    )
    threads: int | None = declare_setting(
        None, "Threads of each engine instance. By default, its share of the cores.", ge=1, le=1024
    )
    tuned: bool = declare_setting(True, "Take the settings that are not given from the result of `sentkit tune`.")
    step_metrics: bool = declare_setting(True, "Export and log the failures, and export latency and predictions.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"\w[\w.-]{0,99}", self.name, re.ASCII) or re.search(r"-[0-9a-f]{12}$", self.name):
            raise ParameterError("name", self.name, 'cannot name the ensemble. Use letters, digits, "-" and "_".')


@dataclass(frozen=True)
class ServerSettings(Settings):
    port: int = declare_setting(8001, "The gRPC port; 0 is any free one.", ge=0, le=_MAX_PORT)
    host: str = declare_setting(LOOPBACK, "The address to listen on. Another needs Triton 2.59.1.", metavar="ADDRESS")
    http_port: int | None = declare_setting(None, "Also serve HTTP/JSON on this port.", ge=0, le=_MAX_PORT)
    metrics_port: int | None = declare_setting(
        None, "The Prometheus port. By default 8002 beside 8001, and otherwise any free one.", ge=0, le=_MAX_PORT
    )
    tritonserver: Path | None = declare_setting(None, "Run this Triton, and not the bundled one.", metavar="PATH")
    triton_flags: Sequence[str] = declare_setting((), 'Further flags for Triton, like "--log-verbose=1".', option=False)
    restart: bool = declare_setting(True, "Restart Triton when it fails.")
    reset_history: bool = declare_setting(
        False, "Discard this command's release history, and serve the model directory.", option="--reset-history"
    )
    server_cert: Path | None = declare_setting(
        None, "Serve gRPC over TLS, with this PEM certificate and its intermediates.", metavar="FILE"
    )
    server_key: Path | None = declare_setting(None, "The private key of the server's certificate.", metavar="FILE")
    client_ca: Path | None = declare_setting(
        None, "Require a client certificate that this authority has signed (mTLS).", metavar="FILE"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.server_cert or self.server_key or self.client_ca) and not (self.server_cert and self.server_key):
            raise InputError(f"TLS needs both {format_parameter('server_cert')} and {format_parameter('server_key')}.")
        if self.server_cert and self.http_port is not None:
            problem = f"would bypass {format_parameter('server_cert')}, because Triton's HTTP has no TLS."
            raise ParameterError("http_port", self.http_port, f"{problem} For REST over TLS, use the container.")


def format_variable(name: str) -> str:
    """Return the environment variable of the field `name` of `AccessSettings`."""
    return f"SENTKIT_{name.upper()}"


TOKEN_VARIABLE = format_variable("token")


def _declare_access_setting(name: str, help: str, **arguments: Any) -> Any:
    return declare_setting(None, f"{help} Variable: {format_variable(name)}.", **arguments)


@dataclass(frozen=True)
class AccessSettings(Settings):
    """The credentials for a server's `url`. A field that is None is read from its environment variable."""

    tls: bool | None = _declare_access_setting("tls", "Connect with TLS. Any other TLS setting implies it.")
    tls_ca: Path | None = _declare_access_setting(
        "tls_ca", "The authority of the server's certificate. By default, the public ones.", metavar="FILE"
    )
    tls_cert: Path | None = _declare_access_setting("tls_cert", "The client certificate, for mTLS.", metavar="FILE")
    tls_key: Path | None = _declare_access_setting("tls_key", "The client certificate's private key.", metavar="FILE")
    tls_server_name: str | None = _declare_access_setting(
        "tls_server_name", "The name in the server's certificate, if it is not the address's host.", metavar="NAME"
    )
    token_header: str | None = _declare_access_setting(
        "token_header",
        f"The header for the token in {TOKEN_VARIABLE}. By default authorization, with the scheme Bearer.",
        metavar="NAME",
    )
    allow_plaintext_token: bool | None = _declare_access_setting(
        "allow_plaintext_token",
        "Send the token without TLS to an address that is not loopback.",
        option="--allow-plaintext-token",
    )


@dataclass(frozen=True)
class ReleaseSettings(Settings):
    name: str | None = declare_setting(None, "The model's name, if the server has several.", metavar="NAME")
    allow_new_labels: bool = declare_setting(
        False,
        "Accept other heads, labels or tasks than the live release's, or a change in taking aspects.",
        option="--allow-new-labels",
    )
    evaluation: PostsSource | None = declare_setting(
        None, "Labelled posts on which the model must be as good as the live release.", option="--eval", metavar="FILE"
    )
    max_drop: float = declare_max_drop()


DEFAULT_BUDGET_MS = 100.0
DEFAULT_WINDOW_SECONDS = 2.0
MAX_INSTANCES = 64
_MIN_REQUEST_RATE, _MAX_REQUEST_RATE = 1, 100_000


@dataclass(frozen=True)
class BenchSettings(Settings):
    concurrency: Sequence[int] = declare_setting(
        (1, 2, 4, 8, 16, 32, 64), "The numbers of concurrent requests to measure.", metavar="N,N,..."
    )
    request_rates: Sequence[float] = declare_setting(
        (),
        "Measure these rates of requests per second instead, with Poisson arrivals that do not wait for responses.",
        option="--request-rate",
        metavar="N,N,...",
    )
    batch_size: int = declare_setting(1, "Texts in each request.", ge=1)
    seconds: float | None = declare_setting(
        None,
        f"The length of each of a level's three windows. By default {DEFAULT_WINDOW_SECONDS:g}, or more for a p99.",
        ge=0.1,
        le=600,
    )
    budget_ms: float | None = declare_setting(
        None,
        "The highest accepted p99 latency. If no level meets it, the check fails. Without it, the best level within "
        f"{DEFAULT_BUDGET_MS:g} ms is only reported.",
        option="--budget",
        metavar="MS",
        ge=0,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 1 <= min(self.concurrency, default=0) <= max(self.concurrency) <= _MAX_CONCURRENCY:
            raise ParameterError("concurrency", self.concurrency, f"is invalid. Use 1 to {_MAX_CONCURRENCY}.")
        if not all(_MIN_REQUEST_RATE <= rate <= _MAX_REQUEST_RATE for rate in self.request_rates):
            problem = f"is invalid. Use {_MIN_REQUEST_RATE} to {_MAX_REQUEST_RATE}."
            raise ParameterError("request_rates", self.request_rates, problem)
        if self.request_rates and self.concurrency is not BenchSettings.concurrency:
            problem = "cannot be combined with request rates. Give one of the two."
            raise ParameterError("concurrency", self.concurrency, problem)


@dataclass(frozen=True)
class TuneSettings(Settings):
    budget_ms: float | None = declare_setting(
        None, "The highest accepted p99 latency. Required.", option="--budget", metavar="MS", gt=0
    )
    request_rate: float | None = declare_setting(
        None, "The peak requests per second of the deployment, for the replica count.", metavar="N", gt=0
    )
    batch_size: int = declare_setting(1, "Texts in each request.", ge=1, le=EnsembleSettings.max_batch_size)
    cpus: int | None = declare_setting(None, "The cores of one replica. By default, all of this process's.", ge=1)
    headroom: float = declare_setting(
        0.3, "The fraction of a replica's highest request rate that is left unused.", ge=0, le=0.9
    )
    time_budget: float = declare_setting(
        2.0, "No further candidate starts after this time. The final runs follow it.", metavar="MINUTES", gt=0
    )
    seconds: float = declare_setting(1.0, "The minimum length of each of a run's three windows.", ge=0.1, le=600)
    perf_analyzer: Path | None = declare_setting(None, "The executable. By default, from the PATH.", metavar="PATH")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.budget_ms is None:
            raise ParameterError("budget_ms", ..., "is required. Give the highest accepted p99 latency, such as 100.")


DEFAULT_URL = f"{ServerSettings.host}:{ServerSettings.port}"
