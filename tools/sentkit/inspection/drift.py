"""Adversarial validation: how well a classifier predicts which of two datasets a post is from."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import hstack
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.feature_selection import chi2
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score

from sentkit.data.partition import partition_posts
from sentkit.data.posts import Posts, read_posts_leniently
from sentkit.data.sampling import sample_texts
from sentkit.inspection.settings import DriftSettings
from sentkit.runtime.aspects import get_aspect, get_text
from sentkit.runtime.errors import InputError
from sentkit.runtime.tasks.labels import normalize_name
from sentkit.settings import PostsSource

WARNING_AUC = 0.8
_FOLD_COUNT = 5
_MAX_SAMPLE_SIZE = 10_000
_MAX_TEXT_LENGTH = 2000
_MAX_FEATURES = 12
# A word, or a single Chinese character, emoji or punctuation mark.
_TOKEN = r"[^\W\u3400-\u9fff]+|\S"


@dataclass(frozen=True)
class Feature:
    text: str
    shares: tuple[float, float]
    """The document frequency in each dataset, as a fraction."""


@dataclass(frozen=True)
class DriftReport:
    """The field names, also those of `Feature`, are the keys of `sentkit data drift --json`."""

    files: tuple[str, str]
    posts: tuple[int, int]
    compared: tuple[int, int]
    """The sample sizes."""
    auc: float
    fold_aucs: list[float]
    drifted: bool
    features: list[Feature]


def measure_drift(source_a: PostsSource, source_b: PostsSource, settings: DriftSettings | None = None) -> DriftReport:
    """Return the cross-validated AUC of classifying posts as `source_a` or `source_b`, and the top features."""
    settings = settings or DriftSettings()
    posts_a, posts_b = datasets = [read_posts_leniently(source, settings) for source in (source_a, source_b)]
    sample_a, sample_b = (sample_texts(posts.inputs, _MAX_SAMPLE_SIZE, settings.seed) for posts in datasets)
    texts = [get_text(item)[:_MAX_TEXT_LENGTH] for item in sample_a + sample_b]
    source_ids = np.repeat([0, 1], [len(sample_a), len(sample_b)])
    # Near-duplicates stay in one fold, or the classifier would be scored on memorised posts.
    combined = Posts(f"{posts_a.source} and {posts_b.source}", texts, {"source": list(map(str, source_ids))})
    fold_ids = partition_posts(combined, [1] * _FOLD_COUNT, settings.seed)
    for source_id, posts in enumerate(datasets):
        if np.bincount(fold_ids[source_ids == source_id], minlength=_FOLD_COUNT).min() < 2:
            raise InputError(f"There are too few distinct posts in {posts.source} to compare. Pass 100 or more.")

    # Binary features, because TF-IDF gives the lowest weight to a token that every post of one dataset has.
    vectorizer = CountVectorizer(token_pattern=_TOKEN, ngram_range=(1, 2), binary=True)
    features, names = vectorizer.fit_transform(texts), vectorizer.get_feature_names_out()
    if posts_a.aspects:
        vectorizer = CountVectorizer(analyzer=lambda aspect: [f"aspect: {normalize_name(aspect)}"])
        features = hstack([features, vectorizer.fit_transform(map(get_aspect, sample_a + sample_b))], format="csr")
        names = np.concatenate([names, vectorizer.get_feature_names_out()])
    classifier = LogisticRegression(C=0.1, class_weight="balanced", solver="liblinear", random_state=settings.seed)
    aucs = cross_val_score(classifier, features, source_ids, cv=PredefinedSplit(fold_ids), scoring="roc_auc")

    top_indices = np.argsort(-chi2(features, source_ids)[0], kind="stable")[:_MAX_FEATURES]
    columns, names = features[:, top_indices].toarray(), names[top_indices]
    return DriftReport(
        files=(posts_a.source, posts_b.source),
        posts=(len(posts_a), len(posts_b)),
        compared=(len(sample_a), len(sample_b)),
        auc=float(aucs.mean()),
        fold_aucs=aucs.tolist(),
        drifted=bool(aucs.mean() > WARNING_AUC),
        features=[
            Feature(name, (float(column[source_ids == 0].mean()), float(column[source_ids == 1].mean())))
            for name, column in zip(names, columns.T, strict=True)
        ],
    )
