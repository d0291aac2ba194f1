"""The files of a Hugging Face checkpoint: a local directory, or one commit of a hub repository."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers.utils import cached_file

from sentkit.runtime.errors import InputError, ParameterError, SentkitError


class CheckpointFiles:
    """The files of the checkpoint `name` at `revision`. Each is downloaded when it is first requested.

    Attributes:
        commit: The commit of the first file found on the hub, from which all later files come. None for a directory.
    """

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name, self.is_local = name, Path(name).is_dir()
        self.commit: str | None = None
        self._revision = revision
        if revision is not None and self.is_local:
            raise ParameterError("revision", revision, f"applies to a hub name, and {name} is a directory. Omit it.")

    def find_file(self, file_name: str) -> Path | None:
        """Return the local path of `file_name`, or None if the checkpoint has no such file."""
        with self.translate_errors(f"file {file_name}"):
            path = cached_file(
                self.name,
                file_name,
                revision=self.commit or self._revision,
                _raise_exceptions_for_missing_entries=False,
            )
        if path is not None and self.commit is None and not self.is_local:
            self.commit = Path(path).parent.name  # the hub's cache stores a file as snapshots/COMMIT/NAME
        return None if path is None else Path(path)

    def read_json(self, file_name: str) -> dict[str, Any] | None:
        """Return the JSON object in `file_name`, or None if the checkpoint has no such file."""
        if (path := self.find_file(file_name)) is None:
            return None
        with self.translate_errors(f"file {file_name}"):
            return dict(json.loads(path.read_bytes()))

    def make_read_error(self, problem: str) -> InputError:
        """Return an error that states `problem`, and what to check."""
        if self.is_local:
            return InputError(f"{problem}. Save the model and its tokenizer there with `save_pretrained`.")
        subject = "the name" if self._revision is None else f'the name, the revision "{self._revision}"'
        return InputError(
            f"{problem}. It is not a local directory: check {subject}, and that huggingface.co can be reached."
        )

    @contextmanager
    def translate_errors(self, component: str) -> Iterator[None]:
        """Within the block, turn a library's failure to read `component` into an InputError."""
        transformers.logging.set_verbosity_error()
        try:
            yield
        except (SentkitError, ModuleNotFoundError, MemoryError):
            raise
        except Exception as error:  # tokenizers raises the base class, and a malformed file can cause any other
            cause = " ".join(str(error).strip().splitlines()[:2]).rstrip(".") or type(error).__name__
            raise self.make_read_error(f"Cannot read the {component} of {self.name}: {cause}") from error
