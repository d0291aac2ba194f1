"""The training and validation posts of a run, with those that a base model has stored."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from sentkit.data.partition import partition_posts
from sentkit.data.posts import Posts
from sentkit.data.rare_labels import find_rows_with_untrained_labels
from sentkit.data.sampling import make_text_key, sample_posts, split_posts
from sentkit.data.stored_splits import describe_missing_splits, read_stored_split
from sentkit.data.trained_texts import TrainedTexts
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.model_directory import TRAIN_SAMPLE, VALID_SPLIT, ModelDirectory
from sentkit.training.classifier import Classifier
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.recipe import Recipe

VALIDATION_FRACTION = 0.1
_CALIBRATION_POST_COUNT = 2048
_REPLAYED_POSTS_PER_POST, _MIN_REPLAYED_POST_COUNT = 4, 512


@dataclass(frozen=True)
class TrainingSplits:
    """The labelled posts of a run. All have the label columns of the new model's heads."""

    posts: Posts
    validation_posts: Posts
    base_posts: Posts
    """The base model's sample of its training posts, without the inputs of the other two. Some may have no label."""
    base_texts: TrainedTexts
    """All texts that the base model was trained on."""

    @property
    def all_posts(self) -> Posts:
        """`posts` and `base_posts`."""
        return _concatenate_posts(self.posts, self.base_posts)

    def add_replayed_posts(self, posts: Posts, plan: HeadPlan, classifier: Classifier | None, recipe: Recipe) -> Posts:
        """Return `posts` with a sample of `base_posts`, so that training on `posts` does not erase the base's heads.

        A continued head that no post has a label for gets the predictions of `classifier`, and so does a replayed
        post that has no label, such as one of a student.
        """
        if not (classifier and plan.base_indices):
            return posts
        default_count = max(_MIN_REPLAYED_POST_COUNT, _REPLAYED_POSTS_PER_POST * len(posts))
        replayed = sample_posts(self.base_posts, default_count if recipe.replay is None else recipe.replay, recipe.seed)
        if replayed:
            logger.info("Replaying %d stored posts of %s", len(replayed), recipe.base)
        posts = _concatenate_posts(posts, replayed)
        has_label = np.any([list(map(bool, column)) for column in posts.labels.values()], axis=0)
        masks = {name: ~has_label | (not any(posts.labels[name])) for name in plan.base_indices}
        if not len(rows := np.flatnonzero(np.any(list(masks.values()), axis=0))):
            return posts
        predictions, labels = classifier.predict_cells(posts.select_rows(rows).inputs), dict(posts.labels)
        for name, index in plan.base_indices.items():
            cells = dict(zip(rows.tolist(), predictions[index], strict=True))
            labels[name] = [cells[row] if masks[name][row] else cell for row, cell in enumerate(labels[name])]
        return replace(posts, labels=labels)


def make_training_splits(
    posts: Posts, validation_posts: Posts | None, plan: HeadPlan, base_model: ModelDirectory | None, seed: int
) -> TrainingSplits:
    """Return the splits for `posts`. Without `validation_posts`, those are a tenth of `posts` and of `base_model`."""
    if base_model is None:
        if validation_posts is None:
            posts, validation_posts = split_posts(posts, VALIDATION_FRACTION, seed)
        splits = TrainingSplits(posts, validation_posts, posts.select_rows(()), TrainedTexts.from_texts(()))
    else:
        splits = _make_continued_splits(posts, validation_posts, plan, base_model, seed)
    if not plan.base_indices:  # a continued head can know a label from posts that are not stored
        split_ids = np.repeat([0, 1], [len(splits.posts), len(splits.validation_posts)])
        find_rows_with_untrained_labels(_concatenate_posts(splits.posts, splits.validation_posts), split_ids)  # warns
    return splits


def _make_continued_splits(
    posts: Posts, validation_posts: Posts | None, plan: HeadPlan, base_model: ModelDirectory, seed: int
) -> TrainingSplits:
    if cause := describe_missing_splits(base_model):
        logger.warning("%s Without them, the new model can lose accuracy on posts like those.", cause)
    base_texts = TrainedTexts.load(base_model)
    if validation_posts is None:
        stored_posts = _read_base_split(base_model, VALID_SPLIT, plan).select_labelled_rows()
        # No head has seen the labels of these texts if all heads are new.
        known_texts = base_texts if plan.base_indices else TrainedTexts.from_texts(())
        posts, validation_posts = _hold_out_posts(posts, stored_posts, known_texts, seed)
    elif overlap_count := int(base_texts.find_rows(validation_posts.texts).sum()):
        logger.warning(
            "%s was trained on %d of the validation posts, which raises the scores", base_model.path, overlap_count
        )
    base_posts = _read_base_split(base_model, TRAIN_SAMPLE, plan)
    base_posts = _select_posts(base_posts, ~TrainedTexts.from_texts(validation_posts.texts).find_rows(base_posts.texts))
    return TrainingSplits(posts, validation_posts, _drop_inputs(base_posts, posts), base_texts)


def make_stored_splits(posts: Posts, validation_posts: Posts, seed: int) -> dict[str, Posts]:
    """Return, by file name, the calibration sample of `posts` and the `validation_posts` that a model stores."""
    return {TRAIN_SAMPLE: sample_posts(posts, _CALIBRATION_POST_COUNT, seed), VALID_SPLIT: validation_posts}


def _hold_out_posts(posts: Posts, stored_posts: Posts, base_texts: TrainedTexts, seed: int) -> tuple[Posts, Posts]:
    """Return the training and validation posts. The base's `stored_posts` and `base_texts` stay in their splits."""
    split_ids = partition_posts(posts, [1 - VALIDATION_FRACTION, VALIDATION_FRACTION], seed)
    # An incomplete record cannot show that a post is new to the base.
    is_new = ~base_texts.find_rows(posts.texts) & (base_texts.is_complete or not stored_posts)
    is_held_out = TrainedTexts.from_texts(stored_posts.texts).find_rows(posts.texts) | ((split_ids == 1) & is_new)
    is_training = ~is_held_out & ((split_ids >= 0) | ~is_new)
    held_out = _select_posts(posts, is_held_out)
    validation_posts = _concatenate_posts(held_out, _drop_inputs(stored_posts, held_out))
    if not (validation_posts and is_training.any()):
        problem = "is one of the base's validation posts" if validation_posts else "is needed for training"
        raise InputError(
            f"Every post of {posts.source} {problem}. Pass others as {format_parameter('validation_posts')}."
        )
    return _select_posts(posts, is_training), validation_posts


def _read_base_split(base_model: ModelDirectory, file_name: str, plan: HeadPlan) -> Posts:
    """Return the split `file_name` with the labels of the heads that `plan` continues, if it continues any."""
    posts = read_stored_split(base_model, file_name)
    labels = {name: column for name, column in posts.labels.items() if name in plan.base_indices}
    posts = replace(plan, column_names={}).rename_columns(replace(posts, labels=labels))
    # A student stores an empty aspect for one that it generated.
    return posts.select_rows(
        row for row in range(len(posts)) if plan.base_indices and (posts.aspects is None or posts.aspects[row])
    )


def _concatenate_posts(posts: Posts, other_posts: Posts) -> Posts:
    if not other_posts:
        return posts
    return replace(Posts.from_parts([posts, other_posts]), source=posts.source, groups=None)


def _select_posts(posts: Posts, mask: NDArray[np.bool_]) -> Posts:
    return posts.select_rows(np.flatnonzero(mask).tolist())


def _drop_inputs(posts: Posts, newer_posts: Posts) -> Posts:
    """Return `posts` without the inputs of `newer_posts`, whose labels may be corrections."""
    keys = set(map(make_text_key, newer_posts.inputs))
    return posts.select_rows(row for row, item in enumerate(posts.inputs) if make_text_key(item) not in keys)
