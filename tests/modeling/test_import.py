import json

import numpy as np
import pytest
import tiny
import transformers

from sentkit.engines.builders.tensorrt import build_plan
from sentkit.engines.export import export_onnx
from sentkit.engines.onnx_model import load_onnx
from sentkit.modeling.importer import import_checkpoint
from sentkit.runtime.backends.onnx_runner import OnnxRunner
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.packing import build_input_tensors
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer

TEXTS = [*tiny.SAMPLE.texts[::13], "", "x <pad> [SEP] </s> y", "very long " * 200]


@pytest.mark.parametrize("architecture", ["bert", "xlm-roberta", "distilbert"])  # RoBERTa has XLM-R's graph
def test_exported_graph_matches_the_original_on_a_padded_batch_and_compiles(
    tmp_path, architecture, reuse_trace, imported_model
):
    if architecture == "bert":
        reuse_trace(imported_model)
    name = tiny.save_checkpoint(tmp_path / "original", architecture)
    model_directory = import_checkpoint(name, tmp_path / "model")
    assert model_directory.manifest.heads[0].labels == ("positive", "negative")
    assert model_directory.manifest.text.max_length == (94 if "roberta" in architecture else 96)

    tokens = Tokenizer.from_directory(model_directory)(TEXTS)
    input_tensors = build_input_tensors(tokens, int(tokens.lengths.sum()) + 5)
    with OnnxRunner(model_directory.manifest, export_onnx(model_directory)) as runner:
        probabilities = compute_probabilities(model_directory.manifest, runner.run_batch(input_tensors))
    expected = tiny.compute_stock_probabilities(name, TEXTS, model_directory.manifest.text.max_length)
    assert expected[:, 0].std() > 0.01
    np.testing.assert_allclose(probabilities, expected, atol=1e-5)
    assert len(build_plan(model_directory, load_onnx(export_onnx(model_directory)), "fp16")) > 10_000


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"is_decoder": True}, "does not support"),
        ({"auto_class": transformers.AutoModel}, "not a fine-tuned sequence classifier"),
    ],
)
def test_import_rejects_an_unsupported_model(tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        import_checkpoint(tiny.save_checkpoint(tmp_path / "original", **overrides), tmp_path / "model")
    assert [path.name for path in tmp_path.iterdir()] == ["original"]


def test_import_lists_the_supported_architectures(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    with pytest.raises(InputError, match=r'"gpt2".*is a decoder.*such as BERT'):
        import_checkpoint(str(tmp_path), tmp_path / "model")


def test_import_replaces_only_a_model_directory_and_only_with_overwrite(tmp_path):
    name = tiny.save_checkpoint(tmp_path / "original")
    import_checkpoint(name, tmp_path / "model")
    with pytest.raises(InputError, match="overwrite=True"):
        import_checkpoint(name, tmp_path / "model")
    with pytest.raises(InputError, match="not a model directory"):
        import_checkpoint(name, tmp_path / "model/sentkit.json", overwrite=True)
    with pytest.raises(ParameterError, match=r"labels=.*needs 2 distinct label names"):
        import_checkpoint(name, tmp_path / "model", labels=["up", "UP"], overwrite=True)
    renamed = import_checkpoint(name, tmp_path / "model", labels=["up", "down"], overwrite=True)
    assert renamed.manifest.heads[0].labels == ("up", "down")
