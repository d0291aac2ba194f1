"""An LRU cache of logits. Reposts make many posts identical once they are tokenized."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable

import numpy as np

from .packing import FloatArray, PackedBatch


class LogitsCache:
    """Wraps `compute_logits`, and stores the logits of up to `capacity` texts, keyed by a hash of their token ids."""

    def __init__(self, compute_logits: Callable[[PackedBatch], FloatArray], capacity: int) -> None:
        self._compute_logits, self._capacity = compute_logits, capacity
        self._entries: OrderedDict[bytes, FloatArray] = OrderedDict()

    def __call__(self, tokens: PackedBatch) -> FloatArray:
        """Return the [texts, labels] logits of `tokens`, computing only those that are not cached."""
        keys = [
            hashlib.blake2b(tokens.ids[start : start + length].tobytes(), digest_size=16).digest()
            for start, length in zip(tokens.offsets.tolist(), tokens.lengths.tolist(), strict=True)
        ]
        if missing_rows := {key: row for row, key in enumerate(keys) if key not in self._entries}:
            computed_logits = self._compute_logits(tokens[np.array(list(missing_rows.values()))])
            # Each row is copied, because a view would keep its whole batch alive.
            self._entries.update(zip(missing_rows, map(np.copy, computed_logits), strict=True))
        for key in keys:
            self._entries.move_to_end(key)
        logits = np.stack([self._entries[key] for key in keys])
        while len(self._entries) > self._capacity:
            self._entries.popitem(last=False)
        return logits
