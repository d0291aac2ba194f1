"""Label counts, lengths, duplicates and overlap between datasets.

The field names of the classes here and in `lengths` are the keys of `sentkit data inspect --json`.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, zip_longest

import numpy as np

from sentkit.data.duplicates import Fingerprints, find_connected_components
from sentkit.data.labels import parse_label_set, warn_about_spellings
from sentkit.data.posts import ParseResult, Posts, open_tables, parse_columns
from sentkit.data.schema import Schema
from sentkit.data.scores import ScoreStatistics, summarize_scores
from sentkit.data.strata import encode_values
from sentkit.data.table_columns import ColumnReader
from sentkit.inspection.lengths import LengthStatistics, TokenStatistics, count_tokens, summarize_lengths
from sentkit.inspection.settings import StatisticsSettings
from sentkit.runtime.choices import TaskName
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import IntArray
from sentkit.runtime.tasks.labels import normalize_name
from sentkit.settings import PostsSource

_MAX_ASPECTS = 10
_MAX_EXAMPLES = 5
_MAX_EXAMPLE_LENGTH = 200


@dataclass(frozen=True)
class Conflict:
    text: str
    labels: dict[str, int]
    aspect: str | None = None


@dataclass(frozen=True)
class LabelStatistics:
    counts: dict[str, int]
    """The number of posts with each label. It is empty for scores."""
    missing: int
    conflicting_texts: int
    """The number of texts whose exact duplicates have different labels."""
    conflicting_posts: int
    conflicts: list[Conflict]
    """The conflicting texts with the most duplicates."""
    task: TaskName
    set_sizes: dict[str, int] | None
    """For label sets, the number of posts with each number of labels."""
    scores: ScoreStatistics | None


@dataclass(frozen=True)
class AspectStatistics:
    column: str | None
    distinct: int
    counts: dict[str, int]
    """The number of posts with each of the most frequent aspects."""
    texts_with_several: int
    """The number of distinct texts that have more than one aspect."""


@dataclass(frozen=True)
class FileStatistics:
    file: str
    posts: int
    left_out: dict[str, int]
    """The numbers of skipped rows, by reason."""
    labels: dict[str, LabelStatistics]
    characters: LengthStatistics
    tokens: TokenStatistics | None
    duplicates: int
    """The number of posts that are an exact duplicate of an earlier one, with the same aspect."""
    near_duplicates: int
    """The number of distinct texts minus the number of near-duplicate clusters, summed over the aspects."""
    aspects: AspectStatistics | None


@dataclass(frozen=True)
class Overlap:
    """The posts of `file` whose text has a duplicate, with any aspect, in the earlier file `also_in`."""

    file: str
    also_in: str
    duplicates: int
    near_duplicates: int
    share: float


@dataclass(frozen=True)
class DatasetStatistics:
    files: list[FileStatistics]
    overlaps: list[Overlap]
    tokenizer: str | None
    no_tokens_reason: str | None


def compute_statistics(sources: PostsSource, settings: StatisticsSettings | None = None) -> DatasetStatistics:
    """Return the statistics of each file or frame in `sources`, the training data first, and their overlaps.

    If `settings` names no tokenizer and the default one cannot be loaded, the result has `no_tokens_reason`.
    """
    settings = settings or StatisticsSettings()
    # The model supplies tasks and the aspect column, but a file need not have its heads.
    schema = (
        replace(Schema.from_model(ModelDirectory(settings.model).manifest), labels={}) if settings.model else Schema()
    )
    parts = []
    for table in open_tables(sources, settings, schema):
        parts.append((reader := ColumnReader(settings, schema, labels_required=False)).read_columns(table))
        reader.check_named_columns()
    results = parse_columns(parts, settings, schema, labels_required=False)
    datasets, no_tokens_reason = [result.posts for result in results], None
    tokenizer_name, token_statistics = None, list[TokenStatistics]()
    try:
        if settings.tokens:
            tokenizer_name, token_statistics = count_tokens(datasets, settings)
    except (InputError, ModuleNotFoundError) as error:
        if settings.model or settings.base:
            raise
        cause = error if isinstance(error, InputError) else 'The default encoder needs the extra "train".'
        no_tokens_reason = f"{cause} Set {format_parameter('base')} or {format_parameter('model')}."
    for earlier, later in combinations(datasets, 2):
        for earlier_name, later_name in zip(earlier.labels, later.labels, strict=False):
            earlier_labels, later_labels = earlier.count_labels(earlier_name), later.count_labels(later_name)
            warn_about_spellings(earlier.source, earlier_labels, later.source, later_labels)
    fingerprints = [Fingerprints.from_texts(posts.texts) for posts in datasets]
    files = [_compute_file_statistics(*arguments) for arguments in zip_longest(results, fingerprints, token_statistics)]
    return DatasetStatistics(files, list(_iter_overlaps(files, fingerprints)), tokenizer_name, no_tokens_reason)


def _compute_file_statistics(
    parsed: ParseResult, fingerprints: Fingerprints, tokens: TokenStatistics | None
) -> FileStatistics:
    posts, text_ids = parsed.posts.unify_spellings(), find_connected_components(fingerprints.exact)
    aspect_ids = encode_values(map(normalize_name, posts.aspects)) if posts.aspects else np.zeros(len(posts), int)
    input_ids, cluster_ids = (
        np.unique(ids.astype(np.int64) * len(posts) + aspect_ids, return_inverse=True)[1]
        for ids in (text_ids, fingerprints.find_duplicate_clusters())
    )
    return FileStatistics(
        file=posts.source,
        posts=len(posts),
        left_out=parsed.skipped_counts,
        labels={name: _compute_label_statistics(posts, name, input_ids) for name in posts.labels},
        characters=summarize_lengths(np.fromiter(map(len, posts.texts), int)),
        tokens=tokens,
        duplicates=len(posts) - int(input_ids.max()) - 1,
        near_duplicates=int(input_ids.max() - cluster_ids.max()),
        aspects=_compute_aspect_statistics(posts, aspect_ids, text_ids, input_ids),
    )


def _compute_aspect_statistics(
    posts: Posts, aspect_ids: IntArray, text_ids: IntArray, input_ids: IntArray
) -> AspectStatistics | None:
    if not posts.aspects:
        return None
    _, first_rows, counts = np.unique(aspect_ids, return_index=True, return_counts=True)
    top_ids = np.argsort(-counts, kind="stable")[:_MAX_ASPECTS]
    return AspectStatistics(
        column=posts.aspect_column,
        distinct=len(counts),
        counts={posts.aspects[first_rows[aspect_id]]: int(counts[aspect_id]) for aspect_id in top_ids},
        texts_with_several=int((np.bincount(text_ids[np.unique(input_ids, return_index=True)[1]]) > 1).sum()),
    )


def _compute_label_statistics(posts: Posts, name: str, input_ids: IntArray) -> LabelStatistics:
    """Count the labels of the head `name` and their conflicts. Exact duplicates have equal `input_ids`."""
    labels, task = posts.labels[name], posts.tasks[name]
    rows_by_input: dict[int, list[int]] = {}
    for row in np.flatnonzero(np.bincount(input_ids)[input_ids] > 1).tolist():
        if labels[row]:
            rows_by_input.setdefault(int(input_ids[row]), []).append(row)
    conflicts = [rows for rows in rows_by_input.values() if any(labels[row] != labels[rows[0]] for row in rows)]
    return LabelStatistics(
        counts=dict(posts.count_labels(name).most_common()),
        missing=labels.count(""),
        conflicting_texts=len(conflicts),
        conflicting_posts=sum(map(len, conflicts)),
        conflicts=[
            Conflict(
                posts.texts[rows[0]][:_MAX_EXAMPLE_LENGTH],
                dict(Counter(labels[row] for row in rows).most_common()),
                posts.aspects[rows[0]] if posts.aspects else None,
            )
            for rows in sorted(conflicts, key=len, reverse=True)[:_MAX_EXAMPLES]
        ],
        task=task,
        set_sizes=_count_set_sizes(labels) if task == "multilabel" else None,
        scores=summarize_scores(labels) if task == "regression" else None,
    )


def _count_set_sizes(column: list[str]) -> dict[str, int]:
    counts = Counter[int]()
    for cell, count in Counter(filter(None, column)).items():
        counts[len(parse_label_set(cell))] += count
    return {str(size): counts[size] for size in sorted(counts)}


def _iter_overlaps(files: list[FileStatistics], fingerprints: list[Fingerprints]) -> Iterator[Overlap]:
    for (earlier, earlier_hashes), (later, later_hashes) in combinations(zip(files, fingerprints, strict=True), 2):
        cluster_ids = Fingerprints.from_parts([earlier_hashes, later_hashes]).find_duplicate_clusters()
        exact_count = int(np.isin(later_hashes.exact, earlier_hashes.exact).sum())
        total_count = int(np.isin(cluster_ids[earlier.posts :], cluster_ids[: earlier.posts]).sum())
        yield Overlap(later.file, earlier.file, exact_count, total_count - exact_count, total_count / later.posts)
