"""Conversion of a BERT model with a `cls` head to the formats that the peers load."""

from pathlib import Path

import torch
from ctranslate2.converters import TransformersConverter
from onnxruntime.quantization import quantize_dynamic

from sentkit.modeling.architectures import make_encoder
from sentkit.modeling.stock_export import export_transformers
from sentkit.modeling.storage import load_config, load_network
from sentkit.runtime.model_directory import ModelDirectory


class _PaddedClassifier(torch.nn.Module):
    """The stock transformers encoder, with the model's weights and its first head."""

    def __init__(self, model_directory: ModelDirectory) -> None:
        super().__init__()
        network = load_network(model_directory)
        self.encoder = make_encoder(load_config(model_directory))
        self.encoder.set_attn_implementation("eager")
        self.encoder.load_state_dict(network.encoder.state_dict())
        self.head = network.heads[0]

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state[:, 0])
        return logits


def write_onnx_graphs(model_directory: ModelDirectory, output_directory: Path) -> None:
    """Write the model of `model_directory` as fp32.onnx and int8.onnx in `output_directory`."""
    example = (torch.ones(2, 5, dtype=torch.long), torch.ones(2, 5, dtype=torch.long))
    shape = {0: "texts", 1: "tokens"}
    program = torch.onnx.export(
        _PaddedClassifier(model_directory).eval(),
        example,
        dynamic_shapes=(shape, shape),
        opset_version=20,
        verbose=False,
    )
    assert program is not None
    graph = program.model_proto
    del graph.graph.value_info[:]  # the quantiser's shape inference rejects the exporter's shapes
    (output_directory / "fp32.onnx").write_bytes(graph.SerializeToString())
    quantize_dynamic(
        output_directory / "fp32.onnx", output_directory / "int8.onnx", ["MatMul"], per_channel=True, reduce_range=True
    )


def write_checkpoints(model_directory: ModelDirectory, output_directory: Path) -> None:
    """Write transformers/ and ctranslate2/ in `output_directory`."""
    export_transformers(model_directory, output_directory / "transformers")
    TransformersConverter(str(output_directory / "transformers")).convert(
        str(output_directory / "ctranslate2"), quantization="int8"
    )
