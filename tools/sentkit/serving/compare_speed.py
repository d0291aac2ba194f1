"""The speed of several models on the same texts, measured in turn so that a change in load affects all alike."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

from sentkit.data.posts import Posts
from sentkit.data.sampling import sample_texts
from sentkit.runtime.aspects import ModelInput, get_text
from sentkit.serving.bulk import Classifier

_THROUGHPUT_TEXT_COUNT, _LATENCY_TEXT_COUNT = 64, 8
_MIN_ROUNDS, _MAX_ROUNDS = 3, 10
_MIN_SECONDS = 1.0


class SpeedResult(NamedTuple):
    """From text to prediction, so with the cleaner and the tokenizer."""

    texts_per_second: float
    latency_ms: float
    """The mean for a call with one text."""


def measure_speeds(models: Sequence[Classifier], posts: Posts) -> list[SpeedResult]:
    """Return the speed of each of `models` on one sample of `posts`."""
    sample = sample_texts(posts.inputs, _THROUGHPUT_TEXT_COUNT)
    batches = [sample if model.info().aspect_column else list(map(get_text, sample)) for model in models]
    pairs, latency_count = list(zip(models, batches, strict=True)), min(_LATENCY_TEXT_COUNT, len(sample))
    batch_seconds = measure_in_turn([partial(model.classify, batch) for model, batch in pairs])
    single_seconds = measure_in_turn([partial(_classify_each, model, batch[:latency_count]) for model, batch in pairs])
    return [
        SpeedResult(len(sample) / batch, 1000 * single / latency_count)
        for batch, single in zip(batch_seconds, single_seconds, strict=True)
    ]


def _classify_each(model: Classifier, inputs: Sequence[ModelInput]) -> None:
    for model_input in inputs:
        model.classify([model_input])


def measure_in_turn(functions: Sequence[Callable[[], object]]) -> list[float]:
    """Return the median seconds of each of `functions` after a warm-up call. Each round reverses their order."""
    for function in functions:
        function()
    durations: list[list[float]] = [[] for _ in functions]
    for round_index in range(_MAX_ROUNDS):
        if round_index >= _MIN_ROUNDS and sum(map(sum, durations)) >= _MIN_SECONDS:
            break
        for index in range(len(functions))[:: -1 if round_index % 2 else 1]:
            start_time = time.perf_counter()
            functions[index]()
            durations[index].append(time.perf_counter() - start_time)
    return list(map(median, durations))
