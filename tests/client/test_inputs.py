"""The pairing of texts with aspects, from a call's arguments to its requests."""

import sqlite3
from contextlib import closing

import numpy as np
import pandas
import pyarrow
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tritonclient.utils import deserialize_bytes_tensor

from sentkit.runtime import limits
from sentkit_client import InvalidInputError, ModelInfo, wire
from sentkit_client.inputs import MAX_ASPECT_BYTES, EncodedPair, encode_inputs
from sentkit_client.sources import should_read_in_thread

PAIRS = [EncodedPair(b"a", b"x"), EncodedPair(b"b", b"y")]


@pytest.mark.parametrize(
    ("texts", "aspects", "expected"),
    [
        (["a", "b"], ["x", "y"], PAIRS),
        (iter("ab"), iter("xy"), PAIRS),
        (pandas.Series(["a", "b"], [1, 0]), pandas.Series(["x", "y"]), PAIRS),
        (np.array(["a", "b"]), pyarrow.array(["x", "y"]), PAIRS),
        ([("a", "x"), ("b", "y")], None, PAIRS),
        (["a", "b"], "xy", [EncodedPair(b"a", b"xy"), EncodedPair(b"b", b"xy")]),
        ("ab", iter("xy"), [EncodedPair(b"ab", b"x"), EncodedPair(b"ab", b"y")]),
        ([], "x", []),
    ],
    ids=["lists", "iterators", "series", "arrays", "tuples", "one aspect", "one text", "no text"],
)
def test_encode_inputs_pairs_texts_with_aspects_by_position(texts, aspects, expected):
    assert encode_inputs(texts, aspects, 10) == expected


@pytest.mark.parametrize(
    ("texts", "aspects", "message"),
    [
        (["a"], ["x", "y"], "texts has 1 items, but aspects has 2"),
        (iter("ab"), ["x"], "aspects has 1 items, but texts has more"),
        (["a"], iter("xy"), "texts has 1 items, but aspects has more"),
        (["a", "b"], ["x", " \u3000"], r"aspects\[1\] is empty"),
        (["a"], "", r"aspects\[0\] is empty"),
        (["a"], [None], r"aspects\[0\]=None is invalid"),
        (["a"], "好" * 86, r"aspects\[0\] has 258 bytes, and the limit is 256"),
        ("a", {"x", "y"}, "aspects=.* has no order"),
        (["a"], pandas.DataFrame({"brand": ["x"]}), "aspects should be .* Pass one column"),
        ([("a", "x"), "b"], None, r"texts\[1\] has no aspect"),
        ([("a", "x")], "y", r"texts\[0\]=.* not tuple"),
    ],
    ids=range(11),
)
def test_encode_inputs_names_the_invalid_argument(texts, aspects, message):
    with pytest.raises(InvalidInputError, match=message):
        encode_inputs(texts, aspects, 10)


def test_client_and_server_have_the_same_aspect_limit():
    assert MAX_ASPECT_BYTES == limits.MAX_ASPECT_BYTES


@given(st.lists(st.tuples(st.integers(0, 9000), st.integers(1, MAX_ASPECT_BYTES)), max_size=30), st.integers(1, 8))
def test_requests_keep_each_aspect_with_its_text_and_count_its_bytes(lengths, max_batch_size):
    pairs = [EncodedPair(*(bytes([65 + index]) * size for size in sizes)) for index, sizes in enumerate(lengths)]
    sent = {}
    for indices in wire.batch_by_length(pairs, max_batch_size):
        request = wire.build_request("model", [pairs[index] for index in indices])
        assert [tensor.name for tensor in request.inputs] == ["TEXT", "ASPECT"]
        assert sum(map(len, request.raw_input_contents)) - 8 * len(indices) <= wire.MAX_REQUEST_BYTES
        sent |= zip(indices, map(EncodedPair, *map(deserialize_bytes_tensor, request.raw_input_contents)), strict=True)
    assert sent == dict(enumerate(pairs))


def test_stream_is_read_on_the_callers_thread_if_its_aspects_come_from_a_database():
    assert should_read_in_thread(["a"], (aspect for aspect in "x"))
    assert not should_read_in_thread(["a"], "x")
    with closing(sqlite3.connect(":memory:")) as database:
        assert not should_read_in_thread(iter("a"), (row[0] for row in database.execute("SELECT 'x'")))


def test_entropy_of_a_multilabel_head_is_the_sum_of_binary_entropies():
    info = ModelInfo({"topics": ("a", "b", "c")}, "release", 1, 1, tasks={"topics": "multilabel"})
    (result,) = info.build_results([['["a", "b"]']], [[0.5, 0.5, 0.0]], [False], 0)
    assert result.entropy == pytest.approx(2 * np.log(2))
