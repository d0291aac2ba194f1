"""Metrics, calibration, the TF-IDF baseline and the accuracy gate. None of them depends on a runner."""
