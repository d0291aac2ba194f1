import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sentkit.distillation import augmentation
from sentkit.distillation.augmentation import TextGenerator, find_neighbours
from sentkit.runtime.packing import PackedBatch

START, END, COMMA = 0, 1, 2
EMBEDDINGS = torch.randn(60, 8, generator=torch.Generator().manual_seed(0))


def generate_bodies(posts, count, max_length=64, seed=0):
    tokens = PackedBatch.from_sequences([[START, *post, END] for post in posts])
    texts = TextGenerator(tokens, [COMMA], EMBEDDINGS, max_length).generate_texts(count, np.random.default_rng(seed))
    sequences = [texts[row : row + 1].flatten_ids().tolist() for row in range(len(texts))]
    assert {(sequence[0], sequence[-1]) for sequence in sequences} == {(START, END)}
    return [tuple(sequence[1:-1]) for sequence in sequences]


@given(
    st.lists(st.lists(st.integers(2, 9), max_size=12), min_size=1, max_size=5), st.integers(3, 20), st.integers(1, 9)
)
def test_generated_texts_are_seeded_within_max_length_and_have_no_inner_special_token(posts, max_length, count):
    bodies = generate_bodies(posts, count, max_length)
    assert (len(bodies), bodies) == (count, generate_bodies(posts, count, max_length))
    assert all(len(body) <= max_length - 2 and not {START, END} & set(body) for body in bodies)


def test_without_replacement_a_text_is_one_or_two_runs_of_whole_clauses(monkeypatch):
    monkeypatch.setattr(augmentation, "_MAX_REPLACEMENT_RATE", 0)
    runs = [(3, 4, COMMA, COMMA), (5,), (3, 4, COMMA, COMMA, 5), (6, 7)]
    expected = {*runs, *(first + second for first in runs for second in runs)}
    assert set(generate_bodies([runs[2], runs[3]], 2000)) == expected


def test_replacement_changes_a_minority_of_tokens_and_reaches_tokens_outside_the_posts():
    token_ids = np.concatenate(generate_bodies([[3] * 10], 500))
    assert 0.08 < (token_ids != 3).mean() < 0.13
    assert set(token_ids) == {3, *find_neighbours(EMBEDDINGS, np.array([3]), np.array([START, END]))[0]}


def test_the_nearest_neighbour_is_the_most_similar_other_token_that_is_not_excluded():
    embeddings = EMBEDDINGS.clone()
    embeddings[START], embeddings[40] = embeddings[7] + 0.01, embeddings[7] + 0.05
    assert find_neighbours(embeddings, np.array([7, 40]), np.array([START, END]))[:, 0].tolist() == [40, 7]
