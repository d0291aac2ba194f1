"""Hidden records of the outputs that predictions wrote. They identify an unedited output, and the job that made it."""

import json
from pathlib import Path

from sentkit.io.atomic import write_atomically
from sentkit.runtime.hashing import compute_sha256


def get_sidecar_path(output_path: Path, suffix: str) -> Path:
    """Return the path of the hidden file with `suffix` that belongs to `output_path`."""
    resolved = output_path.resolve()
    return resolved.with_name(f".{resolved.name}.{suffix}")


def read_job_key(output_path: Path) -> str | None:
    """Return the key of the job that wrote `output_path`, or None if no job did or the file has been edited."""
    return next(iter(_read_current_entry(output_path).values()), None)


def is_prediction_output(path: Path) -> bool:
    """Return whether the file `path` is an unedited output of predictions."""
    return read_job_key(path) is not None


def write_receipt(output_path: Path, temporary_path: Path, job_key: str) -> None:
    """Record that the job `job_key` wrote `temporary_path`, which is about to replace `output_path`."""
    # The current output stays listed, because the process can be killed before the rename.
    entries = _read_current_entry(output_path) | {compute_sha256(temporary_path): job_key}
    with write_atomically(get_sidecar_path(output_path, "receipt")) as receipt_path:
        receipt_path.write_text(json.dumps(entries), encoding="ascii")


def _read_current_entry(output_path: Path) -> dict[str, str]:
    """Return the receipt's entry, a job key by a SHA-256 digest, that matches the content of `output_path`."""
    if not output_path.is_file():
        return {}
    try:
        entries = dict(json.loads(get_sidecar_path(output_path, "receipt").read_bytes()))
    except (OSError, TypeError, ValueError):
        return {}
    digest = compute_sha256(output_path)
    return {digest: entries[digest]} if digest in entries else {}
