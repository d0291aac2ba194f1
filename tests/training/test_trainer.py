import os
import signal
import socket
import subprocess
import sys
from dataclasses import replace

import pytest
import safetensors.torch
import tiny
import torch
from accelerate import Accelerator
from transformers.models.bert.modeling_bert import BertIntermediate

from sentkit.data.settings import ReadOptions
from sentkit.runtime.manifest import Head
from sentkit.runtime.model_directory import WEIGHTS, ModelDirectory
from sentkit.training import objective, trainer
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.recipe import Recipe
from sentkit.training.report import TrainingReport
from sentkit.training.train import train
from sentkit.training.validation import Validation

# Saves a checkpoint after every step, and sends itself SIGKILL in the second epoch, so that no cleanup runs.
KILLED_PROGRAM = """
import os
from sentkit.cli.app import main
from sentkit.training import trainer
trainer.CHECKPOINT_INTERVAL_SECONDS, run_step = 0, trainer.Trainer._run_step
def run_step_or_kill(self, step, *args):
    return os.kill(os.getpid(), 9) if step == 8 else run_step(self, step, *args)
trainer.Trainer._run_step = run_step_or_kill
main()
"""


def load_weights(path):
    return safetensors.torch.load_file(path / WEIGHTS)


def load_history(path):
    return TrainingReport.from_directory(ModelDirectory(path)).history


def test_resumed_run_equals_an_uninterrupted_run(cli, tmp_path, base, posts_file):
    settings = ["--set=fgm=1", "--set=ema=0.9", "--set=loss_weights=learned", "--learning-rate=3e-3"]
    settings += ["--epochs=7", "--patience=7", f"--valid={posts_file}"]  # enough to learn from any initial weights
    command = ["train", str(posts_file), "--base", base, *settings, "--out"]
    resumed, uninterrupted = tmp_path / "resumed", tmp_path / "uninterrupted"
    assert subprocess.run([sys.executable, "-c", KILLED_PROGRAM, *command, resumed]).returncode == -signal.SIGKILL
    assert not resumed.exists()
    assert "Resuming at step 8" in cli(*command, resumed).err
    assert "TF-IDF baseline" in cli(*command, uninterrupted).out
    assert load_history(resumed).best_epoch > 1  # otherwise the saved weights would precede the interruption
    assert replace(load_history(resumed), seconds=0) == replace(load_history(uninterrupted), seconds=0)
    torch.testing.assert_close(load_weights(resumed), load_weights(uninterrupted), rtol=0, atol=0)
    assert sorted(tmp_path.iterdir()) == [resumed, uninterrupted]


@pytest.mark.parametrize(("first_count", "second_count", "step_count"), [(1, 4, 8), (4, 1, 2)])
@pytest.mark.filterwarnings("ignore:Detected call of `lr_scheduler.step")
def test_run_resumed_with_another_process_count_trains_on_each_remaining_batch(
    tmp_path, monkeypatch, base, first_count, second_count, step_count
):
    posts, heads = tiny.SAMPLE.select_rows(range(16)), (Head(name="label", labels=("negative", "positive")),)
    fine_tuning, batches = (
        FineTuning(posts, HeadPlan(heads), Recipe(base=base, epochs=1, batch_size=2, cleaner="none")),
        [],
    )
    validation = fine_tuning.make_validation(posts)

    def record_step(self, step, rows, fgm):
        if step == step_count // 2 and self._accelerator.num_processes == first_count:
            raise KeyboardInterrupt
        batches.append(rows.tolist())
        return 0.0

    monkeypatch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer.Trainer, "_run_step", record_step)
    monkeypatch.setattr(Accelerator, "num_processes", first_count)
    with pytest.raises(KeyboardInterrupt):
        fine_tuning.fit_network(posts, validation, tmp_path / "model")
    monkeypatch.setattr(Accelerator, "num_processes", second_count)
    for _ in range(2):  # the second call resumes a finished run, as it does for a fold
        _, history = fine_tuning.fit_network(posts, validation, tmp_path / "model")
        assert (history.step, len(batches), len(history.scores)) == (step_count, step_count, 1)
    assert sorted(row for batch in batches for row in batch) == list(range(16))


def test_accumulation_and_checkpointing_recompute_micro_batches_and_change_no_result(
    tmp_path, monkeypatch, base, posts_file
):
    monkeypatch.setattr(objective, "has_fast_bf16", lambda device: False)  # bf16 rounding would hide a small error
    calls, forward = [], BertIntermediate.forward
    monkeypatch.setattr(
        BertIntermediate, "forward", lambda self, states: calls.append(self.training) or forward(self, states)
    )
    recipe = Recipe(base=base, epochs=1, batch_size=32, learning_rate=1e-3)
    expected = train([posts_file], tmp_path / "expected", recipe).path
    assert sum(calls) == 6 * 2  # batches * layers
    calls.clear()
    recipe = replace(recipe, batch_size=8, accumulation=4, gradient_checkpointing=True)
    actual = train([posts_file], tmp_path / "actual", recipe).path
    assert sum(calls) == 23 * 2 * 2  # micro-batches * layers * (forward pass + recomputation)
    assert load_history(actual).losses == pytest.approx(load_history(expected).losses, abs=1e-5)
    torch.testing.assert_close(load_weights(actual), load_weights(expected), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("settings", "changes_weights"),
    [
        ({}, False),
        ({"fgm": 1.0, "fgm_from_epoch": 2}, False),
        ({"fgm": 1.0}, True),
        ({"ema": 0.9}, True),
        ({"dropout": True}, True),
        ({"weight_decay": 0.5}, True),
        ({"seed": 1}, True),
    ],
    ids=str,
)
def test_trained_weights_are_reproducible_and_depend_on_each_setting(tmp_path, base, settings, changes_weights):
    posts, heads = tiny.SAMPLE.select_rows(range(8)), (Head(name="label", labels=("negative", "positive")),)
    recipe, weights = Recipe(base=base, epochs=1, batch_size=4, cleaner="none"), []
    for name, overrides in (("default", {}), ("changed", settings)):
        fine_tuning = FineTuning(posts, HeadPlan(heads), replace(recipe, **overrides))
        network, _ = fine_tuning.fit_network(posts, fine_tuning.make_validation(posts), tmp_path / name)
        weights.append(torch.nn.utils.parameters_to_vector(network.parameters()))
    assert torch.equal(*weights) != changes_weights


@pytest.mark.parametrize(
    ("validation_copies", "expected"), [(2, [False, True, False, False]), (1, [False] * 4 + [True])]
)
def test_only_enough_validation_posts_stop_training_and_select_an_epoch(
    tmp_path, monkeypatch, base, posts_file, validation_copies, expected
):
    scores, weights_by_epoch = iter([0.5, 0.9, 0.6, 0.7, 0.1]), []

    def compute_fake_score(validation, network):
        weights_by_epoch.append(network.heads[0].output.weight.detach().to("cpu", copy=True))
        return next(scores)

    monkeypatch.setattr(Validation, "compute_score", compute_fake_score)
    path = train(
        [posts_file],
        tmp_path / "model",
        Recipe(base=base, epochs=5, batch_size=90),
        valid=[posts_file] * validation_copies,
    ).path
    assert len(load_history(path).scores) == len(expected)
    saved_weight = load_weights(path)["heads.0.output.weight"]
    assert [torch.equal(weight, saved_weight) for weight in weights_by_epoch] == expected


def test_cross_validation_scores_each_fold_after_training_on_the_others(tmp_path, monkeypatch, base, posts_file):
    texts = {"fit_network": [], "make_validation": []}

    def record_texts(name):
        method = getattr(FineTuning, name)
        monkeypatch.setattr(
            FineTuning,
            name,
            lambda self, posts, *args: texts[name].append(set(posts.texts)) or method(self, posts, *args),
        )

    for name in texts:
        record_texts(name)
    recipe, options = Recipe(base=base, epochs=1, batch_size=64, folds=3), ReadOptions(group_column="id")
    report = TrainingReport.from_directory(train([posts_file], tmp_path / "model", recipe, options=options))
    (*training_sets, all_texts), (_, *test_sets) = texts.values()
    assert [len(training_set) for training_set in (*training_sets, all_texts)] == pytest.approx(
        [120] * 3 + [180],
        abs=15,  # the sizes are binomial
    )
    assert test_sets == [all_texts - training_set for training_set in training_sets]
    assert set.union(*test_sets) == all_texts
    assert "3-fold macro-F1" in report.format_summary()[1]


@pytest.mark.no_gpu
def test_two_processes_equal_one_process_with_twice_the_batch_size(cli, tmp_path, base, posts_file):
    command = ["train", str(posts_file), "--base", base, "--epochs=1", "--learning-rate=1e-3", "--no-check", "--out"]
    distributed, single = tmp_path / "distributed", tmp_path / "single"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        rendezvous = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1]), "WORLD_SIZE": "2"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", "sentkit", *command, distributed, "--batch-size=16"],
            env=os.environ | rendezvous | {"RANK": rank, "LOCAL_RANK": rank, "GLOO_SOCKET_IFNAME": "lo"},
        )
        for rank in "01"
    ]
    assert [process.wait(300) for process in processes] == [0, 0]
    cli(*command, single, "--batch-size=32")
    actual, expected = load_history(distributed), load_history(single)
    assert (actual.step, actual.losses) == (expected.step, pytest.approx(expected.losses, abs=1e-3))
    name = "heads.0.output.weight"
    torch.testing.assert_close(load_weights(distributed)[name], load_weights(single)[name], rtol=0, atol=3e-4)
