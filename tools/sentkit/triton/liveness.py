"""Whether a served model still classifies. Triton's health endpoints do not detect a dead or stalled Python step."""

import time
from contextlib import suppress

from sentkit.runtime.errors import ParameterError
from sentkit.triton import admin
from sentkit.triton.access import ServerAccess
from sentkit.triton.golden import ProbeClient
from sentkit_client import ClientError, ServerError

STALL_TIMEOUT_SECONDS = 60.0
_PROBE_TIMEOUT_SECONDS = 5.0
_MAX_SERVER_ERRORS = 2
_MIN_STALLED_PROBES = 3  # one probe can span the whole timeout, if this process was paused too


class LivenessProbe:
    """Probes the ensemble `name` on the server of `access`."""

    def __init__(self, access: ServerAccess, name: str) -> None:
        self._access, self._name = access, name
        self._server_error_count = self._stalled_probe_count = self._success_count = 0
        self._progress_time = time.monotonic()

    def find_failure(self) -> str | None:
        """Classify a text. Return the cause if the model needs a restart, and otherwise None."""
        try:
            with ProbeClient(self._access, self._name, retries=0, timeout=_PROBE_TIMEOUT_SECONDS) as client:
                client.send_probe()
        except ClientError as error:
            self._server_error_count = self._server_error_count + 1 if isinstance(error, ServerError) else 0
            if self._server_error_count >= _MAX_SERVER_ERRORS:
                return str(error)
            # Under overload the probe is rejected or times out, but other requests succeed.
            if not self._has_progressed():
                self._stalled_probe_count += 1
                is_overdue = time.monotonic() - self._progress_time > STALL_TIMEOUT_SECONDS
                if is_overdue and self._stalled_probe_count >= _MIN_STALLED_PROBES:
                    return f'No request to "{self._name}" has succeeded for {STALL_TIMEOUT_SECONDS:g} s.'
                return None
        else:
            self._server_error_count = 0
        self._stalled_probe_count, self._progress_time = 0, time.monotonic()
        return None

    def _has_progressed(self) -> bool:
        """Return whether the ensemble's count of successful requests has changed since the last call."""
        previous_count = self._success_count
        with suppress(ParameterError), admin.connect_to_triton(self._access) as triton:
            statistics = triton.get_inference_statistics(self._name, client_timeout=_PROBE_TIMEOUT_SECONDS)
            self._success_count = sum(model.inference_stats.success.count for model in statistics.model_stats)
        return self._success_count != previous_count
