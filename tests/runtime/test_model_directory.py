import json

import pytest

from sentkit.io.atomic import write_atomically
from sentkit.runtime.errors import CheckError, InputError
from sentkit.runtime.model_directory import MANIFEST, TOKENIZER, WEIGHTS
from sentkit.serving.local import LocalModel


def edit_manifest(directory, edit_fields):
    fields = json.loads((directory.path / MANIFEST).read_bytes())
    edit_fields(fields)
    (directory.path / MANIFEST).write_text(json.dumps(fields))


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda directory: flip_last_byte(directory.path / WEIGHTS), "the model has changed"),
        (
            lambda directory: edit_manifest(directory, lambda fields: fields["text"].update(max_length=9)),
            "the model has changed",
        ),
        (
            lambda directory: flip_last_byte(directory.path / directory.manifest.engines[-1].file),
            "its file has changed",
        ),
        (lambda directory: (directory.path / directory.manifest.engines[-1].file).unlink(), "its file is missing"),
        (
            lambda directory: edit_manifest(
                directory, lambda fields: fields["engines"][-1].update(runtime="tensorrt", device="T4")
            ),
            "built for T4",
        ),
    ],
)
def test_a_stale_or_mismatched_engine_is_rejected_with_the_command_that_rebuilds_it(model, corrupt, cause):
    corrupt(model)
    with pytest.raises(InputError, match=f"{cause}.*sentkit build-engine .*model --runtime \\w+ --precision int8"):
        LocalModel(model.path)


def test_an_engine_that_fails_its_golden_texts_is_rejected(model):
    edit_manifest(
        model, lambda fields: [golden["probabilities"].reverse() for golden in fields["engines"][-1]["golden"]]
    )
    with pytest.raises(CheckError, match="golden texts"):
        LocalModel(model.path)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda directory: flip_last_byte(directory.path / TOKENIZER), "not the tokenizer"),
        (lambda directory: (directory.path / MANIFEST).write_text("{"), "sentkit.json is corrupt"),
        (lambda directory: (directory.path / WEIGHTS).write_text("truncated"), "encoder.json"),
        (lambda directory: edit_manifest(directory, lambda fields: fields.pop("heads")), "corrupt .heads"),
        (
            lambda directory: edit_manifest(directory, lambda fields: fields["engines"][-1].update(file="../x.onnx")),
            "corrupt .engines.0.file",
        ),
        (
            lambda directory: edit_manifest(directory, lambda fields: fields["heads"][0].update(thresholds=[1.0])),
            "expected 2 thresholds, one for each label, got 1",
        ),
        (
            lambda directory: edit_manifest(directory, lambda fields: fields.update(format_version=99)),
            "Upgrade sentkit",
        ),
    ],
)
def test_a_corrupt_model_directory_is_rejected_with_the_cause(model, corrupt, message):
    corrupt(model)
    with pytest.raises(InputError, match=message):
        LocalModel(model.path, pytorch=True)


def test_a_failed_write_leaves_the_previous_file_and_no_temporary_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), write_atomically(tmp_path / "file") as temporary_path:
        temporary_path.write_text("half")
        raise KeyboardInterrupt
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
