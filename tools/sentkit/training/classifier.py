"""A trained network with all that it needs to label posts."""

from collections.abc import Sequence
from dataclasses import dataclass

from sentkit.modeling.network import Network
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.tasks import create_task
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.processes import broadcast_from_main_process
from sentkit.training.validation import compute_validation_logits


@dataclass(frozen=True)
class Classifier:
    """The base that a run continues from, or the result of a run."""

    manifest: Manifest
    network: Network
    tokenizer_json: str

    def compute_logits(self, inputs: Sequence[ModelInput]) -> FloatArray:
        """Return the logits for `inputs`. Every process of a run must call it."""
        tokens = Tokenizer(self.tokenizer_json, self.manifest.text)(inputs)
        return broadcast_from_main_process(compute_validation_logits(self.manifest, self.network, tokens, "Labelling"))

    def predict_cells(self, inputs: Sequence[ModelInput]) -> list[list[str]]:
        """Return, for each head, the predictions for `inputs` as a column of `Posts.labels`."""
        logits, tasks = self.compute_logits(inputs), map(create_task, self.manifest.heads)
        return [
            task.format_labels(task.predict_from_logits(logits[:, columns]))
            for task, columns in zip(tasks, self.manifest.head_slices, strict=True)
        ]
