import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from kill_states import check_kill_states, read_tree

from sentkit.io import directories
from sentkit.io.destinations import DirectoryKind, check_destination
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.model_directory import ModelDirectory

KIND = DirectoryKind("test output", "marker", lambda _: ["data", "extra"])
KILLED_PROGRAM = """
import os, signal, sys
from pathlib import Path
from sentkit.io import directories

def rename_and_kill(source, target, rename=os.rename):
    rename(source, target)
    os.kill(os.getpid(), signal.SIGKILL)

directories._exchange_atomically, os.rename = lambda *_: False, rename_and_kill
directories.replace_directory(Path(sys.argv[1]), Path(sys.argv[2]), {}, [])
"""


def write_files(directory, **contents):
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in contents.items():
        (directory / name).write_text(content)
    return directory


def write_output(destination, **contents):
    with destination.write_atomically() as temporary_path:
        write_files(temporary_path, marker="new", **contents)


@pytest.fixture
def target(tmp_path):
    return write_files(tmp_path / "output", marker="old", data="old")


@pytest.mark.parametrize("spelling", ["symlink", "hard_link", "alias/data", "output/../output/data", "~/output/data"])
def test_an_input_is_never_replaced_under_any_spelling(tmp_path, target, monkeypatch, spelling):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("symlink").symlink_to("output/data")
    Path("hard_link").hardlink_to("output/data")
    Path("alias").symlink_to("output")
    for path, inputs, kind in (
        (target / "data", [spelling], None),
        (Path(spelling).expanduser(), [None, [{"text": "a record"}], ["out*/d*"]], None),
        (target, [[spelling]], KIND),
    ):
        with pytest.raises(ParameterError, match="which is an input"):
            check_destination("output_path", path, inputs, overwrite=True, kind=kind)


def test_a_file_of_an_input_directory_is_never_replaced_but_a_new_one_may_be_added(target):
    with pytest.raises(ParameterError, match="which is an input"):
        check_destination("output_path", target / "data", [target], overwrite=True)
    check_destination("output_path", target / "new" / "page.html", [target])
    assert not (target / "new").exists()


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_output(tmp_path, overwrite):
    destination = check_destination("output_path", tmp_path / "rows.csv", overwrite=overwrite)
    (tmp_path / "rows.csv").write_text("user data")
    with pytest.raises(ParameterError, match=r"output is in .*rows\.sentkit-1\.csv"):
        destination.write_text("output")
    assert read_tree(tmp_path) == {"rows.csv": b"user data", "rows.sentkit-1.csv": b"output"}


def test_a_symlink_is_written_through_in_the_format_of_its_own_name(tmp_path):
    (tmp_path / "rows.csv").symlink_to("blob")
    with check_destination("output_path", tmp_path / "rows.csv").write_atomically() as temporary_path:
        temporary_path.write_text(temporary_path.suffix)
    assert read_tree(tmp_path) == {"rows.csv": b".csv", "blob": b".csv"}


@pytest.mark.parametrize("has_system_support", [False, True])
def test_replacing_a_directory_keeps_what_sentkit_did_not_write(tmp_path, target, monkeypatch, has_system_support):
    def reject_link(*arguments, **keywords):
        raise PermissionError

    if not has_system_support:
        monkeypatch.setattr(os, "link", reject_link)
    write_files(target, extra="old", notes="before")
    write_files(target / "secret", key="key").chmod(0o700)
    (target / "empty").mkdir()
    (target / "link").symlink_to(write_files(tmp_path / "elsewhere", file="linked"))
    destination = check_destination("output_directory", target, overwrite=True, kind=KIND)
    write_files(target, log="during")
    with check_kill_states(target, has_exchange=has_system_support):
        write_output(destination, data="new")
    expected = {"marker": b"new", "data": b"new", "notes": b"before", "log": b"during", "secret/key": b"key"}
    assert read_tree(target) == expected
    assert (target / "link/file").exists() and (target / "empty").is_dir()
    assert (target / "secret").stat().st_mode & 0o777 == 0o700
    assert sorted(path.name for path in tmp_path.iterdir()) == ["elsewhere", "output"]


@pytest.mark.parametrize("appeared", [{"marker": "another run"}, {"data": "user data"}])
def test_a_directory_that_becomes_occupied_is_kept_and_so_is_the_output(tmp_path, appeared):
    destination = check_destination("output_directory", tmp_path / "v1.5", overwrite=True, kind=KIND)
    expected = read_tree(write_files(tmp_path / "v1.5", **appeared))
    with pytest.raises(ParameterError, match=r"output is in .*v1\.5\.sentkit-1"):
        write_output(destination, data="new")
    assert read_tree(tmp_path / "v1.5") == expected
    assert read_tree(tmp_path / "v1.5.sentkit-1") == {"marker": b"new", "data": b"new"}


def test_a_file_that_appears_just_before_the_exchange_is_kept(target, monkeypatch):
    monkeypatch.setattr(directories, "_exchange_atomically", lambda *_: not write_files(target, late="late"))
    write_output(check_destination("output_directory", target, overwrite=True, kind=KIND))
    assert read_tree(target.parent) == {"output/marker": b"new", "output.sentkit-1/late": b"late"}


def test_an_interrupt_between_the_renames_restores_the_old_directory_and_keeps_the_new(target, monkeypatch):
    def rename_and_interrupt(source, destination, rename=os.rename):
        rename(source, destination)
        if source == target:
            raise KeyboardInterrupt

    monkeypatch.setattr(directories, "_exchange_atomically", lambda *_: False)
    monkeypatch.setattr(os, "rename", rename_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        write_output(check_destination("output_directory", target, overwrite=True, kind=KIND))
    expected = {"output/marker": b"old", "output/data": b"old", "output.sentkit-1/marker": b"new"}
    assert read_tree(target.parent) == expected


def test_the_next_command_restores_a_directory_after_a_sigkill_between_the_renames(tmp_path, target):
    source = write_files(tmp_path / "output.sentkit-1", marker="new")
    expected = read_tree(tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED_PROGRAM, source, target]).returncode == -signal.SIGKILL
    with pytest.raises(InputError, match=r"rename .*output\.sentkit-old"):
        ModelDirectory(target)
    with pytest.raises(ParameterError, match="already is a test output"):
        check_destination("output_directory", target, kind=KIND)
    assert read_tree(tmp_path) == expected
