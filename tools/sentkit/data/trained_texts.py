"""The record of the texts that a model was trained on, for detecting their overlap with evaluation data."""

import zipfile
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from numpy.typing import NDArray

from sentkit.data.sampling import make_text_key
from sentkit.data.stored_splits import read_stored_split
from sentkit.io.model_files import TRAINED_TEXTS_FILE, locate_private_file
from sentkit.runtime.aspects import ModelInput, get_text
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import TRAIN_SAMPLE, ModelDirectory


@dataclass(frozen=True, eq=False)
class TrainedTexts:
    """A set of texts, held as 64-bit hashes that ignore letter case, spacing and aspects."""

    hashes: NDArray[np.uint64]
    """Sorted and distinct. They are stored, so a change to `make_text_key` invalidates existing records."""
    is_complete: bool = True
    """False if the model, or one that it derives from, was also trained on texts that are not in `hashes`."""

    def __len__(self) -> int:
        return len(self.hashes)

    @classmethod
    def from_texts(cls, texts: Iterable[ModelInput], is_complete: bool = True) -> Self:
        """Return the set of `texts`. The aspect of a pair is ignored."""
        return cls(np.unique(_hash_texts(texts)), is_complete)

    @classmethod
    def load(cls, model_directory: ModelDirectory) -> Self:
        """Return the record of `model_directory`. Without one, return its stored training sample as incomplete."""
        path = locate_private_file(model_directory.path, TRAINED_TEXTS_FILE)
        if not path.exists():
            return cls.from_texts(read_stored_split(model_directory, TRAIN_SAMPLE).texts, is_complete=False)
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                return cls(arrays["hashes"].astype(np.uint64, casting="equiv"), bool(arrays["is_complete"]))
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{path} is damaged. Restore it from a copy, or delete it to continue with an incomplete record of "
                "the model's training texts."
            ) from error

    def save(self, private_directory: Path) -> None:
        """Write the record into a model's `private_directory`."""
        path = private_directory / TRAINED_TEXTS_FILE
        path.parent.mkdir(exist_ok=True)
        np.savez(path, hashes=self.hashes, is_complete=self.is_complete)

    def merge_with(self, other: "TrainedTexts") -> Self:
        """Return the union with `other`, which is complete only if both are."""
        return type(self)(np.union1d(self.hashes, other.hashes), self.is_complete and other.is_complete)

    def find_rows(self, texts: Iterable[ModelInput]) -> NDArray[np.bool_]:
        """Return a mask that is True for each of `texts` that is in the set."""
        return np.isin(_hash_texts(texts), self.hashes)


def _hash_texts(texts: Iterable[ModelInput]) -> NDArray[np.uint64]:
    return np.fromiter((int(make_text_key(get_text(text)), 16) for text in texts), np.uint64)
