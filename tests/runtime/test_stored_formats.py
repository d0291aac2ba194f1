"""A model directory of any format version must give the same predictions in every later release.

Each `stored_formats/version_*.json` has the manifest, the encoder configuration and the weight shapes that the code of
its `commit` wrote, and that code's output for the directory that `write_model_directory` makes from them. Never edit
those files, the generated weights or the constants here: if a test fails, users' directories are broken too.
"""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import safetensors

import sentkit
from sentkit.evaluation.floor import Floor
from sentkit.io.manifest import write_manifest
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import WEIGHTS, ModelDirectory
from sentkit.runtime.packing import ENGINE_OUTPUT, PackedBatch, build_input_tensors
from sentkit.runtime.postprocess import compute_probabilities, predict_labels
from sentkit.serving.selection import select_engine

FIXTURES = Path(__file__).with_name("stored_formats")
MODEL_NAMES = [
    "version_1_bert",
    "version_1_distilbert",
    "version_1_roberta",
    "version_2_every_head",
    "version_2_student_distilbert",
    "version_2_student_roberta",
]
ENGINE = {
    "file": "engines/onnxruntime-int8-ed9f6f250686.onnx",
    "sha256": "ed9f6f25068608efd412958da4dfc19328ca3511251fa6d5f9c42baf230e32f8",
    "source": "3fdbba377258f12f1b88df0e08c2e6e2849bcdd97e35602fc88e3f5c6b891350",
    "runtime": "onnxruntime",
    "precision": "int8",
    "runtime_version": "onnxruntime 1.32.0",
    "device": "a CPU, 2 cores",
    "tokens_per_second": 20000.0,
    "accuracy": {"label": {"texts": 10, "agreement": 1.0, "macro_f1": None, "drop_points": None}},
    "golden": [{"text": "ok", "probabilities": [0.25, 0.75]}],
}
VERSION_1 = {
    "format_version": 1,
    "base": "google-bert/bert-base-chinese",
    "text": {
        "tokenizer_sha256": "0" * 64,
        "max_length": 192,
        "cleaner": {"plain_forms": True, "lowercase": True},
        "parse_special_tokens": False,
    },
    "heads": [{"name": "label", "labels": ["负面", "正面"], "kind": "cls"}],
    "max_batch_size": 64,
    "graphs": {},
    "engines": [ENGINE],
}
VERSION_2 = VERSION_1 | {
    "format_version": 2,
    "text": VERSION_1["text"]
    | {
        "truncation": "head-tail",
        "cleaner": {
            "plain_forms": True,
            "lowercase": True,
            "platform": "weibo",
            "simplified": True,
            "number": "0",
            "replacements": {"yyds": "永远的神"},
            "stop_words": ["的"],
        },
    },
    "heads": [
        {"name": "label", "labels": ["负面", "正面"], "kind": "han", "temperature": 1.5, "thresholds": [0.4, 0.6]}
    ],
    "engines": [ENGINE | {"source": "80837b27ccce6bdd0a031ac8bb961e557a3b533f5d87f0ec384cb1c1de2c17f8"}],
}
VERSION_3 = VERSION_1 | {
    "format_version": 3,
    "engines": [ENGINE | {"graph_version": 2, "golden_tokens": [{"text": "ok", "token_ids": [101, 8270, 102]}]}],
}
VERSION_4 = VERSION_3 | {
    "format_version": 4,
    "text": VERSION_3["text"] | {"cleaner": {"version": 2, "platform": "weibo"}, "resegment_words": True},
    "engines": [
        VERSION_3["engines"][0] | {"source": "ab0d3d725d885cf287d0f30c4bf02432e560c071ca1f2935271cabd0fa338f14"}
    ],
}
VERSION_5 = VERSION_4 | {"format_version": 5, "engines": [VERSION_4["engines"][0] | {"device_type": "cpu"}]}
VERSION_6 = VERSION_5 | {
    "format_version": 6,
    "reference": {
        "text_count": 200,
        "truncated_fraction": 0.01,
        "mostly_unknown_fraction": 0.005,
        "mean_unknown_token_fraction": 0.02,
        "confidence_bounds": [0.6, 0.9],
        "heads": {
            "label": {
                "label_fractions": {"负面": 0.4, "正面": 0.6},
                "confidence_fractions": [0.1, 0.3, 0.6],
                "mean_confidence": 0.85,
            }
        },
    },
}


def write_weights(path, shapes, rng):
    """Write the safetensors format directly: the fingerprint hashes the bytes, which a library's version may change."""
    header, content = {}, bytearray()
    for name, shape in shapes.items():
        # Small biases and LayerNorm gains near 1, so that the output depends on the text and does not saturate.
        scale = 4 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.2
        values = scale * (rng.random(shape) - 0.5) + (len(shape) == 1 and name.endswith(".weight"))
        is_mask = name.endswith("ends_sentence")
        data = ((values > 0.05).astype("<i4") if is_mask else values.astype("<f4")).tobytes()
        offsets = [len(content), len(content) + len(data)]
        header[name] = {"dtype": "I32" if is_mask else "F32", "shape": shape, "data_offsets": offsets}
        content += data
    encoded_header = json.dumps(header).encode()
    encoded_header += b" " * (-len(encoded_header) % 8)
    path.write_bytes(len(encoded_header).to_bytes(8, "little") + encoded_header + content)


def write_model_directory(path, fixture):
    """Write the files of `fixture` to `path`, with seeded random weights."""
    tokenizer = json.loads((FIXTURES / "tokenizer.json").read_bytes())
    for name, content in (fixture["files"] | {"tokenizer.json": tokenizer}).items():
        (path / name).write_text(json.dumps(content))
    rng = np.random.default_rng(0)
    write_weights(path / "weights.safetensors", fixture["weight_shapes"], rng)
    if baseline := fixture.get("baseline"):
        terms = np.frombuffer(json.dumps(baseline["terms"]).encode(), np.uint8)
        idf, weights = 1 + rng.random(baseline["shapes"]["idf"]), rng.random(baseline["shapes"]["weights"]) - 0.5
        np.savez_compressed(
            path / "floor.npz", terms=terms, idf=idf.astype("float16"), weights=weights.astype("float16")
        )


def read_fixture(name):
    return json.loads((FIXTURES / f"{name}.json").read_bytes())


@pytest.mark.parametrize("name", MODEL_NAMES)
def test_a_stored_model_gives_the_predictions_and_fingerprint_of_the_code_that_wrote_it(tmp_path, name):
    fixture = read_fixture(name)
    write_model_directory(tmp_path, fixture)
    with sentkit.load_model(tmp_path) as model:
        results = model.classify(fixture["texts"])
    probabilities = [[p for head in result.heads.values() for p in head.probabilities.values()] for result in results]
    np.testing.assert_allclose(probabilities, fixture["probabilities"], rtol=0, atol=5e-5)
    assert [[head.label for head in result.heads.values()] for result in results] == fixture["labels"]
    assert [result.truncated for result in results] == fixture["truncated"]
    assert ModelDirectory(tmp_path).fingerprint == fixture["fingerprint"]


def test_a_stored_baseline_gives_the_predictions_of_the_code_that_wrote_it(tmp_path):
    fixture = read_fixture("version_2_every_head")
    write_model_directory(tmp_path, fixture)
    assert Floor.load(tmp_path).predict(fixture["texts"]).tolist() == fixture["baseline_label_ids"]


def test_a_stored_engine_receives_the_tensors_that_it_was_built_for():
    tensors = build_input_tensors(PackedBatch.from_sequences([[7, 8, 9], [5, 6]]), 6)
    assert {name: tensor.tolist() for name, tensor in tensors.items()} == {
        "ids": [7, 8, 9, 5, 6, 1],
        "positions": [0, 1, 2, 0, 1, 1],
        "spans": [[3, 3], [2, 3]],
        "ruler": [0, 0, 0],
        "width": [0, 0, 0],
    }
    assert {tensor.dtype.name for tensor in tensors.values()} == {"int32"}
    assert ENGINE_OUTPUT == "logits"


@pytest.mark.parametrize("manifest", [VERSION_1, VERSION_2, VERSION_3, VERSION_4, VERSION_5, VERSION_6])
def test_a_stored_engine_does_not_become_stale(tmp_path, manifest):
    (tmp_path / "engines").mkdir()
    files = {"sentkit.json": json.dumps(manifest), "encoder.json": "{}", "weights.safetensors": "weights"}
    for name, content in (files | {ENGINE["file"]: "engine"}).items():
        (tmp_path / name).write_text(content)
    assert select_engine(ModelDirectory(tmp_path)).name == "onnxruntime int8"


def test_a_manifest_is_written_as_version_7_and_keeps_the_values_of_later_versions(tmp_path):
    engine = VERSION_5["engines"][0] | {"precision": "bf16", "device_type": "cuda"}
    fields = {"engines": [engine], "reference": VERSION_6["reference"]}
    write_manifest(Manifest.model_validate(VERSION_4 | fields), tmp_path / "sentkit.json")
    manifest = ModelDirectory(tmp_path).manifest
    assert (manifest.format_version, manifest.engines[0].precision, manifest.engines[0].device_type) == (
        7,
        "bf16",
        "cuda",
    )
    assert manifest.reference.model_dump(mode="json") == VERSION_6["reference"]


def test_version_6_adds_window_truncation():
    manifest = Manifest.model_validate(VERSION_6 | {"text": VERSION_6["text"] | {"truncation": "window"}})
    assert (manifest.text.max_length, manifest.text.max_text_tokens) == (192, 4096)


def test_version_7_adds_tasks_and_aspects():
    heads = [
        {"name": "topics", "labels": ["a", "b"], "task": "multilabel", "thresholds": [0.2, 0.9]},
        {"name": "rating", "labels": ["score"], "task": "regression", "score_scale": 2.0, "score_offset": 3.0},
    ]
    aspect = {"column": "brand", "separator_id": 3, "token_types": True, "markers": ["⟦ ", " ⟧"]}
    fields = {"format_version": 7, "revision": "abc", "heads": heads, "text": VERSION_6["text"] | {"aspect": aspect}}
    manifest = Manifest.model_validate(VERSION_5 | fields)
    assert manifest.text.aspect.model_dump(mode="json") == aspect
    assert predict_labels(manifest, compute_probabilities(manifest, np.array([[-1.0, 2, 0.5]]))) == [('["a"]', "4")]


def test_saved_weights_keep_their_keys(exported_model):
    with safetensors.safe_open(exported_model.path / WEIGHTS, "numpy") as weights:
        assert set(weights.keys()) > {
            "encoder.embeddings.word_embeddings.weight",
            "encoder.encoder.layer.1.attention.self.query.weight",
            "heads.0.dense.weight",
            "heads.1.output.bias",
        }
