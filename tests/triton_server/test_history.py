"""The release history and the repository's files under kills, with Triton's polling replaced by direct reads."""

import itertools
import json
import os
import random
import shutil
from contextlib import contextmanager, suppress

import pytest

from sentkit.data.settings import ReadOptions
from sentkit.io.manifest import write_manifest
from sentkit.io.model_files import DATA_HOME_VARIABLE
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.errors import CheckError, InputError
from sentkit.runtime.model_directory import MANIFEST, TOKENIZER, ModelDirectory
from sentkit.triton import history, startup
from sentkit.triton.releases import ReleaseManager
from sentkit.triton.settings import EnsembleSettings, ReleaseSettings, ServerSettings
from sentkit.triton.tuned_settings import TunedSettings, TuningResult, save_tuning_result
from sentkit.triton.workspace import Workspace

NAMES = ("first", "second")
STEPS = ("preprocess", "engine")
BAD_CONTENT = "fails its golden texts"


class Killed(BaseException):
    pass


def write_model(path, template, content):
    """Write a model directory with the manifest of `template`, whose engine file is the text `content`."""
    engine = template.manifest.engines[-1].model_copy(update={"sha256": content, "golden": (), "golden_tokens": ()})
    (path / "engines").mkdir(parents=True, exist_ok=True)
    for name in (engine.file, TOKENIZER):
        (path / name).write_text(content)
    write_manifest(template.manifest.model_copy(update={"engines": (engine,), "graphs": {}}), path / MANIFEST)
    return ModelDirectory(path)


def write_small_repository(model_directory, engine, output_directory, settings, native, served_name):
    for step in STEPS:
        (output_directory / f"{step}-{engine.release}").mkdir(parents=True)
        shutil.copyfile(model_directory.path / engine.file, output_directory / f"{step}-{engine.release}/content")
    (output_directory / settings.name).mkdir()
    (output_directory / settings.name / "config.pbtxt").write_text(
        f'model_name: "engine-{engine.release}" # {settings.threads}'
    )


class SimulatedServer:
    """The `serve` of `models` on one port, and the Triton that a ReleaseManager waits for."""

    def __init__(self, root, models):
        self._root, self._models, self._numbers = root, models, itertools.count()

    def restart(self, **settings):
        path, stores = self._root / f"server-{next(self._numbers)}", {}
        for name, model in zip(NAMES, self._models, strict=False):
            stores[name], self.reason = startup.open_stores(model, None, ServerSettings(**settings), path / name)
        self.workspace = Workspace(path, EnsembleSettings(), stores)
        self.workspace.repository.mkdir(parents=True)
        for name, model in stores.items():
            live = model.active.read_history().live
            self.workspace.add_release(model.active.open_snapshot(live), name, live.model_directory)
        self.manager = ReleaseManager(self.workspace, self)

    def release(self, name, model):
        self.manager.activate_release(name, model, model.manifest.engines[-1], ReleaseSettings(), ReadOptions())

    def read_served(self, name="first"):
        """Return the engine's content. Every step of the ensemble must be complete."""
        steps = [self.workspace.repository / f"{step}-{self.workspace.read_release(name)}" for step in STEPS]
        (content,) = {(step / "content").read_text() for step in steps}
        return content

    def read_stack(self, name):
        """Return the content of each release that a rollback can reach, and then of the live one."""
        store = self.workspace.models[name].active
        snapshots = map(store.open_snapshot, store.read_history().select_entries("previous", "live"))
        return [(snapshot.path / snapshot.manifest.engines[-1].file).read_text() for snapshot in snapshots]

    def wait_until_loaded(self, names):
        assert all((self.workspace.repository / name).is_dir() for name in names)

    def replay_golden(self, name, snapshot):
        if self.read_served(name) == BAD_CONTENT:
            raise CheckError(BAD_CONTENT)

    def wait_until_served(self, releases):
        pass


@pytest.fixture(autouse=True)
def use_small_releases(monkeypatch, tmp_path):
    monkeypatch.setenv(DATA_HOME_VARIABLE, str(tmp_path / "home"))
    monkeypatch.setattr("sentkit.triton.workspace.write_repository", write_small_repository)
    for name in ("prepare_engine", "select_engine"):
        monkeypatch.setattr(startup, name, lambda model_directory, _: model_directory.manifest.engines[-1])
    monkeypatch.setattr(os, "fsync", lambda _: None)


@contextmanager
def kill_at(call_index, is_sigkill):
    """Raise at that change to the file system. After SIGKILL no handler runs, so every later change raises too."""
    counter = itertools.count()

    def wrap_function(function):
        def call_function(*arguments, **keywords):
            if (index := next(counter)) == call_index or (is_sigkill and index > call_index):
                raise Killed
            return function(*arguments, **keywords)

        return call_function

    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for module, name in [(os, name) for name in ("rename", "replace", "mkdir", "rmdir", "unlink", "fsync")]:
            patch.setattr(module, name, wrap_function(getattr(module, name)))
        patch.setattr(shutil, "copyfile", wrap_function(shutil.copyfile))
        yield


@pytest.mark.parametrize("seed", range(6))
def test_live_release_always_passed_and_rollback_never_goes_forward(imported_model, tmp_path, seed):
    generator = random.Random(seed)
    candidates = [write_model(tmp_path / content, imported_model, content) for content in ("a", "b", "c", BAD_CONTENT)]
    server = SimulatedServer(tmp_path, [candidates[0].path, write_model(tmp_path / "copy", imported_model, "a").path])
    server.restart()
    stacks = {name: ["a"] for name in NAMES}
    for _ in range(50):
        name, candidate = generator.choice(NAMES), generator.choice([*candidates, None, None])
        before, content = stacks[name], candidate and candidate.path.name
        # After a killed rollback that was recorded but not served, the next rollback only completes it.
        entries = server.workspace.models[name].active.read_history().entries
        is_completion = server.read_served(name) != before[-1] and entries[-1].state == "rolled back"
        if not candidate:
            after = before if is_completion else before[:-1] or before
        elif content in (BAD_CONTENT, before[-1]):
            after = before
        else:
            after = [*before[-history.MAX_PREVIOUS_RELEASES :], content]
        is_finished, served_before = False, {name: server.read_served(name) for name in NAMES}
        with kill_at(generator.randrange(160 if candidate else 100), is_sigkill=generator.random() < 0.7):
            with suppress(CheckError if content == BAD_CONTENT else InputError if len(before) == 1 else ()):
                server.release(name, candidate) if candidate else server.manager.rollback_release(name)
            is_finished = True
        assert server.read_stack(name) in ([after] if is_finished else [before, after])
        stacks[name] = server.read_stack(name)
        assert server.read_served(name) in (served_before[name], before[-1], stacks[name][-1])
        if (event := generator.choice(["restart", "watchdog", "nothing"])) == "restart":
            server.restart()
        elif event == "watchdog":
            server.manager.synchronize_repository()
        assert {name: server.read_stack(name) for name in NAMES} == stacks
        served = [server.read_served(name) for name in NAMES]
        assert BAD_CONTENT not in served
        if is_finished or event != "nothing":
            assert served == [stacks[name][-1] for name in NAMES]
            assert len(list(server.workspace.repository.iterdir())) == len(NAMES) + len(STEPS) * len(set(served))


@pytest.fixture
def server(imported_model, tmp_path):
    simulated_server = SimulatedServer(tmp_path, [write_model(tmp_path / "model", imported_model, "a").path])
    simulated_server.restart()
    return simulated_server


def test_history_bounds_its_snapshots_and_entries(server, imported_model, tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_ENTRIES", 8)
    for index in range(10):
        server.release("first", write_model(tmp_path / "other", imported_model, str(index)))
    store = server.workspace.models["first"].durable
    assert [entry.state for entry in store.read_history().entries] == ["expired"] * 2 + ["previous"] * 5 + ["live"]
    assert len(list(store.path.glob("*/"))) == 6
    for expected in "87654":
        server.manager.rollback_release("first")
        assert server.read_served() == expected
    with pytest.raises(InputError, match="none to roll back to"):
        server.manager.rollback_release("first")
    assert len(list(store.path.glob("*/"))) == 1


def test_restart_without_a_release_serves_the_retrained_directory_and_stores_nothing(server, imported_model, tmp_path):
    write_model(tmp_path / "model", imported_model, "b")
    server.restart()
    assert (server.read_served(), "has no release history" in server.reason) == ("b", True)
    assert not (tmp_path / "home").exists()


def test_restart_never_serves_a_retrained_directory_that_was_refused(server, imported_model, tmp_path, caplog):
    with pytest.raises(CheckError):
        server.release("first", write_model(tmp_path / "model", imported_model, BAD_CONTENT))
    server.restart()
    assert server.read_served() == "a"
    assert "has changed, and is not live" in caplog.text


def test_history_belongs_to_one_port_and_directory_until_it_is_reset(server, imported_model, tmp_path, caplog):
    server.release("first", write_model(tmp_path / "other", imported_model, "b"))
    other_server = SimulatedServer(tmp_path / "other server", [write_model(tmp_path / "c", imported_model, "c").path])
    other_server.restart()
    assert other_server.read_stack("first") == ["c"]
    for settings, expected in [({"port": 9001}, "a"), ({"port": 0}, "a"), ({}, "b")]:
        server.restart(**settings)
        assert server.read_served() == expected
    assert "is not live, because a release or a rollback replaced it" in caplog.text
    for settings in ({"reset_history": True}, {}):
        server.restart(**settings)
        assert server.read_stack("first") == ["a"]
    assert list((tmp_path / "home").rglob(MANIFEST)) == []


def test_history_survives_an_upgrade_and_the_loss_of_every_model_directory(
    server, imported_model, tmp_path, monkeypatch
):
    server.release("first", write_model(tmp_path / "other", imported_model, "b"))
    for name in ("model", "other"):
        shutil.rmtree(tmp_path / name)
    monkeypatch.setattr("sentkit.runtime.manifest._hash_runtime_code", lambda _: "0" * 64)
    server.restart()
    assert (server.read_served(), server.workspace.read_release("first")[-4:]) == ("b", "0000")
    server.manager.rollback_release("first")
    server.restart()
    assert (server.read_served(), "since the rollback" in server.reason) == ("a", True)


@pytest.mark.parametrize(
    ("content", "message"),
    [("{", "is corrupt"), ('{"format_version": 1}', "is corrupt"), ('{"format_version": 99}', "Upgrade sentkit")],
)
def test_unreadable_history_is_an_error_until_it_is_reset(server, imported_model, tmp_path, content, message):
    server.release("first", write_model(tmp_path / "other", imported_model, "b"))
    (path,) = (tmp_path / "home").rglob("history.json")
    path.write_text(content)
    with pytest.raises(InputError, match=f"{message}.*reset_history"):
        server.restart()
    server.restart(reset_history=True)
    assert server.read_served() == "a"


def test_history_of_format_version_1_is_readable(tmp_path):
    entry = {"number": 3, "release": "0123456789ab", "state": "live", "engine": "onnxruntime-int8"}
    entry |= {"model_directory": "/models/模型", "activated_at": "2024-03-01T09:30:00Z", "rolled_back_at": None}
    (tmp_path / "history.json").write_text(json.dumps({"format_version": 1, "entries": [entry]}))
    assert history.ReleaseStore(tmp_path).read_history().live.model_dump(mode="json") == entry


def test_release_has_the_latest_tuned_settings_and_keeps_its_own_without_the_directory(
    server, imported_model, tmp_path
):
    model = write_model(tmp_path / "other", imported_model, "b")
    engine = model.manifest.engines[-1]

    def tune_model(threads):
        fields = {"engine": engine.key, "release_prefix": engine.release_prefix, "cpus": get_cpu_count()}
        fields |= {"budget_ms": 1, "batch_size": 1, "replica_request_rate": 1}
        save_tuning_result(model, TuningResult(**fields, settings=TunedSettings(threads=threads)))

    def read_threads_after_restart():
        server.restart()
        return int((server.workspace.repository / "first/config.pbtxt").read_text().split()[-1])

    tune_model(3)
    server.release("first", model)
    tune_model(5)
    assert read_threads_after_restart() == 5
    shutil.rmtree(model.path)
    assert read_threads_after_restart() == 3
