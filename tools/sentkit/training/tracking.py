"""Logging a training run to TensorBoard, MLflow or Weights & Biases, through accelerate's trackers."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from accelerate.tracking import GeneralTracker, MLflowTracker, TensorBoardTracker, WandBTracker

from sentkit.runtime.errors import ParameterError
from sentkit.training.recipe import Recipe, Tracker

_PROJECT_NAME = "sentkit"
_UNREPORTED_SETTINGS = ("replacements", "stop_words", "report_to")
# By default wandb uploads the console, the command line, the program and its git diff, which may hold a user's data.
_WANDB_SETTINGS = {"console": "off", "x_disable_meta": True, "save_code": False, "disable_git": True}


def check_trackers_installed(tracker_names: Sequence[Tracker]) -> None:
    """Raise ParameterError if the package of one of `tracker_names` is not installed."""
    for name in tracker_names:
        if not find_spec(name):
            raise ParameterError("report_to", name, f"needs the package {name}. Run: pip install {name}")


@contextmanager
def start_trackers(
    recipe: Recipe, output_directory: Path, run_label: str, first_step: int
) -> Iterator[list[GeneralTracker]]:
    """Start a run in each tracker of `recipe.report_to`, store the settings in it, and yield the trackers.

    Args:
        recipe: The settings. Its word lists are not sent.
        output_directory: The model directory. TensorBoard writes beside it, because it is replaced atomically.
        run_label: Appended to the model's name to form the run's name.
        first_step: The completed steps of a resumed run. TensorBoard discards any later events of the same run.
            MLflow and wandb cannot, so there it is a new run with the same name.
    """
    output_directory = output_directory.resolve()
    run_name = f"{output_directory.name}-{run_label}"
    config = {
        name: value if isinstance(value, int | float) else str(value)
        for name, value in vars(recipe).items()
        if name not in _UNREPORTED_SETTINGS and value is not None
    }
    constructors = {
        "tensorboard": partial(
            TensorBoardTracker, run_name, f"{output_directory}.sentkit-logs", purge_step=first_step + 1
        ),
        "mlflow": partial(MLflowTracker, _PROJECT_NAME, run_name=run_name),
        "wandb": partial(
            WandBTracker, os.environ.get("WANDB_PROJECT", _PROJECT_NAME), name=run_name, settings=_WANDB_SETTINGS
        ),
    }
    trackers = {name: constructors[name]() for name in recipe.report_to}
    with ExitStack() as runs:
        for name, tracker in trackers.items():
            try:
                tracker.start()
                runs.enter_context(tracker.tracker)  # unlike `finish`, this marks the run as failed on an exception
                tracker.store_init_configuration(config)
            except Exception as error:  # the packages share no exception class
                raise ParameterError("report_to", name, f"failed to start: {error}") from error
        yield list(trackers.values())
