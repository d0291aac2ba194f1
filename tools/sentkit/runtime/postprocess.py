"""Each head's task, applied to the logits of a whole model. The heads' columns are concatenated."""

import numpy as np

from .errors import NotFiniteError
from .manifest import Manifest
from .packing import FloatArray
from .tasks import create_task, join_targets
from .tasks.base import Targets


def check_finite(logits: FloatArray) -> None:
    """Raise NotFiniteError if a logit is NaN or infinite."""
    if not np.isfinite(logits).all():
        raise NotFiniteError(
            "A logit of the model is not finite. If the engine is FP16 or INT8, build and select an FP32 one."
        )


def compute_probabilities(manifest: Manifest, logits: FloatArray) -> FloatArray:
    """Return the [texts, labels] probabilities for `logits`."""
    check_finite(logits)
    heads = zip(manifest.heads, manifest.head_slices, strict=True)
    return np.concatenate(
        [create_task(head).compute_probabilities(logits[:, columns]) for head, columns in heads], 1, dtype=np.float32
    )


def predict_targets(manifest: Manifest, probabilities: FloatArray) -> Targets:
    """Return the predictions for `probabilities`, in the form of `join_targets`."""
    heads = zip(manifest.heads, manifest.head_slices, strict=True)
    return join_targets([create_task(head).predict_targets(probabilities[:, columns]) for head, columns in heads])


def predict_labels(manifest: Manifest, probabilities: FloatArray) -> list[tuple[str, ...]]:
    """Return, for each row of `probabilities`, the name of each head's label."""
    tasks = zip(map(create_task, manifest.heads), manifest.head_slices, strict=True)
    names = [task.format_labels(task.predict_targets(probabilities[:, columns])) for task, columns in tasks]
    return list(zip(*names, strict=True))
