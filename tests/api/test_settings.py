import inspect
import pickle
import re
from dataclasses import fields
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import sentkit
from sentkit.distillation.settings import DistillSettings
from sentkit.engines.settings import BuildSettings
from sentkit.settings import describe_setting, get_declaration
from sentkit.training.recipe import Recipe
from sentkit.triton.settings import BenchSettings, EnsembleSettings, ServerSettings


@pytest.mark.parametrize(
    ("settings_class", "name", "value", "message"),
    [
        (DistillSettings, "epochs", 0, "epochs=0 is invalid. It should be greater than or equal to 1."),
        (DistillSettings, "batch_size", -1, "batch_size=-1 is invalid"),
        (DistillSettings, "epochs", True, "should be a number"),
        (BuildSettings, "runtime", "onnx", "runtime=\"onnx\" is invalid. It should be 'auto', 'onnxruntime',"),
        (BuildSettings, "max_drop", float("nan"), "finite"),
        (Recipe, "layers", 2.5, "integer"),
        (Recipe, "loss_weights", {"label": 0.0}, "above 0"),
        (ServerSettings, "port", 65536, "65535"),
        (BenchSettings, "concurrency", [], "1 to 9999"),
    ],
)
def test_an_invalid_setting_raises_with_its_name_and_value(settings_class, name, value, message):
    with pytest.raises(sentkit.ParameterError, match=re.escape(message)) as error:
        settings_class(**{name: value})
    restored = pickle.loads(pickle.dumps(error.value))
    assert (restored.parameter, repr(restored.value), str(restored)) == (name, repr(value), str(error.value))


BOUNDED_SETTINGS = [
    (settings_class, setting)
    for settings_class in (BuildSettings, DistillSettings, EnsembleSettings, ServerSettings, BenchSettings)
    for setting in fields(settings_class)
    if get_declaration(setting).bounds
]


@given(st.sampled_from(BOUNDED_SETTINGS), st.data())
def test_a_setting_accepts_exactly_its_declared_range(class_and_setting, data):
    settings_class, setting = class_and_setting
    bounds = get_declaration(setting).bounds
    value = round(data.draw(st.sampled_from(list(bounds.values())))) + data.draw(st.integers(-1, 1))
    if all(getattr(float(value), f"__{kind}__")(bound) for kind, bound in bounds.items()):
        assert getattr(settings_class(**{setting.name: value}), setting.name) == value
    else:
        with pytest.raises(sentkit.ParameterError):
            settings_class(**{setting.name: value})


def test_settings_convert_numpy_numbers_paths_and_single_items():
    recipe = Recipe(epochs=np.int64(2), learning_rate=np.float32(0.5), stop_words="words.txt", report_to="mlflow")
    assert (type(recipe.epochs), recipe.learning_rate) == (int, 0.5)
    assert (recipe.stop_words, recipe.report_to) == (Path("words.txt"), ["mlflow"])


def test_a_misspelt_keyword_is_rejected_before_any_work(tmp_path):
    with pytest.raises(sentkit.ParameterError, match=r'epoch=3 is not a setting\. Did you mean "epochs"'):
        sentkit.train_model("absent.csv", tmp_path / "model", epoch=3)


@pytest.mark.parametrize(
    ("command", "function"),
    [("train", sentkit.train_model), ("build-engine", sentkit.Model.build_engine), ("serve", sentkit.Model.run_server)],
)
def test_one_declaration_gives_the_keyword_the_docstring_and_the_option(cli, command, function):
    help_text = re.sub(r"\s", "", cli(command, "--help").out)
    for setting in function.settings:
        assert setting.name in inspect.signature(function).parameters
        assert f"{setting.name}: {describe_setting(setting)}" in function.__doc__
        has_option = get_declaration(setting).option is not False
        assert (describe_setting(setting).replace(" ", "") in help_text) == has_option


@pytest.mark.parametrize(
    ("options", "keywords", "as_option", "as_keyword"),
    [
        (["--epochs=0"], {"epochs": 0}, "--epochs 0 is invalid", "epochs=0 is invalid"),
        (["--layers=0"], {"layers": 0}, "Use --head mean.", 'Use head="mean".'),
        (["--text-column=a b"], {"text_column": "a b"}, "--text-column 'a b' is not", 'text_column="a b" is not'),
    ],
)
def test_an_error_shows_an_option_in_the_cli_and_a_keyword_in_python(
    cli, posts_file, tmp_path, options, keywords, as_option, as_keyword
):
    assert as_option in cli("train", posts_file, "--out", tmp_path / "model", *options).err
    with pytest.raises(sentkit.ParameterError, match=re.escape(as_keyword)):
        sentkit.train_model(posts_file, tmp_path / "model", **keywords)
