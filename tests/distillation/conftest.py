import pytest
import tiny
import torch

from sentkit.distillation.activations import record_activations
from sentkit.distillation.initialization import initialize_student
from sentkit.distillation.settings import DistillSettings
from sentkit.distillation.shapes import EncoderShape, list_student_shapes
from sentkit.modeling.importer import import_checkpoint
from sentkit.modeling.storage import load_network
from sentkit.runtime.tokenizer import Tokenizer


class Teacher:
    """A random checkpoint of `architecture`, with its activations on the bundled posts."""

    def __init__(self, path, architecture="bert", network_hook=None):
        self.directory = import_checkpoint(tiny.save_checkpoint(path / "original", architecture), path / "teacher")
        self.manifest, self.network = self.directory.manifest, load_network(self.directory)
        if network_hook:
            network_hook(self.network)
        self.tokens = Tokenizer.from_directory(self.directory)(tiny.SAMPLE.texts)
        self.activations = record_activations(self.manifest, self.network, self.tokens)

    def create_student(self, **settings):
        [shape] = list_student_shapes(
            EncoderShape.from_config(self.network.encoder.config), DistillSettings(**settings)
        )
        torch.manual_seed(0)
        return initialize_student(self.manifest, self.network, self.activations, shape)


@pytest.fixture(scope="session")
def teacher_class():
    return Teacher


@pytest.fixture(scope="session")
def teacher(tmp_path_factory):
    return Teacher(tmp_path_factory.mktemp("teacher"))
