"""Every error that the client raises, and the translation of gRPC's. Each holds only strings, so it pickles."""

import json
import re
import reprlib
from typing import TYPE_CHECKING

from grpc import RpcError, StatusCode

from sentkit_client.diagnosis import describe_connection_failure, describe_rejection

if TYPE_CHECKING:
    from sentkit_client.settings import ClientSettings

OVERLOAD_MESSAGES = ("queue size", "timeout expired")
"""Substrings of Triton's errors for a full queue, and for a queue timeout."""

# Triton's Python backend reports these for every request of a batch or of an instance.
_INSTANCE_FAILURE_MESSAGES = ("Failed to process the request", "Stub process", "health mutex", "shared memory pool")


class ClientError(Exception):
    """The base class."""

    request_id: str | None = None
    """The id of the request that failed, if there was one."""


class InvalidInputError(ClientError):
    """A text or a setting was rejected. The same call would fail again."""


class ModelNotFoundError(ClientError):
    """The server has no sentkit model of that name."""


class AuthenticationError(ClientError):
    """The server, or a proxy in front of it, rejected the call's metadata or the client certificate."""


class UnavailableError(ClientError):
    """No replica accepted the call, even after the retries. A later call may succeed."""


class OverloadedError(UnavailableError):
    """A queue is full."""


class DeadlineError(ClientError):
    """No response arrived within the timeout."""


class ServerError(ClientError):
    """The server failed."""


def make_argument_error(parameter: str, value: object, expected: str) -> InvalidInputError:
    """Return the error for an invalid `value` of `parameter`. `expected` describes the valid values."""
    text = json.dumps(value[:200], ensure_ascii=False) if isinstance(value, str) else reprlib.repr(value)
    return InvalidInputError(f"{parameter}={text} is invalid. It should be {expected}.")


def make_aspect_error(model: str, takes_aspects: bool) -> InvalidInputError:
    """Return the error for texts that lack the aspects that `model` takes, or have aspects although it takes none."""
    if takes_aspects:
        return InvalidInputError(
            f'{model} takes an aspect with each text, and got none. Pass aspects="NAME", or a list with one for each.'
        )
    return InvalidInputError(f"{model} takes no aspects. Remove them, or use a model that was trained with aspects.")


def is_overload_message(message: str) -> bool:
    """Return whether Triton's error `message` reports a full queue or a queue timeout."""
    return any(substring in message for substring in OVERLOAD_MESSAGES)


def make_deadline_error(url: str, settings: "ClientSettings") -> DeadlineError:
    """Return the error for a call to `url` that got no response within the timeout of `settings`."""
    name = settings.parameter_names.timeout
    limit, hint = (f"{name}={settings.timeout}", f", or raise {name}") if name else (f"{settings.timeout:g}", "")
    return DeadlineError(f"The server at {url} did not respond within {limit} s. Check the address and its load{hint}.")


def make_unavailable_error(url: str, reason: str) -> UnavailableError:
    """Return the error for a server at `url` that cannot be reached, for `reason`."""
    return UnavailableError(
        f"The server at {url} is unavailable ({reason}). Check the address, and that `sentkit serve` is running there."
    )


def copy_error(error: ClientError, request_id: str) -> ClientError:
    """Return a copy of `error` for one caller. It names `request_id`, unless that is empty."""
    copy = type(error)(f'{error} (request_id="{request_id}")' if request_id else str(error))
    copy.request_id, copy.__cause__ = request_id or None, error.__cause__
    return copy


def is_instance_failure(error: ClientError) -> bool:
    """Return whether `error` is the failure of a whole batch or model instance, so that a retry can succeed."""
    return isinstance(error, ServerError) and any(message in str(error) for message in _INSTANCE_FAILURE_MESSAGES)


def is_caused_by_other_request(error: ClientError) -> bool:
    """Return whether `error` is about a text without its length prefix, which this client never sends.

    Triton's Python backend finds that before any step runs, and fails every request of the batch.
    """
    return isinstance(error, InvalidInputError) and "incomplete string data" in str(error)


def is_connection_timeout(error: ClientError) -> bool:
    """Return whether `error` is the timeout of a keepalive ping or of a connection attempt."""
    cause = error.__cause__
    return isinstance(cause, RpcError) and bool(re.search("(?i)time(d )?out|deadline exceeded", cause.details() or ""))


def parse_max_batch_size(error: ClientError) -> int | None:
    """Return the server's limit if `error` rejects a request for its batch size, and otherwise None."""
    match = re.search(r"batch-size must be <= (\d+)", str(error))
    return int(match[1]) if match else None


def translate_rpc_error(error: RpcError, url: str, settings: "ClientSettings", was_loaded: bool) -> ClientError:
    """Return the client's error for a call to `url`. `was_loaded`: an earlier call found the model."""
    model, names = settings.model, settings.parameter_names
    code, details, server = error.code(), error.details() or "", f"The server at {url}"
    # Triton reports several different errors as UNAVAILABLE, so only the message distinguishes them.
    if code == StatusCode.NOT_FOUND or f"unknown model: '{model}'" in details:
        if was_loaded:
            return UnavailableError(f"{server} is shutting down. Retry after it has restarted.")
        return ModelNotFoundError(
            f"{server} has no {names.format_model(model)}. Use the name that `sentkit serve` printed."
        )
    if problem := describe_rejection(code.name, details, names):
        return AuthenticationError(f"{server} {problem}")
    if problem := describe_connection_failure(details, bool(settings.tls), names):
        return UnavailableError(f"{server} {problem}")
    if code == StatusCode.RESOURCE_EXHAUSTED or is_overload_message(details):
        return OverloadedError(f"{server} is overloaded. Retry later, send fewer texts at once, or add replicas.")
    if code in (StatusCode.UNAVAILABLE, StatusCode.UNIMPLEMENTED, StatusCode.CANCELLED):
        return make_unavailable_error(url, details.rpartition(": ")[2])
    if code == StatusCode.DEADLINE_EXCEEDED:
        return make_deadline_error(url, settings)
    if code == StatusCode.INVALID_ARGUMENT:
        # The server decides this, because a cached description may be of an earlier release.
        if match := re.search(r"expected ([12]) inputs but got [12] inputs", details):
            return make_aspect_error(f"{names.format_model(model)} at {url}", takes_aspects=match[1] == "2")
        return InvalidInputError(f"{server} rejected the request: {details}")
    return ServerError(f"{server} failed: {details}")
