import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sentkit.training.optimizer import get_encoder_learning_rate
from sentkit.training.recipe import Recipe
from sentkit.training.report import TrainingReport
from sentkit.training.resume import History
from sentkit.training.schedule import Schedule
from sentkit.training.train import train


@pytest.mark.parametrize(
    ("post_count", "batch_size", "epochs"), [(9, 8, 30), (90, 8, 17), (450, 8, 4), (1800, 16, 3), (3200, 32, 3)]
)
def test_default_schedule_follows_the_post_count(post_count, batch_size, epochs):
    schedule = Schedule.from_recipe(Recipe(), post_count, 10)
    assert (schedule.batch_size, schedule.epochs, schedule.first_candidate_epoch) == (batch_size, epochs, epochs)


@given(st.integers(56, 10**6), st.integers(0, 1000), st.integers(1, 4))
def test_default_schedule_has_enough_steps_and_a_scored_candidate(post_count, validation_post_count, process_count):
    schedule = Schedule.from_recipe(Recipe(), post_count * process_count, validation_post_count, process_count)
    assert schedule.epochs * math.ceil(post_count / schedule.batch_size) >= 200
    assert 1 <= schedule.first_scored_epoch <= schedule.first_candidate_epoch <= schedule.epochs


def test_given_settings_are_kept():
    assert Schedule.from_recipe(Recipe(epochs=2, batch_size=64, patience=1), 90, 10) == Schedule(64, 2, 1, 1, 1)


@pytest.mark.parametrize(("layer_count", "hidden_size", "expected"), [(12, 768, 3e-5), (12, 384, 6e-5), (2, 128, 5e-4)])
def test_default_learning_rate_falls_with_depth_and_width(layer_count, hidden_size, expected):
    encoder = SimpleNamespace(config=SimpleNamespace(hidden_size=hidden_size))
    network = SimpleNamespace(layer_count=layer_count, encoder=encoder)
    assert get_encoder_learning_rate(Recipe(), network) == pytest.approx(expected)


def test_best_epoch_is_a_candidate():
    history = History(scores=[0.9, None, -0.2, -0.1, -0.3], first_candidate_epoch=3)
    assert (history.best_epoch, history.best_score) == (4, -0.1)


def test_only_the_last_three_default_epochs_are_scored_on_many_validation_posts(tmp_path, base, posts_file):
    records = [{"text": text, "label": label} for text, label in (("best", "positive"), ("worst", "negative"))]
    model = train(records, tmp_path / "model", Recipe(base=base, cleaner="none"), valid=[posts_file] * 2)
    report = TrainingReport.from_directory(model)
    assert [score is None for score in report.history.scores] == [True] * 27 + [False] * 3
    assert report.to_page().tables[0].rows[0][2] == ""
