import logging
import os
import re
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from scenarios import list_server_processes

from sentkit.io.model_files import TUNE_REPORT, TUNING_FILE, check_model_destination
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.triton import tune, tune_search
from sentkit.triton.settings import EnsembleSettings
from sentkit.triton.tuned_settings import (
    TunedSettings,
    TuningResult,
    apply_tuned_settings,
    read_tuning_results,
    save_tuning_result,
)

TUNED = {"engine_instances": 3, "threads": 5, "queue_delay_ms": 7}


def save_result(model, settings=TUNED, **changes):
    engine = model.manifest.engines[-1]
    fields = {"engine": engine.key, "release_prefix": engine.release_prefix, "cpus": get_cpu_count()} | changes
    result = TuningResult(budget_ms=50, batch_size=1, replica_request_rate=1, settings=settings, **fields)
    save_tuning_result(model, result)


def apply_settings(model, **keywords):
    return apply_tuned_settings(model, model.manifest.engines[-1], EnsembleSettings(**keywords))


@pytest.fixture
def run_tune(cli, tool, model, posts_file, monkeypatch):
    """`tune` with one candidate, and with fewer and shorter runs."""
    monkeypatch.setattr("sentkit.triton.perf_analyzer.MIN_P99_SAMPLES", 1)
    monkeypatch.setattr("sentkit.triton.perf_analyzer._TARGET_SAMPLES", 30)
    for name, value in {"_CONCURRENCIES": (4,), "_BISECTION_STEPS": 3, "_WINDOW_FACTORS": {}, "MIN_GAIN": 100}.items():
        monkeypatch.setattr(tune_search, name, value)
    monkeypatch.setattr(tune_search, "_BACKOFF_FACTOR", 0.3)  # for a machine that becomes busy during the search
    options = ["--perf-analyzer", tool("perf_analyzer"), "--seconds", 0.15, "--time-budget", 1e-6]
    return lambda *arguments: cli("tune", model.path, "--input", posts_file, *options, *arguments)


def test_tune_stores_a_confirmed_rate_and_ignores_an_earlier_result(run_tune, model, monkeypatch):
    save_result(model, cpus=1)
    manifest_bytes, cores, servers = (model.path / MANIFEST).read_bytes(), os.sched_getaffinity(0), []
    enter_server = tune.run_server

    @contextmanager
    def run_inspected_server(*arguments):
        with enter_server(*arguments) as server:
            processes = list_server_processes(server)
            engine_count = sum("/engine-" in " ".join(process.cmdline()) for process in processes)
            servers.append((engine_count, processes[0].cpu_affinity()))
            yield server

    monkeypatch.setattr(tune, "run_server", run_inspected_server)
    result = run_tune("--budget", 60_000, "--request-rate", 100_000, "--cpus", 1, "--json")
    assert result.status == 0, result.err
    report = result.json()
    assert servers == [(1, [min(cores)])] * 2
    assert os.sched_getaffinity(0) == cores
    assert {trial["stage"] for trial in report["trials"]} == {"concurrency", "screening", "rate", "confirmation"}
    rate = report["replica_request_rate"]
    assert rate == report["confirmation"]["request_rate"] < report["max_request_rate"]
    assert (report["replica_count"] - 1) * rate < 100_000 <= report["replica_count"] * rate
    (stored,) = read_tuning_results(model)
    assert (stored.cpus, stored.replica_request_rate, stored.settings) == (1, rate, TunedSettings())
    assert Path(report["page"]).read_text().count("<circle") >= 5
    assert (model.path / MANIFEST).read_bytes() == manifest_bytes


def test_tune_exits_1_and_keeps_the_earlier_result_if_nothing_meets_the_budget(run_tune, model, monkeypatch):
    monkeypatch.setattr(tune_search, "list_candidate_values", lambda *_: [])
    save_result(model)
    result = run_tune("--budget", 0.001)
    assert result.status == 1
    assert "No request rate meets --budget 0.001" in result.err
    assert "The lowest p99 of any run is" in result.out
    assert read_tuning_results(model)[0].settings == TunedSettings(**TUNED)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "--budget is required"),
        (["--budget=9", "--cpus=9999"], "--cpus 9999 exceeds"),
        (["--budget=9", "--text-column=label"], "distinct texts, and tuning needs 100"),
    ],
)
def test_tune_rejects_bad_input_before_it_starts_a_server(run_tune, model, options, message):
    result = run_tune(*options)
    assert result.status == 2
    assert message in result.err
    assert not (model.path / TUNING_FILE).exists()


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({}, TUNED),
        ({"queue_delay_ms": 0}, TUNED | {"queue_delay_ms": 0}),
        ({"threads": 5}, TUNED),
        ({"engine_instances": 1}, {"engine_instances": 1, "queue_delay_ms": 7}),
        ({"tuned": False}, {"tuned": False}),
    ],
)
def test_tuned_settings_fill_only_those_that_are_not_given(model, keywords, expected):
    save_result(model)
    assert apply_settings(model, **keywords) == EnsembleSettings(**expected)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"cpus": 999}, "a core count of 999, not"),
        ({"release_prefix": "0"}, "an earlier build of onnxruntime-int8"),
        ({"release_prefix": "0", "engine": "tensorrt-fp16"}, "tensorrt-fp16, not onnxruntime-int8"),
        ({"settings": {"threads": 0}}, "is corrupt (threads=0 is invalid"),
    ],
)
def test_an_unusable_result_is_ignored_with_its_cause(model, caplog, changes, cause):
    save_result(model, **changes)
    with caplog.at_level(logging.WARNING, "sentkit"):
        assert apply_settings(model) == EnsembleSettings()
    assert cause in caplog.text


def test_a_result_replaces_a_corrupt_file_or_the_result_for_its_engine_and_cores(model):
    (model.path / TUNING_FILE).write_text("[{")
    for cpus, threads in [(8, 1), (16, 2), (8, 3)]:
        save_result(model, {"threads": threads}, cpus=cpus)
    assert [(result.cpus, result.settings.threads) for result in read_tuning_results(model)] == [(16, 2), (8, 3)]


@pytest.mark.parametrize(("options", "is_tuned"), [([], True), (["--cpus=4"], False), (["--no-tuned"], False)])
def test_package_of_a_copied_model_takes_the_tuned_cores_and_settings(cli, model, tmp_path, options, is_tuned):
    save_result(model, cpus=24)
    result = cli("package", shutil.copytree(model.path, tmp_path / "copy"), "--out", tmp_path / "package", *options)
    assert result.status == 0, result.err
    (config,) = (tmp_path / "package").glob("engine-*/config.pbtxt")
    assert re.search(r"count: (\d+)", config.read_text())[1] == ("3" if is_tuned else "1")
    assert ("using --engine-instances 3 --threads 5 --queue-delay 7" in result.err) == is_tuned


def test_a_replaced_model_loses_its_tuning_result_and_report(model, imported_model):
    save_result(model)
    (model.path / TUNE_REPORT).touch()
    with check_model_destination(model.path, [], overwrite=True).write_atomically() as temporary_path:
        shutil.copytree(imported_model.path, temporary_path)
    assert not read_tuning_results(ModelDirectory(model.path))
    assert not (model.path / TUNE_REPORT).exists()
