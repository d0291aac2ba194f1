"""Finding the held-out posts with a label that no training post has."""

import numpy as np

from sentkit.data.labels import parse_label_set
from sentkit.data.posts import Posts
from sentkit.io.progress import logger
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.packing import IntArray
from sentkit.runtime.tasks.labels import make_class_key

_MAX_LISTED_LABELS = 5


def find_rows_with_untrained_labels(posts: Posts, split_ids: IntArray) -> list[int]:
    """Return the held-out rows of `posts` that have a label with no post in split 0, and warn about those labels.

    Such a post cannot move to split 0: it would move back as soon as its label gained another training post.
    """
    training_posts = posts.select_rows(np.flatnonzero(split_ids == 0).tolist())
    held_out_rows = np.flatnonzero(split_ids > 0).tolist()
    untrained_rows, untrained_labels = set[int](), set[str]()
    for name, column in posts.labels.items():
        trained_keys = set(map(make_class_key, training_posts.count_labels(name)))
        if labels := {label for label in posts.count_labels(name) if make_class_key(label) not in trained_keys}:
            for row in held_out_rows:
                row_labels = parse_label_set(column[row]) if posts.tasks[name] == "multilabel" else [column[row]]
                if not labels.isdisjoint(row_labels):
                    untrained_rows.add(row)
            untrained_labels |= labels
    if untrained_labels:
        logger.warning(
            "No training post of %s has the label %s%s. Add posts with it, or change %s.",
            posts.source,
            " or ".join(f'"{label}"' for label in sorted(untrained_labels)[:_MAX_LISTED_LABELS]),
            f" or {extra_count} more" if (extra_count := len(untrained_labels) - _MAX_LISTED_LABELS) > 0 else "",
            format_parameter("seed"),
        )
    return sorted(untrained_rows)
