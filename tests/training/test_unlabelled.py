import copy
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import tiny
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import sentkit
from sentkit.data.stored_splits import read_stored_split
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.modeling.storage import load_network
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.model_directory import TRAIN_SAMPLE, ModelDirectory
from sentkit.runtime.packing import PackedBatch
from sentkit.training import masked_lm
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import HeadPlan
from sentkit.training.recipe import Recipe
from sentkit.training.self_training import fit_baseline_weights
from sentkit.training.validation import Validation

TEXT_SETTINGS = TextSettings(tokenizer_sha256="", max_length=8)
SCORE_HEAD = Head(name="rating", labels=("score",), task="regression")
RECORDS = [
    {"text": text, "label": label} for text, label in zip(tiny.SAMPLE.texts, tiny.SAMPLE.labels["label"], strict=True)
]


@pytest.fixture(scope="module")
def masked_base(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("masked"), "bert", transformers.AutoModelForMaskedLM)


@given(st.integers(0, 1000), st.booleans())
def test_baseline_has_weight_only_as_far_as_it_predicts_the_labels(seed, is_informative):
    rng, heads = np.random.default_rng(seed), (Head(name="label", labels=("a", "b")), SCORE_HEAD)
    y_true, manifest = rng.integers(2, size=400), Manifest(base="", text=TEXT_SETTINGS, heads=heads)
    logits, margins = (np.eye(3)[y_true] * factor + rng.normal(size=(400, 3)) for factor in (1, 2 * is_informative))
    weights = fit_baseline_weights(manifest, logits, margins, np.column_stack([y_true, y_true]).astype(float))
    assert (weights > 0).tolist() == [is_informative, is_informative, False]


def test_student_learns_from_the_baseline_what_its_teacher_has_not(tmp_path, monkeypatch, base):
    fit_network = FineTuning.fit_network

    def skip_training(self, *arguments):
        with monkeypatch.context() as patch:
            patch.setattr(self, "recipe", replace(self.recipe, learning_rate=1e-12))
            return fit_network(self, *arguments)

    monkeypatch.setattr(FineTuning, "fit_network", skip_training)
    records = [
        {"text": f"{word} {index}", "label": label}
        for index in range(200)
        for word, label in (("best coffee", "positive"), ("boring mess", "negative"))
    ]
    settings = {"base": base, "epochs": 1, "learning_rate": 3e-3, "cleaner": "none", "validation_posts": records[20:40]}
    [trial] = sentkit.train_model(records[:20], tmp_path / "model", unlabelled=records[40:], **settings).report.trials
    assert trial.score_before < 0.7 < trial.score


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "albert"])
def test_masked_language_loss_equals_that_of_transformers(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr("sentkit.training.objective.has_fast_bf16", lambda device: False)
    base = tiny.save_checkpoint(tmp_path / "base", architecture, transformers.AutoModelForMaskedLM)
    posts, plan = tiny.SAMPLE.select_rows(range(4)), HeadPlan((Head(name="label", labels=("a", "b")),))
    objectives, masked_batches, compute_states = [], [], masked_lm.compute_logits_autocast
    monkeypatch.setattr(
        FineTuning, "run_objective", lambda _, objective, *args, **keywords: objectives.append(objective)
    )
    monkeypatch.setattr(masked_lm, "_MASKED_FRACTION", 1)
    monkeypatch.setattr(
        masked_lm,
        "compute_logits_autocast",
        lambda network, tokens: masked_batches.append(tokens) or compute_states(network, tokens),
    )
    masked_lm.pretrain_encoder(FineTuning(posts, plan, Recipe(base=base, cleaner="none")), posts.texts, tmp_path)
    loss = objectives[0].eval()(np.arange(4))

    tokenizer, [masked] = Checkpoint(base).tokenizer, masked_batches
    batch = tokenizer(posts.texts, padding=True, return_tensors="pt")
    original_ids = batch["input_ids"].clone()
    batch["input_ids"][batch["attention_mask"].bool()] = torch.tensor(masked.ids).long()
    labels = torch.where(batch["input_ids"] == tokenizer.mask_token_id, original_ids, -100)
    assert not set(labels.flatten().tolist()) & set(tokenizer.all_special_ids)
    expected = transformers.AutoModelForMaskedLM.from_pretrained(base)(**batch, labels=labels).loss
    assert loss.item() == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize(
    ("gains", "best_label"), [((True, False), "after-masked-lm"), ((False, True), "self-training")]
)
def test_only_a_method_that_improves_is_kept(tmp_path, monkeypatch, masked_base, gains, best_label):
    runs, run_objective, verdicts = {}, FineTuning.run_objective, iter(gains)

    def record_run(self, objective, validation, output_directory, run_label, *arguments, **keywords):
        initial_weights = copy.deepcopy(objective.network.state_dict())
        history = run_objective(self, objective, validation, output_directory, run_label, *arguments, **keywords)
        runs[run_label] = initial_weights, objective.network.state_dict()
        return history

    monkeypatch.setattr(FineTuning, "run_objective", record_run)
    monkeypatch.setattr(Validation, "accepts_change", lambda *arguments: next(verdicts))
    settings = {"base": masked_base, "epochs": 1, "batch_size": 32, "cleaner": "none"}
    unlabelled = [{"text": text.upper()} for text in tiny.SAMPLE.texts[:100]]
    model = sentkit.train_model(RECORDS[:40], tmp_path / "model", unlabelled=unlabelled, **settings)
    directory = ModelDirectory(model.path)
    assert [(trial.method, trial.kept) for trial in model.report.trials] == list(
        zip(("masked-lm", "self-training"), gains, strict=True)
    )
    assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0, check_device=False)
    assert_equal(load_network(directory).state_dict(), runs[best_label][1])
    assert_equal({name: runs["after-masked-lm"][0][name] for name in runs["masked-lm"][1]}, runs["masked-lm"][1])
    assert_equal(runs["self-training"][0], runs["after-masked-lm" if gains[0] else "final"][1])
    assert model.report.trials[0].posts == 60
    assert set(read_stored_split(directory, TRAIN_SAMPLE).texts) < set(tiny.SAMPLE.texts[:40])


def test_continued_model_labels_posts_with_generated_aspects_for_every_task(tmp_path, mixed_model, mixed_posts_file):
    unlabelled = [{"text": f"{text} food"} for text in tiny.SAMPLE.texts[1:40:2]]
    settings = {"base": mixed_model.path, "epochs": 1, "batch_size": 100, "validation_posts": mixed_posts_file}
    report = sentkit.train_model(mixed_posts_file, tmp_path / "model", unlabelled=unlabelled, **settings).report
    assert [(trial.method, trial.posts) for trial in report.trials] == [("self-training", 20)]


def test_unlabelled_posts_that_add_no_text_are_an_error(tmp_path, base):
    with pytest.raises(InputError, match="also among the labelled posts"):
        sentkit.train_model(RECORDS, tmp_path / "model", base=base, unlabelled=RECORDS[:9])


@pytest.mark.parametrize(
    ("post_count", "new_error_count", "expected"),
    [(300, 19, True), (300, 21, False), (100, 21, True), (100, 35, False)],
)
def test_few_validation_posts_reject_only_a_clear_drop(post_count, new_error_count, expected):
    y_true = np.arange(post_count) % 2
    manifest = Manifest(base="", text=TEXT_SETTINGS, heads=(Head(name="label", labels=("a", "b")),))
    validation = Validation(manifest, PackedBatch.from_sequences([[0]] * post_count), y_true[:, None])
    old_logits, new_logits = np.eye(2)[y_true], np.eye(2)[y_true]
    old_logits[:20] *= -1
    new_logits[-new_error_count:] *= -1
    assert validation.accepts_change(old_logits, new_logits) == expected
