import json
import shutil

import pytest

from sentkit.engines.build import build_engine
from sentkit.engines.settings import BuildSettings
from sentkit.runtime.errors import InputError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.selection import select_engine


@pytest.fixture(scope="module")
def int8_then_fp32(tmp_path_factory, int8_model):
    model = ModelDirectory(shutil.copytree(int8_model.path, tmp_path_factory.mktemp("selection") / "model"))
    build_engine(model, BuildSettings("onnxruntime", "fp32")).raise_if_refused()
    return model


@pytest.mark.parametrize(("options", "precision"), [([], "int8"), (["--engine", "ONNXRuntime-fp32"], "fp32")])
def test_commands_use_and_name_the_selected_engine(cli, int8_then_fp32, posts_file, tmp_path, options, precision):
    model, name = int8_then_fp32, f"onnxruntime {precision}"
    (engine,) = (engine for engine in model.manifest.engines if engine.name == name)
    predicted = cli("predict", "good", "--model", model.path, "--json", *options)
    assert (predicted.json()[0]["release"], name in predicted.err) == (engine.release, True)
    assert name in cli("package", model.path, "--out", tmp_path / "package", *options).out
    assert json.loads((tmp_path / "package/sentkit-package.json").read_bytes())["release"] == engine.release
    assert cli("evaluate", model.path, posts_file, "--json", *options).json()["runner"] == name


@pytest.mark.parametrize("command", [["serve", "--port=0"], ["predict", "good", "--model"]])
def test_an_unknown_engine_name_lists_the_available_ones(cli, int8_then_fp32, command):
    result = cli(*command, int8_then_fp32.path, "--engine=int4")
    assert result.status == 2
    assert "--engine int4 is not an engine of" in result.err
    assert "(available: onnxruntime-int8, onnxruntime-fp32)" in result.err


def test_a_plan_for_another_gpu_is_skipped_here_but_is_packaged(int8_model):
    model, (cpu_engine,) = ModelDirectory(int8_model.path), int8_model.manifest.engines
    plan = cpu_engine.model_copy(update={"runtime": "tensorrt", "device": "T4"})
    model.manifest = model.manifest.model_copy(update={"engines": (plan, cpu_engine)})
    assert (select_engine(model), select_engine(model, local=False)) == (cpu_engine, plan)
    with pytest.raises(InputError, match="built for T4"):
        select_engine(model, "tensorrt-int8")


@pytest.mark.parametrize(("device_type", "expected"), [("cuda", "pytorch-fp16"), ("cpu", "onnxruntime-int8")])
def test_a_pytorch_engine_is_preferred_only_if_it_was_built_for_a_gpu(int8_model, device_type, expected):
    model, (cpu_engine,) = ModelDirectory(int8_model.path), int8_model.manifest.engines
    engines = [
        cpu_engine.model_copy(update={"runtime": "pytorch", "precision": precision, "device_type": device_type})
        for precision in ("bf16", "fp16", "fp32")
    ]
    model.manifest = model.manifest.model_copy(update={"engines": (*engines, cpu_engine)})
    assert select_engine(model, local=False).key == expected
