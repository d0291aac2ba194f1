"""The states in which a SIGKILL could leave an output, recorded in a single run."""

import os
from contextlib import contextmanager

import pytest

from sentkit.io import directories


def read_tree(path):
    """Return the content of a file, or that of each file in a directory, or None if `path` does not exist."""
    if path.is_dir():
        return {str(file.relative_to(path)): file.read_bytes() for file in path.rglob("*") if file.is_file()}
    return path.read_bytes() if path.exists() else None


@contextmanager
def check_kill_states(target, has_exchange=False):
    """Assert that the block replaces `target`, and that a kill after any of its renames would lose no version."""
    states, old = [], read_tree(target)

    def record_state(rename):
        def call_rename(source, destination):
            result = rename(source, destination)
            paths = target.parent.glob(f"{target.stem}*")
            states.append((read_tree(target), [read_tree(path) for path in paths if "resume" not in path.name]))
            return result

        return call_rename

    with pytest.MonkeyPatch.context() as patch:
        exchange = record_state(directories._exchange_atomically) if has_exchange else lambda *_: False
        patch.setattr(directories, "_exchange_atomically", exchange)
        patch.setattr(os, "rename", record_state(os.rename))
        patch.setattr(os, "replace", record_state(os.replace))
        yield
    new = read_tree(target)
    assert old != new == states[-1][0]
    for current, versions in states:
        assert current in (old, new) or (current is None and not has_exchange and old in versions and new in versions)
