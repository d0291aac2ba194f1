"""Admission, batching and validation in the steps, without Triton."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.runtime.errors import InputError
from sentkit.runtime.packing import PackedBatch
from sentkit.runtime.steps.admission import CLOCK_PERIOD_US, AdmissionTable, ThroughputEstimate
from sentkit.runtime.steps.errors import DeadlineError, OverloadError
from sentkit.runtime.steps.scheduling import BatchQueue
from sentkit.runtime.steps.token_matrix import Ticket, build_matrix, merge_matrices, read_ticket

MAX_LENGTH, VOCABULARY_SIZE = 12, 100
REQUESTS = st.lists(
    st.lists(st.integers(0, VOCABULARY_SIZE - 1), min_size=2, max_size=MAX_LENGTH), min_size=1, max_size=5
)


def to_lists(tokens):
    return [tokens[row : row + 1].flatten_ids().tolist() for row in range(len(tokens))]


def build_request(sequences):
    return build_matrix(PackedBatch.from_sequences(sequences), [(7, 8, 9)], [len(sequences)])


@given(st.lists(REQUESTS, min_size=1, max_size=4))
def test_matrices_of_different_widths_merge_to_their_texts(requests):
    matrices = list(map(build_request, requests))
    assert {read_ticket(matrix) for matrix in matrices} == {Ticket(7, 8, 9)}
    assert to_lists(merge_matrices(matrices, MAX_LENGTH, VOCABULARY_SIZE)) == [
        ids for request in requests for ids in request
    ]


@given(REQUESTS, REQUESTS, st.data())
def test_corrupt_matrix_is_rejected_or_reads_only_its_own_ids(valid, other, data):
    corrupt = build_request(other)
    for _ in range(data.draw(st.integers(1, 3))):
        row, column = (data.draw(st.integers(0, size - 1)) for size in corrupt.shape)
        corrupt[row, data.draw(st.sampled_from([3, column]))] = data.draw(st.integers(-2, 20) | st.just(2**31 - 1))
    try:
        texts = to_lists(merge_matrices([corrupt, build_request(valid)], MAX_LENGTH, VOCABULARY_SIZE))
    except InputError:
        return
    assert texts == [row[4 : 4 + row[3]].tolist() for row in corrupt] + valid
    assert all(2 <= len(ids) <= MAX_LENGTH and 0 <= min(ids) <= max(ids) < VOCABULARY_SIZE for ids in texts)


@pytest.mark.parametrize("shape", [(0, 8), (1, 0), (2, 5)], ids=str)
def test_matrix_with_no_text_has_no_ticket(shape):
    with pytest.raises(InputError, match="send TEXT to the ensemble"):
        read_ticket(np.zeros(shape, np.int32))


@given(
    st.lists(st.tuples(st.integers(2, 500), st.integers(0, 5000), st.sampled_from([0, 1000, 4000])), max_size=30),
    st.integers(1, 1000),
    st.sampled_from([10_000, CLOCK_PERIOD_US + 100]),
)
def test_queue_runs_each_live_request_once_shortest_first_within_the_token_limit(requests, max_tokens, now_us):
    tickets = {
        index: Ticket(token_count, 0, (now_us - wait_us) % CLOCK_PERIOD_US)
        for index, (token_count, wait_us, _) in enumerate(requests)
    }
    queue, order, errors = BatchQueue(tickets, [timeout_us for *_, timeout_us in requests]), [], {}
    while queue:
        batch, batch_errors = queue.pop_batch(max_tokens, 0.003, now_us)
        assert len(batch) <= 1 or sum(requests[index][0] for index in batch) <= max_tokens
        order += batch
        errors |= batch_errors
    assert sorted([*order, *errors]) == list(range(len(requests)))
    assert [requests[index][0] for index in order] == sorted(requests[index][0] for index in order)
    for index, (_, wait_us, timeout_us) in enumerate(requests):
        expected = DeadlineError if 0 < timeout_us <= wait_us else OverloadError if wait_us > 3000 else type(None)
        assert type(errors.get(index)) is expected


@given(
    st.lists(
        st.tuples(
            st.integers(0, 700),
            st.lists(st.integers(2, 400), max_size=6),
            st.integers(0, 20),
            st.sampled_from([0, 300, 5000]),
        )
    )
)
def test_table_admits_a_request_exactly_when_a_slot_and_time_are_left(tmp_path_factory, events):
    path = tmp_path_factory.mktemp("table") / "table"
    preprocess, engine = AdmissionTable(path, 4, max_wait=0.001), AdmissionTable(path, 4, max_wait=0.001)
    engine.set_throughput(0, 300_000)
    engine.set_throughput(1, 500_000)
    now_us, admitted = CLOCK_PERIOD_US - 500, []
    for delay_us, token_counts, finished_index, timeout_us in events:
        now_us += 1 + delay_us
        if finished_index < len(admitted):  # it may have expired, and its slot may have been taken again
            slot, arrival_us, *_ = admitted.pop(finished_index)
            engine.release_slot(slot, arrival_us % CLOCK_PERIOD_US)
        pending = {slot: count for slot, _, count, expiry_us in admitted if expiry_us >= now_us}
        assert preprocess.is_full(now_us) == (len(pending) == 4 or sum(pending.values()) >= 600)
        slots = preprocess.acquire_slots(token_counts, [timeout_us] * len(token_counts), now_us)
        for slot, count in zip(slots, token_counts, strict=False):
            assert slot not in pending
            assert sum(pending.values()) < 600
            pending[slot] = count
            admitted.append((slot, now_us, count, now_us + (300 if timeout_us == 300 else 1000)))
        assert len(slots) == len(token_counts) or len(pending) == 4 or sum(pending.values()) >= 600
    preprocess.close()
    engine.close()
    assert not path.exists()


@pytest.mark.parametrize(("tokens_per_second", "expected"), [(1e6, 3), (4000, 10), (100, 30)])
def test_default_queue_timeout_follows_the_throughput_within_limits(tmp_path, tokens_per_second, expected):
    table = AdmissionTable(tmp_path / "table", 4)
    table.set_throughput(0, tokens_per_second)
    assert table.compute_limits()[0] == pytest.approx(expected)
    table.close()


def test_table_frees_the_slots_that_the_engine_has_passed(tmp_path):
    table = AdmissionTable(tmp_path / "table", 3)
    assert [table.acquire_slots([5], [0], now_us) for now_us in (10, 20, 30, 40)] == [[0], [1], [2], []]
    table.release_slots_before(30)
    table.release_slots_before(0)
    assert table.acquire_slots([5, 5, 5], [0, 0, 0], 50) == [0, 1]
    table.close()


def test_throughput_ignores_one_pause():
    estimate = ThroughputEstimate()
    for seconds in (0.5, 0.5, 0.5, 10):
        estimate.add_batch(1000, seconds)
    assert estimate.tokens_per_second == 2000
