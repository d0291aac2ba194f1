"""Selection of the engine to serve, and the check that a server reproduces its golden outputs."""

from typing import Any

import numpy as np

from sentkit.io.progress import logger
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.choices import Runtime
from sentkit.runtime.engine import check_golden, check_golden_tokens
from sentkit.runtime.errors import InputError
from sentkit.runtime.limits import PROBE_REQUEST_ID
from sentkit.runtime.manifest import Engine
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.bulk import list_outputs
from sentkit.serving.selection import select_engine
from sentkit.triton.access import ServerAccess
from sentkit_client import Client


def prepare_engine(
    model_directory: ModelDirectory, name: str | None = None, *, runtime: Runtime | None = None, local: bool = True
) -> Engine:
    """Select an engine as `select_engine` does. If the model has none, build an FP32 one."""
    # Loaded here, so that the error for a changed tokenizer names the original path and not that of a copy.
    tokenizer = Tokenizer.from_directory(model_directory)
    if engine := select_engine(model_directory, name, runtime=runtime, local=local):
        check_golden_tokens(model_directory, engine, tokenizer)
        return engine
    if runtime:
        location = "" if BACKENDS[runtime].is_portable else " in the builder image, on the GPU that will serve it"
        raise InputError(
            f"{model_directory.path} has no {runtime} engine. "
            f"Build one with `sentkit build-engine {model_directory.path} --runtime {runtime}`{location}."
        )
    from sentkit.engines.build import build_engine
    from sentkit.engines.settings import BuildSettings

    logger.info("%s has no engine yet, so an FP32 one is built first", model_directory.path)
    build_engine(model_directory, BuildSettings(precision="fp32")).raise_if_refused()
    return model_directory.manifest.engines[-1]


class ProbeClient(Client):
    """A client for sentkit's own calls. The steps leave its request id out of the prediction metrics."""

    def __init__(self, access: ServerAccess, name: str, **arguments: Any) -> None:
        super().__init__(model=name, **access.get_client_arguments(), **arguments)

    def classify(self, texts: Any, *, aspects: Any = None, request_id: str | None = PROBE_REQUEST_ID) -> Any:
        return super().classify(texts, aspects=aspects, request_id=request_id)

    def send_probe(self) -> None:
        """Classify a short text, with an aspect if the live release takes one."""
        self.classify(["ok" if self.info().aspect_column is None else ("ok", "ok")])


def replay_golden(access: ServerAccess, ensemble: str, model_directory: ModelDirectory, engine: Engine) -> None:
    """Check the golden outputs of `engine` through `ensemble`, with `access`. This also warms up every step."""
    with ProbeClient(access, ensemble) as client:
        results = client.classify([golden.model_input for golden in engine.golden])
    check_golden(model_directory, engine, np.array(list(map(list_outputs, results))))
