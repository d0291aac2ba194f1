"""`truncation="window"`, from training and import to engines, students and the server."""

import numpy as np
import pytest
import tiny
import torch

import sentkit
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.explain import explain
from sentkit.training import objective
from sentkit.training.recipe import Recipe

MAX_LENGTH, BATCH_SIZE = 16, 8


def make_posts(count, seed):
    """Return posts whose only evidence for their label comes after the encoder's 96 positions."""
    rng = np.random.default_rng(seed)
    return [
        {"text": " ".join([*rng.choice(["the", "a", "my", "and", "is"], 100), *[label] * 60]), "label": label}
        for label in ["good", "bad"] * (count // 2)
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory, base):
    """The model, and the token count of each forward pass of its training."""
    token_counts, compute_logits = [], objective.compute_logits_autocast

    def record_token_count(network, tokens):
        token_counts.append(tokens.lengths.sum())
        return compute_logits(network, tokens)

    settings = {"max_length": MAX_LENGTH, "batch_size": BATCH_SIZE, "epochs": 3, "learning_rate": 3e-3}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(objective, "compute_logits_autocast", record_token_count)
        path = tmp_path_factory.mktemp("window") / "model"
        sentkit.train_model(make_posts(60, 0), output_directory=path, base=base, truncation="window", **settings)
    return ModelDirectory(path), token_counts


def test_training_learns_from_the_end_of_long_posts_in_batches_of_bounded_size(trained):
    (model_directory, token_counts), posts = trained, make_posts(10, 1)
    with sentkit.load_model(model_directory.path) as model:
        results = model.classify([post["text"] for post in posts])
    assert [(result.label, result.truncated) for result in results] == [(post["label"], False) for post in posts]
    assert max(token_counts) <= 2 * BATCH_SIZE * MAX_LENGTH  # one post at a time, not BATCH_SIZE of them


def test_explain_finds_the_evidence_in_the_middle_of_a_long_text(trained):
    text = "good " * 900 + "bad " * 100 + "good " * 400
    with sentkit.load_model(trained[0].path) as model:
        top_word = explain(model, text, model.classify(text))["label"][0]
    assert text.index("bad") - 100 < top_word.start < text.rindex("bad") + 100


def test_training_pools_windows_as_a_runner_does(exported_model, monkeypatch):
    monkeypatch.setattr(objective, "has_fast_bf16", lambda _: False)
    settings = exported_model.manifest.text.model_copy(update={"truncation": "window", "max_length": MAX_LENGTH})
    manifest, network = exported_model.manifest.model_copy(update={"text": settings}), load_network(exported_model)
    tokens = Tokenizer.from_directory(exported_model)(["good", *(" ".join(tiny.SAMPLE.texts[n::40]) for n in range(3))])
    loss = objective.SupervisedObjective(manifest, network, tokens, np.zeros((4, 2), int), Recipe())
    with torch.no_grad(), TorchRunner(manifest, network, device="cpu") as runner:
        np.testing.assert_allclose(loss.compute_logits(np.arange(4)), runner.compute_logits(tokens), atol=1e-4)


def test_a_student_and_its_served_int8_engine_score_windows(trained, tmp_path):
    texts = [post["text"] for post in make_posts(10, 1)]
    limits = {"max_drop": 50, "min_agreement": 50, "validation_posts": make_posts(80, 3)}
    with sentkit.load_model(trained[0].path) as teacher:
        expected = [result.label for result in teacher.classify(texts)]
        teacher.distill_student(
            make_posts(40, 2), output_directory=tmp_path / "student", layers=1, generated_per_post=0, **limits
        )
    with sentkit.load_model(tmp_path / "student") as student, student.start_server(port=0) as client:
        assert student.runner_name == "onnxruntime int8"
        assert [result.label for result in client.classify(texts)] == expected


def test_import_keeps_short_texts_and_scores_the_middle_of_long_ones(cli, tmp_path, imported_model):
    path = tmp_path / "model"
    assert cli("import", tiny.save_checkpoint(tmp_path / "original"), "--out", path, "--truncation=window").status == 0
    probabilities, texts = [], ["good", "the " * 900 + "bad " * 100 + "the " * 400, "the " * 1400]
    for model_directory in (imported_model, ModelDirectory(path)):
        with TorchRunner(model_directory.manifest, load_network(model_directory)) as runner:
            logits = runner.compute_logits(Tokenizer.from_directory(model_directory)(texts))
        probabilities.append(compute_probabilities(model_directory.manifest, logits)[:, 0].tolist())
    (head_short, *head_long), (window_short, *window_long) = probabilities
    assert (window_short, head_long[0]) == pytest.approx((head_short, head_long[1]), abs=1e-5)
    assert abs(window_long[0] - window_long[1]) > 1e-3
    assert "only the first 96 tokens" in cli("export", path, "--format=transformers", "--out", tmp_path / "stock").err
