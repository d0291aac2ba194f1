"""Many texts through a model, wherever it runs, in constant memory."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, Protocol

from sentkit.data.columns import find_free_name
from sentkit.data.table import Table
from sentkit.io.progress import logger, track_progress
from sentkit.runtime.aspects import ModelInput, get_aspect, get_text
from sentkit.runtime.errors import CheckError, InputError
from sentkit.runtime.limits import MAX_ASPECT_BYTES
from sentkit_client import ModelInfo, Prediction, Result

_CHUNK_ROWS = 1024
_DECIMALS = 6
_SCORE_DIGITS = 7  # the precision of FP32, whatever the units are
_HEAD_COLUMNS: dict[str, dict[str, type]] = {
    "multiclass": {"predicted": str, "confidence": float},
    "multilabel": {"predicted": list, "confidence": float},
    "regression": {"predicted": float},
}
_REASON_COLUMN = "unscored_reason"
_DETAIL_COLUMNS = {"truncated": bool, "release": str, "unknown_token_fraction": float, "uncertain": bool}

RowResult = Result | str
"""A row's result, or the reason why it has none."""


class Classifier(Protocol):
    """A `Model`, a `LocalModel` or a `Client`."""

    def info(self) -> ModelInfo: ...

    def classify(self, texts: Sequence[ModelInput]) -> list[Result]: ...


def find_unscored_reason(model_input: ModelInput | None, max_bytes: int) -> str | None:
    """Return why `model_input` cannot be classified, or None if it can. None stands for a cell that is not text."""
    if model_input is None:
        return "not a text"
    text, aspect = get_text(model_input), get_aspect(model_input)
    if not text.strip():
        return "no text"
    if len(text.encode("utf-8", "replace")) > max_bytes:
        return f"over {max_bytes} bytes"
    if aspect is None:
        return None
    if not aspect.strip():
        return "no aspect"
    is_oversized = len(aspect.encode("utf-8", "replace")) > MAX_ASPECT_BYTES
    return f"aspect over {MAX_ASPECT_BYTES} bytes" if is_oversized else None


def warn_about_unknown_texts(text_count: int) -> None:
    """Log a warning if `text_count`, the number of texts that are mostly unknown tokens, is not 0."""
    if text_count:
        logger.warning(
            "%s mostly unknown tokens, so the prediction is uncertain whatever its confidence. The model cannot read "
            "other scripts, or emoji that its vocabulary lacks.",
            "1 text is" if text_count == 1 else f"{text_count} texts are",
        )


def classify_rows(model: Classifier, texts: Iterable[ModelInput | None], row_count: int) -> Iterator[RowResult]:
    """Yield a result for each of the `row_count` items of `texts`, in order. A model with aspects needs pairs."""
    remaining, max_bytes = iter(texts), model.info().max_text_bytes
    reason_counts: Counter[str] = Counter()
    mostly_unknown_count = 0
    for _ in track_progress(range(0, row_count, _CHUNK_ROWS), "Classifying"):
        chunk = [(text or "", find_unscored_reason(text, max_bytes)) for text in islice(remaining, _CHUNK_ROWS)]
        chunk_results = model.classify([text for text, reason in chunk if not reason])
        mostly_unknown_count += sum(result.mostly_unknown for result in chunk_results)
        results = iter(chunk_results)
        reason_counts.update(reason for _, reason in chunk if reason)
        yield from (reason or next(results) for _, reason in chunk)
    warn_about_unknown_texts(mostly_unknown_count)
    if reason_counts:
        listing = ", ".join(f"{reason} ({count})" for reason, count in reason_counts.most_common())
        logger.warning("%d rows were not scored: %s", reason_counts.total(), listing)


def list_head_outputs(prediction: Prediction) -> list[float]:
    """Return the head's columns of PROBS for `prediction`: its probabilities, or its score."""
    return list(prediction.probabilities.values()) if prediction.score is None else [prediction.score]


def list_outputs(result: Result) -> list[float]:
    """Return the row of PROBS for `result`."""
    return [value for prediction in result.heads.values() for value in list_head_outputs(prediction)]


def check_free_columns(info: ModelInfo, table: Table) -> None:
    """Raise InputError if `table` already has a column that every prediction by the model of `info` adds."""
    for name in (name for name in list_output_columns(info) if name in table.columns):
        raise InputError(f'There is already a column "{name}" in {table.name}. Rename or remove it.')


def list_output_columns(info: ModelInfo, details: bool = False, input_columns: Iterable[str] = ()) -> dict[str, type]:
    """Return the columns that predictions add, with their types. The last is the reason for no result.

    Args:
        info: The model's heads and labels.
        details: Whether to include each label's probability, and the columns of `_DETAIL_COLUMNS`.
        input_columns: The names that those columns must avoid.
    """
    columns = {
        f"{prefix}_{head}": value_type
        for head, task in info.tasks.items()
        for prefix, value_type in _HEAD_COLUMNS[task].items()
    }
    if details:
        probabilities = [
            (f"probability_{head}_{label}", float)
            for head, labels in info.heads.items()
            if "confidence" in _HEAD_COLUMNS[info.tasks[head]]
            for label in labels
        ]
        used_names = set(input_columns)
        for name, value_type in (*probabilities, *_DETAIL_COLUMNS.items()):
            used_names.add(free_name := find_free_name(name, used_names))
            columns[free_name] = value_type
    return columns | {_REASON_COLUMN: str}


def make_output_cells(result: RowResult, info: ModelInfo, details: bool = False) -> list[Any]:
    """Return one row's values for `list_output_columns`. Raise CheckError if `result` is of another release."""
    if isinstance(result, str):
        return [*[None] * (len(list_output_columns(info, details)) - 1), result]
    if result.release != info.release:
        raise CheckError(
            f"The server changed from release {info.release} to {result.release}, and one output must not mix them. "
            "Run again after the update."
        )
    heads = result.heads.values()
    cells: list[Any] = [cell for head in heads for cell in _make_head_cells(head)]
    if details:
        cells += [round(probability, _DECIMALS) for head in heads for probability in head.probabilities.values()]
        cells += [
            bool(result.truncated),
            result.release,
            round(result.unknown_token_fraction, _DECIMALS),
            result.uncertain,
        ]
    return [*cells, None]


def _make_head_cells(prediction: Prediction) -> tuple[Any, ...]:
    if prediction.score is not None:
        return (float(f"{prediction.score:.{_SCORE_DIGITS}g}"),)
    predicted = prediction.labels if prediction.task == "multilabel" else prediction.label
    return predicted, round(prediction.confidence, _DECIMALS)
