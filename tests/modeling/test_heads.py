from typing import get_args

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import ANY_PORT
from torch import nn

from sentkit.data.posts import Posts
from sentkit.engines.build import build_engine
from sentkit.engines.export import export_onnx
from sentkit.engines.onnx_model import load_onnx
from sentkit.engines.settings import BuildSettings
from sentkit.modeling.hierarchy import MAX_SENTENCES, HierarchicalPooler
from sentkit.modeling.pooling import EncoderOutput
from sentkit.modeling.recurrent import Recurrent
from sentkit.modeling.storage import load_network, save_model
from sentkit.modeling.torch_runner import BF16_TOKEN_MULTIPLE, TorchRunner
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.manifest import Head
from sentkit.runtime.packing import build_input_tensors
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.local import LocalModel
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.recipe import Recipe
from sentkit.training.splits import make_stored_splits
from sentkit.training.train import train
from sentkit.triton.server import run_server
from sentkit_client import Client

KINDS = get_args(HeadKind)
TEXTS = ["", "good", "Late again. Lost my bag! Never again? no", "好吃。" * 40, *tiny.SAMPLE.texts[::25]]


@pytest.fixture(scope="module")
def every_head(tmp_path_factory, base):
    """One encoder with a head of each kind, so that one export and one server test them all."""
    posts = Posts("sample", tiny.SAMPLE.texts, dict.fromkeys(KINDS, tiny.SAMPLE.labels["label"]))
    heads = tuple(Head(name=kind, labels=("negative", "positive"), kind=kind) for kind in KINDS)
    fine_tuning = FineTuning(
        posts,
        HeadPlan(heads),
        Recipe(base=base, epochs=9, batch_size=32, learning_rate=3e-3, patience=9, dropout=False),
    )
    output_directory = tmp_path_factory.mktemp("heads") / "model"
    validation = fine_tuning.make_validation(posts.select_rows(range(0, len(posts), 3)))
    network, _ = fine_tuning.fit_network(posts, validation, output_directory)
    return save_model(
        output_directory,
        fine_tuning.manifest,
        network,
        fine_tuning.base.tokenizer_json,
        make_stored_splits(posts, posts, 0),
    )


@pytest.fixture(scope="module")
def logits_by_runner(every_head):
    """The logits of PyTorch and of ONNX Runtime: one text at a time, and then in one padded batch."""
    manifest, tokens = every_head.manifest, Tokenizer.from_directory(every_head)(TEXTS)
    with (
        TorchRunner(manifest, load_network(every_head)) as torch_runner,
        OnnxRunner(manifest, export_onnx(every_head)) as onnx_runner,
    ):
        runners = torch_runner, onnx_runner
        unbatched = [
            np.concatenate([runner.compute_logits(tokens[row : row + 1]) for row in range(len(TEXTS))])
            for runner in runners
        ]
        return [*unbatched, *(runner.run_batch(build_input_tensors(tokens, 64)) for runner in runners)]


@pytest.mark.parametrize("kind", KINDS)
def test_head_exports_and_is_invariant_to_padding_and_batching(every_head, logits_by_runner, kind):
    expected, *actual_logits = (
        logits[:, every_head.manifest.head_slices[KINDS.index(kind)]] for logits in logits_by_runner
    )
    assert expected.std(axis=0).min() > 0.01
    for logits in actual_logits:
        np.testing.assert_allclose(logits, expected, atol=2e-4)


def test_every_head_learns_passes_the_int8_gate_and_is_served(every_head):
    report = build_engine(every_head, BuildSettings("onnxruntime", max_drop=5))
    report.raise_if_refused()
    assert {kind for kind, head in report.heads.items() if head.macro_f1 > 0.8} == set(KINDS)
    with run_server(every_head, ANY_PORT) as server, Client(server.url) as client:
        for served, local in zip(client.classify(TEXTS), LocalModel(every_head.path).classify(TEXTS), strict=True):
            for kind in KINDS:
                assert served.heads[kind].probabilities == pytest.approx(local.heads[kind].probabilities, abs=0.02)


def test_every_head_compiles_for_tensorrt(every_head):
    # The recurrent and convolutional layers of this graph are FP16, so it covers both precisions.
    report = build_engine(every_head, BuildSettings("tensorrt", "int8", graph_only=True, search=False, max_drop=5))
    report.raise_if_refused()
    assert report.plan.int8_matmuls > 0
    assert {"GRU", "LSTM", "Conv"} <= {node.op_type for node in load_onnx(every_head.path / report.file).graph}


def test_save_model_accepts_recurrent_weights_that_are_views_of_one_buffer(every_head, tmp_path):
    network = load_network(every_head)
    for rnn in (module for module in network.modules() if isinstance(module, nn.RNNBase)):
        # This is cuDNN's memory layout.
        nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(rnn.parameters()), rnn.parameters())
    saved = save_model(tmp_path / "model", every_head.manifest, network, "{}", {})
    torch.testing.assert_close(load_network(saved).state_dict(), network.state_dict(), rtol=0, atol=0)


def test_torch_runner_disables_tf32_while_it_runs(every_head):
    network, precisions = load_network(every_head), []
    backends = (torch.backends.cudnn.rnn, torch.backends.cudnn.conv)
    network.register_forward_hook(lambda *_: precisions.extend(backend.fp32_precision for backend in backends))
    with TorchRunner(every_head.manifest, network) as runner:
        runner.compute_logits(Tokenizer.from_directory(every_head)(["good"]))
    assert (precisions, torch.backends.cudnn.rnn.fp32_precision) == (["ieee", "ieee"], "tf32")


def test_torch_runner_in_bf16_pads_the_batch_and_approximates_fp32(every_head):
    network, tokens, token_counts = load_network(every_head), Tokenizer.from_directory(every_head)(TEXTS), []
    with TorchRunner(every_head.manifest, network) as runner:
        expected = runner.compute_logits(tokens)
    network.encoder.register_forward_hook(lambda _, __, output: token_counts.append(output[0].shape[1]))
    with TorchRunner(every_head.manifest, network, dtype="bf16") as runner:
        max_error = np.abs(runner.compute_logits(tokens) - expected).max()
    assert 1e-4 < max_error < 0.05 * np.abs(expected).max()
    assert token_counts == [tokens.lengths.sum() + -tokens.lengths.sum() % BF16_TOKEN_MULTIPLE]


def test_zero_layers_trains_static_embeddings(tmp_path, base, posts_file):
    model_directory = train([posts_file], tmp_path / "model", Recipe(base=base, layers=0, head="mean", epochs=1))
    assert len(load_network(model_directory).layers) == 0
    assert build_engine(model_directory, BuildSettings("onnxruntime", "fp32")).passed
    with pytest.raises(InputError, match="INT8"):
        build_engine(model_directory, BuildSettings("onnxruntime", "int8"))
    with pytest.raises(ParameterError, match='head="cls" needs at least one layer'):
        Recipe(base=base, layers=0)


@given(st.sampled_from(["GRU", "LSTM"]), st.lists(st.integers(1, 7), min_size=1, max_size=4))
def test_recurrent_matches_a_bidirectional_torch_rnn_on_a_packed_sequence(cell, lengths):
    torch.manual_seed(0)
    recurrent, stock = Recurrent(cell, 3, 4), getattr(nn, cell)(3, 4, batch_first=True, bidirectional=True)
    stock.load_state_dict(dict(zip(stock.state_dict(), recurrent.parameters(), strict=True)))
    padded, lengths = torch.randn(len(lengths), 7, 3), torch.tensor(lengths)
    _, final_states = stock(nn.utils.rnn.pack_padded_sequence(padded, lengths, batch_first=True, enforce_sorted=False))
    torch.testing.assert_close(
        recurrent.compute_final_state(padded, lengths),
        torch.cat(list(final_states if cell == "GRU" else final_states[0]), 1),
    )


def make_hierarchical_pooler(ids):
    """Return a pooler for which token 1 ends a sentence, and random hidden states for `ids`."""
    torch.manual_seed(0)
    pooler = HierarchicalPooler(4, 2)
    pooler.ends_sentence[1] = 1
    return pooler, EncoderOutput(torch.randn(1, len(ids), 4), torch.tensor([len(ids)]), torch.tensor([ids]))


def test_assign_sentences_merges_consecutive_terminators_and_the_final_token():
    pooler, encoder_output = make_hierarchical_pooler([0, 0, 1, 1, 0, 1, 0])
    assert pooler.assign_sentences(encoder_output).tolist() == [[0, 0, 0, 0, 1, 1, 1]]
    pooler, encoder_output = make_hierarchical_pooler([0, 1] * 40)
    assert pooler.assign_sentences(encoder_output).max() == MAX_SENTENCES - 1


def test_sentence_vector_depends_only_on_the_tokens_of_that_sentence():
    pooler, encoder_output = make_hierarchical_pooler([0, 0, 1, 0, 0, 1, 0, 0, 0])
    sentence_vectors = []
    pooler.sentences.register_forward_pre_hook(lambda _, inputs: sentence_vectors.append(inputs[0][0, :3]))
    pooler(encoder_output)
    encoder_output.states[0, 3:6] += 1
    pooler(encoder_output)
    assert ((sentence_vectors[0] - sentence_vectors[1]).abs().amax(1) > 1e-6).tolist() == [False, True, False]
