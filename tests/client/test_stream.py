import asyncio
import contextvars
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
import tiny

from sentkit_client import AsyncClient

TEXTS = tiny.SAMPLE.texts
DATABASES = {}


def generate_then_raise():
    yield from TEXTS[:3]
    raise OSError("source failed")


async def convert_to_async(texts):
    for text in texts:
        yield text


def generate_from_global():
    for (text,) in DATABASES["posts"].execute("SELECT text FROM posts"):
        yield text


class PostIterator:
    def __init__(self, cursor):
        self.cursor = cursor

    def __iter__(self):
        return self

    def __next__(self):
        return next(self.cursor)[0]


def test_results_are_yielded_while_the_source_is_idle(client):
    are_results_received = threading.Event()

    def generate_texts():
        yield from TEXTS[:5]
        assert are_results_received.wait(30)
        yield "last"

    results = client.stream(generate_texts())
    assert len([next(results) for _ in range(5)]) == 5
    are_results_received.set()
    assert len(list(results)) == 1


def test_async_results_are_yielded_while_the_source_is_idle_and_closing_cancels_the_read(server):
    async def read_results():
        is_source_closed = asyncio.Event()

        async def generate_texts():
            try:
                yield "a"
                yield "b"
                await asyncio.Event().wait()
            finally:
                is_source_closed.set()

        async with AsyncClient(server.url) as client, asyncio.timeout(30):
            stream = client.stream(generate_texts())
            results = [await anext(stream), await anext(stream)]
            await stream.aclose()
            await is_source_closed.wait()
        return results

    assert len(asyncio.run(read_results())) == 2


@pytest.mark.parametrize("read_in_thread", [True, False])
def test_results_come_before_the_error_of_the_source(client, read_in_thread):
    results = []
    with pytest.raises(OSError, match="source failed"):
        for result in client.stream(generate_then_raise(), read_in_thread=read_in_thread):
            results.append(result)
    assert len(results) == 3


@pytest.mark.parametrize("convert", [iter, convert_to_async])
def test_async_results_come_before_the_error_of_the_source(server, convert):
    async def read_results():
        async with AsyncClient(server.url) as client:
            async for result in client.stream(convert(generate_then_raise())):
                results.append(result)

    results = []
    with pytest.raises(OSError, match="source failed"):
        asyncio.run(read_results())
    assert len(results) == 3


@pytest.mark.parametrize(
    "make_source",
    [
        pytest.param(lambda cursor: (row[0] for row in cursor), id="generator"),
        pytest.param(lambda cursor: map(str.strip, (row[0] for row in iter(cursor.fetchone, None))), id="nested"),
        pytest.param(lambda cursor: generate_from_global(), id="global"),
        pytest.param(PostIterator, id="class"),
    ],
)
def test_sqlite_source_is_read_on_its_own_thread(client, monkeypatch, make_source):
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute("CREATE TABLE posts (text)")
        database.executemany("INSERT INTO posts VALUES (?)", zip(TEXTS))
        monkeypatch.setitem(DATABASES, "posts", database)
        assert len(list(client.stream(make_source(database.execute("SELECT text FROM posts"))))) == len(TEXTS)


def test_program_exits_while_its_source_waits_for_stdin(server):
    program = (
        "import sys, sentkit_client\n"
        "next(sentkit_client.Client(sys.argv[1]).stream(line.decode() for line in sys.stdin.buffer))"
    )
    with subprocess.Popen([sys.executable, "-c", program, server.url], stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"a\n")
        assert process.wait(60) == 0


def test_source_sees_the_context_variables_of_the_consumer(client):
    variable = contextvars.ContextVar("text")
    variable.set("a")
    assert len(list(client.stream(variable.get() for _ in range(2)))) == 2
