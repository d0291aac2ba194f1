"""The comparison of a candidate with the live release, on classifiers with known errors."""

from contextlib import nullcontext

import pytest

from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.runtime.errors import CheckError, GateError, InputError
from sentkit.runtime.manifest import AspectSettings, Head, Manifest, TextSettings
from sentkit.triton.release_gate import ReleaseGate
from sentkit.triton.releases import _check_interface
from sentkit_client import ModelInfo

LABELS = ("down", "up")
POSTS = [{"text": f"post {index}", "label": LABELS[index % 2]} for index in range(400)]


class FakeClassifier:
    """Gives the correct label of post `index` a probability of 0.8, or of 0.2 if `index` is in `errors`."""

    def __init__(self, errors, labels=LABELS, thresholds=None):
        head = Head(name="label", labels=labels, thresholds=thresholds)
        self.manifest = Manifest(base="", text=TextSettings(tokenizer_sha256="", max_length=8), heads=(head,))
        self._errors, self._labels = errors, labels

    def info(self):
        return ModelInfo({"label": self._labels}, "release", 64, 1000)

    def classify(self, texts):
        labels = [LABELS[(index + (index in self._errors)) % 2] for index in (int(text[5:]) for text in texts)]
        rows = [[0.8 if label == predicted else 0.2 for label in self._labels] for predicted in labels]
        return self.info().build_results([[label] for label in labels], rows, [False] * len(texts), 0)


def check_candidate(candidate, posts=POSTS):
    live = FakeClassifier(range(100))
    ReleaseGate.from_source(posts, ReadOptions(), live.manifest, candidate.manifest).check_accuracy(live, candidate, 1)


@pytest.mark.parametrize(
    "candidate",
    [FakeClassifier(range(100)), FakeClassifier(()), FakeClassifier(range(100), LABELS[::-1])],
    ids=["equal", "better with 75% agreement", "other label order"],
)
def test_gate_passes_a_model_that_is_not_worse(candidate):
    check_candidate(candidate)


@pytest.mark.parametrize(
    ("candidate", "posts", "message"),
    [
        (FakeClassifier(range(160)), POSTS, "worse than the live release.*falls by 15"),
        (FakeClassifier(range(100), thresholds=(0.9, 0.1)), POSTS, "worse than the live release"),
        (FakeClassifier(range(100, 200)), POSTS, "cannot show.*with the live release.*Add about"),
        (FakeClassifier(range(100)), POSTS[:10] * 40, "cannot show.*there are 10"),
    ],
    ids=["more errors", "bad thresholds", "other errors", "reposts"],
)
def test_gate_refuses_a_model_that_is_worse_or_not_shown_to_be_as_good(candidate, posts, message):
    with pytest.raises(GateError, match=message):
        check_candidate(candidate, posts)


def test_gate_needs_labelled_posts_and_common_labels():
    with pytest.raises(InputError, match="label"):
        check_candidate(FakeClassifier(()), [{"text": post["text"]} for post in POSTS])
    with pytest.raises(InputError, match="cannot be compared"):
        check_candidate(FakeClassifier((), ("down", "sideways")))


# Each text occurs with both aspects, which have opposite targets.
PAIR_POSTS = [
    {"text": f"post {index}", "brand": brand, "topics": [brand] * (index % 3 > 0), "rating": sign * (1 + index) * 1e-6}
    for index in range(100)
    for brand, sign in (("down", -1), ("up", 1))
]


class FakePairClassifier:
    """Predicts PAIR_POSTS exactly, except that the heads `blind_heads` assume the aspect "up"."""

    def __init__(self, blind_heads=(), labels=LABELS, thresholds=None, takes_aspects=True, score_scale=1e-4):
        heads = (
            Head(name="topics", labels=labels, task="multilabel", thresholds=thresholds),
            Head(name="rating", labels=("score",), task="regression", score_scale=score_scale, score_offset=1e-5),
        )
        aspect = AspectSettings(column="brand", separator_id=0) if takes_aspects else None
        text_settings = TextSettings(tokenizer_sha256="", max_length=8, aspect=aspect)
        self.manifest, self._blind_heads = Manifest(base="", text=text_settings, heads=heads), blind_heads

    def info(self):
        schema = Schema.from_model(self.manifest)
        return ModelInfo(schema.labels, "release", 64, 1000, tasks=schema.tasks, aspect_column=schema.aspect_column)

    def classify(self, texts):
        posts, rows = {(post["text"], post["brand"]): post for post in PAIR_POSTS}, []
        for item in texts:
            text, aspect = item if self.manifest.text.aspect else (str.strip(item), "up")
            topics, rating = (
                posts[text, "up" if name in self._blind_heads else aspect][name] for name in ("topics", "rating")
            )
            rows.append([*(0.8 if label in topics else 0.2 for label in self.manifest.heads[0].labels), rating])
        return self.info().build_results([["[]", ""]] * len(rows), rows, [False] * len(rows), 0)


@pytest.mark.parametrize(
    ("live_arguments", "arguments", "message"),
    [
        ({}, {"labels": LABELS[::-1], "thresholds": (0.3, 0.7), "score_scale": 1.0}, None),
        ({"takes_aspects": False}, {}, None),
        ({}, {"takes_aspects": False}, 'of "topics" falls.*of "rating"'),
        ({}, {"thresholds": (0.5, 0.9)}, 'stays. The \\S+ of "topics" falls'),
        ({}, {"blind_heads": ["rating"]}, 'stays. The [^"]+ of "rating"'),
    ],
    ids=["same predictions", "gains aspects", "loses aspects", "bad threshold", "worse scores"],
)
def test_gate_compares_label_sets_and_scores_of_pairs(live_arguments, arguments, message):
    live, candidate = FakePairClassifier(**live_arguments), FakePairClassifier(**arguments)
    gate = ReleaseGate.from_source(PAIR_POSTS, ReadOptions(), live.manifest, candidate.manifest)
    assert len(gate.posts) == len(PAIR_POSTS)
    with pytest.raises(GateError, match=f"worse than the live release.*{message}") if message else nullcontext():
        gate.check_accuracy(live, candidate, 2)


def test_another_task_with_the_same_labels_is_a_breaking_change_and_is_not_compared():
    live = FakeClassifier(()).manifest
    candidate = live.model_copy(update={"heads": (Head(name="label", labels=LABELS, task="multilabel"),)})
    with pytest.raises(CheckError, match=r"label \(multilabel\): down, up.*allow_new_labels"):
        _check_interface(live, candidate)
    with pytest.raises(InputError, match="cannot be compared"):
        ReleaseGate.from_source(POSTS, ReadOptions(), live, candidate)
