"""Ctrl-C, a metadata function that hangs, and the end of a client."""

import contextvars
import gc
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from sentkit_client import Client, DeadlineError, InvalidInputError


def run_with_interrupt(function, opcode_index):
    """Raise KeyboardInterrupt at the opcode `opcode_index` of `function` and its callees. Return whether it did."""
    counter, previous_trace = itertools.count(), sys.gettrace()

    def trace_opcode(frame, event, argument):
        frame.f_trace_opcodes = True
        if event == "opcode" and next(counter) == opcode_index:
            raise KeyboardInterrupt
        return trace_opcode

    gc.disable()  # an exception in a finalizer would be ignored
    sys.settrace(trace_opcode)
    try:
        function()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(previous_trace)
        gc.enable()
    return False


@pytest.mark.parametrize(("texts", "step"), [("a", 1), (["a", "b"], 7)], ids=["text", "list"])
def test_interrupt_at_any_opcode_leaks_nothing(server, wait_until, texts, step):
    with Client(server.url, in_flight=1) as client:
        opcode_index, dispatcher = 0, client._connection.dispatcher
        while run_with_interrupt(lambda: client.classify(texts), opcode_index):
            opcode_index += step
        assert opcode_index > 100
        assert client.classify("a")
        wait_until(lambda: not (dispatcher.calls or dispatcher.transport.operation_count))


def test_call_expires_while_its_metadata_function_hangs(server):
    is_finished = threading.Event()

    def get_metadata():
        assert is_finished.wait(30)
        return {}

    with Client(server.url, timeout=0.2, metadata=get_metadata) as client, pytest.raises(DeadlineError):
        client.classify("a")
    is_finished.set()


def test_metadata_function_sees_the_context_variables_of_the_caller(proxy):
    token = contextvars.ContextVar("token")
    with Client(proxy.url, metadata=lambda: {"token": token.get()}) as client:
        with pytest.raises(InvalidInputError, match="LookupError"):
            client.classify("a")
        token.set("secret")
        client.classify("a")
    assert proxy.headers[0]["token"] == "secret"


def test_close_fails_pending_and_queued_calls(proxy, wait_until):
    proxy.blocked_methods.add("ModelInfer")
    with ThreadPoolExecutor(4) as pool, Client(proxy.url, in_flight=1) as client:
        futures = [pool.submit(client.classify, "a") for _ in range(4)]
        wait_until(lambda: proxy.requests)
    assert ["is closed" in str(future.exception()) for future in futures] == [True] * 4


def test_unreferenced_client_ends_its_thread_and_closes_its_channels(server, wait_until):
    client = Client(server.url)
    client.classify("a")
    dispatcher = client._connection.dispatcher
    del client
    wait_until(lambda: dispatcher.loop.is_stopped)
    assert dispatcher.transport.channels == {}
