import math
from functools import partial

import numpy as np
import pytest
import torch
from scipy.special import softmax
from scipy.stats import entropy

from sentkit.distillation import corpus as corpus_module
from sentkit.distillation import student_trainer
from sentkit.distillation.augmentation import TextGenerator
from sentkit.distillation.corpus import load_corpus
from sentkit.distillation.loss import DistillationLoss
from sentkit.distillation.settings import DistillSettings
from sentkit.distillation.student_trainer import StudentTrainer
from sentkit.distillation.teacher import TeacherScorer, create_graph_forward, run_network
from sentkit.distillation.time_limit import TimeLimit
from sentkit.engines.onnx_model import load_onnx
from sentkit.modeling.storage import load_network
from sentkit.runtime.errors import InputError
from sentkit.training import objective
from sentkit.training.resume import TrainingCheckpoint


@pytest.fixture(autouse=True)
def use_fp32(monkeypatch):
    monkeypatch.setattr(objective, "has_fast_bf16", lambda device: False)


@pytest.fixture
def scorer(teacher):
    return TeacherScorer(partial(run_network, teacher.network), teacher.activations)


def get_embeddings(network):
    return network.encoder.get_input_embeddings().weight


def read_corpus(path, teacher, create_scorer, generated_count=600, seconds=math.inf):
    generator = TextGenerator(teacher.tokens, [], get_embeddings(teacher.network), 96)
    return load_corpus(path, teacher.tokens, generated_count, lambda: generator, create_scorer, TimeLimit(seconds), 0)


def create_trainer(path, teacher, corpus, epochs):
    student = teacher.create_student(hidden_size=16, bigrams=True)
    loss, settings = (
        DistillationLoss(teacher.manifest, student, corpus),
        DistillSettings(epochs=epochs, learning_rate=2e-3),
    )
    checkpoint = TrainingCheckpoint(path)
    return loss, StudentTrainer(loss, corpus.lengths, get_embeddings(teacher.network), settings, checkpoint)


@torch.no_grad()
def test_the_int8_engine_gives_the_logits_and_states_of_the_network(teacher, int8_model):
    onnx_model = load_onnx(int8_model.path / int8_model.manifest.engines[0].file)
    tokens = teacher.tokens[:20]
    outputs = create_graph_forward(int8_model.manifest, onnx_model, 2)(tokens)
    for output, expected in zip(outputs, run_network(load_network(int8_model), tokens), strict=True):
        assert (output - expected).norm() < 0.1 * expected.norm()


def test_cached_outputs_cost_no_teacher_time_and_a_larger_corpus_extends_them(tmp_path, teacher, scorer):
    corpus = read_corpus(tmp_path, teacher, lambda: scorer, 512)
    cached = read_corpus(tmp_path, teacher, pytest.fail, 512)
    assert len(corpus.lengths) == 200 + 512
    assert all(map(np.array_equal, vars(corpus).values(), vars(cached).values()))
    calls = []
    assert len(read_corpus(tmp_path, teacher, lambda: calls.append(1) or scorer).lengths) == 200 + 600
    assert len(calls) == 1
    with torch.no_grad():
        np.testing.assert_allclose(run_network(teacher.network, corpus.get_tokens())[0], corpus.logits, atol=1e-4)
    (tmp_path / "0-200.npz").write_bytes(b"PK")
    with pytest.raises(InputError, match="is damaged"):
        read_corpus(tmp_path, teacher, pytest.fail)


def test_the_corpus_ends_at_the_time_limit_and_at_the_token_limit(tmp_path, teacher, scorer, monkeypatch):
    assert len(read_corpus(tmp_path, teacher, lambda: scorer, seconds=1e-6).lengths) == 200
    monkeypatch.setattr(corpus_module, "MAX_CORPUS_TOKENS", teacher.tokens.lengths.sum() + 1)
    assert len(read_corpus(tmp_path, teacher, lambda: scorer).lengths) == 200 + 512


@torch.no_grad()
def test_the_loss_is_the_softened_kl_divergence_plus_the_state_errors(teacher, scorer):
    corpus, student = scorer.score_texts(teacher.tokens), teacher.create_student(hidden_size=16)
    loss, rows = DistillationLoss(teacher.manifest, student, corpus), np.arange(len(corpus.lengths))
    fitted_loss = loss(rows).item()
    for parameter in loss.projections.parameters():
        parameter.zero_()
    student.heads[0].output.bias[0] += 0.5
    logits = run_network(student, corpus.get_tokens())[0]
    divergence = entropy(softmax(corpus.logits / 2, 1), softmax(logits / 2, 1), axis=1).mean()
    # Both reduced states have a variance of 1.
    assert loss(rows).item() - (4 + 1) == pytest.approx(2**2 * divergence, abs=0.01)
    assert (divergence > 0.005, fitted_loss < 4) == (True, True)


@pytest.mark.parametrize("has_bf16", [False, True])
def test_training_lowers_the_loss_and_updates_unseen_tokens(tmp_path, teacher, scorer, monkeypatch, has_bf16):
    corpus = scorer.score_texts(teacher.tokens[:64])
    monkeypatch.setattr(objective, "has_fast_bf16", lambda device: has_bf16)
    loss, trainer = create_trainer(tmp_path / "student", teacher, corpus, 15)
    rows, initial_embeddings = np.arange(64), get_embeddings(loss.student).clone()
    initial_loss = loss(rows).item()
    history = trainer.run_training(TimeLimit(math.inf))
    assert loss(rows).item() == pytest.approx(history.losses[-1], rel=0.05)  # the shared update is merged
    assert (history.step, history.losses[-1] < 0.8 * initial_loss) == (30, True)
    assert (get_embeddings(loss.student) != initial_embeddings).any(1).all()


def test_resumed_training_gives_the_same_weights(tmp_path, teacher, scorer, monkeypatch):
    corpus = scorer.score_texts(teacher.tokens[:96])
    expected, trainer = create_trainer(tmp_path / "expected", teacher, corpus, 2)
    trainer.run_training(TimeLimit(math.inf))
    monkeypatch.setattr(student_trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    interrupted, trainer = create_trainer(tmp_path / "student", teacher, corpus, 2)
    remaining_steps = [None] * 4
    interrupted.register_forward_pre_hook(lambda *_: remaining_steps.pop())
    with pytest.raises(IndexError):
        trainer.run_training(TimeLimit(math.inf))
    resumed, trainer = create_trainer(tmp_path / "student", teacher, corpus, 2)
    calls = []
    resumed.register_forward_pre_hook(lambda *_: calls.append(1))
    assert (trainer.run_training(TimeLimit(math.inf)).step, len(calls)) == (6, 2)
    torch.testing.assert_close(resumed.state_dict(), expected.state_dict())


@pytest.mark.parametrize("architecture", ["modernbert", "deberta-v2"])
def test_a_student_learns_from_a_teacher_that_cannot_be_pruned(tmp_path, teacher_class, architecture):
    teacher = teacher_class(tmp_path, architecture)
    corpus = TeacherScorer(partial(run_network, teacher.network), teacher.activations).score_texts(teacher.tokens)
    assert (len(corpus.token_states), len(corpus.text_states)) == (len(corpus.ids), len(corpus.lengths))
    loss = DistillationLoss(teacher.manifest, teacher.create_student(hidden_size=16), corpus)
    rows, optimizer = np.arange(32), torch.optim.Adam(loss.parameters(), 3e-3)
    first_loss = loss(rows).item()
    for _ in range(30):
        optimizer.zero_grad()
        loss(rows).backward()
        optimizer.step()
    assert loss(rows).item() < 0.9 * first_loss
