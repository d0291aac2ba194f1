"""Predictions for whole files. They go to journals first, so that a killed run resumes."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from sentkit.data.columns import find_free_name
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.data.writer import check_writable, write_rows
from sentkit.io.destinations import Destination, check_destination
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.serving.aspects import AspectSource
from sentkit.serving.bulk import (
    Classifier,
    check_free_columns,
    classify_rows,
    list_output_columns,
    make_output_cells,
)
from sentkit.serving.inputs import InputFile, InputReader, expand_inputs, get_file_id
from sentkit.serving.journal import Journal
from sentkit.serving.outputs import (
    assign_output_paths,
    is_output_directory,
    list_column_keys,
    unite_columns,
    unite_sources,
)
from sentkit.serving.receipts import get_sidecar_path, is_prediction_output, read_job_key, write_receipt
from sentkit.serving.settings import OutputSettings
from sentkit.settings import PathLike, convert_path
from sentkit_client import ModelInfo


def predict_files(
    model: Classifier,
    input_path: PathLike | Iterable[PathLike],
    output_path: PathLike,
    *,
    overwrite: bool = False,
    details: bool = False,
    aspect_column: str | None = None,
    aspect: str | None = None,
    **read_settings: Any,
) -> dict[Path, int]:
    """Copy every row and column of the input files, with each head's prediction.

    Every input and output is checked before the first prediction.

    Args:
        model: The classifier.
        input_path: A file, a directory, a glob pattern, or several of those.
        output_path: One file for all rows, or a directory, which gets a file for each input file.
        overwrite: Whether to replace a file that is not an unedited earlier output. An input is never replaced.
        details: Whether to add each label's probability, `truncated`, `release`, `unknown_token_fraction` and
            `uncertain`.
        aspect_column: For a model that takes aspects, their column. By default, the model's own.
        aspect: One aspect for every row, instead of a column.
        read_settings: Keyword arguments of `open_table`.

    Returns:
        The row count of each output file, by its path.
    """
    details, has_many_outputs = OutputSettings(details).details, is_output_directory(output_path)
    output_path, listing = convert_path("output_path", output_path), expand_inputs(input_path)
    info, aspect_column = model.info(), ReadOptions(aspect_column=aspect_column).aspect_column
    reader = InputReader(read_settings, AspectSource(Schema.from_model(info), aspect_column, aspect))
    input_files = reader.scan_files(listing)
    groups = {output_path: input_files}
    if has_many_outputs:
        groups = {path: [file] for path, file in assign_output_paths(input_files, listing.root, output_path).items()}
    for input_file in input_files:
        check_free_columns(info, input_file.metadata)
    for path, group in groups.items():
        check_writable(path, [name for name, _ in unite_columns([input_file.metadata for input_file in group])])
    # Each output is compared with the one input that it could be, so that many files take linear time.
    inputs_by_id, model_path = {get_file_id(path): path for path in listing.paths}, getattr(model, "path", None)
    destinations = [
        check_destination(
            "output_path",
            path,
            [inputs_by_id.get(get_file_id(path)), model_path],
            overwrite,
            is_earlier_output=is_prediction_output,
        )
        for path in groups
    ]
    is_combined = listing.is_collection and not has_many_outputs
    job = _Job(model, info, reader, details, listing.is_collection, is_combined)
    for destination, group in zip(destinations, groups.values(), strict=True):
        with _lock_output(destination.path):
            job.complete_output(destination, group)
    return {path: sum(input_file.metadata.row_count for input_file in group) for path, group in groups.items()}


@dataclass(frozen=True)
class _Job:
    model: Classifier
    info: ModelInfo
    reader: InputReader
    details: bool
    is_collection: bool
    is_combined: bool
    """Whether an output is for a collection of files, and so has the column `source_file`."""

    def complete_output(self, destination: Destination, input_files: list[InputFile]) -> None:
        """Write the predictions for `input_files` to `destination`, unless it already has them."""
        single_path, directory = (get_sidecar_path(destination.path, suffix) for suffix in ("journal", "journals"))
        keys = list(map(self._compute_file_key, input_files))
        journals = [Journal(directory / key if self.is_combined else single_path, key) for key in keys]
        job_key = _compute_key(keys, [str(input_file.path) for input_file in input_files if self.is_combined])
        if read_job_key(destination.path) == job_key:
            logger.info("%s is up to date", destination.path)
        else:
            for input_file, journal in zip(input_files, journals, strict=True):
                self._fill_journal(input_file, journal)
            with destination.write_atomically() as temporary_path:
                self._write_output(temporary_path, input_files, journals)
                write_receipt(destination.path, temporary_path, job_key)
        single_path.unlink(missing_ok=True)
        shutil.rmtree(directory, ignore_errors=True)

    def _compute_file_key(self, input_file: InputFile) -> str:
        table, settings = input_file.metadata, {name: value for name, value in self.reader.settings.items() if value}
        layout = [table.columns, table.text_column_index, table.row_count, table.encoding]
        if self.info.aspect_column is not None:
            layout += [self.reader.aspects.find_column_index(table), self.reader.aspects.aspect]
        detail_columns = self.details and list(list_output_columns(self.info, details=True))
        return _compute_key(input_file.digest, layout, settings, self.info.release, detail_columns, _get_version())

    def _fill_journal(self, input_file: InputFile, journal: Journal) -> None:
        completed_count, row_count = journal.recover_rows(), input_file.metadata.row_count
        if completed_count:
            logger.info("Resuming after row %d of %d in %s", completed_count, row_count, input_file.path)
        elif self.is_collection:
            logger.info("Classifying %d rows of %s", row_count, input_file.path)
        if completed_count == row_count:
            return
        texts = islice(self.reader.aspects.iter_inputs(self.reader.open_file(input_file)), completed_count, row_count)
        results = classify_rows(self.model, texts, row_count - completed_count)
        journal.append_rows(make_output_cells(result, self.info, self.details) for result in results)
        try:
            input_file.check_unchanged()
        except InputError:
            journal.path.unlink()  # its rows may be of either content
            raise

    def _write_output(self, path: Path, input_files: list[InputFile], journals: list[Journal]) -> None:
        tables = [input_file.metadata for input_file in input_files]
        keys = unite_columns(tables)
        columns = [name for name, _ in keys]
        source_columns = [find_free_name("source_file", columns)] if self.is_combined else []
        column_types = list_output_columns(self.info, self.details, columns)
        added_columns, list_columns = list(column_types), [name for name in column_types if column_types[name] is list]
        if not any(cells[-1] for journal in journals for cells in journal.iter_rows()):
            added_columns.pop()

        def iter_rows() -> Iterator[list[Any]]:
            for input_file, journal in zip(input_files, journals, strict=True):
                table, source_cells = self.reader.open_file(input_file), [str(input_file.path)] * len(source_columns)
                table_keys = list_column_keys(table.columns)
                is_aligned = table_keys == keys
                try:
                    for row, cells in zip(table.iter_rows(), journal.iter_rows(), strict=True):
                        values = row if is_aligned else map(dict(zip(table_keys, row, strict=True)).get, keys)
                        yield [*values, *source_cells, *cells[: len(added_columns)]]
                except ValueError:
                    input_file.check_unchanged()
                    raise
                input_file.check_unchanged()

        with unite_sources(tables, path, list_columns) as source:
            write_rows(path, [*columns, *source_columns, *added_columns], iter_rows, source)


def _compute_key(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()


@cache
def _get_version() -> str | None:
    """Return the installed version of sentkit. Another version may read other texts from the same file."""
    try:
        return version("sentkit")
    except PackageNotFoundError:
        return None


@contextmanager
def _lock_output(output_path: Path) -> Iterator[None]:
    lock_path = get_sidecar_path(output_path, "lock")
    lock_path.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_path).acquire(timeout=0)
    except Timeout as error:
        problem = "is being written by another run. Wait for it, or choose another path."
        raise ParameterError("output_path", output_path, problem) from error
    with lock:
        try:
            yield
        finally:
            lock_path.unlink(missing_ok=True)
