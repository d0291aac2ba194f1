"""A typical handwritten Triton ensemble: texts padded to a fixed length, and one request at a time.

It runs the peers' INT8 graph, although most such ensembles run FP32. This file is also each step's `model.py`.
"""

import json
import shutil
import socket
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

PADDED_LENGTH = 128
_STEPS = ("tokenize", "infer", "label")
_TENSORS = (("TEXT", "STRING", 1), ("IDS", "INT32", -1), ("LOGITS", "FP32", -1), ("LABEL", "STRING", 1))


class TritonPythonModel:
    _compute_output: Callable[[Any], Any]

    def initialize(self, args: dict[str, str]) -> None:
        paths = json.loads(Path(__file__).with_name("paths.json").read_bytes())
        sys.path += paths["imports"]
        from peers.runners import load_onnx_runtime
        from sentkit.runtime.model_directory import ModelDirectory
        from sentkit.runtime.packing import PackedBatch
        from sentkit.runtime.tokenizer import Tokenizer

        model_directory, self._step_index = ModelDirectory(paths["model"]), _STEPS.index(args["model_name"])
        if self._step_index == 0:
            tokenizer = Tokenizer.from_directory(model_directory)
            self._compute_output = lambda text: tokenizer([text.item().decode()]).flatten_ids()[None]
        elif self._step_index == 1:
            engine = load_onnx_runtime(paths["graph"], PADDED_LENGTH)
            self._compute_output = lambda ids: engine(PackedBatch.from_sequences(ids))
        else:
            labels = model_directory.manifest.heads[0].labels
            self._compute_output = lambda logits: np.array([[labels[logits.argmax()].encode()]], object)

    def execute(self, requests: list[Any]) -> list[Any]:
        import triton_python_backend_utils as triton

        outputs = (self._compute_output(request.inputs()[0].as_numpy()) for request in requests)
        return [
            triton.InferenceResponse([triton.Tensor(_TENSORS[self._step_index + 1][0], output)]) for output in outputs
        ]


def _write_model(
    path: Path, input_spec: tuple[object, ...], output_spec: tuple[object, ...], extra_config: str
) -> None:
    tensor_lines = (
        f'{direction} {{ name: "{name}" data_type: TYPE_{data_type} dims: {size} }}'
        for direction, (name, data_type, size) in (("input", input_spec), ("output", output_spec))
    )
    (path / "1").mkdir(parents=True)
    (path / "config.pbtxt").write_text("\n".join(["max_batch_size: 1", *tensor_lines, extra_config]))


@contextmanager
def run_typical_ensemble(model: Path, graph: Path) -> Iterator[str]:
    """Serve `graph` with the tokenizer of `model`, and yield the address. "sentiment" maps TEXT to LABEL."""
    from sentkit.triton.installation import prepare_bundled_installation
    from sentkit.triton.process import TritonProcess

    workspace = Path(tempfile.mkdtemp())
    paths = {"model": str(model.resolve()), "graph": str(graph), "imports": [str(Path(__file__).parents[1])]}
    step_configs = ""
    for step, (input_spec, output_spec) in zip(_STEPS, pairwise(_TENSORS), strict=True):
        _write_model(
            workspace / "models" / step, input_spec, output_spec, 'backend: "python" instance_group { kind: KIND_CPU }'
        )
        shutil.copyfile(__file__, workspace / "models" / step / "1/model.py")
        (workspace / "models" / step / "1/paths.json").write_text(json.dumps(paths))
        maps = (
            f'{direction}_map {{ key: "{spec[0]}" value: "{spec[0]}" }}'
            for direction, spec in (("input", input_spec), ("output", output_spec))
        )
        step_configs += f'step {{ model_name: "{step}" model_version: 1 {" ".join(maps)} }}\n'
    ensemble = f'platform: "ensemble" ensemble_scheduling {{ {step_configs} }}'
    _write_model(workspace / "models/sentiment", _TENSORS[0], _TENSORS[-1], ensemble)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    flags = ["--grpc-address=127.0.0.1", f"--grpc-port={port}", "--allow-http=false", "--allow-metrics=false"]
    triton = TritonProcess(prepare_bundled_installation(workspace), workspace, workspace / "models", flags)
    try:
        triton.wait_until_listening()
        yield f"127.0.0.1:{port}"
    finally:
        triton.stop()
