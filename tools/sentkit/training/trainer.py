"""The optimisation loop, on one device, or on several under `accelerate launch`."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from accelerate.tracking import GeneralTracker
from torch import Tensor, nn

from sentkit.io.progress import logger, track_progress
from sentkit.runtime.errors import CheckError, ParameterError, format_parameter
from sentkit.runtime.packing import IntArray, batch_by_length
from sentkit.runtime.tasks.scores import METRIC_NAMES
from sentkit.training.objective import Objective, has_fast_bf16
from sentkit.training.optimizer import get_encoder_learning_rate, make_optimizer, make_scheduler
from sentkit.training.processes import make_accelerator
from sentkit.training.recipe import Recipe
from sentkit.training.regularizers import MovingAverage, perturb_adversarially, set_dropout
from sentkit.training.resume import History, TrainingCheckpoint
from sentkit.training.schedule import Schedule
from sentkit.training.tracking import start_trackers
from sentkit.training.validation import Validation

CHECKPOINT_INTERVAL_SECONDS = 120.0
_BATCHES_PER_BUCKET = 16


def make_epoch_batches(lengths: IntArray, batch_size: int, rng: np.random.Generator) -> list[IntArray]:
    """Partition the row indices into shuffled batches of similar `lengths`, which minimises padding in attention."""
    order = rng.permutation(len(lengths))
    bucket_size = batch_size * _BATCHES_PER_BUCKET
    batches: list[IntArray] = []
    for bucket in np.split(order, range(bucket_size, len(order), bucket_size)):
        sorted_rows = bucket[np.argsort(lengths[bucket], kind="stable")]
        batches += np.split(sorted_rows, range(batch_size, len(bucket), batch_size))
    return [batches[index] for index in rng.permutation(len(batches))]


class Trainer:
    """Minimises `objective`. Random state depends only on the seed and the step, so resuming changes no result.

    Args:
        objective: The loss, which holds the network and the training tokens.
        recipe: The settings of the run.
        validation: The posts that score the epochs. Without them, the last epoch is kept.
        checkpoint: Where the run's state is saved, and resumed from.
    """

    def __init__(
        self, objective: Objective, recipe: Recipe, validation: Validation | None, checkpoint: TrainingCheckpoint
    ) -> None:
        self._objective, self._network, self._recipe = objective, objective.network, recipe
        self._validation, self._checkpoint = validation, checkpoint
        validation_post_count = len(validation.tokens) if validation else 0
        self._accelerator = make_accelerator()
        process_count = self._accelerator.num_processes
        self._schedule = schedule = Schedule.from_recipe(
            recipe, len(objective.tokens), validation_post_count, process_count
        )
        # With one epoch no post is repeated, so there is no overfitting for dropout to prevent.
        set_dropout(self._network, schedule.epochs > 1 if recipe.dropout is None else recipe.dropout)
        if recipe.gradient_checkpointing:
            encoder = self._network.encoder
            if not encoder.supports_gradient_checkpointing:
                problem = f"is not supported: transformers lacks it for the {encoder.config.model_type} encoder."
                raise ParameterError("gradient_checkpointing", True, problem)
            # Recent releases of transformers renamed this method, and deprecate its earlier name.
            enable = getattr(encoder, "activation_checkpointing_enable", None) or encoder.gradient_checkpointing_enable
            enable({"use_reentrant": False})
        self._distributed_objective = self._accelerator.prepare_model(objective)
        self._optimizer = make_optimizer(objective, recipe)
        self._average = MovingAverage(self._network, recipe.ema)
        self._posts_per_step: int = schedule.batch_size * recipe.accumulation * process_count
        self._peak_learning_rate = get_encoder_learning_rate(recipe, self._network)
        self._history = History(first_candidate_epoch=schedule.first_candidate_epoch)
        self._best_weights: dict[str, Tensor] = {}

    @property
    def _steps_per_epoch(self) -> int:
        return math.ceil(len(self._objective.tokens) / self._posts_per_step)

    @property
    def _step_count(self) -> int:
        return self._steps_per_epoch * self._schedule.epochs

    def run_training(self, run_label: str = "final") -> History:
        """Train, load the best epoch's weights into the network, and return the history.

        `run_label` distinguishes the run from the other folds in an experiment tracker.
        """
        if self._checkpoint.path.exists():
            self._restore_checkpoint()
        history, checkpoint, is_main_process = self._history, self._checkpoint, self._accelerator.is_main_process
        # A fold that finished before an interruption has nothing more to log.
        is_tracked = is_main_process and history.step < self._step_count
        recipe = self._recipe if is_tracked else replace(self._recipe, report_to=())
        with start_trackers(
            recipe, checkpoint.output_directory, f"{run_label}-{checkpoint.key[:8]}", history.step
        ) as trackers:
            self._run_remaining_steps(trackers)
        # A finished run's checkpoint has only the best weights. It prevents retraining if a later fold is interrupted.
        history.step = self._step_count
        if is_main_process:
            checkpoint.save_state(history, self._collect_final_state())
        self._network.load_state_dict(self._best_weights)
        return history

    def _run_remaining_steps(self, trackers: list[GeneralTracker]) -> None:
        history, recipe, device = self._history, self._recipe, self._accelerator.device
        dtype = "bf16" if has_fast_bf16(device) else "fp32"
        logger.info(
            "Training for %d steps of %d posts on %s in %s", self._step_count, self._posts_per_step, device, dtype
        )
        scheduler = make_scheduler(self._optimizer, recipe.warmup, self._step_count, history.step)
        batches: list[IntArray] = []
        last_save_time = time.monotonic()
        start_time = last_save_time - history.seconds
        for step in track_progress(range(history.step, self._step_count), "Training"):
            epoch, batch_index = divmod(step, self._steps_per_epoch)
            if epoch and epoch - history.best_epoch >= self._schedule.patience:
                logger.info("Stopping: no better validation score in %d epochs", self._schedule.patience)
                break
            if batch_index == 0 or not batches:
                rng = np.random.default_rng([recipe.seed, epoch])
                batches = make_epoch_batches(self._objective.tokens.lengths, self._posts_per_step, rng)
                self._objective.train()
            if batch_index == 0:
                history.losses.append(0.0)
            loss = self._run_step(step, batches[batch_index], recipe.fgm if epoch + 1 >= recipe.fgm_from_epoch else 0.0)
            learning_rate = self._peak_learning_rate * scheduler.lr_lambdas[0](step)
            metrics = {"train/loss": loss, "train/learning_rate": learning_rate}
            scheduler.step()
            history.losses[-1] += (loss - history.losses[-1]) / (batch_index + 1)
            if batch_index == self._steps_per_epoch - 1:
                metrics |= self._end_epoch(epoch + 1)
            history.step, history.seconds = step + 1, (now := time.monotonic()) - start_time
            for tracker in trackers:
                tracker.log(metrics, history.step)
            if now - last_save_time >= CHECKPOINT_INTERVAL_SECONDS and self._accelerator.is_main_process:
                self._checkpoint.save_state(history, self._collect_state())
                last_save_time = now

    def _split_into_micro_batches(self, rows: IntArray) -> list[IntArray]:
        """Split `rows` by `batch_size`, and further where long texts exceed the tokens of `batch_size` full windows."""
        max_tokens = self._schedule.batch_size * self._network.max_length
        micro_batches = []
        for batch in np.array_split(rows, math.ceil(len(rows) / self._schedule.batch_size)):
            if (lengths := self._objective.tokens.lengths[batch]).sum() <= max_tokens:
                micro_batches.append(batch)
            else:
                micro_batches += [batch[indices] for indices in batch_by_length(lengths, max_tokens, len(batch))]
        return micro_batches

    def _run_step(self, step: int, rows: IntArray, fgm: float) -> float:
        accelerator = self._accelerator
        torch.manual_seed(hash((self._recipe.seed, step, accelerator.process_index)))
        local_rows = rows[accelerator.process_index :: accelerator.num_processes]
        # A process with no rows must still take part in the all-reduce of the gradients.
        micro_batches = self._split_into_micro_batches(local_rows) if len(local_rows) else [rows[:1]]
        total_loss = torch.zeros((), device=accelerator.device)

        def run_backward(micro_batch: IntArray, is_last: bool) -> Tensor:
            loss_scale = len(micro_batch) / len(rows) * accelerator.num_processes * bool(len(local_rows))
            with nullcontext() if is_last else accelerator.no_sync(self._distributed_objective):
                loss: Tensor = self._distributed_objective(micro_batch) * loss_scale
                loss.backward()
            return loss.detach()

        embeddings = self._network.encoder.get_input_embeddings().weight
        for micro_batch in micro_batches:
            with (
                perturb_adversarially(embeddings, fgm, partial(run_backward, micro_batch, False))
                if fgm
                else nullcontext()
            ):
                total_loss += run_backward(micro_batch, micro_batch is micro_batches[-1])
        if not math.isfinite(loss := accelerator.reduce(total_loss, "mean").item()):
            raise CheckError(
                f"Training diverged at step {step + 1}. "
                f"Set {format_parameter('learning_rate')} below {self._peak_learning_rate:.2g}."
            )
        nn.utils.clip_grad_norm_(self._objective.parameters(), 1.0)
        self._optimizer.step()
        self._optimizer.zero_grad()
        self._average.update_average(step)
        return float(loss)

    def _end_epoch(self, epoch: int) -> dict[str, float]:
        """Score the 1-based `epoch`, copy its weights if they are the best, and return the metrics for a tracker."""
        history, validation = self._history, self._validation if epoch >= self._schedule.first_scored_epoch else None
        with self._average.apply_average():
            history.scores.append(score := self._compute_score(validation) if validation else None)
            if history.best_epoch == epoch >= history.first_candidate_epoch:
                self._best_weights = {
                    name: tensor.to("cpu", copy=True) for name, tensor in self._network.state_dict().items()
                }
        if score is None or validation is None:
            logger.info("Epoch %d: loss %.4f", epoch, history.losses[-1])
            return {}
        logger.info("Epoch %d: loss %.4f, validation %s %.4f", epoch, history.losses[-1], validation.score_name, score)
        score_key = "macro_f1" if validation.score_name == METRIC_NAMES["macro_f1"] else "score"
        return {f"validation/{score_key}": score, "validation/epoch": epoch}

    def _compute_score(self, validation: Validation) -> float:
        """Return the score averaged over the processes, so that all select the same epoch."""
        score = torch.tensor(validation.compute_score(self._network), device=self._accelerator.device)
        return float(self._accelerator.reduce(score, "mean").item())

    def _collect_final_state(self) -> dict[str, dict[str, Tensor]]:
        return {"best": self._best_weights, "schedule": {"posts_per_step": torch.tensor(self._posts_per_step)}}

    def _collect_state(self) -> dict[str, dict[str, Tensor]]:
        moments = self._optimizer.state_dict()["state"]
        return {
            "weights": self._objective.state_dict(),
            "average": self._average.weights,
            **self._collect_final_state(),
            **{f"adam {index}": tensors for index, tensors in moments.items()},
        }

    def _restore_checkpoint(self) -> None:
        self._history, state_dicts = self._checkpoint.load_state()
        logger.info("Resuming at step %d from %s", self._history.step, self._checkpoint.path)
        # The step index and the schedule are defined by the global batch size of the run that wrote the checkpoint.
        # With another process count, `_run_step` divides the same batches into more or fewer micro-batches.
        if (posts_per_step := int(state_dicts["schedule"]["posts_per_step"])) != self._posts_per_step:
            logger.info("The process count has changed. Each step still has %d posts", posts_per_step)
            self._posts_per_step = posts_per_step
        self._best_weights = state_dicts.get("best", {})
        if "weights" in state_dicts:
            self._objective.load_state_dict(state_dicts["weights"])
            for name, weights in self._average.weights.items():
                weights.copy_(state_dicts["average"][name])
            moments = {int(key.split()[1]): tensors for key, tensors in state_dicts.items() if key.startswith("adam ")}
            self._optimizer.load_state_dict(self._optimizer.state_dict() | {"state": moments})
