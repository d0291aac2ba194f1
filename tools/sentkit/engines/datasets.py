"""The posts for calibration, for the selection of a recipe, and for the gate."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

from sentkit.data.generated_aspects import AspectGenerator
from sentkit.data.post_files import read_evaluation_posts, read_tuning_posts
from sentkit.data.posts import Posts, get_bundled_sample_path, read_posts
from sentkit.data.probes import make_probe_texts
from sentkit.data.sampling import make_text_key, sample_posts, sample_texts, split_posts
from sentkit.data.settings import ReadOptions
from sentkit.data.stored_splits import describe_missing_splits, read_stored_split
from sentkit.engines.readability import ReadabilityFilter
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.gate import MIN_TEXT_COUNT
from sentkit.io.progress import logger
from sentkit.runtime.aspects import ModelInput, get_aspect, get_text
from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import TRAIN_SAMPLE, VALID_SPLIT, ModelDirectory

_SELECTION_TEXT_COUNT, _REFERENCE_TEXT_COUNT = 1000, 2000
_MIN_CALIBRATION_TEXTS, _RECOMMENDED_CALIBRATION_TEXTS = 4, 64


@dataclass(frozen=True)
class TuningPosts:
    """Two samples of one pool, which shares no text with the evaluation posts."""

    calibration: Posts
    selection: Posts


class Datasets:
    """The posts that `settings` name, read with `options`, or else the model's stored splits.

    A post that has no aspect is returned with an empty one, for `aspect_generator` to replace.
    """

    def __init__(self, model_directory: ModelDirectory, settings: BuildSettings, options: ReadOptions) -> None:
        self._manifest, self._settings = model_directory.manifest, settings
        self._missing_splits_cause = describe_missing_splits(model_directory)
        self._pool = training_sample = read_stored_split(model_directory, TRAIN_SAMPLE)
        self._filter = ReadabilityFilter(model_directory, self._pool)
        self._unfiltered_posts: list[Posts] = []
        if settings.calibration is not None:
            posts = read_tuning_posts(settings.calibration, options, self._manifest)
            self._pool = self._filter.drop_unreadable_posts(posts)
            self._unfiltered_posts.append(posts)
        if settings.evaluation is not None:
            posts = read_evaluation_posts(settings.evaluation, options, self._manifest)
            posts.encode_targets(self._manifest.heads)  # rejects unknown labels before any work
            self._evaluation = self._filter.drop_unreadable_posts(posts)
        else:
            self._evaluation = posts = read_stored_split(model_directory, VALID_SPLIT)
        self._unfiltered_posts.insert(0, posts)
        self.aspect_generator = AspectGenerator(
            self._manifest.text, [training_sample, *self._unfiltered_posts], settings.seed
        )

    def find_reference_texts(self) -> list[ModelInput]:
        """Return a sample of the evaluation or else the calibration texts, if either has enough that are not bundled.

        Unreadable texts and reposts stay in it, as they do in live traffic. A post that lacks its aspect does not.
        """
        bundled_texts = set(read_posts([*map(get_bundled_sample_path, ("en", "zh"))], ReadOptions()).texts)
        for posts in self._unfiltered_posts:
            texts = [item for item in posts.inputs if get_text(item) not in bundled_texts and get_aspect(item) != ""]
            if len(texts) >= MIN_TEXT_COUNT:
                return sample_texts(texts, _REFERENCE_TEXT_COUNT, self._settings.seed)
        return []

    def compute_keys(self, posts: Posts) -> list[str]:
        """Return a key for each text of `posts`. It is equal for texts that are equal after cleaning.

        It ignores the aspect, so that a text that tuned an engine does not test it with another aspect.
        """
        return [make_text_key(self._manifest.text.cleaner(text)) for text in posts.texts]

    def get_evaluation_posts(self, tuning_keys: Collection[str] = ()) -> Posts:
        """Return the posts for a build with no calibration step, without the texts whose key is in `tuning_keys`."""
        posts = self._evaluation or drop_unknown_labels(self._pool, self._manifest)
        has_user_posts = self._settings.evaluation is not None or self._settings.calibration is not None
        if not posts and self._missing_splits_cause:
            logger.warning(
                "%s The engine is measured on bundled texts instead. To use your own, pass them as %s.",
                self._missing_splits_cause,
                format_parameter("evaluation"),
            )
        if not posts or (not tuning_keys and not has_user_posts and len(posts) < 2 * MIN_TEXT_COUNT):
            return self._add_bundled_posts(posts)
        if not (remaining_posts := self._exclude_keys(posts, tuning_keys)):
            raise InputError(
                f"The graph was calibrated on every text of {posts.source}. "
                f"Pass other posts as {format_parameter('evaluation')}."
            )
        return remaining_posts

    def split_evaluation_and_tuning(self) -> tuple[Posts, TuningPosts]:
        """Return the evaluation posts and the tuning posts of an INT8 build."""
        evaluation, pool = self._evaluation, self._pool
        if not evaluation and not pool:
            problem = (
                "needs a few hundred representative posts. "
                f"Pass them as {format_parameter('calibration')}, or choose another precision."
            )
            raise ParameterError("precision", "int8", " ".join(filter(None, [problem, self._missing_splits_cause])))
        if not evaluation:
            pool, evaluation = self._split_in_half(drop_unknown_labels(pool, self._manifest))
        elif len(pool := self._exclude_keys(pool, self.compute_keys(evaluation))) < _MIN_CALIBRATION_TEXTS:
            logger.info(
                "%s is split in two, so that the drop is measured on texts that did not calibrate", evaluation.source
            )
            pool, evaluation = self._split_in_half(evaluation)
        calibration = sample_posts(pool, self._settings.calibration_texts, self._settings.seed)
        selection = sample_posts(pool, _SELECTION_TEXT_COUNT, self._settings.seed + 1)
        if len(selection) < _MIN_CALIBRATION_TEXTS:
            raise InputError(f"{pool.source} has too few distinct texts to calibrate on. Pass a few hundred.")
        if len(calibration) < _RECOMMENDED_CALIBRATION_TEXTS:
            logger.warning(
                "Only %d texts calibrate the engine. A few hundred give more stable scales.", len(calibration)
            )
        return evaluation, TuningPosts(calibration, selection)

    def _add_bundled_posts(self, posts: Posts) -> Posts:
        texts = make_probe_texts(100)
        bundled = Posts(
            "the bundled sample", texts, {}, aspects=[""] * len(texts) if self._manifest.text.aspect else None
        )
        # An FP32 engine has no rounding error, so unreadable texts can test it.
        readable_posts = bundled.select_rows(self._filter.find_readable_rows(bundled))
        if len(readable_posts) >= MIN_TEXT_COUNT or self._settings.precision != "fp32":
            bundled = readable_posts
        if not posts and not bundled:
            raise InputError(
                "The model cannot read the bundled sample. "
                f"Pass posts in its language as {format_parameter('evaluation')}."
            )
        source = f"{posts.source} and {bundled.source}"
        return replace(Posts.from_parts([posts, bundled]), source=source) if posts else bundled

    def _split_in_half(self, posts: Posts) -> tuple[Posts, Posts]:
        """Return a pool and evaluation posts that share no text, even after cleaning."""
        pool, evaluation = split_posts(posts, 0.5, self._settings.seed)
        return self._exclude_keys(pool, self.compute_keys(evaluation)), evaluation

    def _exclude_keys(self, posts: Posts, keys: Collection[str]) -> Posts:
        excluded_keys = set(keys)
        return posts.select_rows(row for row, key in enumerate(self.compute_keys(posts)) if key not in excluded_keys)


def drop_unknown_labels(posts: Posts, manifest: Manifest) -> Posts:
    """Return `posts` without labels if any of its labels is not one of the model's."""
    with suppress(InputError):
        posts.encode_targets(manifest.heads)
        return posts
    logger.warning("The labels of %s are not the model's, so they are not used", posts.source)
    return replace(posts, labels={})
