"""The check that a text's prediction does not depend on the other texts in its batch."""

from collections.abc import Iterator

import numpy as np

from sentkit.runtime.distance import compute_probability_distance
from sentkit.runtime.engine import PROBABILITY_TOLERANCE
from sentkit.runtime.packing import FloatArray, PackedBatch, build_input_tensors
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.runner import Runner
from sentkit.runtime.windows import Windows

_MAX_TEXT_COUNT = 16
_SAME_SHAPE_TOLERANCE = 1e-5


def check_batch_invariance(runner: Runner, tokens: PackedBatch) -> Iterator[str]:
    """Yield a message for each batch composition that changes the outputs of `runner` on a sample of `tokens`."""
    manifest, rng = runner.manifest, np.random.default_rng(0)
    tokens = Windows.from_texts(tokens, manifest.text).tokens
    short_rows = np.flatnonzero(tokens.lengths <= np.median(tokens.lengths))
    sample = tokens[rng.permutation(short_rows)[: min(_MAX_TEXT_COUNT, manifest.max_batch_size - 1)]]
    text_count = len(sample)

    def predict_batch(batch: PackedBatch, multiple: int = 1) -> FloatArray:
        return compute_probabilities(manifest, runner.run_batch(build_input_tensors(batch, multiple)))

    unbatched = np.concatenate([predict_batch(sample[row : row + 1]) for row in range(text_count)])
    order = rng.permutation(text_count)
    max_length_text = PackedBatch.from_sequences([np.resize(sample.flatten_ids(), manifest.text.max_length).tolist()])
    # Padding follows only the last text, and attention can reach it only if another text is longer.
    pairs = [sample[np.array([sample.lengths.argmax(), row])] for row in range(text_count)]
    batched = {
        "in a shuffled batch": predict_batch(sample[order])[np.argsort(order)],
        "in a full batch": predict_batch(sample[np.arange(manifest.max_batch_size) % text_count])[:text_count],
        "beside a text of the maximum length": predict_batch(PackedBatch.from_batches([max_length_text, sample]))[1:],
        "in a padded batch": np.stack([predict_batch(pair, manifest.text.max_length)[-1] for pair in pairs]),
    }
    tolerance = PROBABILITY_TOLERANCE[runner.dtype]
    distances = {
        composition: (compute_probability_distance(probabilities, unbatched, manifest.output_ranges), tolerance)
        for composition, probabilities in batched.items()
    }

    # With identical shapes the summation order is the same, so the logits of the unchanged texts must be too.
    input_tensors, unchanged_count = build_input_tensors(sample), (text_count + 1) // 2
    offset = int(sample.lengths[:unchanged_count].sum())
    changed_ids = np.append(input_tensors["ids"][:offset], rng.choice(tokens.ids, len(input_tensors["ids"]) - offset))
    logits = runner.run_batch(input_tensors)
    # Relative to the logits, which are in the units of its column for an imported regression head.
    difference = (logits - runner.run_batch(input_tensors | {"ids": changed_ids})) / max(1, np.abs(logits).max())
    distances["beside other texts of the same lengths"] = (
        np.abs(difference[:unchanged_count]).max(),
        _SAME_SHAPE_TOLERANCE,
    )
    for composition, (distance, tolerance) in distances.items():
        if distance > tolerance:
            yield f"A text's prediction depends on its batch: it changes by {distance:.2g} {composition}."
