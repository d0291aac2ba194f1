"""The steps that `compare` and the gate of a release share: selecting the posts, and scoring them with each model."""

from collections.abc import Sequence

import numpy as np

from sentkit.data.posts import Posts
from sentkit.evaluation.alignment import HeadMapping
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.packing import FloatArray
from sentkit.serving.bulk import Classifier, classify_rows, find_unscored_reason, list_head_outputs


def select_distinct_posts(posts: Posts) -> Posts:
    """Return the last of `posts` for each input that a model can score. A repost is no further evidence."""
    rows = {item: row for row, item in enumerate(posts.inputs) if not find_unscored_reason(item, MAX_TEXT_BYTES)}
    return posts.select_rows(rows.values())


def compute_aligned_logits(model: Classifier, posts: Posts, mappings: Sequence[HeadMapping]) -> list[FloatArray]:
    """Classify `posts` with `model`, and return the [texts, labels] logits of the target of each of `mappings`."""
    inputs = posts.inputs if model.info().aspect_column else posts.texts
    outputs: list[list[list[float]]] = [[] for _ in mappings]
    for result in classify_rows(model, inputs, len(inputs)):
        assert not isinstance(result, str)
        for mapping, rows in zip(mappings, outputs, strict=True):
            rows.append(list_head_outputs(result.heads[mapping.source.name]))
    return [
        mapping.convert_outputs(np.array(rows)).astype(np.float32)
        for mapping, rows in zip(mappings, outputs, strict=True)
    ]
