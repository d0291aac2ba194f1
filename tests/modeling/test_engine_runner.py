"""The PyTorch engine's runner against the training network. The cases marked `gpu` run in CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import get_args

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoConfig

from sentkit.modeling import engine_runner
from sentkit.modeling.architectures import ATTENTION_HEAD_COUNT_KEY, make_encoder
from sentkit.modeling.bigrams import BIGRAM_START_KEY
from sentkit.modeling.buckets import BucketSet
from sentkit.modeling.engine_file import load_engine_network, serialize_engine
from sentkit.modeling.engine_runner import TorchEngineRunner, encode_bucket
from sentkit.modeling.network import Network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.modeling.varlen_attention import run_efficient_kernel, run_flash_kernel, select_kernel
from sentkit.runtime.backends.pytorch_host import find_precision_error
from sentkit.runtime.choices import HeadKind
from sentkit.runtime.errors import SentkitError
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.packing import PackedBatch, build_input_tensors

MAX_LENGTH, VOCABULARY_SIZE = 140, 50
MODELS = {
    "bert": ("bert", ["cls", "cls"], {}),
    "every-head": ("bert", get_args(HeadKind), {}),
    "roberta": ("roberta", ["cls", "mean"], {}),
    "xlm-roberta": ("xlm-roberta", ["cls"], {}),
    "pruned-distilbert": ("distilbert", ["cls"], {ATTENTION_HEAD_COUNT_KEY: 1}),
    "bigrams": ("bert", ["cls"], {BIGRAM_START_KEY: 0}),
    "head-size-13": ("bert", ["cls"], {"hidden_size": 26}),
    "modernbert": ("modernbert", ["cls", "mean"], {"local_attention": 12, "pad_token_id": 1}),
    "padded": ("deberta-v2", ["cls", "mean"], {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]}),
    "no-layers": ("bert", ["mean"], {"num_hidden_layers": 0}),
}
# Relative to the spread of the logits over the texts.
TOLERANCES = {"fp32": 1e-3, "fp16": 0.08, "bf16": 0.6, "fp8": 2}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def make_tokens(lengths):
    """Return random token ids, among which is RoBERTa's padding id."""
    rng = np.random.default_rng(0)
    return PackedBatch.from_sequences([[0, *rng.integers(1, VOCABULARY_SIZE, length - 1)] for length in lengths])


TOKENS = make_tokens([2, MAX_LENGTH, 7, 30, 3, 64, 11, 129])


@cache
def make_network(name):
    """Return the manifest and a random network for `name` in MODELS."""
    architecture, kinds, overrides = MODELS[name]
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 150}
    sizes["hidden_dim" if architecture == "distilbert" else "intermediate_size"] = 48
    config = AutoConfig.for_model(architecture, vocab_size=VOCABULARY_SIZE, **sizes | overrides)
    heads = [Head(name=str(index), labels=("a", "b"), kind=kind) for index, kind in enumerate(kinds)]
    manifest = Manifest(base=name, text=TextSettings(tokenizer_sha256="", max_length=MAX_LENGTH), heads=heads)
    torch.manual_seed(0)
    network = Network(make_encoder(config), manifest)
    for key, tensor in network.state_dict().items():
        if key.startswith("encoder."):
            tensor.normal_(key.lower().endswith("norm.weight"), 0.2)
        elif key.endswith("ends_sentence"):
            tensor[::7] = 1
    return manifest, network


def make_runner(name, device, precision="fp32"):
    if cause := find_precision_error(device, precision):
        pytest.skip(cause)
    manifest, network = make_network(name)
    return TorchEngineRunner(manifest, serialize_engine(network, precision), device=device, dtype=precision)


def assert_matches_reference(name, logits, tokens, precision="fp32"):
    expected = TorchRunner(*make_network(name), device="cpu").compute_logits(tokens)
    assert logits.dtype == np.float32
    assert (np.abs(logits - expected).max(0) / expected.std(0)).max() < TOLERANCES[precision]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", MODELS)
def test_runner_matches_the_training_network_in_a_batch_and_alone(name, precision, device):
    with make_runner(name, device, precision) as runner:
        batched = runner.compute_logits(TOKENS)
        alone = np.concatenate([runner.compute_logits(TOKENS[row : row + 1]) for row in range(len(TOKENS))])
    assert_matches_reference(name, np.concatenate([batched, alone]), PackedBatch.from_batches([TOKENS] * 2), precision)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bert", "every-head", "head-size-13"])
def test_the_kernel_for_gpus_before_ampere_matches_in_fp16(monkeypatch, name):
    monkeypatch.setattr(engine_runner, "select_kernel", lambda *_: run_efficient_kernel)
    with make_runner(name, "cuda", "fp16") as runner:
        assert_matches_reference(name, runner.compute_logits(TOKENS), TOKENS, "fp16")


@pytest.mark.gpu
def test_fp8_approximates_the_training_network():
    with make_runner("bert", "cuda", "fp8") as runner:
        assert_matches_reference("bert", runner.compute_logits(TOKENS), TOKENS, "fp8")


@pytest.mark.gpu
def test_runner_uses_only_the_gpu_of_its_index():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    manifest, network = make_network("bert")
    content, allocated_bytes = serialize_engine(network, "fp16"), torch.cuda.memory_allocated(0)
    with TorchEngineRunner(manifest, content, device="cuda", dtype="fp16", device_index=1) as runner:
        assert_matches_reference("bert", runner.compute_logits(TOKENS), TOKENS, "fp16")
        assert torch.cuda.memory_allocated(0) <= allocated_bytes


@pytest.mark.parametrize("device", DEVICES)
def test_concurrent_calls_of_many_batches_get_their_own_logits(monkeypatch, device):
    monkeypatch.setattr(engine_runner, "_BATCHES_PER_SYNCHRONIZATION", 2)
    tokens = make_tokens([*range(2, MAX_LENGTH + 1), *[2] * 600])
    row_sets = [slice(None), *(slice(start, start + count) for start in (0, 60, 130) for count in (1, 3, 9, 27))]
    with make_runner("bert", device) as runner, ThreadPoolExecutor(4) as pool:
        assert len(runner.plan_batches(tokens)) > 2
        logits = np.concatenate(list(pool.map(lambda rows: runner.compute_logits(tokens[rows]), row_sets)))
    assert_matches_reference("bert", logits, PackedBatch.from_batches([tokens[rows] for rows in row_sets]))


def test_run_batch_reads_a_padded_batch_and_fails_after_close():
    input_tensors = build_input_tensors(TOKENS, int(TOKENS.lengths.sum()) + 5)
    with make_runner("roberta", "cpu") as runner:
        assert_matches_reference("roberta", runner.run_batch(input_tensors), TOKENS)
        assert runner.compute_logits(TOKENS[:0]).shape == (0, 4)
    with pytest.raises(SentkitError, match="is closed"):
        runner.run_batch(input_tensors)


@pytest.mark.parametrize(
    ("capability", "dtype", "head_size", "expected"),
    [
        ((7, 0), torch.float16, 64, run_efficient_kernel),
        ((7, 5), torch.float16, 64, run_efficient_kernel),
        ((8, 0), torch.bfloat16, 256, run_flash_kernel),
        ((9, 0), torch.float32, 64, run_efficient_kernel),
        ((9, 0), torch.float16, 264, run_efficient_kernel),
    ],
)
def test_select_kernel_takes_flash_attention_only_within_its_limits(capability, dtype, head_size, expected):
    assert select_kernel(capability, dtype, head_size) is expected


class HostTensorCheck(TorchDispatchMode):
    """Fails on an operator that reads or creates a CPU tensor, other than a scalar."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        output = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs, output)) if isinstance(leaf, torch.Tensor)]
        assert all(tensor.is_meta or not tensor.dim() for tensor in tensors), operator
        assert operator is not torch.ops.aten._to_copy.default or args[0].is_meta
        return output


@pytest.mark.parametrize("kernel", [run_flash_kernel, run_efficient_kernel])
@pytest.mark.parametrize("name", [name for name in MODELS if name not in ("no-layers", "padded")])
def test_the_captured_function_reads_no_value_and_meets_the_requirements_of_the_cuda_kernels(name, kernel):
    """A meta tensor has no values, so a host synchronisation or a data-dependent shape raises an error."""
    manifest, network = make_network(name)
    network, calls = load_engine_network(manifest, serialize_engine(network, "fp16")).to("meta"), []

    def check_and_run_kernel(query, key, value, cu_query, cu_key, max_query, max_key):
        for tensor in (query, key, value):
            assert (tensor.dtype, tensor.shape[1:], tensor.shape[2] % 8) == (torch.float16, query.shape[1:], 0)
            assert tensor.is_contiguous()
        for tensor in (cu_query, cu_key):
            assert (tensor.dtype, tensor.shape, tensor.stride()) == (torch.int32, cu_key.shape, (1,))
        calls.append(max_query)
        return kernel(query, key, value, cu_query, cu_key, max_query, max_key)

    bucket = BucketSet(MAX_LENGTH, 64).buckets[-1]
    with torch.no_grad(), HostTensorCheck():
        buffer = torch.empty(bucket.buffer_size, dtype=torch.int32, device="meta")
        output = encode_bucket(network, check_and_run_kernel, bucket, buffer)
    expected = (bucket.text_count, 1) if network.first_tokens_only else (bucket.token_count, MAX_LENGTH)
    assert (len(output), calls[-1]) == expected
