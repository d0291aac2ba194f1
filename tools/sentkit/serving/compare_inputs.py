"""The heads and the posts on which two models are compared, and the differences between the models' interfaces."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from sentkit.data.columns import ColumnSpec
from sentkit.data.posts import Posts, open_tables, parse_tables
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.alignment import HeadPair, match_heads
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.manifest import Head, Manifest
from sentkit.serving.paired_scoring import select_distinct_posts
from sentkit.settings import PostsSource

_MAX_LISTING_LENGTH = 200


def _format_labels(labels: Sequence[str]) -> str:
    return ", ".join(labels)[:_MAX_LISTING_LENGTH]


def _describe_heads(heads: Sequence[Head]) -> str:
    return "; ".join(f"{head.name} ({head.task}): {_format_labels(head.labels)}" for head in heads)


def require_head_pairs(old: Manifest, new: Manifest, options: ReadOptions) -> list[HeadPair]:
    """Return the heads that `old` and `new` have in common. Raise InputError if none, or one has no common label."""
    pairs = match_heads(old.heads, new.heads, options.label_map)
    if not pairs or any(not set(pair.old.labels) & set(pair.new.labels) for pair in pairs):
        raise InputError(
            "The models cannot be compared, because their heads differ in their tasks or in all their labels. The old "
            f"model has {_describe_heads(old.heads)}. The new model has {_describe_heads(new.heads)}. If only the "
            f"names of the labels differ, rename each with {format_parameter('label_map', {'OLD': 'NEW'})}."
        )
    return pairs


def read_paired_posts(
    source: PostsSource, options: ReadOptions, old: Manifest, new: Manifest, pairs: Sequence[HeadPair]
) -> tuple[Posts, int]:
    """Return the distinct posts of `source` with the labels of `pairs`, and the number of its labelled rows.

    A column of labels or aspects may have the name that it has in `new` or in `old`.
    """
    aspect_names = [name for name in (new.aspect_column, old.aspect_column) if name]
    tables = list(open_tables(source, options, Schema(aspect_column=next(iter(aspect_names), None), is_model=True)))
    columns = [column for table in tables for column in table.columns]

    def select_name(names: Sequence[str]) -> str:
        return next((name for name in names if ColumnSpec("label_columns", name).find_indices(columns)), names[0])

    heads = {select_name([pair.head.name, pair.old.source.name]): pair.head for pair in pairs}
    schema = Schema(
        {name: head.labels for name, head in heads.items()},
        {name: head.task for name, head in heads.items()},
        select_name(aspect_names) if aspect_names else None,
        is_model=True,
    )
    posts = Posts.from_parts([result.posts for result in parse_tables(tables, options, schema, labels_required=True)])
    labels = {heads[name].name: cells for name, cells in posts.labels.items()}
    posts = replace(posts, labels=labels, tasks={head.name: head.task for head in heads.values()})
    posts.encode_targets(list(heads.values()))  # rejects unknown labels before any work
    if not (distinct_posts := select_distinct_posts(posts)):
        raise InputError(
            f"{posts.source} has no labelled text of at most {MAX_TEXT_BYTES} bytes. "
            f"Check {format_parameter('text_column')}."
        )
    return distinct_posts, len(posts)


def describe_interface_changes(old: Manifest, new: Manifest, pairs: Sequence[HeadPair]) -> Iterator[str]:
    """Yield a sentence for each difference in the inputs, heads and labels of `old` and `new`, but a dropped head."""
    if bool(old.text.aspect) != bool(new.text.aspect):
        name, other_name = ("new", "old") if new.text.aspect else ("old", "new")
        yield f"Only the {name} model takes aspects, so the {other_name} one gets the texts alone."
    for head in (head for head in new.heads if all(pair.new.source != head for pair in pairs)):
        yield f'The {head.task} head "{head.name}" is new, so it is not compared. Score it with `sentkit evaluate`.'
    for pair in pairs:
        if pair.old.source.name != pair.head.name:
            yield f'The new head "{pair.head.name}" is compared with the old head "{pair.old.source.name}".'
        for name, mapping in (("old", pair.old), ("new", pair.new)):
            if missing_labels := [label for label in pair.head.labels if label not in mapping.labels]:
                yield (
                    f'In "{pair.head.name}", the {name} model lacks the labels {_format_labels(missing_labels)}, so '
                    "each post that has one counts as its error."
                )
