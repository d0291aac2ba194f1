#!/bin/sh
# Usage: with-nvidia-environment.sh COMMAND [ARGUMENT...]
# Runs COMMAND through NVIDIA's entry point, which enables CUDA forward compatibility on older drivers.
# That entry point prints a banner to stdout, so it gets stderr, and descriptor 3 carries stdout on to COMMAND.
exec /opt/nvidia/nvidia_entrypoint.sh sh -c 'exec "$@" >&3 3>&-' sh "$@" 3>&1 >&2
