import re
from pathlib import Path

import numpy as np
import pytest
import tiny
import tokenizers
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from sentkit.distillation.augmentation import CLAUSE_ENDS
from sentkit.distillation.pair_augmentation import PairGenerator
from sentkit.runtime.aspects import TextPair
from sentkit.runtime.manifest import AspectSettings, TextSettings
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.aspect_markers import MARKERS, add_markers
from sentkit.training.vocabulary import find_sentence_end_ids

ASPECTS = ["coffee", "g, l"]  # a clause ends within the second


@pytest.fixture(scope="module", params=["bert", "roberta", "xlm-roberta"])
def generate_pairs(request, tmp_path_factory):
    """Return each generated pair's decoded text without spaces, with the aspect whose suffix it has."""
    path = tiny.save_checkpoint(tmp_path_factory.mktemp("pairs"), request.param)
    definition = add_markers(Path(path, "tokenizer.json").read_text("utf-8"))
    decoder, clause_end_ids = tokenizers.Tokenizer.from_str(definition), find_sentence_end_ids(definition, CLAUSE_ENDS)
    embeddings = torch.randn(decoder.get_vocab_size(), 8, generator=torch.Generator().manual_seed(0))
    start_id, separator_id = decoder.encode("").ids

    def generate_decoded_pairs(pairs, count, max_length=96, markers=MARKERS):
        aspect_settings = AspectSettings(column="target", separator_id=separator_id, markers=markers)
        text_settings = TextSettings(tokenizer_sha256="", max_length=max_length, aspect=aspect_settings)
        tokenizer = Tokenizer(definition, text_settings)
        aspects = {tuple(tokenizer([TextPair("", aspect)]).ids[1:]): aspect for aspect in ASPECTS}
        generator = PairGenerator(pairs, definition, text_settings, clause_end_ids, embeddings)
        tokens = generator.generate_texts(count, np.random.default_rng(0))
        assert (len(tokens), tokens.lengths.max() <= max_length) == (count, True)
        sequences = [tokens[row : row + 1].flatten_ids().tolist() for row in range(count)]
        assert all(ids[0] == start_id and start_id not in ids[1:] for ids in sequences)
        return [
            (decoder.decode(ids[1:end]).replace(" ", ""), aspects[tuple(ids[end:])])
            for ids in sequences
            for end in [ids.index(separator_id)]
        ]

    return generate_decoded_pairs


WORDS = st.lists(st.sampled_from(["the", "bad", ",", ".", "!", *ASPECTS]), max_size=25).map(" ".join)


@settings(max_examples=15)
@given(st.lists(st.tuples(WORDS, st.sampled_from(ASPECTS), WORDS), min_size=1, max_size=4), st.integers(32, 60))
def test_a_generated_pair_has_its_separators_and_only_intact_marked_aspects(generate_pairs, posts, max_length):
    pairs = [TextPair(f"{before} {aspect} {after}", aspect) for before, aspect, after in posts]
    for text, aspect in generate_pairs(pairs, 20, max_length):
        remainder, count = re.subn(f"⟦{aspect.replace(' ', '')}⟧", "", text)
        assert count and not set(remainder) & set("⟦⟧")


def test_without_markers_the_aspect_stays_in_its_text(generate_pairs):
    pairs = generate_pairs([TextPair("so bad. the coffee, again", "coffee")], 100, markers=None)
    assert all("coffee" in text for text, _ in pairs)


def test_generated_pairs_have_runs_of_clauses_and_the_clauses_of_other_posts(generate_pairs):
    pairs = generate_pairs([TextPair("b. t coffee, a", "coffee"), TextPair("n", ASPECTS[1])], 400)
    texts = {text for text, aspect in pairs if aspect == "coffee"}
    assert texts > {"t⟦coffee⟧,", "b.t⟦coffee⟧,a", "nt⟦coffee⟧,", "t⟦coffee⟧,n"}
    assert ("n", ASPECTS[1]) in pairs
