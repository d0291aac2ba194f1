"""CUDA graphs, which launch all the kernels of a function in one call. Launches dominate the time of a small batch."""

import gc
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")


class CudaGraphs(Generic[Key]):
    """One graph of `function(key, inputs[key])` for each key of `inputs`, on the current device.

    `function` must not synchronise with the host, copy from it, or choose a shape from the values of its input.
    The graphs share their memory, so `inputs` should start with the largest.
    """

    def __init__(self, function: Callable[[Key, Tensor], Tensor], inputs: Mapping[Key, Tensor]) -> None:
        self._graphs: dict[Key, tuple[torch.cuda.CUDAGraph, Tensor, Tensor]] = {}
        # PyTorch's default capture stream belongs to the first device that used it.
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        gc.collect()  # destroying an unreachable graph during a capture would invalidate the capture
        for key, host_input in inputs.items():
            graph, static_input = torch.cuda.CUDAGraph(), host_input.cuda()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                function(key, static_input)  # cuBLAS creates its handle and the stream's workspace on first use
            # In the default mode, a CUDA call in any other thread would fail during the capture.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                static_output = function(key, static_input)
            self._graphs[key] = graph, static_input, static_output

    def replay_graph(self, key: Key, host_input: Tensor) -> tuple[Tensor, Tensor]:
        """Enqueue the graph `key` on `host_input`. Return its input and output, which the next replay may overwrite."""
        graph, static_input, static_output = self._graphs[key]
        static_input.copy_(host_input, non_blocking=True)
        graph.replay()
        return static_input, static_output
