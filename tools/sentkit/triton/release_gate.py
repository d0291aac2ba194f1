"""Whether a model may replace the live one, by the accuracy gate of engines."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from sentkit.data.posts import Posts, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.alignment import HeadMapping
from sentkit.evaluation.gate import check_replacement, combine_verdicts
from sentkit.evaluation.overlap import Overlap, select_unbiased_rows
from sentkit.io.progress import logger
from sentkit.runtime.errors import GateError, InputError, format_parameter
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks import create_task
from sentkit.serving.bulk import Classifier
from sentkit.serving.paired_scoring import compute_aligned_logits, select_distinct_posts
from sentkit.settings import PostsSource


@dataclass(frozen=True)
class ReleaseGate:
    """The comparison of the models of `live` and `candidate` on `posts`, for `heads`."""

    live: Manifest
    candidate: Manifest
    heads: tuple[Head, ...]
    posts: Posts

    @classmethod
    def from_source(cls, source: PostsSource, options: ReadOptions, live: Manifest, candidate: Manifest) -> Self:
        """Read the labelled posts `source`, for the heads that have the same task and labels in both manifests."""
        candidate_heads = {head.name: (head.task, set(head.labels)) for head in candidate.heads}
        heads = tuple(
            create_task(head, calibrated=False).head
            for head in live.heads
            if (head.task, set(head.labels)) == candidate_heads.get(head.name)
        )
        if not heads:
            raise InputError(
                "The model has no head with the task and labels of the live release, so the two cannot be compared. "
                f"Omit {format_parameter('evaluation')}, and check the model with `sentkit evaluate`."
            )
        # The posts have aspects if either release takes them.
        manifest = (candidate if candidate.text.aspect else live).model_copy(update={"heads": heads})
        posts = select_distinct_posts(read_posts(source, options, manifest))
        heads = tuple(head for head in heads if any(posts.labels.get(head.name, ())))
        if not heads:
            raise InputError(f"{posts.source} has no labelled text of at most {MAX_TEXT_BYTES} bytes.")
        posts.encode_targets(heads)  # rejects unknown labels before any work
        for name in candidate_heads.keys() - {head.name for head in heads}:
            logger.warning(
                'The head "%s" is not compared: it is new or has changed, or has no labels in %s', name, posts.source
            )
        return cls(
            live, candidate, heads, replace(posts, labels={head.name: posts.labels[head.name] for head in heads})
        )

    def exclude_overlap(self, live_directory: ModelDirectory, candidate_directory: ModelDirectory) -> Self:
        """Return the gate without the posts that favour one of the two models, as `sentkit compare` selects them.

        Raises:
            GateError: A good score on the remaining posts could be memorisation.
        """
        live, candidate = (
            Overlap.from_directory(path, self.posts.texts) for path in (live_directory, candidate_directory)
        )
        is_selected, bias = select_unbiased_rows(live, candidate)
        if excluded_count := int((~is_selected).sum()):
            logger.warning("Excluding %d posts that one of the models was trained or validated on", excluded_count)
        if bias == "validation":
            logger.warning("Only one model was validated on some of the posts, which slightly favours it")
        if bias == "training" or candidate.has_undetected_rows:
            raise GateError(
                f"Too many posts of {self.posts.source} are training posts, so the live release stays. "
                f"Pass posts that neither model was trained on as {format_parameter('evaluation')}."
            )
        return replace(self, posts=self.posts.select_rows(is_selected.nonzero()[0].tolist()))

    def check_accuracy(self, live_model: Classifier, candidate_model: Classifier, max_drop: float) -> None:
        """Raise GateError unless the posts show that `candidate_model` is within `max_drop` points of `live_model`."""
        manifest = self.live.model_copy(update={"heads": self.heads})
        logits = self._compute_logits(live_model, self.live), self._compute_logits(candidate_model, self.candidate)
        comparisons, objections = check_replacement(manifest, self.posts, *logits, max_drop)
        for name, head in comparisons.items():
            logger.info('"%s" on %d posts: %s', name, head.labelled_texts, head.format_scores("the live release"))
        if not objections:
            return
        causes = " ".join(objection.message.replace("with FP32", "with the live release") for objection in objections)
        if combine_verdicts(objections) == "failed":
            raise GateError(f"The model is worse than the live release, which stays. {causes}", comparisons)
        raise GateError(
            f"{self.posts.source} cannot show that the model is as good as the live release, which stays. {causes} "
            f"Add about {max(objection.additional_texts for objection in objections)} labelled posts, "
            f"or raise {format_parameter('max_drop')}.",
            comparisons,
        )

    def _compute_logits(self, model: Classifier, manifest: Manifest) -> FloatArray:
        """Return logits from which `heads` predict what `model` does with the heads of its `manifest`."""
        served_heads = {head.name: head for head in manifest.heads}
        mappings = [HeadMapping(source := served_heads[head.name], head, source.labels) for head in self.heads]
        return np.hstack(compute_aligned_logits(model, self.posts, mappings))
