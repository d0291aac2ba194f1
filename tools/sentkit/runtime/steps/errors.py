"""Why a step fails a request. Clients recognize overload by "queue size" or "timeout expired" in a message."""

from ..errors import InputError, SentkitError

LOG_PREFIX = "sentkit: "
"""Marks the lines of Triton's log that `sentkit serve` shows by default."""


class OverloadError(SentkitError):
    """The queue is full, or the request exceeded the queue timeout."""


class DeadlineError(SentkitError):
    """The caller's timeout expired before the engine reached the request."""


class UnloadedError(SentkitError):
    """The native model of a release was unloaded while the request was pending."""


FAILURE_CAUSES = {
    "overload": (OverloadError, "UNAVAILABLE"),
    "deadline": (DeadlineError, "UNAVAILABLE"),
    "unloaded": (UnloadedError, "UNAVAILABLE"),
    "invalid_input": (InputError, "INVALID_ARG"),
    "internal": (SentkitError, "INTERNAL"),
}
"""The error type and Triton's status code, by the `cause` label of the metrics. The first match applies."""


def classify_failure(error: SentkitError) -> tuple[str, str]:
    """Return the cause of `error`, and Triton's status code for it."""
    return next((cause, code) for cause, (error_type, code) in FAILURE_CAUSES.items() if isinstance(error, error_type))
