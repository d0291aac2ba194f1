"""Predictions, in process or through a client."""
