"""Edits that give a tiny checkpoint the quirks of published and self-saved ones, and a comparison with transformers."""

import json
from pathlib import Path

import numpy as np
import safetensors.torch
import tiny
import torch
import transformers

from sentkit.modeling.importer import import_checkpoint
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.tokenizer import Tokenizer

TEXTS = [*tiny.SAMPLE.texts[::40], "Great PHONE, café", "very long " * 60 + "but bad"]
ABSENT = object()


def edit_json(path, **fields):
    """Set `fields` in the JSON file `path`, and remove those that are ABSENT."""
    content = json.loads(path.read_bytes()) | fields
    path.write_text(json.dumps({key: value for key, value in content.items() if value is not ABSENT}))


def pop_weights(directory):
    """Return the weights in `directory`, and delete their file."""
    path = directory / "model.safetensors"
    weights = {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}
    path.unlink()
    return weights


def compute_stock_logits(directory, texts=TEXTS, model=None, tokenizer=None):
    """Return the logits that transformers computes for `texts`, with the files in `directory` by default."""
    model = model or transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(directory)
    encodings = (
        tokenizer(*[text] if isinstance(text, str) else text, truncation=True, max_length=64, return_tensors="pt")
        for text in texts
    )
    with torch.no_grad():
        return torch.cat([model.eval()(**encoding).logits for encoding in encodings]).numpy()


def import_and_compare(directory, expected_logits, texts=TEXTS, **settings):
    """Import `directory`, assert that the stored model has `expected_logits` for `texts`, and return its directory."""
    model_directory = import_checkpoint(str(directory), Path(f"{directory}-model"), max_length=64, **settings)
    with TorchRunner(model_directory.manifest, load_network(model_directory)) as runner:
        logits = runner.compute_logits(Tokenizer.from_directory(model_directory)(texts))
    assert expected_logits[:, 0].std() > 0.005
    np.testing.assert_allclose(logits, expected_logits, atol=1e-4)
    return model_directory
