"""The posts that a student trains on, and those for its gate."""

from dataclasses import dataclass, replace

from sentkit.data.generated_aspects import AspectGenerator, find_rows_without_aspect
from sentkit.data.post_files import read_evaluation_posts, read_tuning_posts
from sentkit.data.posts import Posts
from sentkit.data.sampling import make_text_key, split_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.stored_splits import describe_missing_splits, read_stored_split
from sentkit.data.trained_texts import TrainedTexts
from sentkit.engines.datasets import drop_unknown_labels
from sentkit.runtime.aspects import ModelInput, TextPair, clean_pair
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.model_directory import TRAIN_SAMPLE, VALID_SPLIT, ModelDirectory
from sentkit.settings import PostsSource
from sentkit.training.splits import VALIDATION_FRACTION, make_stored_splits

_MAX_HELD_OUT_POSTS = 4000
_MAX_ASPECTS_PER_TEXT = 3


@dataclass(frozen=True)
class Splits:
    """No text is in both `training_inputs` and `validation_posts`, even with another aspect."""

    training_inputs: list[ModelInput]
    """They are distinct after cleaning."""
    validation_posts: Posts
    generated_rows: frozenset[int]
    """The validation posts whose aspect was taken from the text."""
    stored_posts: dict[str, Posts]
    """What the student stores, by file name. A generated aspect is empty there, so that a later gate can tell."""
    trained_texts: TrainedTexts
    """The student's posts and its teacher's, whose labels reach it through the weights and the logits."""


def read_splits(
    teacher_directory: ModelDirectory, data: PostsSource, valid: PostsSource | None, options: ReadOptions, seed: int
) -> Splits:
    """Return the splits of `data` and `valid`, with aspects if the teacher takes them."""
    manifest = teacher_directory.manifest
    # The default is the teacher's validation split: no student can match the teacher on the teacher's training posts.
    validation_posts = (
        read_evaluation_posts(valid, options, manifest)
        if valid is not None
        else read_stored_split(teacher_directory, VALID_SPLIT)
    )
    if valid is None and (cause := describe_missing_splits(teacher_directory)):
        raise InputError(
            f"{cause} Otherwise, pass posts that the teacher was not trained on as "
            f"{format_parameter('validation_posts')}."
        )
    posts = read_tuning_posts(data, options, manifest)
    if not validation_posts:
        posts, validation_posts = split_posts(posts, min(VALIDATION_FRACTION, _MAX_HELD_OUT_POSTS / len(posts)), seed)
        validation_posts = drop_unknown_labels(validation_posts, manifest)
    cleaner = manifest.text.cleaner

    def compute_key(item: ModelInput) -> str:
        return make_text_key(clean_pair(item, cleaner) if isinstance(item, TextPair) else cleaner(item))

    validation_keys = set(map(compute_key, validation_posts.texts))
    rows = [row for row, text in enumerate(posts.texts) if compute_key(text) not in validation_keys]
    if not rows:
        raise InputError(
            f"Every text of {posts.source} is also in {validation_posts.source}. Use other posts for training."
        )
    posts = replace(posts, labels={}, groups=None).select_rows(rows)
    known_posts = [posts, read_stored_split(teacher_directory, TRAIN_SAMPLE)] if manifest.text.aspect else []
    if not any(any(known.aspects or ()) for known in known_posts):
        known_posts = [validation_posts]
    generator = AspectGenerator(manifest.text, known_posts, seed)
    inputs = generator.add_aspects(posts, _MAX_ASPECTS_PER_TEXT).inputs
    inputs = list({compute_key(item): item for item in inputs}.values())
    return Splits(
        inputs,
        generator.add_aspects(validation_posts),
        frozenset(find_rows_without_aspect(validation_posts, manifest.text)),
        make_stored_splits(posts if posts.aspects else Posts.from_inputs(posts.source, inputs), validation_posts, seed),
        TrainedTexts.load(teacher_directory).merge_with(TrainedTexts.from_texts(posts.texts)),
    )
