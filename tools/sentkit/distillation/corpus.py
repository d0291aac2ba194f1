"""The students' training texts with the teacher's outputs, cached in one file for each chunk of texts."""

import math
import time
import zipfile
from collections.abc import Callable
from pathlib import Path

import numpy as np

from sentkit.distillation.augmentation import TextGenerator
from sentkit.distillation.pair_augmentation import PairGenerator
from sentkit.distillation.teacher import TeacherOutputs, TeacherScorer
from sentkit.distillation.time_limit import TimeLimit
from sentkit.io.atomic import write_atomically
from sentkit.runtime.errors import InputError
from sentkit.runtime.packing import PackedBatch

MAX_CORPUS_TOKENS = 32_000_000
"""A token takes about 70 bytes, on disk and in memory."""
_CHUNK_TEXTS = 512


def load_corpus(
    cache_directory: Path,
    tokens: PackedBatch,
    max_generated_count: int,
    create_generator: Callable[[], TextGenerator | PairGenerator],
    create_scorer: Callable[[], TeacherScorer],
    time_limit: TimeLimit,
    seed: int,
) -> TeacherOutputs:
    """Return the teacher's outputs for the posts `tokens` and then for generated texts, until `time_limit` expires.

    A chunk that is in `cache_directory` is not scored again, and the time that it took is added to `time_limit`.
    `create_generator` and `create_scorer` are called for each missing chunk, so they should cache their results.
    """
    order = np.random.default_rng(seed).permutation(len(tokens))
    post_chunks = np.split(order, range(_CHUNK_TEXTS, len(order), _CHUNK_TEXTS))
    generated_sizes = [
        min(_CHUNK_TEXTS, max_generated_count - start) for start in range(0, max_generated_count, _CHUNK_TEXTS)
    ]
    sizes = [*map(len, post_chunks), *generated_sizes]
    # A finished corpus has a fixed size, so that resumed training sees the same texts.
    count_path = cache_directory / f"{time_limit.seconds:g}-{max_generated_count}.count"
    if count_path.exists():
        sizes, time_limit = sizes[: int(count_path.read_bytes())], TimeLimit(math.inf, time_limit)
    parts: list[TeacherOutputs] = []
    token_count = 0
    for index, _ in time_limit.track_steps(range(len(sizes)), "Running the teacher"):
        if (path := cache_directory / f"{index}-{sizes[index]}.npz").exists():
            outputs, seconds = _read_chunk(path)
            time_limit.add_seconds(seconds)
        else:
            start_time = time.monotonic()
            if index < len(post_chunks):
                chunk = tokens[post_chunks[index]]
            else:
                chunk = create_generator().generate_texts(sizes[index], np.random.default_rng([seed, index]))
            outputs = create_scorer().score_texts(chunk)
            with write_atomically(path) as temporary_path:
                np.savez(temporary_path, seconds=time.monotonic() - start_time, **vars(outputs))
        parts.append(outputs)
        if (token_count := token_count + len(outputs.ids)) >= MAX_CORPUS_TOKENS:
            break
    with write_atomically(count_path) as temporary_path:
        temporary_path.write_bytes(b"%d" % len(parts))
    return TeacherOutputs.from_parts(parts)


def _read_chunk(path: Path) -> tuple[TeacherOutputs, float]:
    try:
        with np.load(path) as file:
            arrays = dict(file)
        seconds = float(arrays.pop("seconds"))
        return TeacherOutputs(**arrays), seconds
    except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is damaged ({error}). Delete it, and run the command again.") from error
