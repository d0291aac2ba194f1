"""Triton's own statistics: each step's times and batch sizes, and whether they come from one replica."""

from collections import Counter
from typing import Any

from tritonclient.grpc import InferenceServerClient

from sentkit.runtime.manifest import Record
from sentkit.triton import admin

Counters = Counter[tuple[str, str | int]]
"""By step: the request count, the nanoseconds in queue and in compute, and the batch count for each batch size."""

_ENSEMBLE = ""
_PROBE_CONNECTION_COUNT = 12


class StepTime(Record):
    """The mean for a request. Its compute time is that of the whole batch it was in."""

    queue_ms: float
    compute_ms: float


def _fetch_statistics(triton: InferenceServerClient, model_name: str) -> Any:
    return triton.get_inference_statistics(model_name, client_timeout=admin.TIMEOUT_SECONDS).model_stats[0]


def list_step_models(triton: InferenceServerClient, name: str) -> dict[str, str]:
    """Return the model name of each step of the ensemble `name`, by the step's name."""
    config = triton.get_model_config(name, client_timeout=admin.TIMEOUT_SECONDS).config
    return {step.model_name.partition("-")[0]: step.model_name for step in config.ensemble_scheduling.step}


def detect_load_balancer(url: str, name: str) -> bool:
    """Return whether several replicas serve the ensemble `name` at `url`.

    Replicas have no identifier, but one server's cumulative request time never decreases from a connection to the next.
    """
    durations = []
    for _ in range(_PROBE_CONNECTION_COUNT):
        with admin.connect_to_triton(url) as triton:
            durations.append(_fetch_statistics(triton, name).inference_stats.success.ns)
    return durations != sorted(durations)


def fetch_counters(triton: InferenceServerClient, name: str) -> Counters:
    """Return the cumulative counters of the ensemble `name` and of its steps."""
    counters: Counters = Counter()
    counters[_ENSEMBLE, "requests"] = _fetch_statistics(triton, name).inference_stats.success.count
    for step, model_name in list_step_models(triton, name).items():
        statistics = _fetch_statistics(triton, model_name)
        times = statistics.inference_stats
        counters[step, "requests"] = times.success.count
        counters[step, "queue"] = times.queue.ns
        counters[step, "compute"] = times.compute_input.ns + times.compute_infer.ns + times.compute_output.ns
        counters.update({(step, batch.batch_size): batch.compute_infer.count for batch in statistics.batch_stats})
    return counters


def summarize_counters(
    initial: Counters, final: Counters, request_count: int
) -> tuple[dict[str, StepTime], dict[int, int]]:
    """Return each step's times, and the engine's batch counts by size, between the counters `initial` and `final`.

    Both are empty unless the counters are one server's, and include all `request_count` requests of the client.
    """
    deltas = final - initial
    if initial - final or deltas[_ENSEMBLE, "requests"] < request_count:
        return {}, {}
    steps = {
        step: StepTime(queue_ms=deltas[step, "queue"] / count / 1e6, compute_ms=deltas[step, "compute"] / count / 1e6)
        for (step, counter), count in deltas.items()
        if counter == "requests" and step != _ENSEMBLE
    }
    return steps, {size: count for (step, size), count in deltas.items() if step == "engine" and isinstance(size, int)}
