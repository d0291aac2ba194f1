import re
import sys
from dataclasses import replace

import pytest
import tiny
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from sentkit.runtime.errors import ParameterError
from sentkit.training import trainer
from sentkit.training.recipe import Recipe
from sentkit.training.report import TrainingReport
from sentkit.training.train import train

PRIVATE_PATTERN = re.compile("|".join(map(re.escape, ["privatephrase", "privateword", *tiny.SAMPLE.texts])).encode())


@pytest.fixture
def recipe(base):
    """Two epochs of three steps, with word lists that must not reach a tracker."""
    word_lists = {"replacements": {"privatephrase": "x"}, "stop_words": ("privateword",)}
    return Recipe(
        base=base, epochs=2, batch_size=60, learning_rate=1e-3, layers=1, report_to=["tensorboard"], **word_lists
    )


def read_scalars(run_directory, tag):
    """Return the steps and the values of the scalar `tag`, as TensorBoard shows them."""
    events = EventAccumulator(str(run_directory)).Reload().Scalars(tag)
    return [event.step for event in events], [event.value for event in events]


def read_all_files(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*") if path.is_file())


def interrupt_training(monkeypatch, posts_file, output_directory, recipe, completed_steps):
    """Train for `completed_steps` steps in total, with checkpoints only at the ends of epochs."""
    remaining_steps, run_step = iter(range(completed_steps)), trainer.Trainer._run_step
    save_state = trainer.TrainingCheckpoint.save_state

    def run_step_or_interrupt(*args):
        if next(remaining_steps, None) is None:
            raise KeyboardInterrupt
        return run_step(*args)

    def save_state_after_epoch(checkpoint, history, state_dicts):
        if len(history.scores) == len(history.losses):
            save_state(checkpoint, history, state_dicts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
        patch.setattr(trainer.Trainer, "_run_step", run_step_or_interrupt)
        patch.setattr(trainer.TrainingCheckpoint, "save_state", save_state_after_epoch)
        train(posts_file, output_directory, recipe)


def test_tensorboard_logs_have_the_settings_and_metrics_and_no_user_data(tmp_path, posts_file, recipe):
    history = TrainingReport.from_directory(train(posts_file, tmp_path / "model", recipe)).history
    (run_directory,) = (tmp_path / "model.sentkit-logs").iterdir()
    steps, losses = read_scalars(run_directory, "train/loss")
    assert (steps, [sum(losses[:3]) / 3, sum(losses[3:]) / 3]) == ([1, 2, 3, 4, 5, 6], pytest.approx(history.losses))
    expected_rates = [1e-3 * remaining_steps / 6 for remaining_steps in range(6, 0, -1)]
    assert read_scalars(run_directory, "train/learning_rate") == (steps, pytest.approx(expected_rates))
    assert read_scalars(run_directory, "validation/macro_f1") == ([3, 6], pytest.approx(history.scores))
    assert read_scalars(run_directory, "validation/epoch") == ([3, 6], [1, 2])
    (config_path,) = run_directory.glob("*/hparams.yml")
    assert yaml.safe_load(config_path.read_text()).items() >= {"base": recipe.base, "batch_size": 60}.items()
    assert not PRIVATE_PATTERN.search(read_all_files(run_directory))

    train(posts_file, tmp_path / "model", replace(recipe, epochs=1), overwrite=True)
    assert len(list(run_directory.parent.iterdir())) == 2
    assert read_scalars(run_directory, "train/loss") == (steps, losses)


def test_tensorboard_has_one_run_for_each_fold_and_each_step_once_after_a_resume(
    tmp_path, monkeypatch, posts_file, recipe
):
    recipe = replace(recipe, folds=2, batch_size=55)
    # Each fold has 4 steps. The final run's last checkpoint is at step 4, and it has logged step 6.
    interrupt_training(monkeypatch, posts_file, tmp_path / "model", recipe, 4 + 4 + 6)
    train(posts_file, tmp_path / "model", recipe)
    run_directories = (tmp_path / "model.sentkit-logs").iterdir()
    assert {path.name.rpartition("-")[0]: read_scalars(path, "train/loss")[0] for path in run_directories} == {
        "model-fold1": [1, 2, 3, 4],
        "model-fold2": [1, 2, 3, 4],
        "model-final": [1, 2, 3, 4, 5, 6, 7, 8],
    }


def test_run_resumes_with_a_different_report_to(tmp_path, monkeypatch, posts_file, recipe):
    interrupt_training(monkeypatch, posts_file, tmp_path / "model", replace(recipe, report_to=()), 4)
    train(posts_file, tmp_path / "model", recipe)
    (run_directory,) = (tmp_path / "model.sentkit-logs").iterdir()
    assert read_scalars(run_directory, "train/loss")[0] == [4, 5, 6]


@pytest.mark.parametrize("name", ["tensorboard", "mlflow", "wandb"])
def test_missing_tracker_package_is_reported_before_any_input_is_read(cli, tmp_path, monkeypatch, name):
    monkeypatch.setitem(sys.modules, name, None)
    result = cli("train", tmp_path / "absent.csv", "--out", tmp_path / "model", "--report-to", name)
    assert (result.status, f"--report-to {name} needs the package {name}" in result.err) == (2, True)


def test_tracker_that_fails_to_start_raises_a_parameter_error(tmp_path, posts_file, recipe):
    (tmp_path / "model.sentkit-logs").touch()
    with pytest.raises(ParameterError, match='report_to="tensorboard" failed to start'):
        train(posts_file, tmp_path / "model", recipe)


def test_mlflow_run_has_the_settings_and_metrics_and_no_user_data(tmp_path, monkeypatch, posts_file, recipe):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    recipe = replace(recipe, report_to=["mlflow"])
    interrupt_training(monkeypatch, posts_file, tmp_path / "model", recipe, 4)
    history = TrainingReport.from_directory(train(posts_file, tmp_path / "model", recipe)).history
    client = MlflowClient()
    resumed, interrupted = client.search_runs([client.get_experiment_by_name("sentkit").experiment_id])
    assert (interrupted.info.status, resumed.info.status) == ("FAILED", "FINISHED")
    assert interrupted.info.run_name == resumed.info.run_name
    assert [metric.step for metric in client.get_metric_history(resumed.info.run_id, "train/loss")] == [4, 5, 6]
    assert (resumed.data.params["batch_size"], resumed.data.metrics["validation/macro_f1"]) == (
        "60",
        history.scores[-1],
    )
    assert not PRIVATE_PATTERN.search(read_all_files(tmp_path / "store"))


def test_wandb_offline_run_has_the_metrics_and_no_user_data(tmp_path, monkeypatch, posts_file, recipe):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path))
    monkeypatch.setattr(sys, "argv", ["sentkit", "train", "--set=stop_words=['privateword']"])
    import wandb

    try:
        train(posts_file, tmp_path / "model", replace(recipe, report_to=["wandb"]))
    finally:
        wandb.teardown()
    (run_directory,) = tmp_path.glob("wandb/offline-run-*")
    content = read_all_files(run_directory / "files") + next(run_directory.glob("*.wandb")).read_bytes()
    for name in (b"model-final-", b"batch_size", b"train/loss", b"train/learning_rate", b"validation/macro_f1"):
        assert name in content
    assert not PRIVATE_PATTERN.search(content)
