"""Fine-tuning with a stock `transformers.Trainer`. It imports nothing from sentkit."""

import tempfile
from collections.abc import Sequence
from typing import Any

import numpy as np
import transformers
from numpy.typing import NDArray

_MAX_LENGTH, _BATCH_SIZE = 192, 32


def predict_with_trainer(
    base: str,
    training_inputs: Sequence[tuple[str, ...]],
    targets: Sequence[Any],
    test_inputs: Sequence[tuple[str, ...]],
    *,
    epochs: int,
    seed: int,
    **config_fields: Any,
) -> NDArray[np.float32]:
    """Train `base` on `training_inputs`, each a text or a text pair, and return its logits for `test_inputs`.

    Batches have sentkit's size and are grouped by length. All other `TrainingArguments` have their defaults.
    """
    transformers.set_seed(seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(base, **config_fields)
    training_rows, test_rows = (
        [dict(tokenizer(*texts, truncation=True, max_length=_MAX_LENGTH)) for texts in inputs]
        for inputs in (training_inputs, test_inputs)
    )
    labelled_rows = [row | {"label": target} for row, target in zip(training_rows, targets, strict=True)]
    with tempfile.TemporaryDirectory() as temporary_directory:
        arguments = transformers.TrainingArguments(
            temporary_directory,
            per_device_train_batch_size=_BATCH_SIZE,
            num_train_epochs=epochs,
            seed=seed,
            train_sampling_strategy="group_by_length",
            save_strategy="no",
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=labelled_rows, processing_class=tokenizer)
        trainer.train()
        trainer.args.train_sampling_strategy = "random"  # Grouping would also reorder the predictions.
        return np.asarray(trainer.predict(test_rows).predictions)
