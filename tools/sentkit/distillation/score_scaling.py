"""Standardised logits for a student's training. An imported regression head's logit is in the units of its column."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from sentkit.distillation.teacher import TeacherOutputs
from sentkit.modeling.network import Network
from sentkit.runtime.manifest import Manifest


@contextmanager
def standardize_scores(manifest: Manifest, student: Network, corpus: TeacherOutputs) -> Iterator[TeacherOutputs]:
    """Yield `corpus` with a mean of 0 and a variance of 1 in each regression head's logit.

    Within the context, the output layers of `student` are rescaled to match it.
    """
    logits, scalings = corpus.logits.copy(), []
    for head, module, columns in zip(manifest.heads, student.heads, manifest.head_slices, strict=True):
        if head.task == "regression":
            values = logits[:, columns].astype(np.float64)
            mean, deviation = float(values.mean()), float(values.std()) or 1.0
            logits[:, columns] = (values - mean) / deviation
            scalings.append((module, mean, deviation))
    for module, mean, deviation in scalings:
        _rescale_output(module, 1 / deviation, -mean / deviation)
    yield replace(corpus, logits=logits)
    for module, mean, deviation in scalings:
        _rescale_output(module, deviation, mean)


@torch.no_grad()
def _rescale_output(head: torch.nn.Module, scale: float, offset: float) -> None:
    head.get_parameter("output.weight").mul_(scale)
    head.get_parameter("output.bias").mul_(scale).add_(offset)
