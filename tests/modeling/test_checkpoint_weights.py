"""The forms in which a checkpoint's weights are stored, LoRA adapters among them."""

import json
import os
import re

import peft
import pytest
import torch
import transformers
from checkpoint_edits import compute_stock_logits, edit_json, import_and_compare, pop_weights

from sentkit.modeling.checkpoint import Checkpoint
from sentkit.modeling.importer import import_checkpoint
from sentkit.runtime.errors import InputError


def save_shards(weights, directory):
    weight_map = {name: f"pytorch_model-0000{1 + index % 2}-of-00002.bin" for index, name in enumerate(weights)}
    for shard in set(weight_map.values()):
        torch.save({name: weights[name] for name in weights if weight_map[name] == shard}, directory / shard)
    (directory / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))


def save_in_legacy_form(weights, directory):
    weights = {
        name.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta"): tensor
        for name, tensor in weights.items()
    }
    weights |= {"bert.embeddings.position_ids": torch.arange(96)[None], "cls.predictions.bias": torch.ones(9)}
    torch.save(weights, directory / "pytorch_model.bin", _use_new_zipfile_serialization=False)


def save_with_prefix(prefix):
    return lambda weights, directory: torch.save(
        {prefix + name: tensor for name, tensor in weights.items()}, directory / "pytorch_model.bin"
    )


WEIGHT_WRITERS = {
    "shards": save_shards,
    "legacy": save_in_legacy_form,
    "compiled": save_with_prefix("_orig_mod."),
    "parallel": save_with_prefix("module._orig_mod."),
}


@pytest.mark.parametrize("form", WEIGHT_WRITERS)
def test_pickled_weights_give_the_logits_of_the_original(make_checkpoint, form):
    directory = make_checkpoint()
    weights = pop_weights(directory)
    weights["bert.embeddings.LayerNorm.weight"] *= 2  # so that it differs from a newly initialised one
    torch.save(weights, directory / "pytorch_model.bin")
    expected = compute_stock_logits(directory)
    (directory / "pytorch_model.bin").unlink()
    WEIGHT_WRITERS[form](weights, directory)
    import_and_compare(directory, expected)


class DirectoryCreator:
    """Creates the directory `path` when it is unpickled."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pickle_with_anything_but_tensors_is_refused_and_not_run(make_checkpoint, tmp_path, is_zip):
    directory = make_checkpoint()
    weights, checkpoint = pop_weights(directory), Checkpoint(str(directory))
    for content, message in [
        (weights | {"hook": DirectoryCreator(tmp_path / "created")}, r"the Python object \w+\.mkdir"),
        (weights | {"epoch": 3}, "'epoch' of type int"),
        ({"state_dict": weights}, "'state_dict' of type dict"),
        (list(weights.values()), "holds a list"),
    ]:
        torch.save(content, directory / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
        with pytest.raises(InputError, match=message) as error:
            checkpoint.load_model(transformers.AutoModel)
        assert "weights_only" not in str(error.value)
    assert not (tmp_path / "created").exists()


def test_absent_or_damaged_weights_are_named(make_checkpoint):
    directory = make_checkpoint()
    weights, checkpoint = pop_weights(directory), Checkpoint(str(directory))

    def check_error(message):
        with pytest.raises(InputError, match=message):
            checkpoint.load_model(transformers.AutoModel)

    check_error("has no model.safetensors or pytorch_model.bin")
    save_shards(weights, directory)
    (directory / "pytorch_model-00002-of-00002.bin").unlink()
    check_error("lacks pytorch_model-00002-of-00002.bin")
    for content, message in [(b"", "is damaged"), (b"version https://git-lfs.github.com/spec/v1", "git lfs pull")]:
        (directory / "pytorch_model.bin").write_bytes(content)
        check_error(message)
    torch.save(weights | {"bert.pooler.dense.bias": torch.ones(5)}, directory / "pytorch_model.bin")
    check_error(r"pooler.dense.bias .* shape \[5\], and config.json implies \[32\]")


@pytest.mark.parametrize(
    ("name", "is_in_encoder"),
    [
        ("extra.weight", False),
        ("classifier.scale", False),
        ("bert.embeddings.emoji_embeddings.weight", True),
        ("bert.encoder.layer.2.output.dense.weight", True),
        ("bert.encoder.layer.0.attention.self.query.lora_A.default.weight", True),
    ],
)
def test_weight_that_the_stored_model_used_is_never_dropped(make_checkpoint, tmp_path, name, is_in_encoder):
    directory = make_checkpoint()
    torch.save(pop_weights(directory) | {name: torch.ones(32, 32)}, directory / "pytorch_model.bin")
    with pytest.raises(InputError, match=re.escape(name)):
        import_checkpoint(str(directory), tmp_path / "model")
    checkpoint = Checkpoint(str(directory))
    checkpoint.config.num_hidden_layers = 1  # as training does, for `layers`
    if is_in_encoder:
        with pytest.raises(InputError, match=re.escape(name.removeprefix("bert."))):
            checkpoint.load_model(transformers.AutoModel)
    else:
        assert checkpoint.load_model(transformers.AutoModel)[1] == set()


@pytest.mark.parametrize("auto_class", [transformers.AutoModel, transformers.AutoModelForMaskedLM])
def test_pretrained_encoder_is_a_base_and_not_a_classifier(make_checkpoint, tmp_path, auto_class):
    directory = make_checkpoint("roberta", auto_class)
    with pytest.raises(InputError, match="not a fine-tuned sequence classifier"):
        import_checkpoint(str(directory), tmp_path / "model")
    _, missing_names = Checkpoint(str(directory)).load_model(transformers.AutoModel)
    assert all(name.startswith("pooler.") for name in missing_names)


def make_adapted_model(directory, **settings):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory, num_labels=3)
    adapted = peft.get_peft_model(model, peft.LoraConfig(**{"task_type": "SEQ_CLS", "r": 2} | settings))
    torch.manual_seed(1)
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return adapted


@pytest.mark.parametrize(
    ("architecture", "is_beside_base", "settings"),
    [
        ("bert", True, {"alpha_pattern": {"bert.encoder.layer.0.attention.self.query": 30}}),
        ("roberta", False, {"target_modules": ["query", "dense"], "use_dora": True}),
    ],
)
def test_lora_adapter_is_merged(make_checkpoint, tmp_path, architecture, is_beside_base, settings):
    base = make_checkpoint(architecture, transformers.AutoModel, id2label=None)
    directory, adapted = base if is_beside_base else tmp_path / "adapter", make_adapted_model(base, **settings)
    adapted.save_pretrained(directory)
    import_and_compare(directory, compute_stock_logits(base, model=adapted))

    checkpoint = Checkpoint(str(directory))
    checkpoint.config.num_hidden_layers = 1
    encoder, _ = checkpoint.load_model(transformers.AutoModel)
    expected_layer = adapted.merge_and_unload().base_model.encoder.layer[0]
    torch.testing.assert_close(encoder.encoder.layer[0].state_dict(), expected_layer.state_dict())
    assert all(parameter.requires_grad for parameter in encoder.parameters())


def test_adapter_that_cannot_give_the_trained_model_is_refused(make_checkpoint, tmp_path):
    base, directory = make_checkpoint("bert", transformers.AutoModel, id2label=None), tmp_path / "adapter"

    def check_error(message):
        with pytest.raises(InputError, match=message):
            import_checkpoint(str(directory), tmp_path / "model")

    make_adapted_model(base, task_type=None).save_pretrained(directory)
    check_error("has no classifier.bias")
    adapted = make_adapted_model(base)
    adapted.save_pretrained(directory)
    edit_json(directory / "adapter_config.json", base_model_name_or_path="/absent/base")
    check_error("correct base_model_name_or_path")
    adapted.merge_and_unload().save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(directory)
    check_error("added twice")
    edit_json(directory / "adapter_config.json", peft_type="PREFIX_TUNING")
    check_error("type PREFIX_TUNING")
