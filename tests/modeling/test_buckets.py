import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sentkit.modeling.buckets import BucketSet
from sentkit.runtime.packing import PackedBatch


@given(
    max_length=st.sampled_from([3, 64, 128, 129, 512, 9000]),
    max_batch_size=st.sampled_from([1, 64, 1000]),
    text_count=st.sampled_from([1, 2, 33, 700]),
    length_fraction=st.sampled_from([0, 0.1, 1]),
    seed=st.integers(0, 9),
)
def test_every_text_is_in_one_bucket_whose_sequences_cover_its_tokens(
    max_length, max_batch_size, text_count, length_fraction, seed
):
    rng, bucket_set = np.random.default_rng(seed), BucketSet(max_length, max_batch_size)
    lengths = rng.integers(1, 1 + max(2, int(max_length * length_fraction)), text_count)
    tokens = PackedBatch(rng.integers(1, 100, lengths.sum()), lengths.cumsum() - lengths, lengths)
    batches = bucket_set.plan_batches(lengths)
    assert sorted(np.concatenate(batches)) == list(range(text_count))
    for rows in batches[:2] + batches[-2:]:
        bucket = bucket_set.select_bucket(lengths[rows])
        buffer = np.full(bucket.buffer_size, -1, np.int32)
        bucket.fill_buffer(buffer, tokens[rows])
        ids, positions, cu_seqlens = bucket.split_buffer(buffer)
        seqlens = np.diff(cu_seqlens)
        assert len(rows) <= bucket.text_count < len(seqlens)
        assert (cu_seqlens[0], cu_seqlens[-1]) == (0, bucket.token_count)
        assert seqlens[: len(rows)].tolist() == lengths[rows].tolist()
        assert seqlens.max() <= bucket.max_seqlen
        assert seqlens[: np.count_nonzero(seqlens)].min() > 0
        assert ids[ids != 0].tolist() == tokens[rows].flatten_ids().tolist()
        assert positions[ids != 0].tolist() == [position for length in lengths[rows] for position in range(length)]
        assert not positions[ids == 0].any()


def test_one_post_takes_the_smallest_bucket_and_many_posts_are_hardly_padded():
    bucket_set, lengths = BucketSet(512, 64), np.random.default_rng(0).integers(5, 90, 5000)
    assert bucket_set.select_bucket(np.array([40])).token_count == 64
    buckets = [bucket_set.select_bucket(lengths[rows]) for rows in bucket_set.plan_batches(lengths)]
    assert sum(bucket.token_count for bucket in buckets) < 1.03 * lengths.sum()
    assert {bucket.max_seqlen for bucket in buckets} == {128}
