"""What identifies a call: its request id and, if the application uses OpenTelemetry, its span."""

import re
import sys
from contextvars import Context
from typing import Any, Self

from sentkit_client.errors import make_argument_error


class CallContext:
    """What one `classify` or `stream` passes from the caller's thread to its requests. Its block ends the span.

    Attributes:
        request_id: The caller's id, or "".
        variables: The caller's context variables, for a metadata function.
        trace_headers: The W3C headers of the span, if it is sampled.
    """

    __slots__ = ("_linked_context", "_sent_request_id", "_span", "request_id", "trace_headers", "variables")

    def __init__(self, request_id: str | None = None, variables: Context | None = None) -> None:
        # Triton copies the id into its error messages, so it has no spaces. Commas join the ids of a merged request.
        if not (request_id is None or (isinstance(request_id, str) and re.fullmatch(r"[!-+\--~]{1,128}", request_id))):
            raise make_argument_error("request_id", request_id, "1 to 128 ASCII characters, with no space or comma")
        self.request_id, self.variables, self._sent_request_id = request_id or "", variables, ""
        self.trace_headers: dict[str, str] | None = None
        self._span: Any = None
        self._linked_context: CallContext | None = None

    def start_span(self, operation: str, model: str, url: str) -> None:
        """Start a client span under the current one, if the application has configured a tracer provider."""
        # An application that configures tracing has imported this module, so the client never imports it.
        trace = sys.modules.get("opentelemetry.trace")
        if trace is None or not hasattr(trace, "get_tracer_provider"):
            return
        provider = trace.get_tracer_provider()
        if type(provider) in (trace.ProxyTracerProvider, trace.NoOpTracerProvider):
            return
        attributes = {"rpc.system": "grpc", "sentkit.url": url, "sentkit.model": model}
        self._span = provider.get_tracer("sentkit_client").start_span(
            f"sentkit.{operation}", kind=trace.SpanKind.CLIENT, attributes=attributes
        )
        context = self._span.get_span_context()
        # Triton traces every request that has a `traceparent`, whatever its sampled flag.
        if context.is_valid and context.trace_flags.sampled:
            self.trace_headers = {"traceparent": f"00-{context.trace_id:032x}-{context.span_id:016x}-01"}
            if context.trace_state:
                self.trace_headers["tracestate"] = context.trace_state.to_header()

    def record_request(self, request_id: str, sender: "CallContext") -> None:
        """Record that the request `request_id` has this call's texts, and the trace headers of `sender`."""
        self._sent_request_id = request_id
        if sender is not self:
            self._linked_context = sender

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        if self._span is None:
            return
        if self._sent_request_id:
            self._span.set_attribute("sentkit.request_id", self.request_id or self._sent_request_id)
        if self._linked_context and hasattr(self._span, "add_link"):  # since opentelemetry-api 1.23
            self._span.add_link(self._linked_context._span.get_span_context())
        if isinstance(error, Exception):
            self._span.set_attribute("error.type", type(error).__name__)
            self._span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR, str(error))
        self._span.end()
