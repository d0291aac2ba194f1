"""Training with aspects, label sets and scores."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from sentkit.data.posts import Posts
from sentkit.data.stored_splits import read_stored_split
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.model_directory import VALID_SPLIT
from sentkit.runtime.packing import PackedBatch
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tasks.labels import NO_LABEL
from sentkit.serving.evaluate import evaluate
from sentkit.serving.local import LocalModel
from sentkit.training.aspect_markers import compute_attention_loss
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.objective import SupervisedObjective
from sentkit.training.recipe import Recipe
from sentkit.training.report import TrainingReport
from sentkit.training.task_losses import TASK_LOSSES

TOPICS = Head(name="topics", labels=("a", "b"), task="multilabel")
RATING = Head(name="rating", labels=("score",), task="regression", score_offset=50, score_scale=10)
LOGITS = torch.tensor([[2.0, -1], [0.5, 3], [-2, 1]])


def compute_loss(head, logits, y_true, **settings):
    manifest = Manifest(base="base", text=TextSettings(tokenizer_sha256="", max_length=8), heads=(head,))
    objective = SupervisedObjective(manifest, None, None, np.column_stack([y_true]), Recipe(**settings))
    return objective.compute_loss(logits, [torch.tensor(y_true)])


def test_one_encoder_learns_every_task_and_reads_the_aspect(mixed_model, mixed_posts_file):
    heads = mixed_model.manifest.heads
    assert [(head.name, head.task) for head in heads] == [
        ("label", "multiclass"),
        ("topics", "multilabel"),
        ("rating", "regression"),
    ]
    assert mixed_model.manifest.text.aspect.column == "target"
    assert len(heads[1].thresholds) == 3
    scores = evaluate(LocalModel(mixed_model.path), mixed_posts_file)
    # Each text has both labels, so a model that ignores the aspect has an accuracy of 0.5.
    assert scores["label"].accuracy > 0.9
    assert scores["topics"].jaccard > 0.9
    assert (scores["rating"].pearson, scores["rating"].mae) == (pytest.approx(1, abs=0.1), pytest.approx(0, abs=8))
    assert read_stored_split(mixed_model, VALID_SPLIT).aspects[:2] == ["food", "service"]
    assert TrainingReport.from_directory(mixed_model).score_name == "mean of macro-F1 and Pearson's r"


def test_multilabel_loss_is_binary_cross_entropy_on_the_labelled_rows():
    y_true = np.array([[1, 0], [0, 0], [NO_LABEL, NO_LABEL]])
    losses = functional.binary_cross_entropy_with_logits(LOGITS[:2], torch.tensor(y_true[:2]).float(), reduction="sum")
    torch.testing.assert_close(compute_loss(TOPICS, LOGITS, y_true), losses / 3 / math.sqrt(2))


def test_balanced_multilabel_weights_raise_the_positives_of_a_rare_label():
    y_true = np.array([[1, 0], [0, 1], [0, 1]])
    expected = functional.binary_cross_entropy_with_logits(
        LOGITS, torch.tensor(y_true).float(), pos_weight=torch.tensor([3 / 2, 2 / 3])
    )
    torch.testing.assert_close(compute_loss(TOPICS, LOGITS, y_true, class_weights="balanced"), expected * math.sqrt(2))


def test_regression_loss_is_standardised_and_a_missing_score_has_no_gradient():
    logits = torch.tensor([[1.0], [0], [5]], requires_grad=True)
    loss = compute_loss(RATING, logits, np.array([60, 30, np.nan]))
    loss.backward()
    assert loss.item() == pytest.approx(4 / 3)
    assert logits.grad[:, 0].tolist() == pytest.approx([0, 4 / 3, 0])


@pytest.mark.parametrize("head", [TOPICS, RATING], ids=lambda head: head.task)
def test_training_pools_windows_as_serving_does_and_distils_toward_the_teacher(head):
    task_loss, logits = TASK_LOSSES[head.task](head), LOGITS[:, : len(head.labels)]
    expected = create_task(head).pool_logits(logits.numpy(), np.array([3]))[0]
    np.testing.assert_allclose(task_loss.pool_logits(logits), expected, rtol=1e-6)
    losses = [task_loss.compute_distillation_loss(logits + offset, logits).item() for offset in (0, 1, 2)]
    assert 0 == losses[0] < losses[1] < losses[2]


def test_the_attention_loss_grows_with_the_distance_from_the_aspect_and_skips_unmarked_texts():
    tokens = PackedBatch.from_sequences([[1, 8, 5, 9, 5, 5, 5, 2], [1, 5, 2]])
    losses = []
    for position in (2, 4, 6, 0):
        scores = torch.zeros(2, 1, 8)
        scores[0, 0, position] = 50
        losses.append(compute_attention_loss(scores, tokens, (8, 9)).item())
    assert losses[0] == pytest.approx(0, abs=1e-3)
    assert losses[0] < losses[1] < losses[2] < losses[3]


def test_training_directs_the_first_token_to_the_aspect(base, tmp_path):
    texts = [f"{' '.join(['the'] * index)} service {' '.join(['and'] * (20 - index))}" for index in range(20)]
    posts = Posts("posts", texts, {"label": ["a", "b"] * 10}, aspects=["service"] * 20, aspect_column="target")
    recipe = Recipe(base=base, epochs=20, patience=20, learning_rate=5e-3, gradient_checkpointing=True)
    fine_tuning = FineTuning(posts, HeadPlan((Head(name="label", labels=("a", "b")),)), recipe)
    history = fine_tuning.fit_network(posts, fine_tuning.make_validation(posts), tmp_path / "model")[1]
    # Cross-entropy alone would start at log 2.
    assert history.losses[0] > math.log(2) + 0.3 > history.losses[-1]
