"""Matching label columns to the heads of a fine-tuned base, and extending those heads with new labels."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import torch

from sentkit.data.heads import make_head
from sentkit.data.labels import MAX_LABELS, collect_labels, create_label_matcher, format_label_map, suggest_renames
from sentkit.data.posts import Posts
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.io.progress import logger
from sentkit.modeling.network import Network
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.manifest import SCORE_RANGE_STDS, Head, Manifest
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.labels import normalize_name
from sentkit.training.bases import Base, ModelBase
from sentkit.training.recipe import Recipe

_PLACEHOLDER_PREFIX = "LABEL_"


@dataclass(frozen=True)
class HeadPlan:
    """The heads of a new model."""

    heads: tuple[Head, ...]
    base_indices: Mapping[str, int] = field(default_factory=dict)
    """By name, the index in the base of each head that continues one. Its labels start with that one's."""
    column_names: Mapping[str, str] = field(default_factory=dict)
    """The name of the head for each label column."""

    def rename_columns(self, posts: Posts) -> Posts:
        """Return `posts` with a label column for each head, in their order."""
        labels = {self.column_names.get(name, name): column for name, column in posts.labels.items()}
        return replace(
            posts,
            labels={head.name: labels.get(head.name) or [""] * len(posts) for head in self.heads},
            tasks={head.name: head.task for head in self.heads},
        )


def make_base_schema(manifest: Manifest, options: ReadOptions, recipe: Recipe) -> Schema:
    """Return how to read training posts for a base with `manifest`. `options` can name columns for new heads."""
    schema = Schema.from_model(manifest)
    if recipe.new_heads:
        return replace(schema, labels={}, tasks={})
    if not options.label_columns:
        return schema
    head_names = {normalize_name(name): name for name in schema.labels}
    names = [head_names.get(normalize_name(column), column) for column in options.label_columns]
    tasks = {name: task for name, task in schema.tasks.items() if name in names}
    return replace(schema, labels={name: schema.labels.get(name, ()) for name in names}, tasks=tasks)


def plan_heads(posts: Posts, base: Base, recipe: Recipe) -> HeadPlan:
    """Return a head for each label column of `posts`, which continues one of `base` if their labels match.

    A sentkit model also keeps its other heads, and its names for heads and labels, on which its clients depend. The
    head of a checkpoint takes the names that `posts` use.
    """
    is_model, base_heads = isinstance(base, ModelBase), base.classifier.manifest.heads if base.classifier else ()
    heads, base_indices, column_names = {}, {}, dict[str, str]()
    for index, base_head in enumerate(base_heads):
        head = _replace(create_task(base_head, calibrated=False).head, kind=_select_kind(base, recipe, base_head.kind))
        # A single head takes a column of any name, as in `evaluate`. Among several, equal labels prove nothing.
        is_matched_by_name = is_model and (len(base_heads), len(posts.labels)) != (1, 1)
        names = [name for name in posts.labels if name not in column_names]
        names = [head.name] if head.name in names else [] if is_matched_by_name else names
        matches = ((name, _extend_head(head, posts, name, is_model)) for name in names)
        if match := next(((name, extended) for name, extended in matches if extended), None):
            column_name, head = match
            column_names[column_name] = head.name
            logger.info('The column "%s" continues the head "%s" of %s', column_name, base_head.name, recipe.base)
        elif not is_model or head.name in names:
            _warn_about_new_head(base_head, posts, names, recipe)
            continue
        heads[head.name], base_indices[head.name] = head, index
    kind = _select_kind(base, recipe, "cls")
    heads |= {name: make_head(posts, name, kind) for name in posts.labels if name not in column_names}
    order = [head.name for head in base_heads if is_model] + list(posts.labels)
    return HeadPlan(tuple(sorted(heads.values(), key=lambda head: order.index(head.name))), base_indices, column_names)


def _select_kind(base: Base, recipe: Recipe, default: HeadKind) -> HeadKind:
    kind = default if recipe.head == "cls" else recipe.head
    # Without attention, the first token does not depend on the text.
    return "mean" if kind == "cls" and not base.config.num_hidden_layers else kind


def _replace(head: Head, **fields: object) -> Head:
    return head.model_copy(update=fields)


def _extend_head(head: Head, posts: Posts, name: str, keeps_names: bool) -> Head | None:
    """Return `head` with the new labels of the column `name` of `posts`, or None if that has another set or scale."""
    if posts.tasks[name] != head.task:
        return None
    head = head if keeps_names else _replace(head, name=name)
    if head.task == "regression":
        scores = np.array([float(cell) for cell in posts.labels[name] if cell] or [head.score_offset])
        distance = np.sqrt(np.mean((scores - head.score_offset) ** 2))
        return head if distance <= SCORE_RANGE_STDS * abs(head.score_scale) else None
    labels, base_labels = collect_labels(posts.count_labels(name)), head.labels
    if not keeps_names:
        match_label = create_label_matcher(labels)
        base_labels = tuple(
            match_label(label) or match_label(label.removeprefix(_PLACEHOLDER_PREFIX)) or label for label in base_labels
        )
    match_label = create_label_matcher(base_labels)
    new_labels = tuple(label for label in labels if match_label(label) is None)
    known_count = len(labels) - len(new_labels)
    # A few corrections can lack most labels and add one, but only in a column that has the head's name.
    min_known_count = 0 if keeps_names and name == head.name and len(new_labels) <= 1 else max(1, len(new_labels))
    if known_count < min(min_known_count, len(base_labels)):
        return None
    if len(base_labels) + len(new_labels) > MAX_LABELS:
        raise InputError(
            f'The column "{name}" of {posts.source} adds {len(new_labels)} labels to the {len(base_labels)} of the '
            f"base, and a head takes up to {MAX_LABELS}. Add {format_parameter('new_heads', True)}."
        )
    if new_labels:
        hint = _format_rename_hint(labels, base_labels)
        logger.warning('Adding labels to the head "%s": %s.%s', head.name, ", ".join(new_labels), hint)
    return _replace(head, labels=base_labels + new_labels)


def _format_rename_hint(labels: tuple[str, ...], base_labels: tuple[str, ...]) -> str:
    renames = suggest_renames(labels, base_labels)
    return f" If only the spelling differs, add {format_label_map(renames)}." if renames else ""


def _warn_about_new_head(base_head: Head, posts: Posts, names: list[str], recipe: Recipe) -> None:
    labels = collect_labels(label for name in names for label in posts.count_labels(name))
    if base_head.task == "regression":
        outputs, hint = "scores on another scale", ""
    else:
        outputs = f"the labels {', '.join(base_head.labels)}"
        hint = _format_rename_hint(labels, base_head.labels)
        hint = hint or f" To continue it, rename the labels of the posts with {format_parameter('label_map')}."
    logger.warning(
        'Training a new head: the %s head "%s" of %s has %s, and matches no column of %s.%s',
        *(base_head.task, base_head.name, recipe.base, outputs, posts.source, hint),
    )


@torch.no_grad()
def copy_head_weights(network: Network, plan: HeadPlan, base: Base) -> None:
    """Copy the weights of each head that `plan` continues from `base` into `network`. New labels keep theirs."""
    for module, head in zip(network.heads, plan.heads, strict=True):
        index = plan.base_indices.get(head.name)
        if index is None or not base.classifier or base.classifier.manifest.heads[index].kind != head.kind:
            continue
        weights = module.state_dict()
        for name, source in base.classifier.network.heads[index].state_dict().items():
            weights[name][: len(source)] = source
