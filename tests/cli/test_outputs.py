"""No command that writes loses its input, a user's file or an earlier output."""

import errno
import resource
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
from kill_states import check_kill_states, read_tree

from sentkit.data.splitting import write_splits
from sentkit.engines import store
from sentkit.reporting.page import Page

FP32 = ("--runtime=onnxruntime", "--precision=fp32")


@contextmanager
def limit_file_size(size_bytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@pytest.mark.parametrize("command", ["train", "import", "distill", "split", "package"])
def test_a_command_that_writes_a_directory_loses_nothing(cli, tmp_path, int8_model, base, posts_file, command):
    target, source = tmp_path / "output", posts_file
    if command == "split":
        write_splits(posts_file, target)
    elif command == "package":
        source = int8_model.path
        assert cli("package", source, "--out", target, "--name=earlier").status == 0
    else:
        shutil.copytree(int8_model.path, target)
    if command == "import":
        source = Path(tiny.save_checkpoint(tmp_path / "checkpoint"))
    arguments = {
        "train": ["train", "--base", base, "--epochs=1", "--layers=1", "--no-check"],
        "distill": [
            "distill",
            "--layers=1",
            "--time-budget=0.001",
            "--max-drop=100",
            "--min-agreement=0",
            int8_model.path,
        ],
        "split": ["data", "split", "--ratios=8:2:0"],
    }.get(command, [command])
    inner_source = (shutil.copytree if source.is_dir() else shutil.copy)(source, target / f"source{source.suffix}")
    (tmp_path / "documents").mkdir()
    (tmp_path / "documents/notes.txt").write_text("user data")
    before = read_tree(tmp_path)
    for options, cause in (
        ([inner_source, "--out", target, "--overwrite"], "which is an input"),
        ([source, "--out", tmp_path / "documents", "--overwrite"], "exists and is not a"),
        ([source, "--out", tmp_path / "documents/notes.txt", "--overwrite"], "exists and is not a"),
        ([source, "--out", target], "add --overwrite"),
    ):
        result = cli(*arguments, *options)
        assert (result.status, cause in result.err) == (2, True), result.err
    assert read_tree(tmp_path) == before

    with check_kill_states(target):
        assert cli(*arguments, source, "--out", target, "--overwrite").status == 0
    assert read_tree(inner_source) == read_tree(source)
    stale_paths = [".lock", "test.jsonl", "earlier", "../output.sentkit-1"]
    if command == "distill":  # a student has its own engine and report
        stale_paths += [path.relative_to(int8_model.path) for path in int8_model.path.glob("engines/*")]
    else:
        stale_paths += ["engines", "reports/onnxruntime-int8.html"]
    assert not [path for path in stale_paths if (target / path).exists()]


@pytest.mark.parametrize("command", ["evaluate", "build-engine"])
def test_a_command_that_writes_a_report_loses_nothing(cli, tmp_path, model, posts_file, command):
    source, notes, page = (
        shutil.copy(posts_file, tmp_path / "posts.csv"),
        tmp_path / "notes.html",
        tmp_path / "page.html",
    )
    arguments = [command, model.path, *([*FP32, "--eval"] if command == "build-engine" else []), source, "--html"]
    notes.write_text("<!doctype html><p>user data")
    before = read_tree(tmp_path)
    for options, cause in (
        ([source, "--overwrite"], "which is an input"),
        ([model.path / "sentkit.json", "--overwrite"], "which is an input"),
        ([notes], "add --overwrite"),
    ):
        result = cli(*arguments, *options)
        assert (result.status, cause in result.err) == (2, True), result.err
    assert read_tree(tmp_path) == before

    Page("An earlier report", [], []).write_html(page)
    for path, *options in [[notes, "--overwrite"], *([[page]] if command == "evaluate" else [])]:
        with check_kill_states(path):
            assert cli(*arguments, path, *options).status == 0


def test_train_reports_a_failed_write_and_keeps_the_earlier_model(cli, model, base, posts_file):
    before = read_tree(model.path.parent)
    with limit_file_size(20_000):
        result = cli("train", posts_file, "--base", base, "--epochs=1", "--out", model.path, "--overwrite")
    assert (result.status, "File too large" in result.err, "free space" in result.err) == (2, True, True)
    assert read_tree(model.path.parent) == before


def test_build_engine_leaves_no_report_and_no_engine_after_a_failed_write(cli, model, monkeypatch):
    def raise_disk_full(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = read_tree(model.path)
    monkeypatch.setattr(store, "write_manifest", raise_disk_full)
    result = cli("build-engine", model.path, *FP32)
    assert (result.status, "No space left" in result.err) == (2, True)
    assert read_tree(model.path) == before
