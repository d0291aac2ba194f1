"""The private directory of one Triton process, and the changes to its model repository.

Triton polls the repository, so each change is a rename of something complete.
"""

import os
import re
import shlex
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from pydantic import TypeAdapter, ValidationError

from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.errors import CheckError, InputError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.triton.history import ReleaseStore
from sentkit.triton.model_set import move_release
from sentkit.triton.repository import CONFIG, write_repository
from sentkit.triton.server_directory import PREFIX, WORKSPACE_FILE
from sentkit.triton.settings import EnsembleSettings
from sentkit.triton.tuned_settings import apply_tuned_settings

TRIAL_PREFIX = "trial-"
"""With a release id, names the ensemble through which a release is checked before it is live."""


@dataclass(frozen=True)
class ModelStores:
    """Where the releases of one served model are. They are `temporary` until the first `release` command."""

    model_path: Path
    """The resolved directory that `serve` was given."""
    temporary: ReleaseStore
    durable: ReleaseStore | None
    """None for a server on an arbitrary port, which no later command can restart."""

    @property
    def active(self) -> ReleaseStore:
        return self.durable if self.durable and self.durable.has_history() else self.temporary

    def persist_history(self) -> None:
        """Move the history to the durable store, if there is one."""
        if self.durable:
            self.durable.copy_history(self.temporary)
            self.temporary.delete_history()


@dataclass(frozen=True)
class Workspace:
    """The directory `path` of a Triton that serves `models`, by name, each with the settings `ensemble`."""

    path: Path
    ensemble: EnsembleSettings
    models: dict[str, ModelStores]
    triton_backends: tuple[str, ...] = ()

    def write_settings(self) -> None:
        """Store the fields in `path`, for `from_directory` in another process."""
        (self.path / WORKSPACE_FILE).write_bytes(TypeAdapter(Workspace).dump_json(self))

    @classmethod
    def from_directory(cls, path: Path) -> Self | None:
        """Return the workspace at `path`, or None unless it belongs to a server that this user runs."""
        settings = path / WORKSPACE_FILE
        if not (path.name.startswith(PREFIX) and os.access(settings, os.W_OK) and path.stat().st_uid == os.getuid()):
            return None
        try:
            return TypeAdapter(cls).validate_json(settings.read_bytes())
        except ValidationError:
            raise InputError("The server was started by another version of sentkit. Restart it first.") from None

    @property
    def repository(self) -> Path:
        return self.path / "models"

    @property
    def scratch_directory(self) -> Path:
        """For files that are being written or deleted. Only the holder of the workspace's lock uses it."""
        return self.path / "scratch"

    def add_release(
        self, snapshot: ModelDirectory, name: str, source: str | Path, trial_name: str | None = None
    ) -> list[str]:
        """Add the steps of `snapshot` for the model `name`, and their ensemble. Return the names of these models.

        The ensemble is called `trial_name` if that is given.
        While the model directory `source` has the same engine, its tuned settings apply, and not the snapshot's.
        """
        engine, staged = snapshot.manifest.engines[-1], self.scratch_directory / "staged"
        native = BACKENDS[engine.runtime].native
        is_usable = native and native.name in self.triton_backends
        shutil.rmtree(staged, ignore_errors=True)
        tuned_directory = snapshot
        with suppress(InputError, OSError):
            original = ModelDirectory(source)
            if engine.release_prefix in (other.release_prefix for other in original.manifest.engines):
                tuned_directory = original
        settings = replace(apply_tuned_settings(tuned_directory, engine, self.ensemble), tuned=False)
        write_repository(snapshot, engine, staged, settings, native if is_usable else None, served_name=name)
        # Triton would reload a step when Python writes its bytecode. A file named __pycache__ prevents the write.
        for directory in {module.parent for module in staged.rglob("*.py")}:
            (directory / "__pycache__").touch()
        names = move_release(staged, engine.release, self.repository, trial_name or name)
        shutil.rmtree(staged)
        return names

    def read_release(self, name: str) -> str:
        """Return the release whose steps the ensemble `name` refers to."""
        config = (self.repository / name / CONFIG).read_text(encoding="utf-8")
        return str(re.findall(r'model_name: "\w+-([0-9a-f]{12})"', config)[0])

    def replace_ensemble(self, name: str, source_name: str) -> None:
        """Give the ensemble `name` the config of the ensemble `source_name`."""
        self.scratch_directory.mkdir(exist_ok=True)
        copy = shutil.copyfile(self.repository / source_name / CONFIG, self.scratch_directory / CONFIG)
        copy.replace(self.repository / name / CONFIG)

    def list_unused_models(self) -> list[str]:
        """Return the trial ensembles, and then the steps that no served model refers to."""
        releases = {self.read_release(name) for name in self.models}
        names = [path.name for path in self.repository.iterdir() if path.name not in self.models]
        trial_names = [name for name in names if name.startswith(TRIAL_PREFIX)]
        return trial_names + [
            name for name in names if name not in trial_names and name.rpartition("-")[2] not in releases
        ]

    def remove_unused_models(self) -> None:
        """Remove the models of `list_unused_models`, and the scratch directory."""
        shutil.rmtree(self.scratch_directory, ignore_errors=True)
        self.scratch_directory.mkdir()
        for name in self.list_unused_models():
            (self.repository / name).rename(self.scratch_directory / name)
        shutil.rmtree(self.scratch_directory)

    @contextmanager
    def translate_error_paths(self, sources: Mapping[ModelDirectory, str | Path]) -> Iterator[None]:
        """Within the block, make error messages name the original directory, in `sources`, of a snapshot or a step."""
        try:
            yield
        except CheckError as error:
            message = str(error)
            for snapshot, source in sources.items():
                step_pattern = rf"{re.escape(str(self.repository))}/\w+-{snapshot.manifest.engines[-1].release}/1"
                pattern = f"{step_pattern}|{re.escape(shlex.quote(str(snapshot.path)))}"
                message = shlex.quote(str(source)).join(re.split(pattern, message))
            raise type(error)(message) from error
