from typing import get_args

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import sentkit
from sentkit.distillation.activations import record_activations
from sentkit.distillation.initialization import initialize_student, select_layer_indices
from sentkit.distillation.shapes import EncoderShape
from sentkit.modeling.bigrams import BigramEmbedding
from sentkit.modeling.network import Network
from sentkit.modeling.storage import load_network, save_model
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.model_directory import TOKENIZER


def compute_logits(manifest, network, tokens):
    with TorchRunner(manifest, network) as runner:
        return runner.compute_logits(tokens)


def compute_margin_correlation(teacher, student):
    margins = [
        np.diff(compute_logits(teacher.manifest, network, teacher.tokens))[:, 0]
        for network in (student, teacher.network)
    ]
    return np.corrcoef(margins)[0, 1]


def save_student(teacher, student, path):
    tokenizer_json = teacher.directory.require_file(TOKENIZER).read_bytes().decode()
    return sentkit.load_model(save_model(path, teacher.manifest, student, tokenizer_json, {}).path)


@given(st.integers(1, 24), st.integers(1, 24))
def test_select_layer_indices_is_strictly_increasing_and_ends_with_the_last_layer(first_count, second_count):
    student_layer_count, teacher_layer_count = sorted((first_count, second_count))
    indices = select_layer_indices(teacher_layer_count, student_layer_count)
    assert (len(set(indices)), indices, indices[-1]) == (student_layer_count, sorted(indices), teacher_layer_count - 1)
    assert indices[0] >= 0


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert", "ernie"])
def test_an_untrained_student_keeps_the_heads_and_neurons_that_matter(tmp_path, teacher_class, architecture):
    def disable_half(network):
        for layer in network.layers:
            layer.get_submodule(network.architecture.attention.output_projection).weight.data[:, :16] = 0
            layer.get_submodule(network.architecture.feed_forward.output_projection).weight.data[:, ::2] = 0

    teacher = teacher_class(tmp_path, architecture, disable_half)
    pruned, narrow = (teacher.create_student(hidden_size=size, attention_heads=2, neurons=32) for size in (32, 24))
    logits = [compute_logits(teacher.manifest, network, teacher.tokens) for network in (pruned, teacher.network)]
    np.testing.assert_allclose(*logits, atol=1e-4)
    assert compute_margin_correlation(teacher, narrow) > 0.65


def test_pruning_reconstructs_removed_neurons_from_correlated_and_constant_ones(tmp_path, teacher_class):
    def duplicate_neurons(network):
        for layer in network.layers:
            # 48 neurons are identical and 16 are constant, so any 32 determine the block's output.
            weight, bias = layer.intermediate.dense.weight.data, layer.intermediate.dense.bias.data
            weight[1:48], weight[48:], bias[48:] = weight[0], 0, 0.5

    teacher = teacher_class(tmp_path, "bert", duplicate_neurons)
    networks = teacher.create_student(attention_heads=4, neurons=32), teacher.network
    np.testing.assert_allclose(
        *(compute_logits(teacher.manifest, network, teacher.tokens) for network in networks), atol=0.02
    )


@pytest.mark.parametrize("head", get_args(HeadKind))
def test_a_narrow_student_is_initialized_for_every_head(teacher, head):
    manifest = teacher.manifest.model_copy(
        update={"heads": (teacher.manifest.heads[0].model_copy(update={"kind": head}),)}
    )
    torch.manual_seed(0)
    network = Network(transformers.AutoModel.from_config(teacher.network.encoder.config), manifest).eval()
    for name, buffer in network.heads.named_buffers():
        buffer.fill_(name.endswith("ends_sentence"))
    activations = record_activations(manifest, network, teacher.tokens[:40])
    student = initialize_student(manifest, network, activations, EncoderShape(1, 16, 2, 8, 8))
    logits = compute_logits(manifest, student, activations.tokens)
    np.testing.assert_allclose(logits.mean(0), activations.logits.mean(0), atol=1e-4)
    assert all(map(torch.equal, student.heads.buffers(), network.heads.buffers()))


@pytest.mark.parametrize("settings", [{"hidden_size": 16}, {"hidden_size": 18}, {"attention_heads": 1}], ids=str)
def test_a_student_loads_in_stock_transformers(tmp_path, teacher, settings):
    model = save_student(teacher, teacher.create_student(**settings), tmp_path / "student")
    texts = tiny.SAMPLE.texts[::20]
    probabilities = tiny.compute_stock_probabilities(model.export_transformers(tmp_path / "stock"), texts, 96)
    np.testing.assert_allclose(
        probabilities[:, 0], [result.probabilities["positive"] for result in model.classify(texts)], atol=1e-4
    )


def test_the_bigram_hash_of_stored_students_is_pinned():
    embedding = BigramEmbedding(30_000, 1, start_id=101).requires_grad_(False)
    embedding.weight.zero_()
    embedding.bigrams.weight.copy_(torch.arange(65_521)[:, None])
    assert embedding(torch.tensor([[101, 29_999, 7, 101]])).flatten().tolist() == [101, 43_566, 48_463, 101]


def test_bigrams_are_stored_do_not_cross_texts_and_have_no_stock_form(tmp_path, teacher):
    student = teacher.create_student(hidden_size=16, bigrams=True)
    plain_logits = compute_logits(teacher.manifest, student, teacher.tokens[:8])
    torch.nn.init.normal_(student.encoder.get_input_embeddings().bigrams.weight)
    model = save_student(teacher, student, tmp_path / "student")
    loaded = load_network(model._open_directory())
    logits = compute_logits(teacher.manifest, loaded, teacher.tokens[:8])
    single_logits = [compute_logits(teacher.manifest, student, teacher.tokens[row : row + 1])[0] for row in range(8)]
    np.testing.assert_allclose(logits, single_logits, atol=1e-4)
    assert np.abs(logits - plain_logits).max() > 0.01
    with pytest.raises(sentkit.InputError, match="bigrams=False"):
        model.export_transformers(tmp_path / "stock")


@pytest.mark.parametrize("architecture", ["modernbert", "deberta-v2", "electra"])
def test_a_teacher_that_cannot_be_pruned_gives_its_embeddings_to_a_bert(tmp_path, teacher_class, architecture):
    teacher = teacher_class(tmp_path, architecture)
    student = teacher.create_student(hidden_size=24, bigrams=True)
    assert student.encoder.config.model_type == "bert"
    tables = [network.encoder.get_input_embeddings().weight.detach()[5:105] for network in (student, teacher.network)]
    assert np.corrcoef([table.corrcoef()[*np.triu_indices(100, 1)] for table in tables])[0, 1] > 0.8
    assert compute_margin_correlation(teacher, student) > 0.1
    assert len(teacher.activations.compute_target_states()[0]) == teacher.activations.tokens.lengths.sum()
    assert save_student(teacher, student, tmp_path / "student").classify("good").label
