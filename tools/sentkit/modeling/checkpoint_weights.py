"""Reading a checkpoint's weights, and telling those that a classifier needs from those that it does not.

transformers is given tensors, never a name: for a repository without safetensors, it asks the hub to open a conversion
pull request with the user's token.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from sentkit.modeling.checkpoint_files import CheckpointFiles
from sentkit.runtime.errors import InputError

Weights = dict[str, Tensor]

MODEL_FILES = ("model.safetensors", "pytorch_model.bin")
# torch.compile, FSDP and activation checkpointing insert these into the names of a module's weights.
_WRAPPER_NAME = re.compile(r"(?<![^.])(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
# DataParallel holds a whole model in `module`, and a Lightning module usually in `model`.
_OUTER_PREFIXES = ("module.", "model.")
_PRETRAINING_HEADS = (
    *(r"cls\.predictions", r"cls\.seq_relationship", "lm_head", "vocab_(?:transform|layer_norm|projector)"),
    *("(?:lm_|mask_|discriminator_|generator_)?predictions", "generator_lm_head", "sop_classifier"),
)
_INERT_WEIGHT = re.compile(
    rf"^(?:{'|'.join(_PRETRAINING_HEADS)})\.|^decoder\.(?:weight|bias)$"
    # The class weights of a loss.
    r"|^(?:loss|loss_fct|loss_fn|criterion)\.(?:pos_)?weight$|^(?:class_weights?|pos_weight)$"
    # Buffers of earlier releases, and what the published DeBERTa-v3 and ELECTRA weights have and do not use.
    r"|\.(?:position_ids|token_type_ids)$|^deberta\.embeddings\.(?:position_embeddings\._?|word_embeddings\._)weight$"
    r"|^electra\.embeddings_project\."
)
_LAYER_INDEX = re.compile(r"\.(\d+)\.")
_LFS_POINTER_PREFIX = b"version https://git-lfs"


def read_weights(files: CheckpointFiles, file_names: Iterable[str] = MODEL_FILES) -> Weights | None:
    """Return the tensors in the first of `file_names` that exists, whole or in shards, or None if none exists."""
    for file_name in file_names:
        if files.find_file(file_name):
            shard_names = [file_name]
        elif (index := files.read_json(f"{file_name}.index.json")) is not None:
            with files.translate_errors(f"index of {file_name}"):
                shard_names = sorted(set(index["weight_map"].values()))
        else:
            continue
        weights = {
            _WRAPPER_NAME.sub("", name): tensor
            for shard_name in shard_names
            for name, tensor in _read_shard(files, shard_name).items()
        }
        for prefix in _OUTER_PREFIXES:
            if all(name.startswith(prefix) for name in weights):
                weights = {name.removeprefix(prefix): tensor for name, tensor in weights.items()}
        return weights
    return None


def find_dropped_weights(
    unused_names: Iterable[str], model: torch.nn.Module, stored_layer_count: int | None
) -> list[str]:
    """Return those of `unused_names` that were part of the stored network, although `model` did not load them.

    The layers that its configuration removes from `stored_layer_count` do not count, nor do heads if `model` is a
    bare encoder.
    """
    prefix, encoder = f"{model.base_model_prefix}.", model.get_submodule("base_model")
    encoder_modules = {name for name, _ in encoder.named_children()}
    removed_layers = range(getattr(model.config, "num_hidden_layers", 0), stored_layer_count or 0)

    def is_dropped(name: str) -> bool:
        is_prefixed, module_name = name.startswith(prefix), name.removeprefix(prefix).partition(".")[0]
        if _INERT_WEIGHT.search(name) or _INERT_WEIGHT.search(prefix + name):
            return False
        layer_index = _LAYER_INDEX.search(name)
        is_removed = layer_index is not None and int(layer_index[1]) in removed_layers
        if encoder is not model:  # RoBERTa's classifier has no pooler, and its pretrained weights have one
            return not (is_prefixed and (module_name == "pooler" or is_removed))
        return (is_prefixed or module_name in encoder_modules) and module_name != "pooler" and not is_removed

    return sorted(filter(is_dropped, unused_names))


def _read_shard(files: CheckpointFiles, file_name: str) -> Weights:
    if Path(file_name).name != file_name or (path := files.find_file(file_name)) is None:
        raise files.make_read_error(f"{files.name} lacks {file_name}, which the index of its weights lists")
    with files.translate_errors(f"file {file_name}"):
        with path.open("rb") as file:
            if file.read(len(_LFS_POINTER_PREFIX)) == _LFS_POINTER_PREFIX:
                raise InputError(f"{path} is a Git LFS pointer. Download the weights with `git lfs pull`.")
        if file_name.endswith(".safetensors"):
            return safetensors.torch.load_file(path)
        return _read_pickled_tensors(path, f"{file_name} of {files.name}")


def _read_pickled_tensors(path: Path, description: str) -> Weights:
    """`weights_only` makes the unpickler reject every function and class but those that rebuild a tensor."""
    advice = "sentkit reads only tensors, and runs nothing from a checkpoint. Save the model with `save_pretrained`."
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except MemoryError:
        raise
    except Exception as error:  # its message is not shown, because it recommends weights_only=False
        reference = re.search(r"GLOBAL ([\w.]+)", str(error))
        problem = f"refers to the Python object {reference[1]}" if reference else "is damaged, or is not a state dict"
        raise InputError(f"{description} {problem}. {advice}") from error
    if not isinstance(content, Mapping):
        raise InputError(f"{description} holds a {type(content).__name__}, not a state dict. {advice}")
    for name, value in content.items():
        if not (isinstance(name, str) and isinstance(value, Tensor)):
            raise InputError(f"{description} has the entry {name!r} of type {type(value).__name__}. {advice}")
    return {name: tensor.detach() for name, tensor in content.items()}
