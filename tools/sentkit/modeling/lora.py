"""A LoRA adapter that peft saved, and merging it into the weights of its base model."""

import re
from typing import Any

import torch
from transformers import PreTrainedModel

from sentkit.modeling.checkpoint_files import CheckpointFiles
from sentkit.modeling.checkpoint_weights import Weights, read_weights
from sentkit.runtime.errors import InputError

ADAPTER_CONFIG = "adapter_config.json"
MERGE_ADVICE = "Merge it with peft's `merge_and_unload()`, and save the result and its tokenizer in a new directory."
_PEFT_PREFIX = "base_model.model."
_LORA_NAME = re.compile(r"(.+?)\.(lora_.+)")
# The other keys select modules, which the stored weights already do, or name Python modules to import.
_MERGE_KEYS = ("r", "lora_alpha", "fan_in_fan_out", "use_rslora", "use_dora", "lora_bias", "init_lora_weights")
_PATTERN_KEYS = ("rank_pattern", "alpha_pattern")
_UNMERGEABLE_KEYS = ("alora_invocation_tokens", "layer_replication", "target_parameters", "use_qalora")


class LoraAdapter:
    """The adapter in `files`, whose adapter_config.json has `config_fields`."""

    def __init__(self, files: CheckpointFiles, config_fields: dict[str, Any]) -> None:
        self._files, self._config_fields = files, config_fields
        self._lora_weights: Weights = {}
        self._may_be_merged = False
        if (kind := config_fields.get("peft_type")) != "LORA":
            raise InputError(
                f"{files.name} has an adapter of type {kind}, and sentkit merges only LoRA. {MERGE_ADVICE}"
            )
        if key := next(filter(config_fields.get, _UNMERGEABLE_KEYS), None):
            raise InputError(f"The adapter of {files.name} sets {key}, which sentkit does not support. {MERGE_ADVICE}")

    @property
    def task_type(self) -> str | None:
        """peft's name of the task that the adapter was trained for, such as "SEQ_CLS"."""
        return self._config_fields.get("task_type")

    def open_base(self) -> CheckpointFiles:
        """Return the files of the model that the adapter was trained on."""
        if not (name := self._config_fields.get("base_model_name_or_path")):
            raise InputError(
                f"{self._files.name} has an adapter and no base model. Set base_model_name_or_path in {ADAPTER_CONFIG}."
            )
        try:
            base_files = CheckpointFiles(str(name), self._config_fields.get("revision"))
            if base_files.find_file("config.json") is None:
                raise base_files.make_read_error(f"{name} has no config.json")
        except InputError as error:
            raise InputError(
                f"{error} It is the base model of {self._files.name}: correct base_model_name_or_path in "
                f"{ADAPTER_CONFIG}."
            ) from error
        return base_files

    def replace_saved_modules(self, weights: Weights, encoder_prefix: str) -> Weights:
        """Read the adapter, and return `weights` with the modules that it stores whole, such as the classifier."""
        if (stored := read_weights(self._files, ("adapter_model.safetensors", "adapter_model.bin"))) is None:
            raise self._files.make_read_error(f"{self._files.name} has {ADAPTER_CONFIG} and no adapter weights")
        stored = {name.removeprefix(_PEFT_PREFIX).replace(".base_layer.", "."): item for name, item in stored.items()}
        self._lora_weights = {name: tensor for name, tensor in stored.items() if _LORA_NAME.fullmatch(name)}

        def make_key(name: str) -> str:
            name = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
            return name.removeprefix(f"{encoder_prefix}.")

        saved = {name: tensor for name, tensor in stored.items() if name not in self._lora_weights}
        saved_keys = set(map(make_key, saved))
        self._may_be_merged = bool(saved) and all(
            name in weights and torch.equal(tensor.float(), weights[name].float()) for name, tensor in saved.items()
        )
        return {name: tensor for name, tensor in weights.items() if make_key(name) not in saved_keys} | saved

    def merge_into(self, model: PreTrainedModel) -> set[str]:
        """Add the adapter's updates to `model` in place. Return the names of those whose module `model` lacks."""
        import peft

        prefix = f"{model.base_model_prefix}."
        paths = {name.removeprefix(prefix): name for name, _ in model.named_modules()}
        weights, targets, unused_names = {}, set(), set()
        for name, tensor in self._lora_weights.items():
            module_name, parameter_name = _LORA_NAME.findall(name)[0]
            if path := paths.get(module_name.removeprefix(prefix)):
                targets.add(path)
                weights[f"{_PEFT_PREFIX}{path}.{parameter_name}"] = tensor
            else:
                unused_names.add(name)
        if not targets:
            return unused_names
        fields = {key: self._config_fields[key] for key in _MERGE_KEYS if key in self._config_fields}
        for key in _PATTERN_KEYS:
            fields[key] = {
                name.removeprefix(prefix): item for name, item in (self._config_fields.get(key) or {}).items()
            }
        originals = {path: model.get_submodule(path).weight.detach().clone() for path in targets if self._may_be_merged}
        with self._files.translate_errors("adapter"):
            config = peft.LoraConfig(target_modules="|".join(map(re.escape, sorted(targets))), **fields)
            adapted = peft.get_peft_model(model, config)
            load_result: Any = peft.set_peft_model_state_dict(adapted, weights)
            unused_names.update(load_result.unexpected_keys)
            adapted.merge_and_unload(safe_merge=True)
        model.requires_grad_(True).eval()  # peft freezes the base model
        vars(model).pop("peft_config", None)
        self._check_not_merged(model, originals)
        return unused_names

    @torch.no_grad()
    def _check_not_merged(self, model: PreTrainedModel, originals: Weights) -> None:
        """Weights that include an update have a projection of about 1 on it, and others of about 0."""
        updates = {path: model.get_submodule(path).weight - weight for path, weight in originals.items()}
        squared_norm = sum(float(update.square().sum()) for update in updates.values())
        if sum(float((update * originals[path]).sum()) for path, update in updates.items()) > squared_norm / 2:
            raise InputError(
                f"The weights of {self._files.name} seem to include its adapter already, which would then be added "
                f"twice. If they do, remove {ADAPTER_CONFIG}. If not: {MERGE_ADVICE}"
            )
