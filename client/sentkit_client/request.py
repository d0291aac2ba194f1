"""A request to the server, across all its attempts."""

from dataclasses import dataclass, field
from typing import Any

from tritonclient.grpc import service_pb2

from sentkit_client import wire
from sentkit_client.call import Call
from sentkit_client.errors import ClientError, ModelNotFoundError, ServerError
from sentkit_client.inputs import EncodedPair
from sentkit_client.settings import ClientSettings
from sentkit_client.tracing import CallContext
from sentkit_client.transport import Endpoint, Rpc

# Triton copies the id into its error messages, which must fit in gRPC's 8 KiB of trailers.
_MAX_ID_LENGTH = 2400


@dataclass(eq=False, slots=True)
class Request:
    """A request can hold the texts of several calls, and a call's texts can be in several requests.

    Attributes:
        items: The call and the index in that call, for each text. Other methods have one item per waiting call.
        context: The context whose headers are sent.
        is_merged: Whether it holds single texts, and so uses a slot.
        attempts: The pending RPCs: one, or two while it is hedged.
        failed_endpoints: Where it has failed in this round.
        retry_time: When to send it again, while it has no attempts.
    """

    method: str
    items: list[tuple[Call, int]]
    deadline: float
    context: CallContext
    is_merged: bool = False
    id: str = ""
    attempts: list[Rpc] = field(default_factory=list)
    failed_endpoints: set[Endpoint] = field(default_factory=set)
    round_count: int = 0
    retry_time: float = 0.0

    @property
    def is_abandoned(self) -> bool:
        """Whether all its calls have expired, failed or been cancelled."""
        return all(call.outcome is not None for call, _ in self.items)

    @property
    def has_aspects(self) -> bool:
        """Whether its texts have aspects. It must be an inference."""
        return isinstance(self.items[0][0].texts[0], EncodedPair)

    def assign_id(self, default_id: str) -> None:
        """Set `id` to the callers' ids or to `default_id`, and `context` to the first one that is traced."""
        calls = dict.fromkeys([call for call, _ in self.items])
        contexts = dict.fromkeys([call.context for call in calls])
        self.id = ",".join(dict.fromkeys([context.request_id or default_id for context in contexts]))[:_MAX_ID_LENGTH]
        for call in calls:
            call.request_id = call.context.request_id or default_id
        if traced_contexts := [context for context in contexts if context.trace_headers]:
            self.context = traced_contexts[0]
            for context in traced_contexts:
                context.record_request(default_id, self.context)

    def build_message(self, model: str) -> Any:
        """Return the message for one attempt at `model`."""
        if self.method == "ModelInfer":
            return wire.build_request(model, [call.texts[index] for call, index in self.items], self.id)
        return getattr(service_pb2, f"{self.method}Request")(name=model)

    def parse_response(self, response: Any, settings: ClientSettings) -> list[Any] | ClientError:
        """Return a result for each of `items`, or the error that `response` amounts to."""
        try:
            if self.method == "ModelConfig":
                return [wire.parse_model_info(response, settings.parameter_names)] * len(self.items)
            if self.method == "ModelReady":
                return [True] if response.ready else ModelNotFoundError(f'model="{settings.model}" is not ready.')
            results = wire.parse_results(response, settings.min_confidence)
            if len(results) != len(self.items):
                return ServerError(f"The server returned {len(results)} results for {len(self.items)} texts.")
            return results
        except ClientError as error:
            return error
        except Exception as cause:
            parse_error = ServerError(f"The server's response is invalid: {cause!r}")
            parse_error.__cause__ = cause
            return parse_error
