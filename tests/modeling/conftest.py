import shutil
from pathlib import Path

import pytest
import tiny


@pytest.fixture(scope="session")
def _checkpoint_templates():
    return {}


@pytest.fixture
def make_checkpoint(tmp_path, tmp_path_factory, _checkpoint_templates):
    """Returns a function that takes the arguments of `tiny.save_checkpoint`, and returns a directory to change."""

    def copy_checkpoint(*arguments, **overrides):
        if (key := repr((arguments, overrides))) not in _checkpoint_templates:
            _checkpoint_templates[key] = tiny.save_checkpoint(tmp_path_factory.mktemp("stock"), *arguments, **overrides)
        return Path(shutil.copytree(_checkpoint_templates[key], tmp_path / "original"))

    return copy_checkpoint
