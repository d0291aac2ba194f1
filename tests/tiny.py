"""Tiny checkpoints of every architecture, so that the tests need no download, and corrupt variants of their graphs."""

import numpy as np
import onnx_ir as ir
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from sentkit.data.posts import get_bundled_sample_path, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.engines.onnx_model import clone_onnx, get_weight, set_weight
from sentkit.serving.local import LocalModel
from sentkit.triton.settings import ServerSettings

ANY_PORT = ServerSettings(port=0)
SAMPLE = read_posts([get_bundled_sample_path("en"), get_bundled_sample_path("zh")], ReadOptions())
_SPECIAL_TOKENS = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _make_wordpiece_tokenizer(tokenizer_class):
    split_words = pre_tokenizers.BertPreTokenizer().pre_tokenize_str
    words = {word for text in SAMPLE.texts for word, _ in split_words(text.lower()) if word.isascii()}
    characters = set("".join(SAMPLE.texts).lower()) - {" "}
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(words | characters)]
    return tokenizer_class(vocab={token: token_id for token_id, token in enumerate(tokens)})


def _make_byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([], trainers.BpeTrainer(special_tokens=_SPECIAL_TOKENS, initial_alphabet=alphabet))
    return transformers.RobertaTokenizer(vocab=tokenizer.get_vocab(), merges=[])


def _make_unigram_tokenizer():
    pieces = [*_SPECIAL_TOKENS, "▁", *sorted(set("".join(SAMPLE.texts)) - {" "})]
    return transformers.XLMRobertaTokenizer(vocab=[(piece, -1.0) for piece in pieces])


_TOKENIZER_FACTORIES = {
    "distilbert": lambda: _make_wordpiece_tokenizer(transformers.DistilBertTokenizer),
    "roberta": _make_byte_level_tokenizer,
    "xlm-roberta": _make_unigram_tokenizer,
    "camembert": _make_unigram_tokenizer,
    "mpnet": _make_byte_level_tokenizer,
}
# The features that each family's public checkpoints use, at a size that short texts exercise.
FAMILIES = {
    "ernie": {"use_task_id": True, "hidden_act": "relu"},
    "electra": {"embedding_size": 16},
    "camembert": {},
    "modernbert": {
        **{"local_attention": 8, "classifier_pooling": "mean"},
        **{"bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3},
    },
    "deberta-v2": {
        **{"relative_attention": True, "position_buckets": 16, "pos_att_type": ["p2c", "c2p"], "share_att_key": True},
        **{"norm_rel_ebd": "layer_norm", "position_biased_input": False, "type_vocab_size": 0},
    },
    "albert": {"embedding_size": 16},
    "mpnet": {},
    "mobilebert": {"embedding_size": 16, "intra_bottleneck_size": 16, "num_feedforward_networks": 2},
    "roformer": {"embedding_size": 32},
}


def make_config(architecture="bert", **overrides):
    """Return a tiny configuration of `architecture`, with `overrides`."""
    settings = {
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "hidden_dim" if architecture == "distilbert" else "intermediate_size": 64,
        "max_position_embeddings": 96,
        "initializer_range": 0.2,  # large enough for a wrong position or mask to show in the predictions
        "id2label": {0: "positive", 1: "negative"},
    }
    return transformers.AutoConfig.for_model(architecture, **settings | FAMILIES.get(architecture, {}) | overrides)


def save_checkpoint(path, architecture="bert", auto_class=transformers.AutoModelForSequenceClassification, **overrides):
    """Save a random checkpoint at `path`, with `overrides` in its config, and return the path as a str."""
    tokenizer = _TOKENIZER_FACTORIES.get(architecture, lambda: _make_wordpiece_tokenizer(transformers.BertTokenizer))()
    config = make_config(
        architecture, **{"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id} | overrides
    )
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(path)
    tokenizer.save_pretrained(path)
    return str(path)


def compute_stock_probabilities(name, texts, max_length):
    """Return the probabilities that transformers itself computes for `texts` with the checkpoint `name`."""
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    with torch.no_grad():
        inputs = (tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt") for text in texts)
        return torch.cat([model(**encoding).logits for encoding in inputs]).softmax(1).numpy()


def check_reference(model_directory, texts):
    """Assert that the stored reference distributions describe the model's results for `texts`."""
    reference, results = (
        model_directory.manifest.reference,
        LocalModel(model_directory.path, pytorch=True).classify(texts),
    )
    assert reference.text_count == len(texts)
    assert (reference.truncated_fraction, reference.mean_unknown_token_fraction) == pytest.approx(
        np.mean([(result.truncated, result.unknown_token_fraction) for result in results], axis=0)
    )
    for head in model_directory.manifest.heads:
        stored, predictions = reference.heads[head.name], [result.heads[head.name] for result in results]
        labels, confidences = zip(*((item.label, item.confidence) for item in predictions), strict=True)
        tolerance = 1.5 / len(texts)  # training validates in bf16 where it can, which may change one label
        expected = {label: labels.count(label) / len(texts) for label in head.labels}
        assert stored.label_fractions == pytest.approx(expected, abs=tolerance)
        assert stored.mean_confidence == pytest.approx(np.mean(confidences), abs=0.01)
        assert sum(stored.confidence_fractions) == pytest.approx(1)


def replace_weights(onnx_model, transform):
    """Return a variant of `onnx_model` in which each initializer is `transform(name, array)`."""
    variant = clone_onnx(onnx_model)
    for name, value in variant.graph.initializers.items():
        set_weight(value, np.asarray(transform(name, get_weight(value))))
    return variant


def replace_mask_value(onnx_model, value):
    """Return a variant of `onnx_model` that adds `value` to the attention scores of padding."""
    return replace_weights(
        onnx_model, lambda _, array: np.full_like(array, value) if array.size == 1 and array == -1e4 else array
    )


def add_unknown_operator(onnx_model):
    """Return a variant of `onnx_model` that no parser accepts."""
    variant = clone_onnx(onnx_model)
    variant.graph.insert_before(variant.graph[0], ir.node("NoSuchOp", variant.graph.inputs[:1]))
    return variant


def convert_to_fp16_scales(qdq_graph):
    """Return TensorRT's INT8 `qdq_graph` as in graph version 1, whose Q/DQ nodes and MatMuls are typed FP16."""
    variant = replace_weights(
        qdq_graph, lambda _, array: array.astype("float16") if array.dtype == "float32" else array
    )
    for node in variant.graph:
        if node.op_type == "Cast" and node.outputs[0].name.endswith("/fp32"):
            node.op_type = "Identity"
            node.attributes.clear()
    return variant
