import shutil

import pytest
from tiny import ANY_PORT

from sentkit.data.posts import read_posts
from sentkit.data.settings import ReadOptions
from sentkit.engines.build import build_engine
from sentkit.engines.settings import BuildSettings
from sentkit.evaluation.floor import Floor
from sentkit.io.manifest import write_manifest
from sentkit.io.model_files import locate_private_file
from sentkit.runtime.model_directory import MANIFEST, TRAIN_SAMPLE, ModelDirectory
from sentkit.triton.server import run_server


@pytest.fixture(scope="session")
def biased_model(tmp_path_factory, exported_model, posts_file):
    """A model with a baseline, whose first head has a temperature and thresholds that always select its second label.

    Returns the model directory and the report of its FP32 engine. Read only.
    """
    path = shutil.copytree(exported_model.path, tmp_path_factory.mktemp("biased") / "model")
    label_head, language_head = exported_model.manifest.heads
    heads = (label_head.model_copy(update={"temperature": 20.0, "thresholds": (0.9, 0.1)}), language_head)
    write_manifest(exported_model.manifest.model_copy(update={"heads": heads}), path / MANIFEST)
    posts = read_posts(locate_private_file(path, TRAIN_SAMPLE), ReadOptions(), [head.name for head in heads])
    Floor.fit(posts.texts, posts.encode_targets(heads), heads).save(path)
    report = build_engine(ModelDirectory(path), BuildSettings("onnxruntime", "fp32", evaluation=posts_file))
    report.raise_if_refused()
    return ModelDirectory(path), report


@pytest.fixture(scope="session")
def biased_server(biased_model):
    with run_server(biased_model[0], ANY_PORT) as triton_server:
        yield triton_server
