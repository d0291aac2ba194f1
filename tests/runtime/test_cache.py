import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sentkit.runtime.cache import LogitsCache
from sentkit.runtime.packing import PackedBatch

TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=2).map(tuple)
BATCHES = st.lists(st.lists(TEXTS, min_size=1, max_size=6), min_size=3, max_size=8)


@given(BATCHES, st.integers(1, 12))
def test_cache_returns_the_same_logits_and_computes_only_texts_that_were_not_recently_used(batches, capacity):
    computed_texts, recent_texts = [], []

    def compute_logits(tokens):
        texts = [tuple(tokens[row : row + 1].flatten_ids().tolist()) for row in range(len(tokens))]
        computed_texts.extend(texts)
        return np.array([[hash(text)] for text in texts])

    cache = LogitsCache(compute_logits, capacity)
    for batch in batches:
        computed_texts.clear()
        assert cache(PackedBatch.from_sequences(batch)).tolist() == [[hash(text)] for text in batch]
        assert sorted(computed_texts) == sorted(set(batch) - set(recent_texts))
        recent_texts = list(dict.fromkeys([*reversed(batch), *recent_texts]))[:capacity]
