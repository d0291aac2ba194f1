"""Token embeddings with a second table for hashed pairs of tokens. A narrow student gains capacity for one lookup."""

import torch
from torch import Tensor, nn

BIGRAM_START_KEY = "sentkit_bigram_start_id"
"""The configuration key of the id of each text's first token. An encoder without this key has no bigram embeddings."""

# Stored weights depend on these two primes. The hash of any supported vocabulary's ids fits 31 bits.
_BUCKET_COUNT, _MULTIPLIER = 65_521, 7919


class BigramEmbedding(nn.Embedding):
    """Adds to each token's embedding that of the pair which it ends. The token `start_id` has no predecessor."""

    def __init__(self, vocab_size: int, hidden_size: int, start_id: int) -> None:
        super().__init__(vocab_size, hidden_size)
        self.bigrams, self._start_id = nn.Embedding(_BUCKET_COUNT, hidden_size), start_id

    def forward(self, input: Tensor) -> Tensor:
        previous_indices = (torch.arange(input.shape[1], device=input.device) - 1).clamp(min=0)
        # In a packed batch, the token before a text's first one belongs to another text.
        previous_ids = input.index_select(1, previous_indices) * (input != self._start_id).long()
        embeddings: Tensor = super().forward(input) + self.bigrams((previous_ids * _MULTIPLIER + input) % _BUCKET_COUNT)
        return embeddings
