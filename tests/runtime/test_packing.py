import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sentkit.engines.builders.profile import make_profile
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.packing import PackedBatch, batch_by_length, build_input_tensors, split_by_token_count
from sentkit.runtime.runner import Runner

TEXTS = st.lists(st.lists(st.integers(0, 999), min_size=2, max_size=20), min_size=1, max_size=8)


def to_lists(tokens):
    return [tokens[row : row + 1].flatten_ids().tolist() for row in range(len(tokens))]


@given(TEXTS, st.integers(1, 64))
def test_input_tensors_contain_every_text_in_order_with_minimal_padding(texts, multiple):
    tensors = build_input_tensors(PackedBatch.from_sequences(texts), multiple)
    assert {tensor.dtype.name for tensor in tensors.values()} == {"int32"}
    assert to_lists(PackedBatch.from_input_tensors(tensors)) == texts
    padding = [1] * (-sum(map(len, texts)) % multiple)
    assert tensors["positions"].tolist() == [position for text in texts for position in range(len(text))] + padding
    assert len(tensors["ids"]) == len(tensors["positions"]) == tensors["spans"][:, 1].sum()
    assert len(tensors["width"]) == len(tensors["ruler"]) == max(map(len, texts))


@given(st.lists(st.integers(2, 300), max_size=100), st.integers(1, 1000), st.integers(1, 16))
def test_batch_by_length_has_every_row_once_in_full_batches_within_the_limits(lengths, max_tokens, max_texts):
    lengths = np.array(lengths, int)
    batches = batch_by_length(lengths, max_tokens, max_texts)
    assert sorted(row for rows in batches for row in rows) == list(range(len(lengths)))
    assert all(len(rows) <= max_texts for rows in batches)
    assert all(len(rows) == 1 or len(rows) * lengths[rows].max() <= max_tokens for rows in batches)
    assert all(len(rows) == max_texts or (len(rows) + 1) * lengths[rows].max() > max_tokens for rows in batches[:-1])
    assert [lengths[row] for rows in batches for row in rows] == sorted(lengths, reverse=True)


class ProfileCheckingRunner(Runner):
    def run_batch(self, input_tensors):
        profile = make_profile(self.manifest)
        assert profile.keys() == input_tensors.keys()
        for name, (min_shape, opt_shape, max_shape) in profile.items():
            for shape in (input_tensors[name].shape, opt_shape):
                assert all(low <= size <= high for low, size, high in zip(min_shape, shape, max_shape, strict=True))
        return np.zeros((len(input_tensors["spans"]), self.manifest.label_count), np.float32)


@given(st.lists(st.integers(2, 200), min_size=1, max_size=100), st.integers(1, 64))
def test_every_batch_of_a_runner_fits_the_tensorrt_profile(lengths, max_batch_size):
    manifest = Manifest(
        base="",
        text=TextSettings(tokenizer_sha256="", max_length=max(3, *lengths)),
        heads=[Head(name="label", labels=["a", "b"])],
        max_batch_size=max_batch_size,
    )
    tokens = PackedBatch.from_sequences([[1] * length for length in lengths])
    assert len(ProfileCheckingRunner(manifest, "cpu", "fp32").compute_logits(tokens)) == len(lengths)


@given(st.lists(st.integers(2, 512), min_size=1, max_size=100), st.integers(1, 16))
def test_a_split_by_token_count_has_every_row_once_in_balanced_batches(lengths, batch_count):
    lengths = np.array(lengths)
    batches = split_by_token_count(lengths, batch_count)
    assert sorted(np.concatenate(batches)) == list(range(len(lengths)))
    assert len(batches) <= batch_count
    assert all(lengths[rows].sum() <= lengths.sum() / batch_count + lengths[rows[0]] for rows in batches)
