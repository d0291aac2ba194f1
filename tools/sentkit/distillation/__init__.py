"""Distilling a model into a smaller one."""
