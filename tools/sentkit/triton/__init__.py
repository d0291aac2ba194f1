"""Starting, packaging, releasing and benchmarking Triton."""
