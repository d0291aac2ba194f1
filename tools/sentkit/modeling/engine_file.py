"""The PyTorch engine's file: safetensors with the weights in its precision, and the encoder's configuration."""

import json
from pathlib import Path

import safetensors.torch
import torch
from torch import nn
from transformers import AutoConfig
from transformers.initialization import no_init_weights

from sentkit.modeling.architectures import make_encoder
from sentkit.modeling.network import Network
from sentkit.runtime.choices import Precision
from sentkit.runtime.manifest import Manifest

# FP8 weights are quantised at load time, so that the file does not depend on torchao's tensor layout.
ENCODER_DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp8": torch.bfloat16,
}
# A tensor, because safetensors reads the header's metadata only from a path.
_CONFIG_KEY = "encoder_config_json"
_FP8_SIZE_MULTIPLE = 16


def serialize_engine(network: Network, precision: Precision) -> bytes:
    """Return the engine file for `network`, which is on the CPU. The heads are small, and stay in FP32."""
    tensors = {
        name: tensor.to(ENCODER_DTYPES[precision])
        if name.startswith("encoder.") and tensor.is_floating_point()
        else tensor
        for name, tensor in network.state_dict().items()
    }
    config_json = bytearray(network.encoder.config.to_json_string().encode())
    return safetensors.torch.save(tensors | {_CONFIG_KEY: torch.frombuffer(config_json, dtype=torch.uint8)})


def load_engine_network(manifest: Manifest, engine_file: Path | bytes) -> Network:
    """Return the network in `engine_file`, a path or its content, on the CPU and with variable-length attention."""
    tensors = safetensors.torch.load(engine_file.read_bytes() if isinstance(engine_file, Path) else engine_file)
    config = AutoConfig.for_model(**json.loads(tensors.pop(_CONFIG_KEY).numpy().tobytes()))
    with no_init_weights():
        network = Network(make_encoder(config), manifest, varlen=True)
    network.load_state_dict(tensors, assign=True)
    return network.eval().requires_grad_(False)


def list_linear_layers(network: Network) -> list[nn.Linear]:
    """Return the linear layers of the transformer layers of `network`."""
    return [module for module in network.layers.modules() if isinstance(module, nn.Linear)]


def list_fp8_layers(network: Network) -> list[nn.Linear]:
    """Return the linear layers of `network` whose shape the FP8 kernels support."""
    return [
        layer
        for layer in list_linear_layers(network)
        if all(size % _FP8_SIZE_MULTIPLE == 0 for size in layer.weight.shape)
    ]


def quantize_to_fp8(network: Network) -> None:
    """Quantise the BF16 `network`, which is on a GPU. Each token has its own scale, so no text affects another."""
    from torchao.quantization import Float8DynamicActivationFloat8WeightConfig, PerRow, quantize_

    config = Float8DynamicActivationFloat8WeightConfig(
        granularity=PerRow(),
        activation_value_lb=1e-12,  # a row of zeros would have a scale of 0, and become NaN
        set_inductor_config=False,
    )
    layers = set(list_fp8_layers(network))
    quantize_(network, config, filter_fn=lambda module, _: module in layers)
