"""Opening posts, whether they are files or in memory."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from sentkit.data.columns import TEXT_COLUMN
from sentkit.data.label_directory import open_label_directory
from sentkit.data.table import Table, open_table_by_column
from sentkit.runtime.errors import InputError
from sentkit.settings import PostsSource


def list_sources(posts: PostsSource) -> list[PostsSource]:
    """Return the items of a list of paths or frames. Any other `posts`, such as a list of records, is one source."""
    posts = list(posts) if isinstance(posts, Iterator) else posts
    if isinstance(posts, list | tuple) and posts and all(_is_source(item) for item in posts):
        if any(isinstance(item, str) and _is_text(item) for item in posts):
            raise InputError(
                "A list of strings is read as paths, and one of these does not exist. "
                'To pass texts, write each as a record: {"text": "..."}.'
            )
        return list(posts)
    return [posts]


def describe_source(posts: PostsSource) -> str:
    """Return how a report refers to `posts`: by its paths, or by its type."""
    sources = list_sources(posts)
    return ", ".join(
        os.fspath(item) if isinstance(item, str | os.PathLike) else f"the {type(item).__name__}" for item in sources
    )


def _is_text(item: str) -> bool:
    """Whether `item` neither looks like a file name nor names a file. Path.exists would raise on a long text."""
    return not re.search(r"\.[A-Za-z]\w{1,7}$", item) and not os.path.exists(item)  # noqa: PTH110


def _is_source(item: object) -> bool:
    return isinstance(item, str | os.PathLike) or hasattr(item, "shape")


def open_table(
    source: PostsSource,
    text_column: str | None = None,
    encoding: str | None = None,
    *,
    aspect_column: str | None = None,
    in_memory: bool = False,
) -> Table:
    """Open one file, directory or frame of posts.

    Args:
        source: A file, a directory with a file or subdirectory for each label, a frame, a dataset or a list of records.
        text_column: The name or number of the column of texts. By default, it is found by its name.
        encoding: The encoding of a text file. By default, it is detected.
        aspect_column: The name of the column of aspects, which is then not detected as the column of texts.
        in_memory: Whether the caller will hold the whole file. One that is too large is then rejected unread.
    """
    text_spec = TEXT_COLUMN.without_alias(aspect_column).with_name(text_column)
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if path.is_dir():
            return open_label_directory(path, text_spec, encoding)
        return open_table_by_column(path, text_spec, encoding, in_memory=in_memory)
    from sentkit.data.frames import open_frame

    return open_frame(source, text_spec)
