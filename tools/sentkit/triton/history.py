"""The releases of one served model, stored with a copy of each that a rollback can reach.

`history.json` alone decides which release is live, and every change to it is one rename.
"""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from filelock import FileLock

from sentkit.io.manifest import write_manifest
from sentkit.io.model_files import PRIVATE_ID_FILE, TUNING_FILE, get_private_root
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.errors import CheckError, InputError, format_parameter
from sentkit.runtime.manifest import Engine, Record
from sentkit.runtime.model_directory import MANIFEST, TOKENIZER, ModelDirectory

FORMAT_VERSION = 1
MAX_PREVIOUS_RELEASES = 5
MAX_ENTRIES = 100
_HISTORY_FILE = "history.json"

ReleaseState = Literal["live", "previous", "rolled back", "expired"]


class HistoryEntry(Record):
    """One release. The field names are stored keys, and those of `sentkit releases --json`."""

    number: int
    release: str
    """The id that it had when it went live. An upgrade of sentkit changes the last four digits."""
    state: ReleaseState
    engine: str
    model_directory: str
    activated_at: datetime
    rolled_back_at: datetime | None = None


class History(Record):
    """The content of `history.json`. `entries` is in the order of release."""

    format_version: int = FORMAT_VERSION
    entries: tuple[HistoryEntry, ...] = ()

    @property
    def live(self) -> HistoryEntry:
        (entry,) = self.select_entries("live")
        return entry

    @property
    def previous(self) -> HistoryEntry | None:
        """The entry that a rollback would activate."""
        return next(reversed(self.select_entries("previous")), None)

    def select_entries(self, *states: ReleaseState) -> list[HistoryEntry]:
        """Return the entries that are in one of `states`."""
        return [entry for entry in self.entries if entry.state in states]

    def append_release(self, engine: Engine, source: Path) -> "History":
        """Return the history in which `engine`, of the model directory `source`, has replaced the live release."""
        retained = self.select_entries("previous", "live")
        states = {entry.number: "expired" for entry in retained}
        states |= {entry.number: "previous" for entry in retained[-MAX_PREVIOUS_RELEASES:]}
        entries = [entry.model_copy(update={"state": states.get(entry.number, entry.state)}) for entry in self.entries]
        if len(entries) >= MAX_ENTRIES:
            entries.remove(next(entry for entry in entries if entry.state != "previous"))
        new_entry = HistoryEntry(
            number=self.entries[-1].number + 1 if self.entries else 1,
            release=engine.release,
            state="live",
            engine=engine.key,
            model_directory=os.fsencode(source.absolute()).decode(errors="replace"),
            activated_at=_get_current_time(),
        )
        return History(entries=(*entries, new_entry))

    def revert_release(self) -> "History":
        """Return the history in which `previous` is live. No rollback returns to the release that it replaces."""
        assert self.previous
        updates: dict[int, dict[str, object]] = {
            self.live.number: {"state": "rolled back", "rolled_back_at": _get_current_time()},
            self.previous.number: {"state": "live"},
        }
        return History(entries=tuple(entry.model_copy(update=updates.get(entry.number)) for entry in self.entries))


@dataclass(frozen=True)
class ReleaseStore:
    """A directory with `history.json`, and a snapshot of each live or previous release under its number."""

    path: Path

    def has_history(self) -> bool:
        """Return whether a release has been stored."""
        return (self.path / _HISTORY_FILE).exists()

    def read_history(self) -> History:
        """Return the stored history. Raise InputError if it is corrupt, or has a newer format version."""
        path, reset_option = self.path / _HISTORY_FILE, format_parameter("reset_history", True)
        try:
            fields = json.loads(path.read_bytes())
            if fields["format_version"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {fields['format_version']}, and this sentkit reads up to "
                    f"{FORMAT_VERSION}. Upgrade sentkit, or serve with {reset_option} to discard the history."
                )
            if len((history := History.model_validate(fields)).select_entries("live")) == 1:
                return history
        except (ValueError, LookupError, TypeError):
            pass
        raise InputError(f"{path} is corrupt. Serve with {reset_option} to discard the history.")

    def open_snapshot(self, entry: HistoryEntry) -> ModelDirectory:
        """Return the snapshot of `entry`, which is live or previous."""
        return ModelDirectory(self.path / str(entry.number))

    def add_release(self, model_directory: ModelDirectory, engine: Engine, source: Path) -> None:
        """Store `engine` of `model_directory` as the live release. `source` is the directory that the user named."""
        with self._lock_store():
            history = (self.read_history() if self.has_history() else History()).append_release(engine, source)
            write_snapshot(model_directory, engine, self.path / str(history.live.number))
            self._commit_history(history)

    def revert_release(self, target: HistoryEntry) -> None:
        """Make `target`, which must be the previous release, the live one."""
        with self._lock_store():
            if (history := self.read_history()).previous != target:
                raise CheckError("Another command has changed the release history. See `sentkit releases`.")
            self._commit_history(history.revert_release())

    def copy_history(self, source: "ReleaseStore") -> None:
        """Store the history and the snapshots of `source`, unless this store has a history."""
        with self._lock_store():
            if not self.has_history():
                history = source.read_history()
                for entry in history.select_entries("previous", "live"):
                    snapshot = source.open_snapshot(entry)
                    write_snapshot(snapshot, snapshot.manifest.engines[-1], self.path / str(entry.number))
                self._commit_history(history)

    def delete_history(self) -> None:
        """Delete the history and its snapshots."""
        if self.path.exists():
            with self._lock_store():
                (self.path / _HISTORY_FILE).unlink(missing_ok=True)

    @contextmanager
    def _lock_store(self) -> Iterator[None]:
        """Exclude other writers, and afterwards delete each snapshot that the history does not refer to."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(self.path / ".lock"):
            try:
                yield
            finally:
                history = self.read_history() if self.has_history() else History()
                retained_names = {str(entry.number) for entry in history.select_entries("previous", "live")}
                for directory in self.path.glob("*/"):
                    if directory.name not in retained_names:
                        shutil.rmtree(directory, ignore_errors=True)

    def _commit_history(self, history: History) -> None:
        temporary_path = self.path / f".{_HISTORY_FILE}"
        temporary_path.write_text(history.model_dump_json(indent=2) + "\n", encoding="utf-8")
        # After a power failure, the history must not refer to a snapshot that was only in the page cache.
        _flush_paths(*self.path.rglob("*"), self.path)
        temporary_path.replace(self.path / _HISTORY_FILE)
        _flush_paths(self.path, self.path.parent)


def locate_durable_store(port: int, model_path: Path, engine_name: str | None) -> Path:
    """Return the store of the `serve` command that has `port`, the directory `model_path` and `engine_name`."""
    key = os.fsencode(f"{model_path.resolve()}\0{'-'.join((engine_name or '').lower().split())}")
    return get_private_root().with_name("releases") / f"{port}-{hashlib.sha256(key).hexdigest()[:16]}"


def write_snapshot(model_directory: ModelDirectory, engine: Engine, output_directory: Path) -> ModelDirectory:
    """Replace `output_directory` with a model directory that has only the files that serve `engine`, and return it."""
    shutil.rmtree(output_directory, ignore_errors=True)
    # The id lets a later gate find what the release was trained on.
    optional_names = [name for name in (TUNING_FILE, PRIVATE_ID_FILE) if (model_directory.path / name).is_file()]
    for name in {TOKENIZER, engine.file, *BACKENDS[engine.runtime].list_release_files(engine), *optional_names}:
        (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(model_directory.require_file(name), output_directory / name)
    manifest = model_directory.manifest.model_copy(update={"engines": (engine,), "graphs": {}})
    write_manifest(manifest, output_directory / MANIFEST)
    return ModelDirectory(output_directory)


def _get_current_time() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


def _flush_paths(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
