"""A directory as a table: one file or one subdirectory for each label, whose name is the label."""

import re
from collections.abc import Iterator
from pathlib import Path

from sentkit.data.columns import LABEL_COLUMN, TEXT_COLUMN, ColumnSpec
from sentkit.data.compression import strip_compression_suffix
from sentkit.data.decoding import TextFile, detect_encoding
from sentkit.data.formats import check_fits_in_memory
from sentkit.data.table import EmptyTableError, Table, open_table_by_column
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError

IGNORED_NAME = re.compile(r"\.|~\$|__MACOSX|(readme|licen[cs]e)\b|thumbs\.db|desktop\.ini", re.IGNORECASE)
_SPLIT_NAME = re.compile(r"train(ing)?|val(id(ation)?)?|dev|test|eval", re.IGNORECASE)
# Fewer files than this, mostly of several lines, may be lists of posts rather than long posts.
_MIN_DOCUMENT_COUNT = 100


def open_label_directory(directory: Path, text_column: ColumnSpec, encoding: str | None = None) -> Table:
    """Load `directory` as a table with the columns text and label.

    Args:
        directory: Has either a file of posts for each label, or a subdirectory for each label with a file per post.
        text_column: The column of texts in files that are tables.
        encoding: The encoding of the text files. By default, it is detected.
    """
    files_by_label = _list_files_by_label(directory)
    labels = {path: label for label, paths in files_by_label.items() for path in paths}
    check_fits_in_memory(directory, list(labels))
    is_text = all(strip_compression_suffix(path).suffix.lower() in ("", ".txt") for path in labels)
    if is_text and len(labels) > len(files_by_label):
        texts = _iter_documents(directory, list(labels), encoding)
    else:
        texts = (text for path in labels for text in _iter_table_texts(path, text_column, encoding))
    rows = [[text, labels[path]] for path, text in texts]
    if not rows:
        raise EmptyTableError(f"{directory} has no rows. Pass files with at least one post.")
    logger.info("Reading the names in %s as labels: %s", directory, ", ".join(files_by_label)[:300])
    columns = [TEXT_COLUMN.name, LABEL_COLUMN.name]
    return Table(str(directory), columns, lambda: map(list, rows), len(rows), 0, None, "directory", path=directory)


def _list_entries(directory: Path) -> list[Path]:
    return sorted(path for path in directory.iterdir() if not IGNORED_NAME.match(path.name))


def _list_files_by_label(directory: Path) -> dict[str, list[Path]]:
    entries = _list_entries(directory)
    names = [strip_compression_suffix(path) for path in entries]
    if all(path.is_dir() for path in entries):
        files_by_label = {path.name: _list_entries(path) for path in entries}
    elif len({name.stem for name in names}) == 1 and not any(name.suffix in (".txt", ".csv") for name in names):
        # As in reviews.pos and reviews.neg.
        files_by_label = {name.suffix[1:]: [path] for name, path in zip(names, entries, strict=True)}
    else:
        files_by_label = {name.stem: [path] for name, path in zip(names, entries, strict=True)}
    if any(path.is_dir() for paths in files_by_label.values() for path in paths):
        cause = "has both files and subdirectories, or nested subdirectories"
    elif split_names := list(filter(_SPLIT_NAME.fullmatch, files_by_label)):
        cause = f'has "{split_names[0]}", which names a split, not a label'
    elif len(files_by_label) < max(2, len(entries)):
        cause = "has fewer than two labels, or two files of one name"
    else:
        return files_by_label
    raise InputError(
        f"The directory {directory} {cause}. Pass a file, or a directory with only one file or one subdirectory for "
        "each label, such as pos.txt and neg.txt."
    )


def _iter_table_texts(path: Path, text_column: ColumnSpec, encoding: str | None) -> Iterator[tuple[Path, str]]:
    """Yield `path` with each text in that file."""
    try:
        table = open_table_by_column(path, text_column, encoding)
    except EmptyTableError:
        logger.warning("Skipped %s, which has no rows", path)
        return
    if len(table.columns) > 1:
        raise InputError(
            f"{path} has several columns ({', '.join(table.columns)[:300]}), but the files in a directory of labels "
            "must have only texts. Pass the files themselves, not their directory."
        )
    yield from ((path, text) for text in table.read_columns([0])[0])


def _iter_documents(directory: Path, paths: list[Path], encoding: str | None) -> Iterator[tuple[Path, str]]:
    """Yield each of `paths` with its whole text."""
    # One post is too short for a reliable detection.
    shared_encoding = encoding or detect_encoding(paths)
    multiline_count = 0
    for path in paths:
        with TextFile.from_path(path, encoding, shared_encoding).open() as file:
            text = file.read().strip()
        multiline_count += "\n" in text
        yield path, text
    if len(paths) < min(_MIN_DOCUMENT_COUNT, 2 * multiline_count):
        raise InputError(
            f"Most files in {directory} have several lines, so a post may be either a line or a file. "
            "Put the posts of each label in one file, such as pos.txt, with one post on each line."
        )
