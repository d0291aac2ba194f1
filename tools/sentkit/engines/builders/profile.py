"""The optimisation profile of a TensorRT engine, derived from the manifest."""

from typing import NamedTuple

from sentkit.runtime.manifest import Manifest

_OPT_BATCH_SIZE, _OPT_MEAN_LENGTH, _OPT_MAX_LENGTH = 32, 48, 128
_MIN_LENGTH = 2  # an empty text still has its two special tokens


class ShapeRange(NamedTuple):
    min: tuple[int, ...]
    opt: tuple[int, ...]
    max: tuple[int, ...]


def make_profile(manifest: Manifest) -> dict[str, ShapeRange]:
    """Return the shape range of each engine input, for the batch size and text length limits of `manifest`."""
    max_batch_size, max_length = manifest.max_batch_size, manifest.text.max_length
    opt_batch_size, max_token_count = min(_OPT_BATCH_SIZE, max_batch_size), max_batch_size * max_length
    token_range = ShapeRange((_MIN_LENGTH,), (opt_batch_size * min(_OPT_MEAN_LENGTH, max_length),), (max_token_count,))
    seqlen_range = ShapeRange((_MIN_LENGTH,), (min(_OPT_MAX_LENGTH, max_length),), (max_length,))
    return {
        "ids": token_range,
        "positions": token_range,
        "ruler": seqlen_range,
        "spans": ShapeRange((1, 2), (opt_batch_size, 2), (max_batch_size, 2)),
        "width": seqlen_range,
    }
