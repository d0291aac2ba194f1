"""Each encoder family against stock transformers, in PyTorch."""

import copy

import numpy as np
import pytest
import tiny
import torch
import transformers

from sentkit.modeling.architectures import get_max_length, set_layer_count
from sentkit.modeling.conversion import (
    check_architecture,
    convert_from_stock,
    create_network,
    describe_path,
    make_stock_classifier,
)
from sentkit.modeling.engine_file import serialize_engine
from sentkit.modeling.engine_runner import TorchEngineRunner
from sentkit.modeling.storage import load_network, save_model
from sentkit.modeling.torch_runner import TorchRunner, convert_to_torch
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import AspectSettings, Head, Manifest, TextSettings
from sentkit.runtime.packing import PackedBatch, build_input_tensors

PAD_ID, SEPARATOR_ID, MAX_LENGTH = 1, 3, 94
SEQUENCES = [
    [2, *np.random.default_rng(length).integers(4, 50, length).tolist(), SEPARATOR_ID, *aspect, SEPARATOR_ID]
    for length, aspect in ((0, [9]), (MAX_LENGTH - 5, [7, 8]), (7, [PAD_ID, 6, 5]), (30, [4]))
]
TOKENS = PackedBatch.from_sequences(SEQUENCES)


def make_config(architecture, **overrides):
    return tiny.make_config(architecture, vocab_size=50, pad_token_id=PAD_ID, **overrides)


def make_manifest(kinds=("cls",), token_types=False):
    aspect = AspectSettings(column="aspect", separator_id=SEPARATOR_ID, token_types=True) if token_types else None
    return Manifest(
        base="base",
        text=TextSettings(tokenizer_sha256="", max_length=MAX_LENGTH, aspect=aspect),
        heads=[Head(name=str(index), labels=("a", "b"), kind=kind) for index, kind in enumerate(kinds)],
    )


@torch.no_grad()
def compute_stock_logits(classifier, token_types):
    logits = []
    for sequence in SEQUENCES:
        is_aspect = torch.arange(len(sequence))[None] > sequence.index(SEPARATOR_ID)
        inputs = {"token_type_ids": is_aspect.long()} if token_types else {}
        logits.append(classifier(input_ids=torch.tensor([sequence]), **inputs).logits)
    return torch.cat(logits).numpy()


@pytest.mark.parametrize(
    ("architecture", "overrides", "token_types"),
    [
        *((architecture, {}, False) for architecture in tiny.FAMILIES),
        ("modernbert", {"classifier_pooling": "cls", "attention_bias": True, "num_attention_heads": 1}, False),
        ("electra", {"embedding_size": 32}, True),
        ("bert", {}, True),
        ("albert", {}, True),
    ],
    ids=str,
)
def test_a_stored_network_its_engine_and_its_stock_form_match_the_classifier(
    tmp_path, architecture, overrides, token_types
):
    config, manifest = make_config(architecture, **overrides), make_manifest(token_types=token_types)
    check_architecture("base", config)
    torch.manual_seed(0)
    classifier = transformers.AutoModelForSequenceClassification.from_config(config).eval()
    with torch.no_grad():
        for parameter in classifier.parameters():
            parameter.add_(0.05 * torch.randn_like(parameter))  # biases and the padding's embedding start at zero
    expected = compute_stock_logits(classifier, token_types)
    assert expected.std(0).min() > 0.01

    network = load_network(save_model(tmp_path / "model", manifest, convert_from_stock(classifier, manifest), "{}", {}))
    with (
        TorchRunner(manifest, network, device="cpu") as runner,
        TorchEngineRunner(manifest, serialize_engine(network, "fp32"), device="cpu", dtype="fp32") as engine_runner,
    ):
        results = [runner.run_batch(build_input_tensors(TOKENS, 64)), engine_runner.compute_logits(TOKENS)]
    stock = make_stock_classifier("model", network, manifest)
    for logits in (*results, compute_stock_logits(stock.model, token_types)):
        np.testing.assert_allclose(logits, expected, atol=2e-5)
    assert stock.output_layer.bias.equal(network.heads[0].get_parameter("output.bias"))


@pytest.mark.parametrize("kinds", [("cls", "cls", "han"), ("mean",)], ids=str)
@pytest.mark.parametrize("architecture", ["modernbert", "deberta-v2", "albert", "mpnet"])
def test_every_trainable_parameter_of_a_truncated_encoder_gets_a_gradient(tmp_path, architecture, kinds):
    config, manifest = make_config(architecture, num_hidden_layers=3), make_manifest(kinds)
    set_layer_count(config, 2)
    network = create_network(transformers.AutoModel.from_config(config), manifest).train()
    network(**convert_to_torch(build_input_tensors(TOKENS), torch.device("cpu"))).square().sum().backward()
    trainable = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    assert [name for name, parameter in trainable.items() if parameter.grad is None] == []
    assert all(name in trainable or "pooler" in name for name, _ in network.named_parameters())
    loaded = load_network(save_model(tmp_path / "model", manifest, network, "{}", {}))
    assert (loaded.layer_count, len(loaded.layers)) == (2, 1 if architecture == "albert" else 2)


@pytest.mark.parametrize(
    ("architecture", "position_count", "max_length", "path"),
    [
        ("camembert", 514, 512, "packed"),
        ("modernbert", 8192, 1024, "packed"),
        ("deberta-v2", 512, 512, "padded"),
        ("mpnet", 514, 512, "padded"),
    ],
)
def test_the_length_limit_and_the_path_follow_from_the_configuration(architecture, position_count, max_length, path):
    config = make_config(architecture, max_position_embeddings=position_count)
    original = copy.deepcopy(config)
    assert get_max_length(config) == max_length
    assert f"the {path} path" in describe_path(config)
    assert config == original


@pytest.mark.parametrize(
    ("architecture", "overrides", "cause"),
    [
        ("gpt2", {}, "is a decoder"),
        ("bert", {"is_decoder": True}, "is a decoder"),
        ("bart", {}, "is an encoder-decoder"),
        ("vit", {}, "has no sequence classifier"),
        ("longformer", {}, "has sparse attention"),
        ("bert", {"position_embedding_type": "relative_key"}, 'has position_embedding_type="relative_key"'),
    ],
    ids=str,
)
def test_check_architecture_names_the_cause(architecture, overrides, cause):
    with pytest.raises(InputError, match=f'base has the architecture "{architecture}".*: it {cause}'):
        check_architecture("base", transformers.AutoConfig.for_model(architecture, **overrides))


@pytest.mark.parametrize(
    ("architecture", "overrides", "cause"),
    [("fnet", {}, "does not mask padding"), ("deberta-v2", {"num_hidden_layers": 0}, "fails .* with 0 layers")],
    ids=str,
)
def test_create_network_rejects_an_encoder_that_fails_its_trial_run(architecture, overrides, cause):
    encoder = transformers.AutoModel.from_config(make_config(architecture, **overrides))
    with pytest.raises(InputError, match=cause):
        create_network(encoder, make_manifest(["mean"]))
