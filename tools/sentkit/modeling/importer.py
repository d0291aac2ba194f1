"""Conversion of a Hugging Face sequence classifier into a model directory with the same predictions."""

import copy
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForSequenceClassification, PreTrainedModel

from sentkit.data.probes import make_probe_inputs
from sentkit.io.model_files import check_model_destination
from sentkit.io.progress import logger
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.modeling.checkpoint_heads import check_classifier_class, make_heads
from sentkit.modeling.conversion import convert_from_stock, describe_path
from sentkit.modeling.heads import make_head
from sentkit.modeling.network import Network
from sentkit.modeling.settings import ImportSettings
from sentkit.modeling.storage import save_model
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.aspects import ModelInput, TextPair, get_aspect, get_text, require_pairs
from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.errors import CheckError, InputError, format_parameter
from sentkit.runtime.manifest import Head, Manifest, TextSettings
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import FloatArray
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.tokenizer import Tokenizer

_TOLERANCE = 1e-4


def import_checkpoint(name: str, output_directory: Path, *, overwrite: bool = False, **keywords: Any) -> ModelDirectory:
    """Convert the classifier `name`, check its probabilities against the original's, and return the model directory.

    Args:
        name: A hub name, or a directory that `save_pretrained` wrote.
        output_directory: The model directory to write.
        overwrite: Whether to replace a model that is already in `output_directory`.
        keywords: The fields of `ImportSettings`.
    """
    settings = ImportSettings(**keywords)
    destination = check_model_destination(output_directory, [name], overwrite)
    checkpoint = Checkpoint(name, settings.revision)
    manifest, network = convert_checkpoint(checkpoint, settings)
    logger.info("%s", describe_path(checkpoint.config))
    return save_model(destination, manifest, network, checkpoint.tokenizer_json, splits={})


def convert_checkpoint(checkpoint: Checkpoint, settings: ImportSettings) -> tuple[Manifest, Network]:
    """Return the manifest and the network for the classifier `checkpoint`, after checking their probabilities."""
    name = checkpoint.name
    check_classifier_class(checkpoint)
    text_settings = _make_text_settings(checkpoint, settings)
    original, missing_weights = checkpoint.load_model(AutoModelForSequenceClassification)
    if missing_weights:
        raise InputError(
            f"{name} is not a fine-tuned sequence classifier: it has no {min(missing_weights)}. "
            f"Fine-tune it with `sentkit train DATA --base {name}`."
        )
    heads = make_heads(checkpoint, original.config.num_labels, settings.labels, settings.task)
    manifest = Manifest(base=name, revision=checkpoint.revision, text=text_settings, heads=tuple(heads))

    tokenizer = Tokenizer(checkpoint.tokenizer_json, text_settings)
    inputs = _select_comparable_inputs(text_settings)
    stock_logits = _compute_stock_logits(checkpoint, original, tokenizer.clean_texts(inputs), text_settings)
    network = _convert_classifier(original, manifest)
    with TorchRunner(manifest, network) as runner:
        _check_logits(manifest, runner.compute_logits(tokenizer(inputs)), stock_logits)
    if settings.truncation:  # set after the comparison, because the original keeps one end of a long text
        text_settings = text_settings.model_copy(update={"truncation": settings.truncation})
    return manifest.model_copy(update={"text": text_settings}), network


def _make_text_settings(checkpoint: Checkpoint, settings: ImportSettings) -> TextSettings:
    if checkpoint.has_added_template:
        raise InputError(
            f"The tokenizer of {checkpoint.name} does not put [CLS] before a text and [SEP] after it, which sentkit "
            "needs. If the model was trained with them, save the tokenizer with that post_processor. If not, fine-tune "
            f"it with `sentkit train DATA --base {checkpoint.name}`, which adds them."
        )
    preset = "none" if settings.cleaner == "auto" else settings.cleaner
    cleaner = checkpoint.make_cleaner(preset, lowercase=preset != "none" and checkpoint.needs_lowercase)
    if settings.cleaner == "auto" and not cleaner.convention:
        is_cardiffnlp = checkpoint.name.lower().startswith("cardiffnlp/")
        if convention := "bertweet" if checkpoint.is_bertweet else "cardiffnlp" if is_cardiffnlp else None:
            logger.warning(
                "Models of this family were trained on tweets with placeholders for mentions and links. To write "
                "posts that way, import it with %s.",
                format_parameter("cleaner", convention),
            )
    aspect = checkpoint.make_aspect_settings(settings.aspect_column, None) if settings.aspect_column else None
    return checkpoint.make_text_settings(
        settings.max_length,
        cleaner=Cleaner() if preset == "none" and not cleaner.convention else cleaner,
        truncation="tail" if checkpoint.tokenizer.truncation_side == "left" else "head",
        aspect=aspect,
        # A typed separator would end the text early. A Unigram model has it as an ordinary piece, too.
        parse_special_tokens=not (aspect or checkpoint.tokenizer.split_special_tokens),
        resegment_words=bool(aspect) and json.loads(checkpoint.tokenizer_json)["model"]["type"] == "Unigram",
    )


def _select_comparable_inputs(settings: TextSettings) -> list[ModelInput]:
    """Return the probes, without the pairs that transformers encodes differently: a typed separator, a long aspect."""
    inputs = make_probe_inputs(8, settings)
    if not settings.aspect:
        return inputs
    pairs = [pair for pair in require_pairs(inputs) if "[SEP]" not in pair.text]
    return [TextPair(text, aspect[: max(1, settings.max_length // 8)]) for text, aspect in pairs]


@torch.no_grad()
def _compute_stock_logits(
    checkpoint: Checkpoint, original: PreTrainedModel, cleaned_inputs: Sequence[ModelInput], settings: TextSettings
) -> FloatArray:
    tokenizer, logits = checkpoint.tokenizer, []
    if checkpoint.is_bertweet:  # the cleaner has applied it
        tokenizer = copy.copy(tokenizer)
        tokenizer.normalization = False
    for item in cleaned_inputs:
        encoding = tokenizer(get_text(item), get_aspect(item), truncation="only_first", max_length=settings.max_length)
        logits.append(original(**{name: torch.tensor([ids]) for name, ids in encoding.items()}).logits)
    return torch.cat(logits).numpy()


def _convert_classifier(original: PreTrainedModel, manifest: Manifest) -> Network:
    """Return the network for `original`. Each score of a regression gets a head with one row of its output layer."""
    if len(manifest.heads) == 1:
        return convert_from_stock(original, manifest)
    joint_head = Head(name="scores", labels=tuple(head.name for head in manifest.heads))
    network = convert_from_stock(original, manifest.model_copy(update={"heads": (joint_head,)}))
    joint_weights = network.heads[0].state_dict()
    network.heads = torch.nn.ModuleList(make_head(head, network.encoder.config) for head in manifest.heads)
    for row, module in enumerate(network.heads):
        for name, weight in module.state_dict().items():
            source = joint_weights[name]
            weight.copy_(source if source.shape == weight.shape else source[row : row + 1])
    return network


def _check_logits(manifest: Manifest, logits: FloatArray, stock_logits: FloatArray) -> None:
    probabilities, expected = (compute_probabilities(manifest, array) for array in (logits, stock_logits))
    # A score can have any magnitude, so above 1 the difference is relative.
    difference = np.abs(probabilities - expected).max() / max(1.0, np.abs(expected).max())
    if not difference <= _TOLERANCE:
        raise CheckError(
            f"The imported model's probabilities differ from those of {manifest.base} by {difference:.2g}, so it was "
            "not saved. Its tokenizer or encoder has a setting that sentkit does not support."
        )
