"""The padding-free ONNX graph of a model."""

import gc
import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

from sentkit.data.probes import make_probe_inputs
from sentkit.data.sampling import sample_posts
from sentkit.data.stored_splits import read_stored_split
from sentkit.engines.graph_passes import fold_weight_transposes, limit_mask_values
from sentkit.engines.store import describe_artifact, find_current_graph, save_graph
from sentkit.io.progress import logger
from sentkit.modeling.network import Network
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner, convert_to_torch
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.errors import CheckError, InputError, format_parameter
from sentkit.runtime.model_directory import VALID_SPLIT, ModelDirectory
from sentkit.runtime.packing import ENGINE_INPUTS, ENGINE_OUTPUT, PackedBatch, build_input_tensors
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.runtime.windows import Windows

_GRAPH_NAME = "fp32"
_OPSET = 20  # the first with a Gelu operator
_MAX_PROBABILITY_ERROR = 1e-4
_MAX_GRAPH_BYTES = 2_000_000_000  # the limit of a protobuf message, less a margin for the nodes


def export_onnx(model_directory: ModelDirectory) -> Path:
    """Return the path of the model's FP32 graph. If there is no current one, export, check and store it first."""
    if not (path := find_current_graph(model_directory, _GRAPH_NAME)):
        path = _create_graph(model_directory)
        gc.collect()  # the tracer's reference cycles hold the whole network
    return path


def _create_graph(model_directory: ModelDirectory) -> Path:
    logger.info("Exporting to ONNX")
    network = load_network(model_directory)
    content = _trace_network(network)
    _check_graph(model_directory, network, content)
    artifact = describe_artifact(model_directory, _GRAPH_NAME, ".onnx", content)
    save_graph(model_directory, _GRAPH_NAME, artifact, content)
    return model_directory.path / artifact.file


def _trace_network(network: Network) -> bytes:
    if (size_bytes := sum(weight.nbytes for weight in network.parameters())) > _MAX_GRAPH_BYTES:
        raise InputError(
            f"The model has {size_bytes / 1e9:.1f} GB of weights, and one ONNX file holds 2 GB. "
            f"Use a base-sized encoder, or train with a lower {format_parameter('layers')}."
        )
    # No two dimensions of the example are equal, and none is 1, or the tracer would specialise on that.
    example = build_input_tensors(PackedBatch.from_sequences([[1] * length for length in (2, 3, 2, 3, 2)]), 15)
    example |= {"ruler": np.zeros(7, np.int32), "width": np.zeros(4, np.int32)}
    input_tensors = convert_to_torch(example, torch.device("cpu"))
    dimensions = {"ids": "tokens", "positions": "tokens", "spans": "texts"}
    for logger_name in ("torch.onnx", "onnxscript", "onnx_ir"):
        logging.getLogger(logger_name).setLevel(logging.ERROR)
    # Autograd would also trace the bookkeeping of a backward pass, which the graph does not have.
    with torch.no_grad(), warnings.catch_warnings(action="ignore"), _translate_export_errors(network):
        program = torch.onnx.export(
            network,
            tuple(input_tensors[name] for name in ENGINE_INPUTS),
            input_names=ENGINE_INPUTS,
            output_names=[ENGINE_OUTPUT],
            dynamic_shapes={name: {0: dimensions.get(name, f"{name}_size")} for name in ENGINE_INPUTS},
            opset_version=_OPSET,
            dynamo=True,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        fold_weight_transposes(program.model)
        program.optimize()
    limit_mask_values(program.model)
    # The exporter's metadata holds stack traces, with the paths of the machine that ran it.
    ClearMetadataAndDocStringPass()(program.model)
    return bytes(program.model_proto.SerializeToString())


@contextmanager
def _translate_export_errors(network: Network) -> Iterator[None]:
    try:
        yield
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise CheckError(
            f"PyTorch cannot export the {network.encoder.config.model_type} encoder to ONNX: {cause}. "
            f"Build its engine with {format_parameter('runtime', 'pytorch')}, which needs no graph."
        ) from error


def _check_graph(model_directory: ModelDirectory, network: Network, content: bytes) -> None:
    """Compare the graph `content` with `network`, on batches of several sizes, with and without padding."""
    # A large offset would round a float32 score by more than the tolerance.
    heads = tuple(head.model_copy(update={"score_offset": 0.0}) for head in model_directory.manifest.heads)
    manifest = model_directory.manifest.model_copy(update={"heads": heads})
    texts = make_probe_inputs(8, manifest.text)
    texts += sample_posts(read_stored_split(model_directory, VALID_SPLIT), 16).inputs
    tokens = Windows.from_texts(Tokenizer.from_directory(model_directory)(texts), manifest.text).tokens
    batches = [(tokens[:1], 0), (tokens[1:18], 7), (tokens[18:], 0)]
    with TorchRunner(manifest, network) as torch_runner, OnnxRunner(manifest, content) as onnx_runner:
        expected = compute_probabilities(manifest, torch_runner.compute_logits(tokens))
        logits = [
            onnx_runner.run_batch(build_input_tensors(batch, int(batch.lengths.sum()) + padding_count))
            for batch, padding_count in batches
        ]
    ranges = np.maximum(manifest.output_ranges, np.ptp(expected, axis=0))
    max_error = (np.abs(compute_probabilities(manifest, np.concatenate(logits)) - expected) / ranges).max()
    if max_error > _MAX_PROBABILITY_ERROR:
        raise CheckError(
            f"The ONNX graph's probabilities differ from PyTorch's by {max_error:.2g}, so it was not stored. "
            "Try the versions of torch and transformers in sentkit's constraints.txt."
        )
    logger.info("The graph matches PyTorch within %.1e on %d texts", max_error, len(texts))
