#!/bin/bash
# Has the observable effects of NVIDIA's entry point on a host that needs CUDA forward compatibility.
echo "== Stand-in NVIDIA entry point =="
export LD_LIBRARY_PATH=/usr/local/cuda/compat/lib.real
exec "$@"
