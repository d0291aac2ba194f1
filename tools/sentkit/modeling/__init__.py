"""The PyTorch model: a stock encoder run without padding, and its heads."""
