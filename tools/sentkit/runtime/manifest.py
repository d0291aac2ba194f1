"""`sentkit.json`, the description of a model from which every generated file derives.

The field names are stored keys. Those of `TextSettings` and `Head` also enter the fingerprint.
"""

import hashlib
import json
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, PositiveFloat, ValidationError, model_validator

from .aspects import ModelInput, TextPair
from .choices import Device, HeadKind, Precision, Runtime, TaskName, Truncation, format_engine_key
from .cleaner import Cleaner
from .errors import InputError

FORMAT_VERSION = 7
"""Every field that a version added defaults to the behaviour of the version before."""
MAX_WINDOWED_TOKENS = 4096
"""The tokens of one text that are scored in windows."""
SCORE_LABEL = "score"
SCORE_RANGE_STDS = 4
"""The standard deviations that count as the range of a score, as 1 is the range of a probability."""
_ENGINE_HASH_LENGTH, _CODE_HASH_LENGTH = 8, 4


@cache
def _hash_runtime_code(runtime: Runtime) -> str:
    """Hash the code that is copied into a release: this package, and any other module of the runner of `runtime`."""
    from .backends import BACKENDS

    sources = [path.read_text(encoding="utf-8") for path in sorted(Path(__file__).parent.rglob("*.py"))]
    sources += BACKENDS[runtime].read_runner_sources().values()
    return hashlib.sha256("\0".join(sources).encode()).hexdigest()


class Record(BaseModel):
    """An immutable model that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class Head(Record):
    """The predictor for one label column."""

    name: str
    labels: tuple[str, ...] = Field(min_length=1)
    """One for each logit. A regression head has only `SCORE_LABEL`."""
    task: TaskName = "multiclass"
    kind: HeadKind = "cls"
    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    """The divisor of the logits."""
    thresholds: tuple[PositiveFloat, ...] | None = None
    """One for each label. A multiclass head predicts the label with the highest ratio of probability to threshold.

    A multilabel head predicts each label whose probability reaches its threshold, which is 0.5 by default.
    """
    score_scale: FiniteFloat = 1.0
    score_offset: FiniteFloat = 0.0
    """A regression head's score, in the units of its column, is `logit * score_scale + score_offset`."""

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.task != "multilabel" and (len(self.labels) == 1) != (self.task == "regression"):
            raise ValueError(f"a {self.task} head cannot have {len(self.labels)} labels")
        if self.thresholds is not None and len(self.thresholds) != len(self.labels):
            raise ValueError(f"expected {len(self.labels)} thresholds, one for each label, got {len(self.thresholds)}")
        return self


class AspectSettings(Record):
    """How a text and its aspect become one sequence: the tokenizer's text pair, with the aspect second."""

    column: str
    """The name of the column of aspects."""
    separator_id: int
    """The token that ends the text. It cannot occur within one."""
    token_types: bool = False
    """Whether the tokens after the first separator have the token type 1."""
    markers: tuple[str, str] | None = None
    """What is written before and after each occurrence of the aspect in the text."""


class TextSettings(Record):
    """How a text is converted to token ids."""

    tokenizer_sha256: str
    max_length: int = Field(ge=3)
    """In tokens, including the special tokens."""
    truncation: Truncation = "head"
    """Which tokens of a longer text are kept: the first, the last, or 80% from the start and 20% from the end.

    "window" keeps up to `max_text_tokens` in the third way, and scores them in windows of up to `max_length`.
    """
    cleaner: Cleaner = Cleaner()
    parse_special_tokens: bool = False
    """Whether "[SEP]" typed in a post is the special token, as it is in stock transformers."""
    resegment_words: bool = False
    """Whether a word that would become a special token is split: "lovely♡" is not one [UNK], and "</s>" stays text."""
    aspect: AspectSettings | None = None
    """Set if the model takes an aspect with each text."""

    @property
    def max_text_tokens(self) -> int:
        """The maximum number of token ids that the tokenizer returns for one text."""
        return max(self.max_length, MAX_WINDOWED_TOKENS) if self.truncation == "window" else self.max_length


class Artifact(Record):
    """A file that was built from the model."""

    file: str = Field(pattern=r"^engines/[\w-]+\.\w+$")
    sha256: str
    source: str
    """The fingerprint of the model when the file was built."""
    graph_version: int = 1
    """The version of the ONNX graph's structure. An older graph is regenerated before an engine is built from it."""


class GoldenInput(Record):
    """A text, with its aspect if the model takes one."""

    text: str
    aspect: str | None = None

    @property
    def model_input(self) -> ModelInput:
        return self.text if self.aspect is None else TextPair(self.text, self.aspect)


class GoldenText(GoldenInput):
    """A text, and the engine's output for it when the engine was measured."""

    probabilities: tuple[float, ...]


class GoldenTokens(GoldenInput):
    """A text, and its token ids when the engine was measured."""

    token_ids: tuple[int, ...]


class MeasuredAccuracy(Record):
    """One head's accuracy relative to FP32. `texts` is a count. Without labels, only `agreement` is measured."""

    texts: int
    agreement: float
    macro_f1: float | None
    drop_points: float | None
    """Of macro-F1 or, for a regression head, of Pearson's r."""
    jaccard: float | None = None
    pearson: float | None = None
    mae: float | None = None


class Engine(Artifact):
    """A stored engine and its measurements. `accuracy` is keyed by head name."""

    runtime: Runtime
    precision: Precision
    runtime_version: str
    device: str
    device_type: Device | None = None
    """Where it was measured, and so where it runs. By default, the usual device of its backend."""
    tokens_per_second: float
    accuracy: dict[str, MeasuredAccuracy]
    golden: tuple[GoldenText, ...]
    golden_tokens: tuple[GoldenTokens, ...] = ()

    @property
    def name(self) -> str:
        return f"{self.runtime} {self.precision}"

    @property
    def key(self) -> str:
        return format_engine_key(self.runtime, self.precision)

    @property
    def release_prefix(self) -> str:
        """The part of `release` that identifies the engine file, the labels and the text settings."""
        return hashlib.sha256(f"{self.source} {self.sha256}".encode()).hexdigest()[:_ENGINE_HASH_LENGTH]

    @property
    def release(self) -> str:
        """The identifier of this engine together with the code that serves it."""
        return self.release_prefix + _hash_runtime_code(self.runtime)[:_CODE_HASH_LENGTH]


class Distillation(Record):
    """What a student has used of the drop that it shares with its engines, in points."""

    max_drop: float
    drops: dict[str, dict[str, float]]
    """The FP32 student's drop against its teacher, by head name and then by metric."""


_Fraction = Annotated[float, Field(ge=0, le=1)]


class HeadDistributions(Record):
    """One head's predictions for the reference posts, by `Task.count_labels` and `Task.compute_confidences`."""

    label_fractions: dict[str, _Fraction]
    confidence_fractions: tuple[_Fraction, ...]
    """For each bucket, not cumulative: one up to each of `confidence_bounds`, inclusive, and one above the last."""
    mean_confidence: _Fraction | None
    """A regression head has no confidence, and no `confidence_fractions`."""


class ReferenceDistributions(Record):
    """What the server exports for live traffic, measured on `text_count` validation posts. It holds no text."""

    text_count: int = Field(ge=1)
    truncated_fraction: _Fraction
    mostly_unknown_fraction: _Fraction
    mean_unknown_token_fraction: _Fraction
    confidence_bounds: tuple[_Fraction, ...]
    heads: dict[str, HeadDistributions]


class Manifest(Record):
    """The content of `sentkit.json`."""

    format_version: int = FORMAT_VERSION
    base: str
    revision: str | None = None
    """The commit of `base`, if it came from the hub."""
    text: TextSettings
    heads: tuple[Head, ...] = Field(min_length=1)
    max_batch_size: int = Field(default=64, ge=1)
    graphs: dict[str, Artifact] = {}
    engines: tuple[Engine, ...] = ()
    """One for each runtime and precision, in the order they were built."""
    distillation: Distillation | None = None
    reference: ReferenceDistributions | None = None

    @property
    def aspect_column(self) -> str | None:
        """The name of the column of aspects, or None if the model takes none."""
        return self.text.aspect.column if self.text.aspect else None

    @property
    def label_count(self) -> int:
        return sum(len(head.labels) for head in self.heads)

    @property
    def head_slices(self) -> list[slice]:
        """Each head's columns in an array of logits or probabilities."""
        ends = accumulate(len(head.labels) for head in self.heads)
        return [slice(end - len(head.labels), end) for head, end in zip(self.heads, ends, strict=True)]

    @property
    def output_ranges(self) -> list[float]:
        """The range of each column of the probabilities, for `compute_probability_distance`."""
        return [
            (SCORE_RANGE_STDS * abs(head.score_scale) or 1.0) if head.task == "regression" else 1.0
            for head in self.heads
            for _ in head.labels
        ]

    @classmethod
    def from_file(cls, path: Path) -> Self:
        """Parse the manifest at `path`. Raise InputError if it is corrupt, or has a newer format version."""
        try:
            fields = dict(json.loads(path.read_bytes()))
            if fields.get("format_version", 0) > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format version {fields['format_version']}, and this sentkit reads up to "
                    f"{FORMAT_VERSION}. Upgrade sentkit."
                )
            return cls.model_validate(fields)
        except ValidationError as error:
            detail = error.errors()[0]
            cause = f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}"
        except (ValueError, TypeError) as error:
            cause = str(error)
        raise InputError(f"{path} is corrupt ({cause}). Restore it from a copy of the model directory.")
