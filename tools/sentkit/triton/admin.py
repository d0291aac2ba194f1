"""A connection to Triton's management API, and polling for its state."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tritonclient.grpc import InferenceServerClient
from tritonclient.utils import InferenceServerException

from sentkit.runtime.errors import ParameterError
from sentkit.triton.access import ServerAccess
from sentkit_client.diagnosis import describe_connection_failure, describe_rejection

TIMEOUT_SECONDS = 30


@contextmanager
def connect_to_triton(server: ServerAccess | str) -> Iterator[InferenceServerClient]:
    """Yield a Triton client for `server`, an access or a plaintext address. Its errors become a ParameterError."""
    access = ServerAccess(server) if isinstance(server, str) else server
    credentials, options = access.create_credentials(), access.list_channel_options()
    try:
        with InferenceServerClient(access.url, creds=credentials, channel_args=options) as triton:
            triton.register_plugin(lambda request: request.headers.update(access.metadata))
            yield triton
    except InferenceServerException as error:
        details, names = error.message(), access.parameter_names
        problem = (
            describe_rejection(str(error.status()).removeprefix("StatusCode."), details, names)
            or describe_connection_failure(details, bool(access.tls), names)
            or f"does not respond ({details.rpartition(': ')[2]}). Check that `sentkit serve` runs there."
        )
        raise ParameterError("url", access.url, problem) from error


def wait_until(condition: Callable[[], bool], timeout: float) -> bool:
    """Poll `condition` for up to `timeout` seconds, and return whether it became true."""
    deadline = time.monotonic() + timeout
    while not (is_met := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return is_met
