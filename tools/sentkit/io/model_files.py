"""Which files of a model are sentkit's, and where those that hold posts are stored.

The private files, which are the splits and the TF-IDF baseline, are in the user's data directory, so that a model
directory can be shared. It refers to them by a random id, which survives a rename, a move or a copy.
"""

import os
import re
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import get_args

from sentkit.io.atomic import reserve_temporary_path
from sentkit.io.destinations import Destination, DirectoryKind, check_destination
from sentkit.runtime.choices import Precision
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import ENCODER_CONFIG, MANIFEST, TOKENIZER, TRAIN_SAMPLE, VALID_SPLIT, WEIGHTS

DATA_HOME_VARIABLE = "SENTKIT_DATA_HOME"
PRIVATE_ID_FILE = "sentkit-private.id"
TRAINED_TEXTS_FILE = "splits/trained_texts.npz"
TUNING_FILE = "sentkit-tuning.json"
TUNE_REPORT = "reports/tune.html"

_FILE_NAMES = (TOKENIZER, ENCODER_CONFIG, WEIGHTS, PRIVATE_ID_FILE, TRAIN_SAMPLE, VALID_SPLIT, "floor.npz", ".lock")
_FILE_PATTERNS = (
    *map(re.escape, (*_FILE_NAMES, TRAINED_TEXTS_FILE, TUNING_FILE, TUNE_REPORT)),
    r"engines/([\w-]+-[0-9a-f]{12}\.\w+|timing-\w+\.cache)",
    rf"reports/(training\.json|distill\.html|[a-z]+-({'|'.join(get_args(Precision))})(-refused|-graph)?\.html)",
)
_MODEL_DIRECTORY = DirectoryKind("model directory", MANIFEST, lambda _: _FILE_PATTERNS)


def check_model_destination(output_directory: Path, inputs: Iterable[object], overwrite: bool) -> Destination:
    """Return `check_destination` of the model directory `output_directory`, with its `inputs` and `overwrite`."""
    return check_destination("output_directory", output_directory, inputs, overwrite, kind=_MODEL_DIRECTORY)


def get_private_root() -> Path:
    """Return the directory that has a subdirectory of private files for each model."""
    default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "sentkit")
    return Path(os.path.expanduser(os.environ.get(DATA_HOME_VARIABLE) or default), "private").absolute()  # noqa: PTH111


def check_private_root() -> None:
    """Raise InputError unless private files can be stored. Call it before the training that produces them."""
    root = get_private_root()
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        with reserve_temporary_path(root / PRIVATE_ID_FILE) as temporary_path:
            temporary_path.touch()
    except OSError as error:
        raise InputError(
            f"The model's splits cannot be stored in {root}: {error.strerror}. "
            f"Set the environment variable {DATA_HOME_VARIABLE} to a writable directory."
        ) from error


@contextmanager
def create_private_directory(model_path: Path) -> Iterator[Path]:
    """Yield a new directory for the private files of the model at `model_path`. It is deleted if the block fails."""
    check_private_root()
    directory = get_private_root() / uuid.uuid4().hex
    directory.mkdir()
    try:
        yield directory
        (model_path / PRIVATE_ID_FILE).write_text(f"{directory.name}\n", encoding="ascii")
    except BaseException:
        shutil.rmtree(directory, ignore_errors=True)
        raise


def get_private_directory(model_path: Path) -> Path | None:
    """Return the private directory of the model at `model_path`, which may not exist here, or None if it has no id."""
    id_path = model_path / PRIVATE_ID_FILE
    match = re.fullmatch(rb"[0-9a-f]{32}", id_path.read_bytes().strip()) if id_path.is_file() else None
    return get_private_root() / match[0].decode() if match else None


def locate_private_file(model_path: Path, name: str) -> Path:
    """Return the path of the private file `name`, which may not exist. One in `model_path` itself has priority."""
    directory = None if (model_path / name).exists() else get_private_directory(model_path)
    return (directory or model_path) / name
