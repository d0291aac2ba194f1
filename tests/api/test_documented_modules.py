"""The modules, functions and parameters that the docs show beside the `sentkit` namespace."""

import inspect
from importlib import import_module
from operator import attrgetter

import pytest


@pytest.mark.parametrize(
    ("module_name", "name", "leading_parameters"),
    [
        ("training.train", "train", "data"),
        ("training.recipe", "Recipe", "base layers"),
        ("engines.build", "build_engine", ""),
        ("serving.local", "LocalModel.classify", "self texts"),
        ("distillation.distill", "distill", "folder data out settings"),
        ("distillation.settings", "DistillSettings", "layers"),
        ("serving.evaluate", "evaluate", "model data options floor"),
        ("serving.explain", "explain", "model text"),
        ("evaluation.floor", "Floor.fit", "texts targets heads"),
        ("evaluation.floor", "Floor.predict", "self texts"),
        ("evaluation.floor", "Floor.save", "self"),
        ("evaluation.floor", "Floor.load", "folder"),
        ("evaluation.calibration", "calibrated", "manifest logits targets thresholds"),
        ("evaluation.bootstrap", "macro_f1_interval", "truth predicted"),
        ("evaluation.bootstrap", "macro_f1_difference", "truth first second"),
        ("runtime.errors", "SentkitError.__init__", "self"),
    ],
)
def test_a_documented_name_is_defined_in_its_module_with_its_parameters(module_name, name, leading_parameters):
    module, expected = import_module(f"sentkit.{module_name}"), leading_parameters.split()
    assert getattr(module, name.partition(".")[0]).__module__ == module.__name__
    assert list(inspect.signature(attrgetter(name)(module)).parameters)[: len(expected)] == expected
