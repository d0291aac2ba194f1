"""What the steps have in common: their configuration, their responses, and the isolation of a request that fails."""

import json
import struct
import traceback
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from ..errors import SentkitError
from ..limits import PROBE_REQUEST_ID
from ..model_directory import ModelDirectory
from .admission import AdmissionTable
from .errors import LOG_PREFIX, classify_failure
from .exporter import MetricExporter
from .heartbeat import Heartbeat
from .metrics import Series
from .stub import SHARED_MEMORY_DIRECTORY, read_stub_arguments

Outcome = list[Any] | SentkitError
"""The Triton tensors of one response, or its error."""

_MAX_CACHED_TENSORS = 256


def _create_tensor(name: str, rows: Any, dtype: type) -> Any:
    return triton.Tensor(name, np.array(rows, dtype).reshape(len(rows), -1))


_create_cached_tensor = lru_cache(_MAX_CACHED_TENSORS)(_create_tensor)


def get_discrete_tensor(name: str, rows: list[Any], dtype: type) -> Any:
    """Return a tensor of `rows`, which take few values. One of a single row is shared by all responses that have it."""
    return _create_cached_tensor(name, (rows[0],), dtype) if len(rows) == 1 else _create_tensor(name, rows, dtype)


def _is_probe_request(request: Any) -> bool:
    try:
        return bool(request.request_id() == PROBE_REQUEST_ID)
    except UnicodeDecodeError:  # Triton's HTTP endpoint accepts any bytes as an id
        return False


class Step(ABC):
    """A model of the ensemble. Triton calls `initialize`, `execute` and `finalize`."""

    def initialize(self, args: dict[str, str]) -> None:
        """Load the step. A subclass extends this."""
        self._config = json.loads(args["model_config"])
        # The copy of the model directory that contains this package. It has only this step's files.
        self._model_directory = ModelDirectory(Path(__file__).parents[2])
        self._stub = read_stub_arguments()
        self._heartbeat = self._start_heartbeat()
        self._exporter = self._start_exporter() if self._get_parameter("metrics") == "True" else None
        self._is_probe = False

    def execute(self, requests: list[Any]) -> list[Any]:
        """Return a response for each of `requests`, or None for one whose response has been sent."""
        if self._heartbeat:
            self._heartbeat.set_flag()
        probe_flags = list(map(_is_probe_request, requests))
        if not any(probe_flags):
            return self._execute_group(requests, is_probe=False)
        other_requests = [request for request, is_probe in zip(requests, probe_flags, strict=True) if not is_probe]
        probe_responses = iter(self._execute_group(list(compress(requests, probe_flags)), is_probe=True))
        other_responses = iter(self._execute_group(other_requests, is_probe=False))
        return [next(probe_responses if is_probe else other_responses) for is_probe in probe_flags]

    def finalize(self) -> None:
        """Free the step's resources while its shared memory is still mapped. A subclass extends this."""
        _create_cached_tensor.cache_clear()
        if self._exporter:
            self._exporter.close()
        if self._heartbeat:
            self._heartbeat.stop()

    def _execute_group(self, requests: list[Any], is_probe: bool) -> list[Any]:
        self._is_probe = is_probe
        return self._process_requests(requests, list(map(self._read_input, requests)))

    def _read_input(self, request: Any) -> Any:
        """Return the input of `request`. A step with more than one input tensor overrides this."""
        return request.inputs()[0].as_numpy()

    def _process_requests(self, requests: list[Any], inputs: list[Any]) -> list[Any]:
        return list(map(self._create_response, self._compute_isolated(inputs)))

    @abstractmethod
    def _compute_outcomes(self, inputs: list[Any]) -> Sequence[Outcome]:
        """Return the outcome of each request, given the input of each in `inputs`. It may raise for any of them."""

    @abstractmethod
    def _summarize_observations(self, observations: Sequence[Any]) -> dict[Series, float]:
        """Return the counters' increments for the `observations` that `_record_observation` received."""

    def _get_gauges(self) -> Mapping[Series, float]:
        return {}

    def _record_observation(self, observation: Any) -> None:
        if self._exporter and not self._is_probe:
            self._exporter.observations.append(observation)

    def _compute_isolated(self, inputs: list[Any]) -> Sequence[Outcome]:
        """Return `_compute_outcomes(inputs)`, where an exception fails only the request that causes it."""
        try:
            return self._compute_outcomes(inputs) if inputs else []
        except Exception as error:
            if len(inputs) == 1:
                if isinstance(error, SentkitError):
                    return [error]
                triton.Logger.log_error(traceback.format_exc())
                return [SentkitError(f"{self._config['name']} raised {type(error).__name__}. The server's log has it.")]
        # Bisection isolates the failing requests, and keeps the others in batches.
        middle = len(inputs) // 2
        return [*self._compute_isolated(inputs[:middle]), *self._compute_isolated(inputs[middle:])]

    def _create_response(self, outcome: Outcome) -> Any:
        if isinstance(outcome, list):
            return triton.InferenceResponse(outcome)
        cause, code = classify_failure(outcome)
        if self._exporter and not self._is_probe:
            self._exporter.failures.append(cause)
        return triton.InferenceResponse(error=triton.TritonError(str(outcome), getattr(triton.TritonError, code)))

    def _get_parameter(self, name: str) -> str:
        return str(self._config["parameters"][name]["string_value"])

    def _open_admission_table(self) -> AdmissionTable:
        max_queue, max_wait = int(self._get_parameter("max_queue")), float(self._get_parameter("max_wait"))
        suffix = self._config["name"].partition("-")[2]  # the same for all the steps of an ensemble
        name = f"{self._stub.region_prefix}admission-{self._stub.triton_pid}-{suffix}-{max_queue}"
        return AdmissionTable(SHARED_MEMORY_DIRECTORY / name, max_queue, max_wait or None)

    def _start_exporter(self) -> MetricExporter | None:
        labels = {name: self._get_parameter(name) for name in ("model", "release")}
        try:
            return MetricExporter(labels, self._summarize_observations, self._get_gauges())
        except triton.TritonModelException as error:  # Triton's metrics are turned off
            triton.Logger.log_warn(f"{self._config['name']} exports no metrics: {error}")
            return None

    def _start_heartbeat(self) -> Heartbeat | None:
        try:
            return Heartbeat(str(SHARED_MEMORY_DIRECTORY / self._stub.region_name), self._stub.control_offset)
        except (OSError, ValueError, struct.error) as error:
            triton.Logger.log_warn(f"{LOG_PREFIX}A pause of {self._config['name']} can abort Triton: {error}")
            return None
