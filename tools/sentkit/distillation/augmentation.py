"""Generated training texts: clauses of the posts, recombined and with some tokens replaced."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from sentkit.runtime.packing import IntArray, PackedBatch
from sentkit.training.vocabulary import SENTENCE_ENDS

_NEIGHBOUR_COUNT = 24
_NEIGHBOUR_BATCH_SIZE = 512
_MAX_REPLACEMENT_RATE = 0.3
_RANDOM_TOKEN_FRACTION = 0.3
"""Of the replacements. The others are neighbours of the replaced token."""
CLAUSE_ENDS = SENTENCE_ENDS | frozenset(",:~，：、～")


def find_neighbours(embeddings: Tensor, token_ids: IntArray, excluded_ids: IntArray) -> IntArray:
    """Return, for each of `token_ids`, the other tokens whose `embeddings` have the highest cosine similarity."""
    embeddings = torch.nn.functional.normalize(embeddings.detach() - embeddings.detach().mean(0), dim=1)
    neighbours, count = [], min(_NEIGHBOUR_COUNT, len(embeddings) - len(excluded_ids) - 1)
    for batch in torch.tensor(token_ids, dtype=torch.long).split(_NEIGHBOUR_BATCH_SIZE):
        similarities = embeddings[batch.to(embeddings.device)] @ embeddings.T
        similarities[:, excluded_ids.tolist()] = -torch.inf
        neighbours.append(similarities.topk(count + 1).indices[:, 1:].cpu())
    return torch.cat(neighbours).numpy()


class TextGenerator:
    """Generates texts like those of `tokens`, each of which has one special token at either end.

    Args:
        tokens: The posts.
        clause_end_ids: The tokens that end a clause.
        embeddings: The teacher's token embeddings, which define the neighbours of a token.
        max_length: The maximum token count of a text.
        reserved_ids: Tokens that never replace another.
    """

    def __init__(
        self,
        tokens: PackedBatch,
        clause_end_ids: list[int],
        embeddings: Tensor,
        max_length: int,
        reserved_ids: Sequence[int] = (),
    ) -> None:
        self._ids, self._max_length = tokens.flatten_ids(), max_length
        ends = tokens.lengths.cumsum()
        starts = ends - tokens.lengths
        self._special_ids = self._ids[[0, ends[0] - 1]]
        is_content = np.ones(len(self._ids), bool)
        is_content[starts] = is_content[ends - 1] = False
        is_end = np.isin(self._ids, clause_end_ids)
        # A run of punctuation belongs to the clause before it. Each post has at least one clause, which may be empty.
        is_boundary = is_content & np.roll(is_end, 1) & ~is_end
        is_boundary[starts + 1] = is_boundary[ends - 1] = True
        self._boundaries = np.flatnonzero(is_boundary)
        self._first_boundaries = np.searchsorted(self._boundaries, starts + 1)
        self._last_boundaries = np.searchsorted(self._boundaries, ends - 1)
        self._vocabulary, counts = np.unique(self._ids[is_content], return_counts=True)
        self._probabilities = np.sqrt(counts) / np.sqrt(counts).sum()  # rare tokens are oversampled
        self._reserved_ids = np.array(reserved_ids, int)
        self._neighbours = find_neighbours(embeddings, self._vocabulary, self._special_ids)

    def generate_texts(self, count: int, rng: np.random.Generator) -> PackedBatch:
        """Return `count` texts. Those at even indices are one run of clauses from a post, and the others join two."""
        posts = rng.integers(len(self._first_boundaries), size=(count, 2))
        first, last = self._first_boundaries[posts], self._last_boundaries[posts]
        start_boundaries = rng.integers(first, np.maximum(last, first + 1))
        end_boundaries = rng.integers(np.minimum(start_boundaries + 1, last), last + 1)
        starts, ends = self._boundaries[start_boundaries], self._boundaries[end_boundaries]
        ends[::2, 1] = starts[::2, 1]
        lengths = np.minimum(ends - starts, self._max_length - 2)
        lengths[:, 1] = np.minimum(lengths[:, 1], self._max_length - 2 - lengths[:, 0])
        ids = PackedBatch(self._ids, starts.ravel(), lengths.ravel()).flatten_ids()
        text_lengths = lengths.sum(1)
        bodies = np.split(self.replace_tokens(ids, text_lengths, rng), text_lengths.cumsum()[:-1])
        start_id, end_id = self._special_ids.tolist()
        return PackedBatch.from_sequences([[start_id, *body.tolist(), end_id] for body in bodies])

    def replace_tokens(self, ids: IntArray, lengths: IntArray, rng: np.random.Generator) -> IntArray:
        """Return `ids`, which are texts of `lengths`, with a random fraction of each text's tokens replaced."""
        rates = rng.uniform(0, _MAX_REPLACEMENT_RATE, len(lengths)).repeat(lengths)
        if not len(ids) or not len(self._vocabulary):
            return ids
        draws, rows = rng.random(len(ids)), np.searchsorted(self._vocabulary[:-1], ids)
        neighbours = self._neighbours[rows, rng.integers(self._neighbours.shape[1], size=len(ids))]
        random_ids = rng.choice(self._vocabulary, len(ids), p=self._probabilities)
        replacements = np.where(draws < rates * _RANDOM_TOKEN_FRACTION, random_ids, neighbours)
        is_replaced = (draws < rates) & (self._vocabulary[rows] == ids) & ~np.isin(replacements, self._reserved_ids)
        return np.where(is_replaced, replacements, ids)
