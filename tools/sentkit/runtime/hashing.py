"""File hashes."""

import hashlib
from pathlib import Path


def compute_sha256(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
