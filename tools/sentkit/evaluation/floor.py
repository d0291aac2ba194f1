"""The TF-IDF baseline: a linear model, whose score a model must exceed to justify its cost."""

import json
import re
import unicodedata
import warnings
import zipfile
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import normalize
from sklearn.svm import LinearSVC

from sentkit.data.labels import MAX_LABELS
from sentkit.io.atomic import write_atomically
from sentkit.io.model_files import locate_private_file
from sentkit.runtime.aspects import ModelInput, TextPair, get_text
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Head
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import FloatArray, IntArray, split_rows
from sentkit.runtime.tasks import create_task, join_targets, split_targets
from sentkit.runtime.tasks.base import Targets
from sentkit.settings import PathLike

BASELINE_FILE = "floor.npz"

_SVM_C = 0.3
_RIDGE_ALPHA = 1.0
_ABSENT_LABEL_BIAS = -1e4
_CONTEXT_WIDTHS = (3, 8)  # in tokens on each side of an aspect
_MAX_TEXT_LENGTH = 1000
_MAX_TEXTS = 100_000
_MAX_CHARACTERS = 5_000_000
_MAX_TERMS = 150_000
_MAX_WEIGHTS = 1_500_000
_BATCH_SIZE = 4096
# A word of a Latin, Greek or Cyrillic script, or any other single character.
_TOKEN = re.compile(r"[0-9a-z\u00df-\u052f]+|\S")


def _split_tokens(text: str) -> list[str]:
    return _TOKEN.findall(unicodedata.normalize("NFKC", text[:_MAX_TEXT_LENGTH]).lower())


def _extract_terms(model_input: ModelInput) -> list[str]:
    """Return token 1- to 3-grams and character 4-grams within words. Saved baselines break if this changes."""
    tokens = _split_tokens(get_text(model_input))
    terms = [" ".join(tokens[start : start + n]) for n in (1, 2, 3) for start in range(len(tokens) - n + 1)]
    terms += [
        "#" + f"<{word}>"[start : start + 4] for word in tokens if len(word) > 2 for start in range(len(word) - 1)
    ]
    return terms + _extract_aspect_terms(tokens, model_input.aspect) if isinstance(model_input, TextPair) else terms


def _extract_aspect_terms(tokens: list[str], aspect: str) -> list[str]:
    """Return terms for `aspect`, and for the `tokens` near its occurrences. No term of a text has a capital letter."""
    aspect_tokens = _split_tokens(aspect.lstrip("@＠"))
    length, terms = len(aspect_tokens), [f"A {token}" for token in aspect_tokens]
    starts = [start for start in range(len(tokens)) if length and tokens[start : start + length] == aspect_tokens]
    if not starts:  # a category such as "service" need not occur, so its terms are its pairs with the words
        return terms + [f"A {''.join(aspect_tokens)} {token}" for token in tokens]
    for width in _CONTEXT_WIDTHS:
        indices = {index for start in starts for index in range(max(0, start - width), start + length + width)}
        terms += [f"N{width} {tokens[index]}" for index in sorted(indices) if index < len(tokens)]
    return terms


@dataclass(frozen=True, eq=False)
class Floor:
    """The TF-IDF baseline of a model, with one linear model for each head."""

    heads: tuple[Head, ...]
    """The model's heads, except that a regression head has the baseline's own `score_scale` and `score_offset`."""
    terms: list[str]
    idf: FloatArray
    weights: FloatArray
    """[terms + 1, labels of all heads]. The last row is the bias."""

    @classmethod
    def fit(cls, texts: Sequence[ModelInput], targets: Targets, heads: Sequence[Head]) -> Self:
        """Return a baseline for `heads`, fitted on the raw `texts`, or on a seeded sample if there are too many.

        `texts` and `targets` are from `Posts.inputs` and `Posts.encode_targets`. For multiclass heads, `targets` is
        [texts, heads] label ids, with NO_LABEL where a label is missing.
        """
        rows = _sample_rows(texts, targets)
        max_terms = min(_MAX_TERMS, _MAX_WEIGHTS // sum(len(head.labels) for head in heads))
        vectorizer = CountVectorizer(analyzer=_extract_terms, min_df=2, max_features=max_terms)
        try:
            counts = vectorizer.fit_transform(texts[row] for row in rows)
        except ValueError:  # no term occurs in two texts
            vectorizer = CountVectorizer(analyzer=_extract_terms, vocabulary=[" "])
            counts = vectorizer.fit_transform(texts[row] for row in rows)
        idf = TfidfTransformer().fit(counts).idf_.astype(np.float16)
        features, head_targets = _compute_tfidf(counts, idf), split_targets(heads, targets[rows])
        fitted_heads, weights = zip(*map(partial(_fit_head, features), heads, head_targets), strict=True)
        return cls(
            fitted_heads, vectorizer.get_feature_names_out().tolist(), idf, np.hstack(weights).astype(np.float16)
        )

    def predict(self, texts: Sequence[ModelInput]) -> Targets:
        """Return the predictions for `texts`, in the form of the targets of `fit`."""
        tasks = [create_task(head, calibrated=False) for head in self.heads]
        parts = zip(
            tasks, split_rows(self.compute_margins(texts).T, [len(head.labels) for head in self.heads]), strict=True
        )
        return join_targets([task.predict_from_logits(part.T) for task, part in parts])

    def compute_margins(self, texts: Sequence[ModelInput]) -> FloatArray:
        """Return the [texts, labels of all heads] outputs of the linear models."""
        vectorizer, weights = (
            CountVectorizer(analyzer=_extract_terms, vocabulary=self.terms),
            self.weights.astype(np.float64),
        )
        batches = (texts[start : start + _BATCH_SIZE] for start in range(0, max(1, len(texts)), _BATCH_SIZE))
        return np.concatenate(
            [_compute_tfidf(vectorizer.transform(batch), self.idf) @ weights[:-1] + weights[-1] for batch in batches]
        )

    def save(self, folder: PathLike) -> None:
        """Write the baseline into the model directory `folder`."""
        terms = np.frombuffer(json.dumps(self.terms).encode(), np.uint8)
        scalings = np.array([(head.score_scale, head.score_offset) for head in self.heads])
        with write_atomically(Path(folder, BASELINE_FILE)) as temporary_path, temporary_path.open("wb") as file:
            np.savez_compressed(file, terms=terms, idf=self.idf, weights=self.weights, scalings=scalings)

    @classmethod
    def load(cls, folder: PathLike) -> Self | None:
        """Load the baseline of the model directory `folder`, or return None if it has none."""
        model_directory = ModelDirectory(folder)
        path, manifest = locate_private_file(model_directory.path, BASELINE_FILE), model_directory.manifest
        if not path.exists():
            return None
        try:
            with path.open("rb") as file, np.load(file, allow_pickle=False) as arrays:
                terms, idf, weights = json.loads(arrays["terms"].tobytes()), arrays["idf"], arrays["weights"]
                scalings = arrays["scalings"].tolist() if "scalings" in arrays else [(1.0, 0.0)] * len(manifest.heads)
            heads = tuple(_rescale_head(head, *scaling) for head, scaling in zip(manifest.heads, scalings, strict=True))
            if (idf.shape, weights.shape) != ((len(terms),), (len(terms) + 1, manifest.label_count)):
                raise ValueError("the array shapes do not match the heads")
        except (ValueError, TypeError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"{path} is damaged, or belongs to another model. Restore it from a copy of the model directory, "
                "or delete it to continue without the TF-IDF baseline."
            ) from error
        return cls(heads, terms, idf, weights)


def _sample_rows(texts: Sequence[ModelInput], targets: Targets) -> IntArray:
    """Return random row indices up to _MAX_TEXTS and _MAX_CHARACTERS. One row of every label has priority."""
    order = np.random.default_rng(0).permutation(len(texts))
    first_rows = [np.unique(column, return_index=True)[1] for column in targets[order].T]
    # A column of scores has about as many values as rows, and needs only a few of them.
    priority = np.unique(np.concatenate([np.sort(rows)[: MAX_LABELS + 1] for rows in first_rows]))
    rows = np.concatenate([order[priority], np.delete(order, priority)])[:_MAX_TEXTS]
    cumulative_lengths = np.cumsum([min(len(get_text(texts[row])), _MAX_TEXT_LENGTH) for row in rows])
    return np.sort(rows[cumulative_lengths <= _MAX_CHARACTERS])


def _compute_tfidf(counts: Any, idf: FloatArray) -> Any:
    """Return the L2-normalised sublinear TF-IDF of the sparse matrix `counts`."""
    features = counts.astype(np.float64)
    features.data = (1 + np.log(features.data)) * idf[features.indices]
    return normalize(features, copy=False) if features.shape[0] else features


def _rescale_head(head: Head, scale: float, offset: float) -> Head:
    return head.model_copy(update={"score_scale": scale, "score_offset": offset})


def _fit_head(features: Any, head: Head, targets: Targets) -> tuple[Head, FloatArray]:
    """Return the baseline's form of `head`, and its [terms + 1, labels] weights for the labelled rows of `targets`."""
    is_labelled = create_task(head).find_labelled_rows(targets)
    features, y_true = features[is_labelled], targets[is_labelled]
    match head.task:
        case "multiclass":
            return head, _fit_svm(features, y_true, len(head.labels))
        case "multilabel":
            weights = [_fit_svm(features, column, 2) for column in y_true.T]
            return head, np.column_stack([pair[:, 1] - pair[:, 0] for pair in weights])
        case "regression":
            if not len(y_true):
                return head, np.zeros((features.shape[1] + 1, 1))
            # Standardised, because the weights are stored in FP16.
            scale, offset = float(y_true.std()) or 1.0, float(y_true.mean())
            ridge = Ridge(_RIDGE_ALPHA).fit(features, (y_true - offset) / scale)
            return _rescale_head(head, scale, offset), np.append(ridge.coef_, ridge.intercept_)[:, None]


def _fit_svm(features: Any, y_true: IntArray, label_count: int) -> FloatArray:
    """Return [terms + 1, label_count] weights. A label that is absent from `y_true` is never predicted."""
    label_ids = np.unique(y_true) if len(y_true) else np.zeros(1, int)
    weights = np.zeros((features.shape[1] + 1, label_count))
    weights[-1] = np.where(np.isin(range(label_count), label_ids), 0, _ABSENT_LABEL_BIAS)
    if len(label_ids) > 1:
        svm = LinearSVC(C=_SVM_C, class_weight="balanced", tol=1e-2, random_state=0)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # a user cannot act on it
            svm.fit(features, y_true)
        # A binary SVM has one margin, that of the second label. The first label's stays 0.
        weights[:, label_ids[-len(svm.coef_) :]] = np.vstack([svm.coef_.T, svm.intercept_])
    return weights
