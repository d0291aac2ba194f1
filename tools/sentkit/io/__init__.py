"""Atomic writes, checks of output paths, and progress."""
