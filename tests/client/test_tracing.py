"""Request ids and OpenTelemetry."""

import asyncio
import pickle

import pytest
from grpc import StatusCode
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF

from sentkit_client import AsyncClient, Client, InvalidInputError, ServerError


@pytest.fixture
def exporter(monkeypatch):
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)  # the global one can be set only once
    return exporter


def test_every_request_has_a_distinct_id_or_the_id_of_the_caller(proxy):
    with Client(proxy.url) as client:
        client.classify(["a"] * 100)
        client.classify(["a"] * 100, request_id="list-1")
        list(client.stream(["a"], request_id="stream-1"))
    ids = [request.id for request in proxy.requests]
    assert "" != ids[0] != ids[1]
    assert ids[2:] == ["list-1", "list-1", "stream-1"]


@pytest.mark.parametrize("request_id", [None, "order-7"])
def test_error_names_the_request_id(proxy, request_id):
    proxy.errors.append((StatusCode.INTERNAL, "failure"))
    with Client(proxy.url) as client, pytest.raises(ServerError) as raised:
        client.classify("a", request_id=request_id)
    assert pickle.loads(pickle.dumps(raised.value)).request_id == proxy.requests[0].id
    assert f'request_id="{request_id or proxy.requests[0].id}"' in str(raised.value)


@pytest.mark.parametrize("request_id", ["", "a b", "a,b", "a\n", "订单", pytest.param("a" * 129, id="long"), 7])
def test_invalid_request_id_is_rejected(client, request_id):
    with pytest.raises(InvalidInputError, match=r"request_id=.* is invalid"):
        client.classify("a", request_id=request_id)


def test_no_trace_header_is_sent_without_a_provider_or_a_sampled_span(proxy, monkeypatch):
    with Client(proxy.url) as client:
        client.classify("a")
        monkeypatch.setattr(trace, "get_tracer_provider", lambda: TracerProvider(ALWAYS_OFF))
        client.classify("a")
    assert ["traceparent" in headers for headers in proxy.headers] == [False, False]


def test_merged_and_retried_request_has_every_id_and_one_span_that_the_others_link_to(proxy, exporter, wait_until):
    async def classify_concurrently():
        async with AsyncClient(proxy.url, in_flight=1) as client:
            await client.info()
            proxy.blocked_methods.add("ModelInfer")
            tasks = [asyncio.create_task(client.classify("a", request_id="first"))]
            await asyncio.to_thread(wait_until, lambda: proxy.requests)
            tasks += [asyncio.create_task(client.classify("a", request_id=name)) for name in ("second", "third")]
            await asyncio.sleep(0)
            proxy.errors.append((StatusCode.UNAVAILABLE, "Exceeds maximum queue size"))
            proxy.blocked_methods.clear()
            await asyncio.gather(*tasks)

    asyncio.run(classify_concurrently())
    spans = {span.attributes["sentkit.request_id"]: span for span in exporter.get_finished_spans()}
    sender = spans["second"].context
    assert [request.id for request in proxy.requests] == ["first", "second,third", "second,third"]
    assert {headers["traceparent"] for headers in proxy.headers[1:]} == {
        f"00-{sender.trace_id:032x}-{sender.span_id:016x}-01"
    }
    assert [link.context.span_id for link in spans["third"].links] == [sender.span_id]


def test_span_of_a_failed_call_has_the_error(client, exporter):
    with pytest.raises(InvalidInputError):
        client.classify([None])
    (span,) = exporter.get_finished_spans()
    assert (span.status.is_ok, span.attributes["error.type"]) == (False, "InvalidInputError")


def test_triton_exports_the_spans_of_each_step_under_the_trace_of_the_caller(second_server, exporter, wait_until):
    with Client(second_server.url) as client, trace.get_tracer("test").start_as_current_span("caller") as parent:
        release = client.classify("a", request_id="traced-1").release
    client_span = exporter.get_finished_spans()[0]
    assert (client_span.kind, client_span.parent.span_id) == (trace.SpanKind.CLIENT, parent.context.span_id)
    span_id = f"{client_span.context.span_id:016x}"
    wait_until(lambda: span_id in [span.get("parentSpanId") for span in second_server.spans])
    steps = [span for span in second_server.spans if span["name"].endswith(release)]
    assert {span["name"] for span in steps} == {f"{step}-{release}" for step in ("preprocess", "engine", "postprocess")}
    for span in steps:
        assert int(span["traceId"], 16) == parent.context.trace_id
        assert {"key": "triton.request_id", "value": {"stringValue": "traced-1"}} in span["attributes"]
