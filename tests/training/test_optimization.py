import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sentkit.modeling.network import Network
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.tasks.base import Task
from sentkit.runtime.tasks.labels import NO_LABEL
from sentkit.training.objective import Objective, SupervisedObjective
from sentkit.training.optimizer import make_optimizer, make_scheduler
from sentkit.training.recipe import Recipe
from sentkit.training.regularizers import MovingAverage, perturb_adversarially, set_dropout
from sentkit.training.task_losses import TASK_LOSSES, MulticlassLoss

HEADS = Head(name="label", labels=("a", "b")), Head(name="语言", labels=("en", "zh"))
MANIFEST = Manifest(base="base", text=TextSettings(tokenizer_sha256="", max_length=8), heads=HEADS)
TARGETS = np.array([[1, 0], [0, 1], [0, 1]])
LOGITS = torch.tensor([[0.0, 2, 1, 0], [1, 0, 3, 0], [4, 0, 0, 1]])


def compute_loss(logits=LOGITS, targets=TARGETS, **settings):
    objective = SupervisedObjective(MANIFEST, None, None, targets, Recipe(**settings))
    return objective.compute_loss(logits, torch.tensor(targets).T)


def collect_learning_rates(warmup, step_count, first_step=0):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=1.0)
    schedule, rates = make_scheduler(optimizer, warmup, step_count, first_step), []
    for _ in range(first_step, step_count):
        rates.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        schedule.step()
    return rates


def test_task_losses_has_a_class_for_each_task():
    assert set(TASK_LOSSES) == {task.name for task in Task.__subclasses__() if task.__module__.startswith("sentkit.")}


def test_missing_label_gives_its_head_no_gradient():
    logits = LOGITS[:2].clone().requires_grad_()
    compute_loss(logits, np.array([[1, NO_LABEL], [0, NO_LABEL]]), label_smoothing=0.1).backward()
    assert (logits.grad != 0).tolist() == [[True, True, False, False]] * 2


def test_loss_is_the_weighted_sum_of_the_smoothed_head_losses():
    first, second = (
        nn.functional.cross_entropy(logits, torch.tensor(y_true), label_smoothing=0.1)
        for logits, y_true in zip(LOGITS.split(2, 1), TARGETS.T, strict=True)
    )
    torch.testing.assert_close(compute_loss(label_smoothing=0.1, loss_weights={"语言": 3}), first + 3 * second)


def test_focal_loss_scales_by_a_power_of_the_error_probability():
    batch = LOGITS[:1], np.array([[1, NO_LABEL]])
    error_probability = LOGITS[0, :2].softmax(0)[0]
    torch.testing.assert_close(compute_loss(*batch, focal_gamma=2), compute_loss(*batch) * error_probability**2)


def test_learned_loss_weight_falls_for_the_head_with_the_larger_loss():
    objective = SupervisedObjective(MANIFEST, None, None, TARGETS, Recipe(loss_weights="learned"))
    objective.compute_loss(LOGITS, torch.tensor(TARGETS).T).backward()
    assert objective.log_weights.grad[0] < 0 < objective.log_weights.grad[1]


@given(st.lists(st.integers(0, 3), min_size=1).map(np.array))
def test_balanced_class_weights_have_equal_class_totals_and_a_mean_of_one(y_true):
    task_loss = MulticlassLoss(Head(name="label", labels=tuple("abcd")))
    weights = task_loss.compute_class_weights(y_true, Recipe(class_weights="balanced"))
    totals = weights.numpy() * np.bincount(y_true, minlength=4)
    assert totals[totals > 0] == pytest.approx(len(y_true) / len(set(y_true)))


def test_balanced_class_weights_scale_the_loss_of_each_post():
    expected = sum(
        nn.functional.cross_entropy(logits, torch.tensor(y_true), 1 / torch.tensor(y_true).bincount())
        for logits, y_true in zip(LOGITS.split(2, 1), TARGETS.T, strict=True)
    )
    torch.testing.assert_close(compute_loss(class_weights="balanced"), expected)


def test_fgm_offsets_the_weight_along_the_gradient_and_restores_it():
    weight = nn.Parameter(torch.tensor([3.0, 4.0]))
    weight.grad = torch.tensor([100.0, 0])  # from an earlier micro-batch
    with perturb_adversarially(weight, 0.5, lambda: weight.square().sum().backward()):
        torch.testing.assert_close(weight.data, torch.tensor([3.3, 4.4]))
    assert weight.tolist() == [3, 4]


def test_moving_average_of_a_short_run_is_not_dominated_by_the_initial_weights():
    module = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(module.weight)
    average = MovingAverage(module, 0.999)
    for step in range(20):
        nn.init.constant_(module.weight, step)
        average.update_average(step)
    with average.apply_average():
        assert 15 < module.weight.item() < 19
    assert module.weight.item() == 19


def test_dropout_zeroes_the_fraction_p_and_preserves_the_mean():
    torch.manual_seed(0)
    set_dropout(network := nn.Sequential(nn.Dropout(0.3)), True)
    values = network(torch.ones(100_001))
    assert [(values == 0).float().mean().item(), values.mean().item()] == pytest.approx([0.3, 1], abs=0.01)


def test_optimizer_decays_only_matrices_and_scales_the_learning_rate_by_layer(base):
    network = Network(transformers.AutoModel.from_pretrained(base), MANIFEST)
    optimizer = make_optimizer(Objective(network, None), Recipe(learning_rate=1e-5, layer_decay=0.5))
    groups = {parameter: group for group in optimizer.param_groups for parameter in group["params"]}
    assert {(parameter.dim(), group["weight_decay"]) for parameter, group in groups.items()} == {(1, 0), (2, 0.01)}
    modules = network.encoder.embeddings, *network.layers, network.heads
    assert [groups[next(module.parameters())]["lr"] for module in modules] == pytest.approx([2.5e-6, 5e-6, 1e-5, 1e-4])


def test_optimizer_gives_the_loss_weight_rate_only_to_the_loss_weights(base):
    network = Network(transformers.AutoModel.from_pretrained(base), MANIFEST)
    recipe = Recipe(learning_rate=1e-5, loss_weights="learned")
    objective = SupervisedObjective(MANIFEST, network, None, TARGETS, recipe)
    network.encoder.final_norm, objective.projection = nn.LayerNorm(2), nn.Linear(2, 2)
    groups = make_optimizer(objective, recipe).param_groups
    rates = {parameter: group["lr"] for group in groups for parameter in group["params"]}
    parameters = network.encoder.final_norm.weight, objective.projection.weight, objective.log_weights
    assert [rates[parameter] for parameter in parameters] == pytest.approx([1e-5, 1e-4, 1e-2])


def test_schedule_rises_for_the_warmup_fraction_and_then_falls():
    rates = collect_learning_rates(0.1, 100)
    assert [rates[step] for step in (0, 9, 55, 99)] == pytest.approx([0.1, 1, 0.5, 1 / 90])


@given(st.floats(0, 0.99), st.integers(1, 30), st.integers(0, 30))
def test_schedule_reaches_the_peak_is_never_zero_and_resumes_at_any_step(warmup, step_count, first_step):
    rates = collect_learning_rates(warmup, step_count)
    assert min(rates) > 0
    assert max(rates) == 1
    assert collect_learning_rates(warmup, step_count, first_step) == rates[first_step:]
