"""The student's loss: the distance of its logits and hidden states from the teacher's cached ones."""

import numpy as np
import torch
from torch import Tensor, nn

from sentkit.distillation.initialization import fit_linear
from sentkit.distillation.teacher import STATE_SCALE, TeacherOutputs, run_network
from sentkit.modeling.network import Network
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import IntArray
from sentkit.training.task_losses import compute_distillation_losses, create_task_losses

_FIT_TOKEN_COUNT = 8192
_TOKEN_STATE_WEIGHT = 4.0


class DistillationLoss(nn.Module):
    """The loss of `student` against the logits of `corpus`, plus the MSE of its projected states."""

    def __init__(self, manifest: Manifest, student: Network, corpus: TeacherOutputs) -> None:
        super().__init__()
        self.student, self._corpus, self._tokens = student, corpus, corpus.get_tokens()
        self._task_losses, device = create_task_losses(manifest), student.encoder.device
        self.projections = nn.ModuleList(
            nn.Linear(student.encoder.config.hidden_size, states.shape[1], device=device)
            for states in (corpus.token_states, corpus.text_states)
        )
        rows = np.random.default_rng(0).permutation(len(self._tokens))[:512]
        rows = rows[self._tokens.lengths[rows].cumsum() <= _FIT_TOKEN_COUNT]
        with torch.no_grad():
            _, *states = run_network(student, self._tokens[rows])
        for arguments in zip(self.projections, states, self._get_targets(rows)[1:], strict=True):
            fit_linear(*arguments)

    def forward(self, rows: IntArray) -> Tensor:
        (logits, *states), (teacher_logits, *targets) = (
            run_network(self.student, self._tokens[rows]),
            self._get_targets(rows),
        )
        logit_losses = compute_distillation_losses(self._task_losses, logits, teacher_logits)
        token_loss, text_loss = [
            nn.functional.mse_loss(projection(state), target)
            for projection, state, target in zip(self.projections, states, targets, strict=True)
        ]
        return logit_losses.mean() + _TOKEN_STATE_WEIGHT * token_loss + text_loss

    def _get_targets(self, rows: IntArray) -> list[Tensor]:
        corpus, token_indices = self._corpus, self._tokens[rows].compute_token_indices()
        arrays = (
            corpus.logits[rows],
            corpus.token_states[token_indices] / STATE_SCALE,
            corpus.text_states[rows] / STATE_SCALE,
        )
        return [torch.tensor(array, dtype=torch.float32, device=self.student.encoder.device) for array in arrays]
