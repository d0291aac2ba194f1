"""A Hugging Face checkpoint, from the hub or a local directory."""

import copy
import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch
import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig, PreTrainedModel

from sentkit.modeling.architectures import get_max_length
from sentkit.modeling.conversion import check_architecture
from sentkit.runtime.errors import InputError, ParameterError
from sentkit.runtime.manifest import AspectSettings, TextSettings


class Checkpoint:
    """The checkpoint `name`. The constructor validates its configuration and tokenizer, before any weights download."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._translate_read_errors("configuration"):
            config_fields, _ = PreTrainedConfig.get_config_dict(name)
            self._check_config_exists(config_fields)
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        check_architecture(name, self.config)
        with self._translate_read_errors("tokenizer"):
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise InputError(
                f"{name} has a tokenizer written in Python ({type(self.tokenizer).__name__}), which sentkit "
                "cannot serve. Choose a model that has a tokenizer.json or a standard vocabulary file."
            )
        if len(self.tokenizer) <= len(self.tokenizer.all_special_tokens):
            raise InputError(f"{name} has no vocabulary. Add it with `tokenizer.save_pretrained(directory)`.")
        if len(self.tokenizer) > self.config.vocab_size:
            raise InputError(
                f"{name} has {len(self.tokenizer)} tokens and only {self.config.vocab_size} embeddings. "
                "Save it with the tokenizer that it was trained with."
            )
        self.tokenizer_json: str = self.tokenizer.backend_tokenizer.to_str()
        self.max_length: int = min(get_max_length(self.config), self.tokenizer.model_max_length)

    def make_text_settings(self, max_length: int | None, **settings: Any) -> TextSettings:
        """Return the text `settings` for this tokenizer. `max_length` defaults to the checkpoint's limit."""
        if max_length is not None and not 3 <= max_length <= self.max_length:
            raise ParameterError("max_length", max_length, f"must be from 3 to {self.max_length} for {self.name}.")
        return TextSettings(
            tokenizer_sha256=hashlib.sha256(self.tokenizer_json.encode("utf-8")).hexdigest(),
            max_length=max_length or self.max_length,
            **settings,
        )

    def make_aspect_settings(self, column: str, markers: tuple[str, str] | None = None) -> AspectSettings:
        """Return the settings for text pairs whose aspects are in `column`."""
        encoding = self.tokenizer("a", "b")
        token_types = any(encoding.get("token_type_ids", ())) and getattr(self.config, "type_vocab_size", 0) > 1
        return AspectSettings(
            column=column, separator_id=encoding.input_ids[-1], token_types=token_types, markers=markers
        )

    def load_model(self, auto_class: Any) -> tuple[PreTrainedModel, set[str]]:
        """Return the FP32 model that `auto_class` loads, and the names of the weights missing from the checkpoint."""
        with self._translate_read_errors("weights (sentkit reads model.safetensors, and never unpickles a .bin file)"):
            model, loading_info = auto_class.from_pretrained(
                self.name,
                config=copy.deepcopy(self.config),  # the model mutates its configuration
                dtype=torch.float32,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        return model, set(loading_info["missing_keys"])

    def _check_config_exists(self, config_fields: dict[str, Any]) -> None:
        if not config_fields:
            raise InputError(f"{self.name} has no config.json. Name a directory that `save_pretrained` wrote.")

    @contextmanager
    def _translate_read_errors(self, component: str) -> Iterator[None]:
        transformers.logging.set_verbosity_error()
        try:
            yield
        except (OSError, ValueError, RuntimeError, safetensors.SafetensorError) as error:
            hint = (
                "Save the model and its tokenizer there with `save_pretrained`."
                if Path(self.name).is_dir()
                else "It is not a local directory: check the name, and that huggingface.co can be reached."
            )
            cause = str(error).strip().partition("\n")[0].rstrip(".")
            raise InputError(f"Cannot read the {component} of {self.name}: {cause}. {hint}") from error
