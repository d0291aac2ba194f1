import pytest
import tiny
import torch
import transformers

from sentkit.data.posts import Posts
from sentkit.runtime.manifest import Head
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.recipe import Recipe

HEADS = (Head(name="label", labels=("a", "b")),)


@pytest.mark.parametrize(("cleaner", "is_unknown"), [("auto", False), ("none", True)])
def test_tokenizer_gains_every_emoji_and_the_rare_characters_of_the_posts(base, cleaner, is_unknown):
    fine_tuning = FineTuning(Posts("posts", ["好囧"], {}), HeadPlan(HEADS), Recipe(base=base, cleaner=cleaner))
    tokens = Tokenizer(fine_tuning.base.tokenizer_json, fine_tuning.manifest.text)(["囧", "🥲"])
    assert [ids[1] == 1 for ids in tokens.flatten_ids().reshape(2, 3)] == [is_unknown] * 2


def test_emoji_embedding_is_initialised_from_its_name(tmp_path):
    base = tiny.save_checkpoint(tmp_path, "bert", transformers.AutoModel)
    fine_tuning = FineTuning(Posts("posts", ["good"], {}), HeadPlan(HEADS), Recipe(base=base))
    tokenizer = Tokenizer(fine_tuning.base.tokenizer_json, fine_tuning.manifest.text)
    embeddings = fine_tuning.base.load_encoder().get_input_embeddings().weight
    emoji, name = (embeddings[tokenizer([text]).flatten_ids()[1:-1]].mean(0) for text in ("💔", "broken heart"))
    assert torch.cosine_similarity(emoji, name, 0) > 0.999
