"""Conversion of a model into a checkpoint that stock transformers loads."""

from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from sentkit.io.destinations import DirectoryKind, check_destination
from sentkit.io.progress import logger
from sentkit.modeling.conversion import make_stock_classifier
from sentkit.modeling.storage import load_network
from sentkit.runtime.model_directory import TOKENIZER, ModelDirectory
from sentkit.runtime.unknown_tokens import find_unknown_token_id

TEXT_SETTINGS_FILE = "sentkit-text.json"
_CHECKPOINT_DIRECTORY = DirectoryKind(
    "transformers export",
    TEXT_SETTINGS_FILE,
    lambda _: [r"(config|tokenizer|tokenizer_config)\.json", r"model\.safetensors"],
)


def export_transformers(model_directory: ModelDirectory, output_directory: Path, overwrite: bool = False) -> None:
    """Write the model and its tokenizer to `output_directory`, which replaces an earlier export if `overwrite`."""
    destination = check_destination(
        "output_directory", output_directory, [model_directory], overwrite, kind=_CHECKPOINT_DIRECTORY
    )
    classifier, text_settings = convert_to_stock(model_directory), model_directory.manifest.text
    if text_settings.truncation != "head":
        logger.warning(
            'The model has truncation="%s", and transformers keeps only the first %d tokens of a longer text',
            text_settings.truncation,
            text_settings.max_length,
        )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_file=str(model_directory.require_file(TOKENIZER)),
        model_max_length=text_settings.max_length,
        model_input_names=["input_ids", "attention_mask"],
        split_special_tokens=not text_settings.parse_special_tokens,
    )
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(classifier.config.pad_token_id or 0)
    if (unknown_id := find_unknown_token_id(tokenizer.backend_tokenizer.to_str())) is not None:
        tokenizer.unk_token = tokenizer.convert_ids_to_tokens(unknown_id)
    with destination.write_atomically() as temporary_path:
        classifier.save_pretrained(temporary_path)
        tokenizer.save_pretrained(temporary_path)
        (temporary_path / TEXT_SETTINGS_FILE).write_text(text_settings.model_dump_json(indent=2), encoding="utf-8")


@torch.no_grad()
def convert_to_stock(model_directory: ModelDirectory) -> PreTrainedModel:
    """Return the stock sequence classifier that predicts the same labels as the model in `model_directory`."""
    manifest, head = model_directory.manifest, model_directory.manifest.heads[0]
    classifier, output_layer = make_stock_classifier(str(model_directory.path), load_network(model_directory), manifest)
    output_layer.weight /= head.temperature
    output_layer.bias /= head.temperature
    output_layer.bias -= torch.tensor(head.thresholds or 1.0).log()
    return classifier
