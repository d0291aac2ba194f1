import json
from pathlib import Path

import onnx
import pytest
from google.protobuf import text_format
from tritonclient.grpc.model_config_pb2 import DataType, ModelConfig, ModelInstanceGroup

import sentkit.runtime
from sentkit.engines.export import export_onnx
from sentkit.engines.onnx_model import load_onnx
from sentkit.engines.quantization.fp16 import convert_to_fp16
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.errors import InputError
from sentkit.triton.repository import STEPS, write_repository
from sentkit.triton.settings import EnsembleSettings

TYPES = {onnx.TensorProto.INT32: "TYPE_INT32", onnx.TensorProto.FLOAT: "TYPE_FP32"}
NATIVE = BACKENDS["tensorrt"].native


def generate_configs(model, output_directory, native=None, settings=None, **engine_fields):
    engine = model.manifest.engines[-1].model_copy(update=engine_fields)
    write_repository(model, engine, output_directory, EnsembleSettings(**settings or {}), native)
    return {
        path.parent.name.partition("-")[0]: text_format.Parse(path.read_text(), ModelConfig())
        for path in output_directory.glob("*/config.pbtxt")
    }


def test_native_model_has_no_batcher_and_has_the_names_types_and_shapes_of_the_graph(int8_model, tmp_path):
    configs = generate_configs(int8_model, tmp_path, NATIVE)
    config, (plan_path,) = configs["plan"], tmp_path.glob("plan-*/1/*")
    assert (config.platform, plan_path.name) == ("tensorrt_plan", "model.plan")
    assert configs["engine"].parameters["native_model"].string_value == plan_path.parents[1].name
    assert not list(tmp_path.glob("engine-*/1/engines"))
    assert (config.max_batch_size, config.WhichOneof("scheduling_choice")) == (0, None)
    declared = {
        tensor.name: (DataType.Name(tensor.data_type), list(tensor.dims)) for tensor in (*config.input, *config.output)
    }
    onnx_model = convert_to_fp16(load_onnx(export_onnx(int8_model)))
    assert declared == {
        value.name: (TYPES[value.dtype], [dim if isinstance(dim, int) else -1 for dim in value.shape])
        for value in (*onnx_model.graph.inputs, *onnx_model.graph.outputs)
    }


@pytest.mark.parametrize("native", [None, NATIVE], ids=["python", "native"])
def test_step_inputs_match_the_outputs_of_the_previous_step(int8_model, tmp_path, native):
    configs = generate_configs(int8_model, tmp_path, native)

    def get_signature(tensors):
        return {
            tensor.name: (tensor.data_type, list(tensor.dims))
            for tensor in tensors
            if tensor.name not in ("TRUNCATED", "UNKNOWN_FRACTION")
        }

    chain = [configs[step.model_name.partition("-")[0]] for step in configs["sentiment"].ensemble_scheduling.step]
    outputs = [configs["sentiment"].input, *(step.output for step in chain)]
    inputs = [*(step.input for step in chain), configs["sentiment"].output]
    assert list(map(get_signature, outputs)) == list(map(get_signature, inputs))
    assert len(configs["engine"].input) == 1


def test_configs_do_not_depend_on_the_speed_of_the_build_machine(int8_model, tmp_path):
    slow, fast = (generate_configs(int8_model, tmp_path / f"{rate}", tokens_per_second=rate) for rate in (300, 1e6))
    assert slow == fast


def test_no_step_has_a_queue_policy(int8_model, tmp_path):
    """With one, Triton's batcher can miss a wake-up and sleep for 500 ms."""
    configs = generate_configs(int8_model, tmp_path, settings={"max_queue": 8, "max_wait": 1})
    assert [configs[step].dynamic_batching.ByteSize() for step in STEPS] == [0, 0, 0]


@pytest.mark.parametrize("max_batch_size", [1, 64, 1024])
def test_each_step_accepts_a_request_of_max_batch_size(int8_model, tmp_path, max_batch_size):
    configs = generate_configs(int8_model, tmp_path, settings={"max_batch_size": max_batch_size})
    assert configs.pop("sentiment").max_batch_size == max_batch_size
    assert min(config.max_batch_size for config in configs.values()) >= max(256, max_batch_size)


@pytest.mark.parametrize(("max_queue", "expected"), [(4, 3), (80, 5), (256, 9), (10_000, 9)])
def test_max_in_flight_follows_the_queue_length(int8_model, tmp_path, max_queue, expected):
    config = generate_configs(int8_model, tmp_path, settings={"max_queue": max_queue})["sentiment"]
    assert json.loads(config.parameters["sentkit"].string_value)["max_in_flight"] == expected


@pytest.mark.parametrize(("native", "model"), [(None, "engine"), (NATIVE, "plan")], ids=["python", "native"])
def test_gpu_engine_has_one_instance_on_each_visible_gpu(int8_model, tmp_path, native, model):
    configs = generate_configs(int8_model, tmp_path, native, {"cpus": 32}, runtime="tensorrt", device_type="cuda")
    (group,) = configs[model].instance_group
    assert (group.kind, group.count, group.gpus) == (ModelInstanceGroup.KIND_GPU, 1, [])


def test_repository_has_no_posts_or_pytorch_weights(int8_model, tmp_path):
    write_repository(int8_model, int8_model.manifest.engines[-1], tmp_path, EnsembleSettings())
    suffixes = {path.suffix for path in tmp_path.rglob("*") if path.is_file()}
    assert suffixes == {".pbtxt", ".py", ".json", ".onnx", ""}


def test_each_step_has_a_complete_copy_of_the_runtime_package(int8_model, tmp_path):
    engine = int8_model.manifest.engines[-1]
    write_repository(int8_model, engine, tmp_path, EnsembleSettings())

    def list_files(directory):
        return {path.relative_to(directory) for path in directory.rglob("*.*") if path.suffix != ".pyc"}

    expected = list_files(Path(sentkit.runtime.__file__).parent)
    assert {Path("backends/__init__.py"), Path("tasks/__init__.py")} <= expected
    for step in STEPS:
        assert list_files(tmp_path / f"{step}-{engine.release}/1/sentkit_runtime") == expected


@pytest.mark.parametrize("name", ["engine-0123456789ab", "../up", 'a"b', ""])
def test_invalid_ensemble_name_is_rejected(name):
    with pytest.raises(InputError, match="cannot name the ensemble"):
        EnsembleSettings(name)


@pytest.mark.parametrize(
    ("settings", "runtime", "counts"),
    [
        ({"cpus": 2}, "onnxruntime", [1, 1]),
        ({"cpus": 32}, "onnxruntime", [2, 4]),
        ({"cpus": 8}, "tensorrt", [4, 1]),
        ({"cpus": 8, "front_instances": 6}, "tensorrt", [6, 1]),
    ],
)
def test_instance_counts_follow_the_cores(int8_model, tmp_path, settings, runtime, counts):
    configs = generate_configs(int8_model, tmp_path, settings=settings, runtime=runtime, device_type=None)
    assert [configs[step].instance_group[0].count for step in ("preprocess", "engine")] == counts
