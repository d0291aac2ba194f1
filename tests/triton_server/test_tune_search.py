"""The search's decisions, on simulated replicas whose capacity is known."""

import random
from contextlib import contextmanager

from hypothesis import given
from hypothesis import strategies as st

from sentkit.runtime.errors import CheckError
from sentkit.triton.perf_analyzer import Measurement, OverloadError
from sentkit.triton.settings import EnsembleSettings, TuneSettings
from sentkit.triton.tune import split_texts
from sentkit.triton.tune_search import DEFAULTS, Resources, Search, list_candidate_values
from sentkit.triton.tuned_settings import TunedSettings


class SimulatedReplica:
    """An M/M/1 queue. `get_capacity(load, held_out)` returns its requests per second."""

    def __init__(self, get_capacity):
        self.get_capacity = get_capacity

    def measure_load(self, load, seconds, held_out):
        capacity = self.get_capacity(load, held_out)
        if (load.request_rate or 0) >= capacity:
            raise OverloadError("The server rejected requests.")
        p99_ms = 1000 * load.concurrency / capacity if load.concurrency else 4600 / (capacity - load.request_rate)
        throughput = load.request_rate or capacity
        values = {"requests_per_second": throughput, "texts_per_second": throughput, "p99_ms": p99_ms}
        return Measurement(**load.model_dump(), request_count=1000, p50_ms=0, p95_ms=0, **values)

    def fetch_instance_counts(self):
        return 1, 1


def run_search(get_capacity, **keywords):
    @contextmanager
    def start_replica(settings):
        if settings.engine_instances == 4:
            raise CheckError("Triton did not start: out of memory.")
        yield SimulatedReplica(lambda load, held_out: get_capacity(settings, load, held_out))

    return Search(TuneSettings(**{"budget_ms": 50} | keywords), Resources(4, False, 50_000), start_replica).run_search()


def test_search_combines_the_settings_that_gain_and_skips_one_that_does_not_start():
    result = run_search(
        lambda settings, *_: 1000 * (1.2 if settings.engine_instances else 1) * (1.1 if settings.queue_delay_ms else 1)
    )
    assert result.settings == TunedSettings(engine_instances=2, queue_delay_ms=1)
    assert round(result.gain, 2) == 0.32
    assert "out of memory" in next(trial.error for trial in result.trials if trial.settings.engine_instances == 4)


def test_search_rarely_prefers_a_candidate_for_noise():
    generator = random.Random(0)
    results = [run_search(lambda *_: generator.gauss(1000, 80)) for _ in range(100)]
    assert sum(any(trial.stage == "comparison" for trial in result.trials) for result in results) > 20
    assert sum(result.settings != DEFAULTS for result in results) <= 3


def test_search_rejects_a_candidate_that_gains_only_in_a_closed_loop():
    result = run_search(lambda settings, load, _: (1300 if load.concurrency else 800) if settings.threads else 1000)
    assert any(trial.stage == "comparison" for trial in result.trials)
    assert (result.settings, result.gain) == (DEFAULTS, None)


@given(st.floats(300, 20_000), st.floats(0.7, 1.3), st.floats(0, 0.9))
def test_reported_rate_meets_the_budget_on_held_out_posts_with_headroom(capacity, held_out_factor, headroom):
    result = run_search(lambda _, __, held_out: capacity * (held_out_factor if held_out else 1), headroom=headroom)
    assert capacity / 4 < result.max_request_rate <= capacity * held_out_factor - 4600 / 50
    assert result.replica_request_rate <= 1.005 * (1 - headroom) * result.max_request_rate
    assert result.trials[-1].stage == "confirmation"
    assert result.trials[-1].measurement.request_rate == result.replica_request_rate


def test_no_rate_is_reported_if_a_single_request_or_the_held_out_posts_miss_the_budget():
    assert run_search(lambda *_: 10).replica_request_rate is None
    assert run_search(lambda _, __, held_out: 50 if held_out else 1000).replica_request_rate is None


def test_time_budget_limits_the_candidates_and_not_the_confirmation():
    result = run_search(lambda *_: 1000, time_budget=1e-12)
    assert [trial.stage for trial in result.trials].count("screening") == 1
    assert result.skipped_candidate_count > 0
    assert result.replica_request_rate


@given(st.integers(1, 256), st.booleans(), st.integers(1, 32), st.floats(1, 1e7), st.floats(0.001, 1e6))
def test_every_candidate_is_a_valid_setting(cpus, on_gpu, instance_count, tokens_per_second, budget_ms):
    resources = Resources(cpus, on_gpu, tokens_per_second)
    assert "max_batch_size" not in TunedSettings.model_fields
    for name in TunedSettings.model_fields:
        for value in list_candidate_values(name, DEFAULTS, (instance_count, instance_count), resources, budget_ms):
            assert getattr(EnsembleSettings(**{name: value}), name) == value


@given(st.lists(st.text("abAB", min_size=1, max_size=3)))
def test_no_held_out_text_is_searched_on(texts):
    search_texts, held_out_texts = split_texts(texts)
    assert sorted(search_texts + held_out_texts) == sorted(texts)
    search_keys, held_out_keys = set(map(str.lower, search_texts)), set(map(str.lower, held_out_texts))
    assert not search_keys & held_out_keys
    assert abs(len(search_keys) - len(held_out_keys)) <= 1
