"""Scoring a network on the validation posts during training."""

from dataclasses import dataclass
from statistics import mean

from sentkit.evaluation.bootstrap import estimate_score
from sentkit.evaluation.metrics import predict_with_fitted_thresholds, score_heads
from sentkit.io.progress import make_tracker
from sentkit.modeling.network import Network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.manifest import Head, Manifest
from sentkit.runtime.packing import FloatArray, PackedBatch
from sentkit.runtime.tasks import create_task, split_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.training.objective import has_fast_bf16
from sentkit.training.schedule import MIN_SELECTION_POST_COUNT


def compute_validation_logits(
    manifest: Manifest, network: Network, tokens: PackedBatch, description: str
) -> FloatArray:
    """Return the logits of `network` for `tokens`, and report progress under `description`.

    It uses the precision of training: on a CPU that supports it, bf16 is several times as fast as FP32.
    """
    with TorchRunner(manifest, network, dtype="bf16" if has_fast_bf16(network.encoder.device) else "fp32") as runner:
        return runner.compute_logits(tokens, make_tracker(description))


def compute_mean_score(heads: tuple[Head, ...], y_true: Targets, y_pred: Targets) -> float:
    """Return the primary score of `y_pred` against `y_true`, averaged over the `heads` that have labels."""
    return mean(scores.primary_score for scores in score_heads(heads, y_true, y_pred).values())


def format_score_name(heads: tuple[Head, ...]) -> str:
    """Return the name of what `compute_mean_score` returns for `heads`."""
    names = list(dict.fromkeys(create_task(head).score_name for head in heads))
    return names[0] if len(names) == 1 else f"mean of {' and '.join(names)}"


@dataclass(frozen=True)
class Validation:
    """Tokenised validation posts, and their targets."""

    manifest: Manifest
    tokens: PackedBatch
    targets: Targets

    @property
    def score_name(self) -> str:
        """The name of what `compute_score` returns."""
        return format_score_name(self.manifest.heads)

    def compute_logits(self, network: Network) -> FloatArray:
        """Return the logits of `network` for the posts."""
        return compute_validation_logits(self.manifest, network, self.tokens, "Validating")

    def compute_score(self, network: Network) -> float:
        """Return the mean score of `network`. A multilabel head is scored with thresholds, as it will be served."""
        return self.score_logits(self.compute_logits(network))

    def score_logits(self, logits: FloatArray) -> float:
        """Return what `compute_score` does, for a network's `logits`."""
        y_pred = predict_with_fitted_thresholds(self.manifest, logits, self.targets)
        return compute_mean_score(self.manifest.heads, self.targets, y_pred)

    def accepts_change(self, old_logits: FloatArray, new_logits: FloatArray) -> bool:
        """Return whether to replace the network with `old_logits` by that with `new_logits`, which has learned more.

        It must score higher. With too few posts to detect a small gain, it must only not be a standard error lower.
        """
        heads = self.manifest.heads
        predictions = [
            predict_with_fitted_thresholds(self.manifest, logits, self.targets) for logits in (new_logits, old_logits)
        ]
        new_score, old_score = (compute_mean_score(heads, self.targets, y_pred) for y_pred in predictions)
        gain = new_score - old_score
        if len(self.tokens) >= MIN_SELECTION_POST_COUNT:
            return gain > 0
        parts = zip(
            map(create_task, heads), *(split_targets(heads, part) for part in (self.targets, *predictions)), strict=True
        )
        estimates = [
            estimate_score(task.name, task.gate_metrics[0], y_true[rows], y_new[rows], y_old[rows])
            for task, y_true, y_new, y_old in parts
            if (rows := task.find_labelled_rows(y_true)).any()
        ]
        return gain > -mean(estimate.standard_error for estimate in estimates)
