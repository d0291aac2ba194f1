"""A student's optimisation loop. Its schedule ends with the last epoch or with the time limit, whichever is first."""

import math
import time

import numpy as np
import torch
from torch import Tensor, nn

from sentkit.distillation.loss import DistillationLoss
from sentkit.distillation.settings import DistillSettings
from sentkit.distillation.time_limit import TimeLimit
from sentkit.io.progress import logger
from sentkit.runtime.errors import CheckError, format_parameter
from sentkit.runtime.packing import IntArray
from sentkit.training.regularizers import set_dropout
from sentkit.training.resume import History, TrainingCheckpoint
from sentkit.training.trainer import CHECKPOINT_INTERVAL_SECONDS, make_epoch_batches

_WARMUP = 0.03
_RATE_AT_WIDTH_128 = 5e-4
# Relative to the encoder's learning rate, for embeddings of variance 1. Each row of a table is updated rarely.
_TOKEN_RATE_FACTOR, _BIGRAM_RATE_FACTOR, _SHARED_RATE_FACTOR = 5.0, 20.0, 0.3


class _SharedEmbeddingUpdate(nn.Module):
    """A trained projection of the teacher's embeddings. Added to the student's, it also trains unseen tokens."""

    def __init__(self, teacher_embeddings: Tensor, hidden_size: int) -> None:
        super().__init__()
        centered = teacher_embeddings.detach() - teacher_embeddings.detach().mean(0)
        self.features = centered / centered.std()
        self.weight = nn.Parameter(centered.new_zeros(centered.shape[1], hidden_size))

    def add_update(self, _: nn.Module, inputs: tuple[Tensor, ...], embeddings: Tensor) -> Tensor:
        """Add the update to the `embeddings` of the token ids in `inputs`. This is a forward hook."""
        token_ids, indices = inputs[0].unique(return_inverse=True)
        return embeddings + nn.functional.embedding(indices, self.features[token_ids] @ self.weight)


class StudentTrainer:
    """Minimises `loss` over texts of `lengths`, and saves the state in `checkpoint`, from which it resumes."""

    def __init__(
        self,
        loss: DistillationLoss,
        lengths: IntArray,
        teacher_embeddings: Tensor,
        settings: DistillSettings,
        checkpoint: TrainingCheckpoint,
    ) -> None:
        self._loss, self._lengths, self._settings, self._checkpoint = loss, lengths, settings, checkpoint
        self._embeddings = loss.student.encoder.get_input_embeddings()
        hidden_size = self._embeddings.embedding_dim
        self._peak_rate = settings.learning_rate or _RATE_AT_WIDTH_128 * math.sqrt(128 / hidden_size)
        self._update = _SharedEmbeddingUpdate(teacher_embeddings, hidden_size)
        self._modules = nn.ModuleDict({"loss": loss, "shared_update": self._update})
        # The tables hold most of the parameters, and a batch reads few of their rows.
        tables = [module for module in self._embeddings.modules() if isinstance(module, nn.Embedding)]
        sparse_groups, scale = [], float(self._embeddings.weight.detach().std())
        for table, factor in zip(tables, (_TOKEN_RATE_FACTOR, _BIGRAM_RATE_FACTOR), strict=False):
            table.sparse = True
            sparse_groups.append({"params": [table.weight], "factor": factor * scale})
        sparse_weights = {table.weight for table in tables}
        weights = [weight for weight in loss.parameters() if weight.requires_grad and weight not in sparse_weights]
        dense_groups = [
            {"params": weights, "factor": 1.0},
            {"params": [self._update.weight], "factor": _SHARED_RATE_FACTOR * scale},
        ]
        self._dense_weights = [*weights, self._update.weight]
        self._optimizers = [
            torch.optim.AdamW(dense_groups, betas=(0.9, 0.98), fused=True),
            torch.optim.SparseAdam(sparse_groups),
        ]

    def run_training(self, time_limit: TimeLimit) -> History:
        """Train the student within `time_limit`, leave it in eval mode, and return the history."""
        history = self._restore_checkpoint() if self._checkpoint.path.exists() else History()
        time_limit.add_seconds(history.seconds)
        settings, last_save_time = self._settings, time.monotonic()
        steps_per_epoch = math.ceil(len(self._lengths) / settings.batch_size)
        batches: list[IntArray] = []
        set_dropout(self._loss.student.train(), False)
        with self._embeddings.register_forward_hook(self._update.add_update):
            steps = range(history.step, settings.epochs * steps_per_epoch)
            for step, fraction in time_limit.track_steps(steps, "Training"):
                epoch, batch_index = divmod(step, steps_per_epoch)
                if batch_index == 0 or not batches:
                    rng = np.random.default_rng([settings.seed, epoch])
                    batches = make_epoch_batches(self._lengths, settings.batch_size, rng)
                if batch_index == 0:
                    history.losses.append(0.0)
                rate = self._peak_rate * min((fraction + 1 / steps.stop) / _WARMUP, 1 - fraction)
                loss = self._run_step(batches[batch_index], rate)
                history.losses[-1] += (loss - history.losses[-1]) / (batch_index + 1)
                history.step, history.seconds = step + 1, time_limit.get_elapsed_seconds()
                if time.monotonic() - last_save_time >= CHECKPOINT_INTERVAL_SECONDS:
                    self._save_checkpoint(history)
                    last_save_time = time.monotonic()
        self._embeddings.weight.data += self._update.features @ self._update.weight.data
        self._loss.student.eval()
        return history

    def _run_step(self, rows: IntArray, rate: float) -> float:
        loss = self._loss(rows)
        loss.backward()
        if not math.isfinite(loss_value := loss.item()):
            raise CheckError(f"Training diverged. Set {format_parameter('learning_rate')} below {self._peak_rate:.2g}.")
        nn.utils.clip_grad_norm_(self._dense_weights, 1.0)
        for optimizer in self._optimizers:
            for group in optimizer.param_groups:
                group["lr"] = rate * group["factor"]
            optimizer.step()
            optimizer.zero_grad()
        return float(loss_value)

    def _save_checkpoint(self, history: History) -> None:
        # Copies, because safetensors cannot save the views in which cuDNN keeps recurrent weights.
        state_dicts = {"weights": {name: tensor.clone() for name, tensor in self._modules.state_dict().items()}}
        for optimizer in self._optimizers:
            for index, state in optimizer.state_dict()["state"].items():
                tensors = {name: torch.as_tensor(value) for name, value in state.items()}
                state_dicts[f"{type(optimizer).__name__} {index}"] = tensors
        self._checkpoint.save_state(history, state_dicts)

    def _restore_checkpoint(self) -> History:
        history, state_dicts = self._checkpoint.load_state()
        logger.info("Resuming at step %d from %s", history.step, self._checkpoint.path)
        self._modules.load_state_dict(state_dicts.pop("weights"))
        for optimizer in self._optimizers:
            states = {
                int(key.split()[1]): tensors | {"step": int(tensors["step"])}
                for key, tensors in state_dicts.items()
                if key.split()[0] == type(optimizer).__name__
            }
            optimizer.load_state_dict(optimizer.state_dict() | {"state": states})
        return history
