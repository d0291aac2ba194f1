"""The files of a model directory, and the detection of stale artifacts."""

import hashlib
import os
import shlex
from functools import cached_property
from pathlib import Path

from .errors import InputError
from .hashing import compute_sha256
from .manifest import Artifact, Engine, Manifest

MANIFEST = "sentkit.json"
TOKENIZER = "tokenizer.json"
ENCODER_CONFIG = "encoder.json"
WEIGHTS = "weights.safetensors"
TRAIN_SAMPLE = "splits/train_sample.jsonl"
VALID_SPLIT = "splits/valid.jsonl"
BACKUP_SUFFIX = ".sentkit-old"
"""Ends the name of a directory between the two renames that replace it."""


class ModelDirectory:
    """The model directory at `path`, with its parsed `manifest`."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        if not (self.path / MANIFEST).is_file():
            if (backup_path := Path(f"{self.path.resolve()}{BACKUP_SUFFIX}")).is_dir() and not self.path.exists():
                raise InputError(
                    f"{self.path} does not exist, because a command was killed while it replaced it. Run that "
                    f"command again, or rename {backup_path} to {self.path} to restore the earlier model."
                )
            cause = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise InputError(
                f"{self.path} is not a model directory: it {cause}. Make one with `sentkit train` or `sentkit import`."
            )
        self.manifest = Manifest.from_file(self.path / MANIFEST)

    def __fspath__(self) -> str:
        return str(self.path)

    def require_file(self, name: str) -> Path:
        """Return the path of the file `name`. Raise InputError if it is missing."""
        if not (path := self.path / name).is_file():
            raise InputError(f"{path} is missing. Restore it from a copy of the model directory.")
        return path

    @cached_property
    def fingerprint(self) -> str:
        """A hash of everything that determines the model's predictions and the shapes of its engines."""
        return self.compute_fingerprint(self.manifest)

    def compute_fingerprint(self, manifest: Manifest) -> str:
        """Return the `fingerprint` that this directory's weights have with `manifest`."""
        settings = manifest.model_dump_json(
            include={"text", "heads", "max_batch_size"},
            exclude_defaults=True,  # so that a setting added later does not make every engine stale
        )
        hashes = [compute_sha256(self.require_file(name)) for name in (WEIGHTS, ENCODER_CONFIG)]
        return hashlib.sha256("\n".join([settings, *hashes]).encode()).hexdigest()

    def find_artifact_error(self, artifact: Artifact) -> str | None:
        """Return why `artifact` is stale or missing, or None if it is usable."""
        if not (self.path / artifact.file).is_file():
            return "its file is missing"
        if artifact.source != self.fingerprint:
            return "the model has changed since it was built"
        if artifact.sha256 != compute_sha256(self.path / artifact.file):
            return "its file has changed since it was measured"
        return None

    def format_error_message(self, engine: Engine, cause: str) -> str:
        """Return a message that rejects `engine` for `cause`, with the command that rebuilds it."""
        return (
            f"The {engine.name} engine cannot be used: {cause}. Rebuild it with `sentkit build-engine "
            f"{shlex.quote(str(self.path))} --runtime {engine.runtime} --precision {engine.precision}`."
        )
