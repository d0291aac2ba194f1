"""The checkpoints from which an interrupted run resumes. They are beside the model directory until it is written."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path

import safetensors
import safetensors.torch
from torch import Tensor

from sentkit.io.atomic import write_atomically
from sentkit.runtime.errors import InputError

# Enters the file name, so that a checkpoint with other contents is not resumed.
_CHECKPOINT_FORMAT = b"2"


@dataclass
class History:
    """The progress of a training run. The field names are stored in reports and checkpoints."""

    step: int = 0
    seconds: float = 0.0
    losses: list[float] = field(default_factory=list)
    """Each epoch's mean loss. For an unfinished epoch, the mean of its completed steps."""
    scores: list[float | None] = field(default_factory=list)
    """The validation score after each epoch, or None for an epoch that was not scored."""
    first_candidate_epoch: int = 1
    """The first 1-based epoch whose weights can be kept."""

    @property
    def best_epoch(self) -> int:
        """The 1-based candidate epoch with the highest score, or else the last epoch. A tie goes to the later one."""
        candidates = list(enumerate(self.scores, 1))[self.first_candidate_epoch - 1 :]
        return max(reversed(candidates), key=lambda candidate: candidate[1] or 0.0, default=(len(self.scores), 0))[0]

    @property
    def best_score(self) -> float:
        """The validation score after `best_epoch`."""
        return self.scores[self.best_epoch - 1] or 0.0


def _get_checkpoint_directory(output_directory: Path) -> Path:
    return Path(f"{output_directory.resolve()}.sentkit-resume")


def delete_checkpoints(output_directory: Path) -> None:
    """Delete the checkpoints of every run that writes `output_directory`."""
    shutil.rmtree(_get_checkpoint_directory(output_directory), ignore_errors=True)


class TrainingCheckpoint:
    """One run's checkpoint file. Its name is a hash of `inputs`, so only a run with the same inputs resumes it."""

    def __init__(self, output_directory: Path, *inputs: bytes) -> None:
        self.output_directory = output_directory
        digests = (hashlib.sha256(part).digest() for part in (_CHECKPOINT_FORMAT, *inputs))
        self.key = hashlib.sha256(b"".join(digests)).hexdigest()[:16]
        self.path = _get_checkpoint_directory(output_directory) / f"{self.key}.state"

    def save_state(self, history: History, state_dicts: Mapping[str, Mapping[str, Tensor]]) -> None:
        """Write `history` and the named `state_dicts` atomically."""
        tensors = {
            f"{group}/{name}": tensor.contiguous()
            for group, state_dict in state_dicts.items()
            for name, tensor in state_dict.items()
        }
        with write_atomically(self.path) as temporary_path:
            safetensors.torch.save_file(tensors, temporary_path, {"history": json.dumps(asdict(history))})

    def load_state(self) -> tuple[History, dict[str, dict[str, Tensor]]]:
        """Return the arguments of the last `save_state`."""
        state_dicts: dict[str, dict[str, Tensor]] = {}
        try:
            with safetensors.safe_open(self.path, "pt") as file:
                for key in file.keys():  # noqa: SIM118 (`file` is not a dict)
                    group, _, name = key.partition("/")
                    state_dicts.setdefault(group, {})[name] = file.get_tensor(key).clone()
                return History(**json.loads(file.metadata()["history"])), state_dicts
        except safetensors.SafetensorError as error:
            raise InputError(f"{self.path} is damaged ({error}). Delete it to train from the start.") from error
