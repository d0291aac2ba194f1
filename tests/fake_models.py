"""A model directory with no weights, whose predictions a function of the test determines."""

import numpy as np

from sentkit.data.posts import Posts
from sentkit.data.schema import Schema
from sentkit.data.trained_texts import TrainedTexts
from sentkit.io.manifest import write_manifest
from sentkit.runtime.manifest import AspectSettings, Head, Manifest, TextSettings
from sentkit.runtime.model_directory import MANIFEST, VALID_SPLIT
from sentkit.runtime.postprocess import predict_labels
from sentkit_client import ModelInfo

LABEL_HEAD = Head(name="label", labels=("down", "up"))
SET_HEAD = Head(name="topics", labels=("food", "price"), task="multilabel")
SCORE_HEAD = Head(name="rating", labels=("score",), task="regression")


class FakeModel:
    """`predict(input)` returns a label, a list of labels or a score for each of `heads`.

    The probability of a predicted label is 0.9, or else `get_confidence(input)`. With `trained=None`, the model has no
    record of its training texts.
    """

    runner_name = "fake"

    def __init__(
        self, path, predict, heads=(LABEL_HEAD,), aspect_column=None, trained=(), validated=(), get_confidence=None
    ):
        aspect = AspectSettings(column=aspect_column, separator_id=0) if aspect_column else None
        text_settings = TextSettings(tokenizer_sha256="", max_length=8, aspect=aspect)
        self.path, self.manifest = path, Manifest(base="", text=text_settings, heads=tuple(heads))
        self._predict, self._get_confidence = predict, get_confidence or (lambda _: 0.9)
        (path / "splits").mkdir(parents=True)
        write_manifest(self.manifest, path / MANIFEST)
        if trained is not None:
            TrainedTexts.from_texts(trained).save(path)
        if validated:
            Posts.from_inputs("", validated).write_file(path / VALID_SPLIT)

    def info(self):
        schema = Schema.from_model(self.manifest)
        return ModelInfo(schema.labels, "release", 64, 1000, tasks=schema.tasks, aspect_column=schema.aspect_column)

    def _compute_outputs(self, model_input):
        assert isinstance(model_input, str) == (self.manifest.aspect_column is None)
        confidence = self._get_confidence(model_input)
        for head, value in zip(self.manifest.heads, self._predict(model_input), strict=True):
            if head.task == "regression":
                yield value
            else:
                labels = [value] if head.task == "multiclass" else value
                yield from (confidence if label in labels else 1 - confidence for label in head.labels)

    def classify(self, inputs):
        outputs = np.array([list(self._compute_outputs(item)) for item in inputs])
        labels = predict_labels(self.manifest, outputs)
        return self.info().build_results(labels, outputs.tolist(), [False] * len(inputs), 0)
