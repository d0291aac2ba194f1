"""Writing `sentkit.json`."""

from pathlib import Path

from sentkit.io.atomic import write_atomically
from sentkit.runtime.manifest import FORMAT_VERSION, Manifest


def write_manifest(manifest: Manifest, path: Path) -> None:
    """Write `manifest` to `path` atomically, in the current format version."""
    current = manifest.model_copy(update={"format_version": FORMAT_VERSION})
    with write_atomically(path) as temporary_path:
        temporary_path.write_text(current.model_dump_json(indent=2) + "\n", encoding="utf-8")
