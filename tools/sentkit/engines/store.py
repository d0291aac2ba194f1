"""Storage of graphs and engines in a model directory.

A file's name has its hash, so it never overwrites a file in use, and the manifest write is the single step that
switches from the old file to the new.
"""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from sentkit.io.atomic import write_atomically
from sentkit.io.manifest import write_manifest
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Artifact, Engine, Manifest, ReferenceDistributions
from sentkit.runtime.model_directory import MANIFEST, ModelDirectory

GRAPH_VERSION = 2
"""Version 2 scales the query before the attention product, and types TensorRT's INT8 layers as FP32."""


def find_current_graph(model_directory: ModelDirectory, name: str) -> Path | None:
    """Return the path of the stored graph `name`, unless it is missing, stale or of an older GRAPH_VERSION."""
    graph = model_directory.manifest.graphs.get(name)
    if graph is None or graph.graph_version < GRAPH_VERSION or model_directory.find_artifact_error(graph):
        return None
    return model_directory.path / graph.file


def describe_artifact(model_directory: ModelDirectory, name: str, suffix: str, content: bytes) -> Artifact:
    """Return the manifest entry for `content`, whose file name is made of `name`, its hash and `suffix`."""
    digest = hashlib.sha256(content).hexdigest()
    return Artifact(
        file=f"engines/{name}-{digest[:12]}{suffix}",
        sha256=digest,
        source=model_directory.fingerprint,
        graph_version=GRAPH_VERSION,
    )


def save_graph(
    model_directory: ModelDirectory,
    name: str,
    graph: Artifact,
    content: bytes,
    reference: ReferenceDistributions | None = None,
) -> None:
    """Write `content` to the file of `graph`, and replace the stored graph `name`.

    `reference` is stored in the same write, unless the model has one.
    """
    _save_artifact(
        model_directory, graph, content, lambda manifest: {"graphs": manifest.graphs | {name: graph}}, reference
    )


def save_engine(
    model_directory: ModelDirectory, engine: Engine, content: bytes, reference: ReferenceDistributions | None = None
) -> None:
    """Write `content` to the file of `engine`, and replace the stored engine of the same runtime and precision.

    `reference` is stored in the same write, unless the model has one.
    """
    _save_artifact(
        model_directory,
        engine,
        content,
        lambda manifest: {"engines": (*(other for other in manifest.engines if other.name != engine.name), engine)},
        reference,
    )


def _list_artifact_files(manifest: Manifest) -> set[str]:
    return {artifact.file for artifact in (*manifest.graphs.values(), *manifest.engines)}


def _save_artifact(
    model_directory: ModelDirectory,
    artifact: Artifact,
    content: bytes,
    get_update: Callable[[Manifest], dict[str, Any]],
    reference: ReferenceDistributions | None,
) -> None:
    with FileLock(model_directory.path / ".lock"):
        old_manifest = Manifest.from_file(model_directory.path / MANIFEST)  # a concurrent build may have changed it
        if old_manifest.heads != model_directory.manifest.heads:
            raise InputError(
                f"The heads of {model_directory.path} were calibrated or replaced during this build, so "
                f"{artifact.file} was not stored. Run the build again."
            )
        new_manifest = old_manifest.model_copy(
            update=get_update(old_manifest) | {"reference": old_manifest.reference or reference}
        )
        with write_atomically(model_directory.path / artifact.file) as temporary_path:
            temporary_path.write_bytes(content)
        try:
            write_manifest(new_manifest, model_directory.path / MANIFEST)
        except OSError:
            if artifact.file not in _list_artifact_files(old_manifest):
                (model_directory.path / artifact.file).unlink()
            raise
        model_directory.manifest = new_manifest
        for unused_file in _list_artifact_files(old_manifest) - _list_artifact_files(model_directory.manifest):
            (model_directory.path / unused_file).unlink(missing_ok=True)
