"""Releases, rollbacks and restarts on the real Triton. benchmarks/releases.py runs longer sequences."""

import shutil

import pytest
import tiny
from scenarios import generate_load
from serve_process import list_server_files, start_serve

import sentkit
from sentkit.data.posts import Posts
from sentkit.io.manifest import write_manifest
from sentkit.io.model_files import PRIVATE_ID_FILE
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory
from sentkit.serving.local import LocalModel
from sentkit.triton.server import find_free_ports
from sentkit_client import Client

TEXTS = tiny.SAMPLE.texts


def copy_model(model_directory, path, heads=None, **engine_fields):
    """Return a copy of `model_directory` at `path`, with other `heads` and `engine_fields`, that is not stale."""
    manifest = model_directory.manifest.model_copy(update={"heads": heads} if heads else {})
    write_manifest(manifest, shutil.copytree(model_directory.path, path) / MANIFEST)
    engine = manifest.engines[-1].model_copy(update={"source": ModelDirectory(path).fingerprint, **engine_fields})
    write_manifest(manifest.model_copy(update={"engines": (engine,)}), path / MANIFEST)
    return path


def test_release_rejection_and_rollback_fail_no_call_and_affect_only_their_name(
    int8_model, model, imported_model, posts_file, tmp_path, cli
):
    first, second = int8_model.manifest.engines[-1].release, imported_model.manifest.engines[-1].release
    expected = {
        release: dict(zip(TEXTS, LocalModel(model_directory.path).classify(TEXTS), strict=True))
        for release, model_directory in ((first, int8_model), (second, imported_model))
    }
    golden = imported_model.manifest.engines[-1].golden
    golden = tuple(sample.model_copy(update={"probabilities": (2.0, 2.0)}) for sample in golden)
    corrupt_path = copy_model(imported_model, tmp_path / "corrupt", golden=golden)
    label_head, language_head = int8_model.manifest.heads
    biased_heads = (label_head.model_copy(update={"thresholds": (1e-9, 1.0)}), language_head)
    biased_path = copy_model(int8_model, tmp_path / "biased", biased_heads)
    (biased_path / PRIVATE_ID_FILE).unlink()
    Posts("new", [f"{text} ." for text in tiny.SAMPLE.texts], tiny.SAMPLE.labels).write_file(
        new_file := tmp_path / "new.jsonl"
    )

    with (
        sentkit.run_server([int8_model.path, model.path], port=0) as server,
        Client(server.url, model="模型 two", retries=0) as client,
        Client(server.url, model="model", retries=0) as other_client,
        generate_load(client, TEXTS, 2) as calls,
        generate_load(other_client, TEXTS, 1) as other_calls,
    ):

        def run_command(*arguments, status=0):
            result = cli(*arguments, "--url", server.url, "--name", "模型 two")
            assert result.status == status, result.err
            return result.out if status == 0 else result.err

        assert "several models (模型 two, model). Choose one with --name" in cli("rollback", "--url", server.url).err
        assert "none to roll back to" in run_command("rollback", status=2)
        assert "add --allow-new-labels" in run_command("release", imported_model.path, status=1)
        message = run_command("release", corrupt_path, "--allow-new-labels", status=1)
        assert all(part in message for part in ("the live one stays", "golden texts", f"build-engine {corrupt_path} "))
        assert "is worse than the live release" in run_command("release", biased_path, "--eval", new_file, status=1)
        # The candidate has no record of its training posts, so only the live release can detect these.
        assert "Excluding 180 posts" in run_command("release", biased_path, "--eval", posts_file, status=1)
        assert client.classify("a").release == first
        output = run_command("release", imported_model.path, "--allow-new-labels")
        assert (output, client.classify("a").release) == (f"Release {second} is live, in place of {first}.\n", second)
        calls.wait_for_results(20)
        assert run_command("rollback") == f"Release {first} is live, in place of {second}.\n"
        assert client.classify("a").release == first
        assert "live already" in run_command("release", int8_model.path)
        assert "rolled back" in run_command("releases")
        histories = cli("releases", "--url", server.url, "--json").json()
        assert {name: [(entry["release"], entry["state"]) for entry in histories[name]] for name in histories} == {
            "模型 two": [(second, "rolled back"), (first, "live")],
            "model": [(first, "live")],
        }
        calls.wait_for_results(20)

    assert calls.errors + other_calls.errors == []
    assert {result.release for _, result in calls.results} == {first, second}
    assert {result.release for _, result in other_calls.results} == {first}
    for text, result in calls.results[::7]:
        assert result.probabilities == pytest.approx(expected[result.release][text].probabilities, abs=0.01)


def test_live_release_and_history_survive_a_crash_of_triton_and_a_kill_of_every_process(
    model, imported_model, tmp_path, monkeypatch, cli
):
    first, second = model.manifest.engines[-1].release, imported_model.manifest.engines[-1].release
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    arguments = (model.path, "--port", find_free_ports(tiny.ANY_PORT)["grpc"], "--", "--metrics-interval-ms=1234")
    with start_serve(*arguments) as serve:
        assert cli("release", imported_model.path, "--url", serve.url, "--allow-new-labels").status == 0
        shutil.rmtree(model.path)
        (triton := serve.find_process(r"\S*tritonserver ")).kill()
        triton.wait(60)
        assert serve.fetch_release() == second
        assert "--metrics-interval-ms=1234" in serve.find_process(r"\S*tritonserver ").cmdline()
        serve.kill_all()
    directory = min(tmp_path.glob("sentkit-*"))
    assert len(list_server_files(directory)) > 2

    with start_serve(*arguments) as serve:
        assert list_server_files(directory) == []
        assert serve.reason.startswith(f'"sentiment" is release {second}. It is from {imported_model.path}, live since')
        assert serve.fetch_release() == second
        assert sentkit.rollback_release(serve.url) == (second, first)
        assert "none to roll back to" in cli("rollback", "--url", serve.url).err
        assert serve.fetch_release() == first
