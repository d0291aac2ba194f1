"""Seeded stratified samples, and holdout splits."""

import hashlib
import random
from typing import TypeVar

import numpy as np

from sentkit.data.posts import Posts
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.tasks.labels import normalize_name

InputT = TypeVar("InputT", bound=ModelInput)


def make_text_key(model_input: ModelInput) -> str:
    """Return a hash of a text or a pair that is equal for those that differ only in letter case or spacing."""
    # A normalised text has no line feed.
    name = "\n".join(map(normalize_name, [model_input] if isinstance(model_input, str) else model_input))
    return hashlib.blake2b(name.encode("utf-8", "replace"), digest_size=8).hexdigest()


def sample_posts(posts: Posts, count: int, seed: int = 0) -> Posts:
    """Return at most `count` of `posts` with distinct inputs: a systematic sample, ordered by stratum and length."""
    first_rows: dict[str, int] = {}
    for row, model_input in enumerate(posts.inputs):
        first_rows.setdefault(make_text_key(model_input), row)
    rng, strata = random.Random(seed), posts.get_strata()
    rows = rng.sample(list(first_rows.values()), len(first_rows))
    rows.sort(key=lambda row: (strata[row], len(posts.texts[row])))
    count, offset = min(count, len(rows)), rng.randrange(len(rows) or 1)
    return posts.select_rows(sorted(rows[(index * len(rows) + offset) // count] for index in range(count)))


def sample_texts(texts: list[InputT], count: int, seed: int = 0) -> list[InputT]:
    """Return a simple random sample of at most `count` of `texts`. Duplicates keep their frequency."""
    return texts if len(texts) <= count else random.Random(seed).sample(texts, count)


def split_posts(posts: Posts, fraction: float, seed: int = 0) -> tuple[Posts, Posts]:
    """Return the remaining and about `fraction` of `posts`, as `partition_posts` assigns them. Neither is empty."""
    # Imported here because a server samples, and has no SciPy.
    from sentkit.data.partition import make_empty_split_error, partition_posts

    split_ids = partition_posts(posts, [1 - fraction, fraction], seed)
    remaining, held_out = (posts.select_rows(np.flatnonzero(split_ids == split_id).tolist()) for split_id in (0, 1))
    if not remaining or not held_out:
        raise make_empty_split_error(posts, 2)
    return remaining, held_out
