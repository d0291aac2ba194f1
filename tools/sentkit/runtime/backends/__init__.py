"""The table of backends."""

from ..choices import Runtime
from .base import Backend
from .onnxruntime import OnnxRuntimeBackend
from .pytorch import PyTorchBackend
from .tensorrt import TensorRTBackend

BACKENDS: dict[Runtime, Backend] = {
    backend.name: backend for backend in (TensorRTBackend(), PyTorchBackend(), OnnxRuntimeBackend())
}
"""In order of preference."""
