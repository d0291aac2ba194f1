"""A stock transformers encoder that reads packed tokens, with one head for each label column."""

from typing import cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from sentkit.modeling.architectures import ARCHITECTURES, configure_pooler, get_attention_head_count, is_packed
from sentkit.modeling.attention import ATTENTION_IMPLEMENTATION, AttentionMetadata, restrict_to_first_tokens
from sentkit.modeling.heads import ClsHead, make_head
from sentkit.modeling.pooling import EncoderOutput
from sentkit.modeling.varlen_attention import VARLEN_IMPLEMENTATION, VarlenMetadata, restrict_varlen_to_first_tokens
from sentkit.runtime.manifest import Manifest


class Network(nn.Module):
    """The model. The parameters of `forward` are the engine's inputs, so training and export run the same code.

    On the packed path, only attention pads the texts. On the padded path, the encoder gets a padded batch and a mask.
    """

    def __init__(self, encoder: PreTrainedModel, manifest: Manifest, *, varlen: bool = False) -> None:
        """Modify `encoder` in place for its path, and add an untrained module for each head of `manifest`.

        With `varlen`, a network on the packed path is for inference through `encode_tokens` with a `VarlenMetadata`.
        """
        super().__init__()
        self.architecture = ARCHITECTURES.get(encoder.config.model_type)
        self.is_packed = is_packed(encoder.config)
        self.max_length = manifest.text.max_length
        aspect = manifest.text.aspect
        self._separator_id = aspect.separator_id if aspect and aspect.token_types else None
        self.encoder = encoder
        configure_pooler(encoder)
        packed_implementation = VARLEN_IMPLEMENTATION if varlen else ATTENTION_IMPLEMENTATION
        encoder.set_attn_implementation(packed_implementation if self.is_packed else "eager")
        self.heads = nn.ModuleList(make_head(head, encoder.config) for head in manifest.heads)
        self.first_tokens_only = self.layer_count > 0 and all(isinstance(head, ClsHead) for head in self.heads)
        if self.first_tokens_only and self.architecture:
            restrict_layer = restrict_varlen_to_first_tokens if varlen else restrict_to_first_tokens
            restrict_layer(self.layers[-1], self.architecture.attention)

    @property
    def embeddings(self) -> nn.Module:
        """The encoder's embedding tables, with their normalisation."""
        return cast(nn.Module, getattr(self.encoder, "embeddings", None) or self.encoder.get_input_embeddings())

    @property
    def layers(self) -> nn.ModuleList:
        """The encoder's transformer layers. Layers that share their weights, as in ALBERT, are one item."""
        if self.architecture:
            return cast(nn.ModuleList, self.encoder.get_submodule(self.architecture.layers))
        return max(
            (module for module in self.encoder.modules() if isinstance(module, nn.ModuleList)),
            key=lambda layers: (len(layers) == self.layer_count, sum(map(torch.numel, layers.parameters()))),
        )

    @property
    def layer_count(self) -> int:
        """The number of transformer layers that a token passes through."""
        return int(self.encoder.config.num_hidden_layers)

    def list_layer_norms(self) -> list[nn.Module]:
        """Return the LayerNorms of an encoder with BERT's layers: that of the embeddings, then two for each layer."""
        assert self.architecture
        blocks = (self.architecture.attention, self.architecture.feed_forward)
        block_norms = [layer.get_submodule(block.layer_norm) for layer in self.layers for block in blocks]
        return [self.encoder.embeddings.LayerNorm, *block_norms]

    def forward(self, ids: Tensor, positions: Tensor, ruler: Tensor, spans: Tensor, width: Tensor) -> Tensor:
        """Return the [texts, labels] logits of all heads. Only the shapes of `ruler` and `width` are read."""
        ids, positions = ids.long(), positions.long()
        # `ruler` has the size of `width`. Reading it keeps it in the graph's inputs, as in every stored engine.
        max_seqlen = torch.sym_min(torch.sym_min(width.shape[0], ruler.shape[0]), self.max_length)
        if not self.is_packed:
            return self._apply_heads(self._encode_padded_batch(ids, positions, spans.long(), max_seqlen))
        metadata = AttentionMetadata.from_inputs(
            positions, spans.long(), get_attention_head_count(self.encoder.config), max_seqlen
        )
        packed = self.encode_tokens(ids, positions, metadata)
        if self.first_tokens_only:
            return self.classify_first_tokens(packed)
        return self.classify_tokens(packed, ids, spans, metadata)

    def encode_tokens(self, ids: Tensor, positions: Tensor, metadata: AttentionMetadata | VarlenMetadata) -> Tensor:
        """Return the last hidden state of each token or, if `first_tokens_only`, of each text's first token."""
        packed: Tensor = self.encoder(
            input_ids=ids[None],
            position_ids=self._compute_position_ids(ids, positions)[None],
            attention_metadata=metadata,
            return_dict=True,
            **self._make_token_type_inputs(ids, positions),
        ).last_hidden_state
        return packed.flatten(0, 1)

    def classify_first_tokens(self, first_tokens: Tensor) -> Tensor:
        """Return the logits for the result of `encode_tokens`, if `first_tokens_only`."""
        return torch.cat([head(first_tokens) for head in self.heads], dim=1)

    def classify_tokens(self, packed: Tensor, ids: Tensor, spans: Tensor, metadata: AttentionMetadata) -> Tensor:
        """Return the logits for the result `packed` of `encode_tokens`, unless `first_tokens_only`."""
        padded = EncoderOutput(
            metadata.pad_states(packed), lengths=spans[:, 0].long(), ids=metadata.pad_states(ids[:, None])[:, :, 0]
        )
        return self._apply_heads(padded)

    def _apply_heads(self, padded: EncoderOutput) -> Tensor:
        return torch.cat([head(padded.states[:, 0] if isinstance(head, ClsHead) else padded) for head in self.heads], 1)

    def _encode_padded_batch(self, ids: Tensor, positions: Tensor, spans: Tensor, max_seqlen: int) -> EncoderOutput:
        config, indices = (
            self.encoder.config,
            AttentionMetadata.from_inputs(positions, spans, 1, max_seqlen).token_indices,
        )

        def pad_tokens(values: Tensor) -> Tensor:
            return values.index_select(0, indices.flatten()).view(indices.shape)

        # Padding repeats position 0. Reading `positions` keeps it in the graph's inputs.
        mask = pad_tokens(positions) == torch.arange(max_seqlen, device=ids.device)
        padded_ids = torch.where(mask, pad_tokens(ids), getattr(config, "pad_token_id", None) or 0)
        inputs = {"input_ids": padded_ids}
        if getattr(config, "trigram_input", False):
            # MobileBERT embeds each token with the next one, which is zero after a text that has no padding.
            inputs = {"inputs_embeds": self.encoder.get_input_embeddings()(padded_ids) * mask[:, :, None]}
        if self._separator_id is not None:
            inputs["token_type_ids"] = pad_tokens(self._compute_token_types(ids, positions))
        output = self.encoder(**inputs, attention_mask=mask.long(), return_dict=True)
        # The heads of a PyTorch engine are FP32 in every precision.
        output = type(output)(**{name: value.float() for name, value in output.items() if torch.is_tensor(value)})
        return EncoderOutput(output.last_hidden_state, spans[:, 0], padded_ids, output)

    def _make_token_type_inputs(self, ids: Tensor, positions: Tensor) -> dict[str, Tensor]:
        if not hasattr(self.encoder.embeddings, "token_type_embeddings"):
            return {}
        if self._separator_id is None:
            # A single id broadcasts, and so avoids an embedding lookup for every token.
            return {"token_type_ids": ids.new_zeros(1, 1)}
        return {"token_type_ids": self._compute_token_types(ids, positions)[None]}

    def _compute_token_types(self, ids: Tensor, positions: Tensor) -> Tensor:
        is_separator = (ids == self._separator_id).long()
        return (_sum_within_texts(is_separator, positions) > is_separator).long()

    def _compute_position_ids(self, ids: Tensor, positions: Tensor) -> Tensor:
        if not (self.architecture and self.architecture.positions_skip_padding):
            return positions
        pad_token_id: int = self.encoder.config.pad_token_id
        is_counted = (ids != pad_token_id).long()
        return (_sum_within_texts(is_counted, positions) + 1) * is_counted + pad_token_id


def _sum_within_texts(values: Tensor, positions: Tensor) -> Tensor:
    """Return the cumulative sum of the packed `values` within each text, without the value of its first token."""
    sums = values.cumsum(0)
    return sums - sums.index_select(0, torch.arange(values.shape[0], device=values.device) - positions)
