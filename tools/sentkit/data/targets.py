"""Encoding a column of `Posts.labels` as the targets of a head."""

from collections import Counter
from collections.abc import Mapping, Sequence

from sentkit.data.labels import (
    count_set_labels,
    create_label_matcher,
    format_label_map,
    rename_set_labels,
    suggest_renames,
)
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Head
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.base import Targets
from sentkit.runtime.tasks.labels import make_label_key

_MAX_LABELS_SHOWN = 6


def encode_column(column: Sequence[str], head: Head, source: str) -> Targets:
    """Return the targets of `head` for `column`, of `source`. Raise InputError if it has a label that `head` lacks."""
    if head.task == "regression":
        return create_task(head).parse_labels(column)
    counts = count_set_labels(column) if head.task == "multilabel" else Counter(column)
    match_label = create_label_matcher(head.labels)
    if unknown_labels := [label for label in counts if make_label_key(label) and match_label(label) is None]:
        listing = ", ".join(f'"{label}" ({counts[label]} rows)' for label in unknown_labels[:_MAX_LABELS_SHOWN])
        hint = _format_label_hint(unknown_labels[0], suggest_renames(counts, head.labels), head)
        raise InputError(
            f'Unknown labels for the head "{head.name}" in {source}: {listing}. '
            f"Its labels are {', '.join(head.labels)}. {hint}"
        )
    spellings = {label: match_label(label) or label for label in counts}
    cells = rename_set_labels(column, spellings) if head.task == "multilabel" else [spellings[cell] for cell in column]
    return create_task(head).parse_labels(cells)


def _format_label_hint(unknown_label: str, renames: Mapping[str, str], head: Head) -> str:
    if renames:
        return (
            f"If only the spelling differs, add {format_label_map(renames)}. To train a model with the spelling of "
            f"these posts, add {format_label_map({new: old for old, new in renames.items()})} instead."
        )
    removal = "remove it from each set" if head.task == "multilabel" else "count it as missing"
    return (
        f"Rename one with {format_label_map({unknown_label: 'LABEL'})}, "
        f"or {removal} with {format_label_map({unknown_label: ''})}."
    )
