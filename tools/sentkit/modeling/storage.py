"""Saving a network to a model directory, and loading it."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import safetensors
import safetensors.torch
from transformers import AutoConfig, PreTrainedConfig
from transformers.initialization import no_init_weights

from sentkit.data.posts import Posts
from sentkit.io.destinations import Destination
from sentkit.io.manifest import write_manifest
from sentkit.io.model_files import check_model_destination, create_private_directory
from sentkit.modeling.architectures import make_encoder
from sentkit.modeling.network import Network
from sentkit.runtime.errors import InputError
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import ENCODER_CONFIG, MANIFEST, TOKENIZER, WEIGHTS, ModelDirectory

if TYPE_CHECKING:
    from sentkit.data.trained_texts import TrainedTexts
    from sentkit.evaluation.floor import Floor


def save_model(
    destination: Destination | Path,
    manifest: Manifest,
    network: Network,
    tokenizer_json: str,
    splits: Mapping[str, Posts],
    file_writers: Sequence[Callable[[Path], object]] = (),
    baseline: "Floor | None" = None,
    trained_texts: "TrainedTexts | None" = None,
) -> ModelDirectory:
    """Write a model directory atomically, and return it.

    Args:
        destination: The result of `check_model_destination`, or a path, at which only a model is replaced.
        manifest: The model's manifest.
        network: The source of the weights and the encoder's configuration.
        tokenizer_json: The serialised tokenizer.
        splits: The posts to store among the private files, by file name.
        file_writers: Functions that write further files into the directory that they receive.
        baseline: The TF-IDF baseline. It is a private file, because its terms are fragments of posts.
        trained_texts: The texts that the model was trained on. It is a private file, because a hash confirms a guess.
    """
    if isinstance(destination, Path):
        destination = check_model_destination(destination, (), overwrite=True)
    with destination.write_atomically() as temporary_path:
        temporary_path.mkdir()
        (temporary_path / TOKENIZER).write_bytes(tokenizer_json.encode("utf-8"))
        network.encoder.config.to_json_file(temporary_path / ENCODER_CONFIG)
        # cuDNN keeps a GRU's or LSTM's weights as views of one buffer, which safetensors cannot save.
        weights = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in network.state_dict().items()}
        safetensors.torch.save_file(weights, temporary_path / WEIGHTS)
        shutil.copymode(temporary_path / TOKENIZER, temporary_path / WEIGHTS)  # safetensors ignores the umask
        write_manifest(manifest, temporary_path / MANIFEST)
        for write_files in file_writers:
            write_files(temporary_path)
        if splits or baseline or trained_texts is not None:
            with create_private_directory(temporary_path) as private_directory:
                for name, posts in splits.items():
                    posts.write_file(private_directory / name)
                if baseline:
                    baseline.save(private_directory)
                if trained_texts is not None:
                    trained_texts.save(private_directory)
    return ModelDirectory(destination.path)


@contextmanager
def _translate_load_errors(model_directory: ModelDirectory) -> Iterator[None]:
    try:
        yield
    except (safetensors.SafetensorError, RuntimeError, ValueError, TypeError) as error:
        raise InputError(
            f"{model_directory.path} is damaged: its weights, {ENCODER_CONFIG} and {MANIFEST} do not match "
            f"({str(error).splitlines()[-1].strip()}). Restore it from a copy."
        ) from error


def load_config(model_directory: ModelDirectory) -> PreTrainedConfig:
    """Return the configuration of the encoder in `model_directory`."""
    with _translate_load_errors(model_directory):
        return AutoConfig.for_model(**json.loads(model_directory.require_file(ENCODER_CONFIG).read_bytes()))


def load_network(model_directory: ModelDirectory) -> Network:
    """Return the network in `model_directory`, on the CPU and in eval mode."""
    with _translate_load_errors(model_directory), no_init_weights():
        network = Network(make_encoder(load_config(model_directory)), model_directory.manifest)
        network.load_state_dict(safetensors.torch.load_file(model_directory.require_file(WEIGHTS)), assign=True)
    return network.eval()
