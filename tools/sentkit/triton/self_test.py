"""An end-to-end test of this machine: build, gate, serve and call engines of a public model.

Each step is a sentkit command in a child process, so a crash in TensorRT or the driver becomes a line of the report.
"""

import json
import platform
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata
from pathlib import Path

from sentkit.data.posts import get_bundled_sample_path, read_posts
from sentkit.data.settings import ReadOptions
from sentkit.engines.builders import load_builder_classes
from sentkit.io.progress import logger
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.choices import Precision, Runtime, format_engine_key
from sentkit.runtime.distance import compute_probability_distance
from sentkit.runtime.engine import PROBABILITY_TOLERANCE
from sentkit.runtime.errors import CheckError, SentkitError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.serving.bulk import list_outputs
from sentkit.triton.doctor import check_triton
from sentkit_client import Client, ClientError

_PACKAGE_NAMES = re.compile(
    r"sentkit|tensorrt.*|polygraphy|torch(ao)?|transformers|onnx.*|numpy|nvidia.(pytriton|cuda.runtime.*)"
)
_COMMAND = (sys.executable, "-m", "sentkit")
_ERROR_LINE_COUNT = 12


@dataclass(frozen=True)
class StepResult:
    step: str
    passed: bool
    seconds: float
    detail: str
    skipped: bool = False
    """Whether the step does not apply to this machine. `detail` has the reason, and `passed` is False."""


class _SkipError(Exception):
    """A step does not apply to this machine."""


def get_versions() -> dict[str, str]:
    """Return the versions of Python, the OS and the packages that take part in a GPU build."""
    packages = {package.name: package.version for package in metadata.distributions()}
    selected = {name: version for name, version in sorted(packages.items()) if _PACKAGE_NAMES.fullmatch(name)}
    return {"python": platform.python_version(), "platform": platform.platform(), **selected}


def list_gpu_engines() -> list[tuple[Runtime, Precision]]:
    """Return each GPU backend's reduced precisions. FP32 is the reference that the gate compares them with."""
    gpu_backends = (backend for backend in BACKENDS.values() if backend.device == "cuda")
    return [
        (backend.name, precision) for backend in gpu_backends for precision in backend.precisions if precision != "fp32"
    ]


def run_self_test(
    base: str, engines: Sequence[tuple[Runtime, Precision]], tritonserver: Path | None = None
) -> Iterator[StepResult]:
    """Import the classifier `base`, then build and serve each of `engines`. A failed step skips its dependents."""
    with tempfile.TemporaryDirectory(prefix="sentkit-self-test-") as temporary_directory:
        model_path = Path(temporary_directory, "model")
        yield (imported := _run_step(f"import {base}", partial(_import_model, base, model_path)))
        for runtime, precision in engines if imported.passed else ():
            key = format_engine_key(runtime, precision)
            yield (built := _run_step(f"build and gate {key}", partial(_build_engine, model_path, runtime, precision)))
            if built.passed:
                yield (
                    served := _run_step(
                        f"serve and call {key}", partial(_call_served_engine, model_path, key, precision, tritonserver)
                    )
                )
                if served.skipped:
                    yield _run_step(f"load and call {key}", partial(_call_local_engine, model_path, key))


def _run_step(name: str, step: Callable[[], str]) -> StepResult:
    logger.info("Testing: %s", name)
    start_time, passed, skipped = time.monotonic(), False, False
    try:
        passed, detail = True, step()
    except (_SkipError, SentkitError, ClientError) as error:
        skipped, detail = isinstance(error, _SkipError), str(error)
    return StepResult(name, passed, time.monotonic() - start_time, detail, skipped)


def _make_exit_error(status: int, stderr: str) -> CheckError:
    return CheckError("\n".join([f"exit status {status}", *stderr.splitlines()[-_ERROR_LINE_COUNT:]]))


def _get_output(status: int, stdout: str, stderr: str) -> str:
    """Return `stdout` if the command succeeded, or if it printed the JSON report of a rejected engine."""
    if status and not (status == 1 and stdout.startswith("{")):
        raise _make_exit_error(status, stderr)
    return stdout


def _run_command(*arguments: str | Path) -> str:
    child = subprocess.run([*_COMMAND, *arguments], capture_output=True, encoding="utf-8", errors="replace")
    return _get_output(child.returncode, child.stdout, child.stderr)


def _import_model(base: str, model_path: Path) -> str:
    _run_command("import", base, "--out", model_path)
    return ""


def _build_engine(model_path: Path, runtime: Runtime, precision: Precision) -> str:
    builder_class = load_builder_classes()[runtime]
    if cause := builder_class.find_host_error() or builder_class.find_precision_error(precision):
        raise _SkipError(cause)
    options = [
        f"--runtime={runtime}",
        f"--precision={precision}",
        f"--calibration={get_bundled_sample_path('en')}",
        "--json",
    ]
    report = json.loads(_run_command("build-engine", model_path, *options))
    if not report["passed"]:
        # FP8 is expected to be slower or too inaccurate for some models and GPUs.
        error_class = _SkipError if precision == "fp8" and report["heads"] else CheckError
        raise error_class(f"{report['verdict']}: {' '.join(report['failures'])}")
    (head,), speed = report["heads"].values(), report["speeds"][-1]
    lines = [
        f"{report['verdict']} on {report['texts']} texts: agreement {head['agreement']:.1%}, "
        f"largest output change {head['largest_probability_change']:.4f}",
        f"{report['int8_matmuls']} of {report['matmuls']} MatMuls in INT8, {speed['texts_per_second']:,.0f} texts/s, "
        f"{speed['latency_ms']:.2f} ms for one text",
    ]
    return "\n".join([*lines, json.dumps(report["plan"])] if report["plan"] else lines)


def _call_local_engine(model_path: Path, engine_key: str) -> str:
    """Loading the engine replays its golden texts."""
    options = [f"--model={model_path}", f"--engine={engine_key}", f"--input={get_bundled_sample_path('en')}"]
    return f"{len(_run_command('predict', *options).splitlines())} texts in process"


def _call_served_engine(model_path: Path, engine_key: str, precision: Precision, tritonserver: Path | None) -> str:
    """Starting the server replays the engine's golden texts. The calls then cover batches and single texts."""
    if not tritonserver and not (triton := check_triton()).possible:
        raise _SkipError(triton.detail)
    texts = read_posts(get_bundled_sample_path("en"), ReadOptions()).texts
    options = [f"--engine={engine_key}", "--port=0", *([f"--tritonserver={tritonserver}"] if tritonserver else [])]
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stderr,
        subprocess.Popen(
            [*_COMMAND, "serve", model_path, *options], stdout=subprocess.PIPE, stderr=stderr, text=True
        ) as server,
    ):
        try:
            assert server.stdout
            if not (ready := re.search(r"ready at (\S+)", server.stdout.readline())):
                status = server.wait()
                stderr.seek(0)
                raise _make_exit_error(status, stderr.read())
            with Client(ready[1]) as client:
                batched = client.classify(texts)
                single = [client.classify(text) for text in texts]
        finally:
            server.terminate()
    output_ranges = ModelDirectory(model_path).manifest.output_ranges
    difference = compute_probability_distance(map(list_outputs, batched), map(list_outputs, single), output_ranges)
    detail = f"{len(texts)} texts in a batch and one at a time: mean output difference {difference:.4f}"
    if difference > PROBABILITY_TOLERANCE[precision]:
        raise CheckError(detail)
    return f"{detail}, on {tritonserver or 'the bundled Triton'}"
