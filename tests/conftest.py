import csv
import functools
import gc
import json
import os
import shutil
import sys
from types import SimpleNamespace

import pytest
import tiny
import transformers
from filelock import FileLock
from hypothesis import settings
from tiny import ANY_PORT
from torch.onnx._internal.exporter._registration import ONNXRegistry

from sentkit.cli.app import main
from sentkit.data.settings import ReadOptions
from sentkit.engines import export, speed
from sentkit.engines.build import build_engine
from sentkit.engines.builders.tensorrt import TensorRTBuilder
from sentkit.engines.export import export_onnx
from sentkit.engines.settings import BuildSettings
from sentkit.io.model_files import DATA_HOME_VARIABLE, check_private_root, get_private_directory
from sentkit.modeling.importer import import_checkpoint
from sentkit.runtime.gpu import get_gpu_name
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.training.recipe import Recipe
from sentkit.training.train import train
from sentkit.triton.doctor import check_triton
from sentkit.triton.server import run_server

settings.register_profile("quick", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("quick")

HAS_GPU = get_gpu_name() is not None
if not HAS_GPU:
    # TensorRT-RTX parses and builds with no GPU. Polygraphy reads this when it is imported.
    os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"


def pytest_collection_finish():
    gc.freeze()  # so that no collection scans the objects of torch and transformers again
    gc.set_threshold(20_000)  # as the CLI does; the default slows down every export before a worker's first command


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        if not HAS_GPU:
            pytest.skip("needs an NVIDIA GPU")
        if item.get_closest_marker("tensorrt") and (cause := TensorRTBuilder.find_host_error()):
            pytest.skip(cause)
        if item.get_closest_marker("triton") and not (triton := check_triton()).possible:
            pytest.skip(f"needs Triton: {triton.detail}")
    if item.get_closest_marker("no_gpu") and HAS_GPU:
        pytest.skip("is about machines with no GPU")


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    """Keeps the private files of every trained model, also in a subprocess, out of the home directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(DATA_HOME_VARIABLE, str(tmp_path_factory.mktemp("data_home")))
        yield


@pytest.fixture(scope="session", autouse=True)
def short_benchmarks():
    """Every build times up to three runners, and no test on a CPU depends on the precision of those times."""
    with pytest.MonkeyPatch.context() as patch:
        if not HAS_GPU:
            patch.setattr(speed, "_MAX_RUN_FACTOR", 2)
        yield


@pytest.fixture(scope="session", autouse=True)
def cached_onnx_registry():
    """Each export would parse the source of every ONNX function again, which is a tenth of a tiny model's export."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(scope="session")
def posts_file(tmp_path_factory):
    """Two label columns, the second with gaps and Chinese names."""
    path = tmp_path_factory.mktemp("data") / "posts.csv"
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["id", "text", "label", "语言"])
        for index, (text, label) in enumerate(zip(tiny.SAMPLE.texts, tiny.SAMPLE.labels["label"], strict=True)):
            language = '英文 "en"' if text[0].isascii() else "中文"
            writer.writerow([index, text, label, language if index % 5 else ""])
    return path


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return tiny.save_checkpoint(tmp_path_factory.mktemp("base"), "bert", transformers.AutoModel, initializer_range=0.05)


@pytest.fixture(scope="session")
def share_model(tmp_path_factory, data_home):
    """Returns this worker's copy of the model `name`. Only the first worker to need it calls `create_model(path)`."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def copy_model(name, create_model):
        source, private_source = root / "shared" / name, root / "shared" / f"{name} private"
        source.parent.mkdir(exist_ok=True)
        with FileLock(root / f"{name}.lock"):
            if not source.exists():
                create_model(path := tmp_path_factory.mktemp("created") / name)
                if private_directory := get_private_directory(path):
                    shutil.copytree(private_directory, private_source)
                shutil.copytree(path, source)
        if private_directory := get_private_directory(source):
            check_private_root()  # creates the root with its permissions, as training does
            shutil.copytree(private_source, private_directory, dirs_exist_ok=True)
        return ModelDirectory(shutil.copytree(source, tmp_path_factory.mktemp("shared_model") / name))

    return copy_model


@pytest.fixture(scope="session")
def exported_model(share_model, base, posts_file):
    """A model with two heads that has memorised `posts_file`, with its graph and no engine. Read only."""
    recipe = Recipe(base=base, epochs=25, batch_size=32, patience=25, learning_rate=3e-3)
    options = ReadOptions(label_columns=["label", "语言"])
    return share_model("模型 one", lambda path: export_onnx(train([posts_file], path, recipe, options=options)))


@pytest.fixture(scope="session")
def int8_model(share_model, exported_model, posts_file):
    """The same with an INT8 engine for ONNX Runtime. Read only."""

    def create_model(path):
        settings = BuildSettings(runtime="onnxruntime", evaluation=posts_file, max_drop=5)
        build_engine(ModelDirectory(shutil.copytree(exported_model.path, path)), settings).raise_if_refused()

    return share_model("模型 two", create_model)


@pytest.fixture(scope="session")
def mixed_posts_file(tmp_path_factory):
    """Each text with the aspects "food" and "service" in the column "target", and a label column for each task."""
    path = tmp_path_factory.mktemp("data") / "mixed.jsonl"
    opposites = {"positive": "negative", "negative": "positive"}
    records = [
        {
            "text": text,
            "target": aspect,
            "label": label if aspect == "food" else opposites[label],
            "topics": ["english"] * text.isascii() + ["good"] * (label == "positive") + ["meal"] * (aspect == "food"),
            "rating": 20.5 + 50 * (label == "positive") + len(text) / 7,
        }
        for text, label in zip(tiny.SAMPLE.texts[::2], tiny.SAMPLE.labels["label"][::2], strict=True)
        for aspect in ("food", "service")
    ]
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records), encoding="utf-8")
    return path


@pytest.fixture(scope="session")
def mixed_model(share_model, base, mixed_posts_file):
    """A model with aspects and a head of each task that has memorised `mixed_posts_file`, in INT8. Read only."""

    def create_model(path):
        recipe = Recipe(base=base, epochs=30, batch_size=32, patience=30, learning_rate=3e-3, dropout=False)
        options = ReadOptions(label_columns=["label", "topics", "rating"], aspect_column="target")
        model_directory = train([mixed_posts_file], path, recipe, valid=mixed_posts_file, options=options)
        settings = BuildSettings(runtime="onnxruntime", evaluation=mixed_posts_file, max_drop=5)
        build_engine(model_directory, settings).raise_if_refused()

    return share_model("mixed", create_model)


@pytest.fixture
def model(tmp_path, int8_model):
    """A copy of `int8_model` to change."""
    return ModelDirectory(shutil.copytree(int8_model.path, tmp_path / "model"))


@pytest.fixture(scope="session")
def server(int8_model):
    with run_server(int8_model, ANY_PORT) as triton_server:
        yield triton_server


@pytest.fixture(scope="session")
def imported_model(share_model):
    """Another model, with other labels and an FP32 engine. Read only."""

    def create_model(path):
        imported = import_checkpoint(tiny.save_checkpoint(path.with_name("original")), path, labels=["up", "down"])
        build_engine(imported, BuildSettings("onnxruntime", "fp32")).raise_if_refused()

    return share_model("model", create_model)


@pytest.fixture
def reuse_trace(monkeypatch):
    """Makes each export take the graph of `model_directory`, instead of tracing the same weights again.

    The export still compares the graph with PyTorch, so it fails for a model with other weights.
    """

    def patch_tracer(model_directory):
        content = export_onnx(model_directory).read_bytes()
        monkeypatch.setattr(export, "_trace_network", lambda _: content)

    return patch_tracer


@pytest.fixture(scope="session")
def tool():
    """The path of a program that `.ci/install-tools` provides."""

    def find_program(name):
        if not shutil.which(name):
            (pytest.fail if os.environ.get("SENTKIT_REQUIRE_TOOLS") else pytest.skip)(f"{name} is not on the PATH")
        return shutil.which(name)

    return find_program


@pytest.fixture
def cli(monkeypatch, capsys):
    """The real entry point, in this process. An exception that escapes it would be a traceback."""

    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["sentkit", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        stdout, stderr = capsys.readouterr()
        return SimpleNamespace(status=exit_info.value.code, out=stdout, err=stderr, json=lambda: json.loads(stdout))

    return run_command
