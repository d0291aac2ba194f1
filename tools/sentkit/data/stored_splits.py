"""The training sample and the validation split that are stored for a model."""

import json

from sentkit.data.posts import Posts
from sentkit.data.schema import Schema
from sentkit.io.model_files import get_private_directory, locate_private_file
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import VALID_SPLIT, ModelDirectory


def read_stored_split(model_directory: ModelDirectory, file_name: str) -> Posts:
    """Read the split `file_name` of `model_directory`, or return no posts if the model has none.

    The first key of a record is the text, the second is the aspect if the model takes one, and the others are head
    names, so no column is detected by its name. The tasks are the model's.
    """
    path = locate_private_file(model_directory.path, file_name)
    if not path.exists():
        return Posts(file_name, [], {})
    schema = Schema.from_model(model_directory.manifest)
    try:
        records = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        text_key, *keys = records[0]
        columns = {key: [str(record[key]) for record in records] for key in (text_key, *keys)}
        texts, aspects = columns.pop(text_key), None if schema.aspect_column is None else columns.pop(keys[0])
        return Posts(str(path), texts, columns, None, aspects, schema.tasks, schema.aspect_column)
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error!r}). Restore it from a copy, or delete it and pass files of posts."
        ) from error


def describe_missing_splits(model_directory: ModelDirectory) -> str | None:
    """Return a sentence that says so if `model_directory` has stored splits that are not on this machine."""
    directory = get_private_directory(model_directory.path)
    if not directory or locate_private_file(model_directory.path, VALID_SPLIT).exists():
        return None
    return (
        f"The model's own posts are not copied with its directory, and are not in {directory}, "
        "to which you can copy them from the machine that trained it."
    )
