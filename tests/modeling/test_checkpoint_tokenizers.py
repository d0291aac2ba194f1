"""The forms in which a checkpoint's tokenizer is stored."""

import io
import json
from collections import Counter

import pytest
import sentencepiece
import tiny
import tokenizers
import transformers
from checkpoint_edits import ABSENT, TEXTS, compute_stock_logits, edit_json, import_and_compare
from packaging.version import Version
from tokenizers import normalizers

from sentkit.modeling.checkpoint import Checkpoint
from sentkit.modeling.importer import import_checkpoint
from sentkit.runtime.aspects import TextPair
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.recipe import Recipe
from sentkit.training.text import prepare_text

SPECIAL_TOKENS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
TWEETS = [
    "@Ann_1 I can't believe it's 5 p.m. &amp; you’re late…\nSee https://t.co/a1 #so-sad :-( 😂😂😂😂 ❤️",
    "great  phone\n\nzzqx 好 <mask> www.shop.com/a_(b) call 555-123-4567 -> a.b@c.org 3.5/10",
    *tiny.SAMPLE.texts[:60:7],
]


def remove_tokenizer(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()


def tokenize_text(checkpoint, text, recipe=None):
    definition, settings = checkpoint.tokenizer_json, checkpoint.make_text_settings(None)
    if recipe:
        definition, settings = prepare_text(checkpoint, [text], recipe)
    ids = Tokenizer(definition, settings)([text]).flatten_ids().tolist()
    return " ".join(map(tokenizers.Tokenizer.from_str(definition).id_to_token, ids))


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_bare_vocabulary_files_suffice(make_checkpoint, architecture):
    directory = make_checkpoint(architecture)
    expected = compute_stock_logits(directory)
    tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json")).model.save(str(directory))
    remove_tokenizer(directory)
    import_and_compare(directory, expected)


@pytest.mark.parametrize(
    ("tokenizer_class", "file_name", "options"),
    [
        ("XLMRobertaTokenizer", "sentencepiece.bpe.model", {}),
        (
            "DebertaV2Tokenizer",
            "spm.model",
            {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
            | {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"},
        ),
    ],
)
def test_sentencepiece_model_suffices(make_checkpoint, tokenizer_class, file_name, options):
    directory, model_file = make_checkpoint("xlm-roberta"), io.BytesIO()
    texts = [text for text in tiny.SAMPLE.texts if text.isascii()]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model_file, vocab_size=150, minloglevel=2, num_threads=1, **options
    )
    remove_tokenizer(directory)
    (directory / file_name).write_bytes(model_file.getvalue())
    (directory / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": tokenizer_class}))
    # Up to 5.20 at least, transformers drops the normalisation of a DeBERTa SentencePiece model.
    is_normalized = file_name != "spm.model" or Version(transformers.__version__) >= Version("5.27")
    text = "The ｓervice was  great" if is_normalized else "The service was  great"
    expected = sentencepiece.SentencePieceProcessor(model_proto=model_file.getvalue()).encode(text, out_type=str)
    assert tokenize_text(Checkpoint(str(directory)), text).split()[1:-1] == expected


@pytest.mark.parametrize(
    ("words", "settings", "expected"),
    [
        ("a good", {"do_lower_case": False}, "good"),
        ("a good 好 坏 差 棒 赞 烂 爱 恨", {"do_lower_case": False}, "[UNK]"),  # as bert-base-chinese is published
        ("a good Good", {}, "Good"),
        ("a good Good", {"do_lower_case": True}, "good"),
    ],
)
def test_case_setting_follows_the_vocabulary(make_checkpoint, words, settings, expected):
    directory = make_checkpoint()
    remove_tokenizer(directory)
    (directory / "vocab.txt").write_text("\n".join([*SPECIAL_TOKENS, *words.split()]), "utf-8")
    (directory / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokenize_text(Checkpoint(str(directory)), "Good") == f"[CLS] {expected} [SEP]"


def test_normalizer_in_tokenizer_json_is_kept(make_checkpoint):
    directory = make_checkpoint()
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    backend = tokenizer.backend_tokenizer
    backend.normalizer = normalizers.Sequence([backend.normalizer, normalizers.Replace("great", "bad")])
    tokenizer.save_pretrained(directory)
    import_and_compare(directory, compute_stock_logits(directory, tokenizer=tokenizer))


def test_left_truncation_keeps_the_end_of_a_text(make_checkpoint):
    directory = make_checkpoint()
    edit_json(directory / "tokenizer_config.json", truncation_side="left", padding_side="left")
    assert import_and_compare(directory, compute_stock_logits(directory)).manifest.text.truncation == "tail"


def test_tokenizer_without_cls_is_refused_for_import_and_completed_for_training(make_checkpoint, tmp_path):
    directory = make_checkpoint()
    edit_json(directory / "tokenizer.json", post_processor=None)
    edit_json(directory / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast", cls_token=ABSENT)
    with pytest.raises(InputError, match=r"does not put \[CLS\].*sentkit train"):
        import_checkpoint(str(directory), tmp_path / "model")
    checkpoint = Checkpoint(str(directory))
    assert tokenize_text(checkpoint, "good", Recipe()) == "[CLS] good [SEP]"
    assert checkpoint.make_aspect_settings("aspect", None).separator_id == 3


@pytest.mark.parametrize("is_cased", [False, True])
def test_training_keeps_an_added_special_token_whole(make_checkpoint, is_cased):
    directory = make_checkpoint()
    vocabulary = {token: index for index, token in enumerate([*SPECIAL_TOKENS, *"[]asep好坏差棒赞烂爱恨的了我你"])}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, do_lower_case=not is_cased)
    tokenizer.add_tokens(["[BRAND]", "@USER"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    checkpoint = Checkpoint(str(directory))
    assert checkpoint.needs_lowercase == is_cased
    assert tokenize_text(checkpoint, "@USER A[BRAND]好 [SEP]", Recipe()) == "[CLS] @USER a [BRAND] 好 [ [UNK] ] [SEP]"


@pytest.mark.parametrize(("architecture", "separator"), [("bert", "[SEP]"), ("xlm-roberta", "</s>")])
def test_text_pair_checkpoint_takes_aspects(make_checkpoint, architecture, separator):
    directory, pairs = make_checkpoint(architecture), [TextPair(text, "the service") for text in TEXTS]
    model_directory = import_and_compare(
        directory, compute_stock_logits(directory, pairs), pairs, aspect_column="target"
    )
    aspect = model_directory.manifest.text.aspect
    assert (aspect.column, aspect.token_types, aspect.markers) == ("target", architecture == "bert", None)
    tokenizer = Tokenizer.from_directory(model_directory)
    plain_count, typed_count = (
        (tokenizer([TextPair(text, text)]).flatten_ids() == aspect.separator_id).sum() for text in ("a", separator)
    )
    assert typed_count == plain_count


def test_aspects_need_a_template_for_pairs(make_checkpoint):
    path = str(make_checkpoint() / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    backend.save(path)
    with pytest.raises(ParameterError, match='gives "a a"'):
        Checkpoint(path.removesuffix("tokenizer.json")).make_aspect_settings("aspect", None)


def save_bertweet_tokenizer(directory, normalization):
    """As in the published files, the vocabulary has only the pieces that are frequent after all merges."""
    learner, texts = tokenizers.Tokenizer(tokenizers.models.BPE()), [*tiny.SAMPLE.texts[:60], "@USER HTTPURL " * 9]
    learner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    learner.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(vocab_size=300, end_of_word_suffix="</w>"))
    counts = Counter(piece for text in texts for piece in learner.encode(text).tokens)
    pieces = [piece[:-4] if piece.endswith("</w>") else f"{piece}@@" for piece, count in counts.items() if count > 1]
    merges = json.loads(learner.to_str())["model"]["merges"]
    remove_tokenizer(directory)
    (directory / "vocab.txt").write_text("".join(f"{piece} 1\n" for piece in pieces), "utf-8")
    (directory / "bpe.codes").write_text("".join(f"{first} {second} 1\n" for first, second in merges), "utf-8")
    edit_json(directory / "config.json", tokenizer_class="BertweetTokenizer")
    return transformers.AutoTokenizer.from_pretrained(directory, normalization=normalization)


@pytest.mark.parametrize("normalization", [False, True])
def test_bertweet_tokenizer_gives_the_ids_and_logits_of_the_python_class(make_checkpoint, normalization):
    directory = make_checkpoint("roberta", vocab_size=320)
    original = save_bertweet_tokenizer(directory, normalization)
    original.save_pretrained(directory)
    model_directory = import_and_compare(directory, compute_stock_logits(directory, TWEETS, tokenizer=original), TWEETS)
    ids = Tokenizer.from_directory(model_directory)(TWEETS).flatten_ids().tolist()
    expected_ids = [index for row in original(TWEETS, truncation=True, max_length=64).input_ids for index in row]
    assert max(ids) >= len(original)
    assert [index if index < len(original) else original.unk_token_id for index in ids] == expected_ids
    assert prepare_text(Checkpoint(str(directory)), TWEETS, Recipe())[1].cleaner.convention == "bertweet"
