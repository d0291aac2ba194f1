"""A Triton model repository, generated from the templates in `model_repository/` and a model's manifest.

Each step's name ends in its release, so that two releases can be loaded side by side and never mix.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import jinja2

import sentkit.runtime
from sentkit.io.manifest import write_manifest
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.backends.base import NativeBackend
from sentkit.runtime.cpu import get_cpu_count
from sentkit.runtime.limits import MAX_TEXT_BYTES
from sentkit.runtime.manifest import Engine, Manifest
from sentkit.runtime.model_directory import MANIFEST, TOKENIZER, ModelDirectory
from sentkit.triton.settings import EnsembleSettings
from sentkit.triton.tuned_settings import apply_tuned_settings
from sentkit_client.results import MIN_IN_FLIGHT

STEPS = ("preprocess", "engine", "postprocess")
NATIVE_MODEL = "plan"
CONFIG = "config.pbtxt"

_WHEEL_TEMPLATES = Path(__file__).with_name("model_repository")
TEMPLATES = _WHEEL_TEMPLATES if _WHEEL_TEMPLATES.is_dir() else Path(__file__).parents[3] / "model_repository"

_RUNTIME_DIRECTORY = Path(sentkit.runtime.__file__).parent
CORES_PER_CPU_ENGINE = 8
_NATIVE_CALLERS_PER_GPU = 2  # one prepares a batch while the GPU runs the other's
_MAX_MERGED_REQUESTS = 4
_MAX_IN_FLIGHT = 2 * _MAX_MERGED_REQUESTS + 1  # one batch runs while the next is tokenized
_MIN_CALLS_PER_QUEUE = 16


def write_repository(
    model_directory: ModelDirectory,
    engine: Engine,
    output_directory: Path,
    settings: EnsembleSettings,
    native: NativeBackend | None = None,
    *,
    served_name: str | None = None,
) -> None:
    """Write the ensemble for `engine` to `output_directory`. With `native`, that backend runs the engine file.

    `served_name` labels the metrics, if the ensemble will be renamed.
    """
    settings = apply_tuned_settings(model_directory, engine, settings)
    manifest = model_directory.manifest.model_copy(update={"engines": (engine,), "graphs": {}})
    values = _compute_template_values(manifest, engine, settings, native) | {"model": served_name or settings.name}
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(TEMPLATES), undefined=jinja2.StrictUndefined, trim_blocks=True
    )
    models = {
        name: output_directory / f"{name}-{engine.release}" for name in ((*STEPS, NATIVE_MODEL) if native else STEPS)
    }
    models["sentiment"] = output_directory / settings.name
    for template, model in models.items():
        (model / "1").mkdir(parents=True)
        config = templates.get_template(f"{template}/{CONFIG}.jinja").render(values)
        (model / CONFIG).write_text(config + "\n", encoding="utf-8")
    # Triton needs the version directory, and git, S3 and many copy tools drop an empty one.
    (models["sentiment"] / "1/.keep").touch()

    python_steps = {
        "preprocess": [TOKENIZER],
        "engine": BACKENDS[engine.runtime].list_release_files(engine),
        "postprocess": [],
    }
    if native:
        python_steps["engine"] = [TOKENIZER]
        shutil.copyfile(model_directory.require_file(engine.file), models[NATIVE_MODEL] / "1" / native.model_file)
    modules = {
        f"sentkit_runtime/{path.relative_to(_RUNTIME_DIRECTORY)}": path for path in _RUNTIME_DIRECTORY.rglob("*.py")
    }
    for step, files in python_steps.items():
        version_directory = models[step] / "1"
        shutil.copyfile(TEMPLATES / step / "1/model.py", version_directory / "model.py")
        write_manifest(manifest, version_directory / MANIFEST)
        for name, source in (modules | {file: model_directory.require_file(file) for file in files}).items():
            (version_directory / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, version_directory / name)
    for name, code in BACKENDS[engine.runtime].read_runner_sources().items():
        path = models["engine"] / "1/sentkit_runtime" / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(code, encoding="utf-8")


def _compute_template_values(
    manifest: Manifest, engine: Engine, settings: EnsembleSettings, native: NativeBackend | None
) -> dict[str, Any]:
    # A key that has its default is omitted, so that callers of a plain classifier see no new keys.
    description: dict[str, Any] = {
        "release": engine.release,
        "heads": [
            head.model_dump(include={"name", "labels", "task"}, exclude_defaults=True) for head in manifest.heads
        ],
        "max_batch_size": settings.max_batch_size,
        "max_text_bytes": MAX_TEXT_BYTES,
        "max_in_flight": max(MIN_IN_FLIGHT, min(_MAX_IN_FLIGHT, settings.max_queue // _MIN_CALLS_PER_QUEUE)),
    }
    if manifest.text.aspect:
        description["aspect_column"] = manifest.text.aspect.column
    backend = BACKENDS[engine.runtime]
    cpus, on_gpu = settings.cpus or get_cpu_count(), backend.get_device(engine) == "cuda"
    gpu_instances = _NATIVE_CALLERS_PER_GPU if native else 1
    return {
        "release": engine.release,
        "description": json.dumps(json.dumps(description)),  # ASCII JSON, quoted once more, is a protobuf string
        "settings": settings,
        "step_batch_size": _MAX_MERGED_REQUESTS * max(settings.max_batch_size, EnsembleSettings.max_batch_size),
        "label_count": manifest.label_count,
        "native": native,
        "inputs": ["TEXT", "ASPECT"] if manifest.text.aspect else ["TEXT"],
        "outputs": [
            ("LABEL", "TYPE_STRING", len(manifest.heads)),
            ("PROBS", "TYPE_FP32", manifest.label_count),
            ("RELEASE", "TYPE_STRING", 1),
        ],
        "queue_delay_microseconds": round(1000 * (settings.queue_delay_ms or 0)),
        "instance_kind": native.instance_kind if native else backend.get_instance_kind(engine),
        # With a GPU engine, the Python steps have all the cores. Otherwise the engine needs nearly all of them.
        "front_instances": settings.front_instances or min(8, max(1, cpus // (2 if on_gpu else 16))),
        # For KIND_GPU, Triton starts this many on each visible GPU.
        "engine_instances": settings.engine_instances
        or (gpu_instances if on_gpu else max(1, cpus // CORES_PER_CPU_ENGINE)),
    }
