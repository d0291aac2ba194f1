"""What a run starts from: a Hugging Face checkpoint, which may be fine-tuned, or a sentkit model."""

import copy
from abc import ABC, abstractmethod
from pathlib import Path

from transformers import AutoModel, PreTrainedConfig, PreTrainedModel

from sentkit.data.posts import Posts
from sentkit.evaluation.floor import Floor
from sentkit.io.progress import logger
from sentkit.modeling.architectures import get_max_length, make_encoder, set_layer_count
from sentkit.modeling.checkpoint import Checkpoint
from sentkit.modeling.importer import convert_checkpoint
from sentkit.modeling.settings import ImportSettings
from sentkit.modeling.storage import load_config, load_network
from sentkit.runtime.errors import CheckError, InputError, ParameterError, format_parameter
from sentkit.runtime.manifest import TextSettings
from sentkit.runtime.model_directory import MANIFEST, TOKENIZER, ModelDirectory
from sentkit.training.aspect_markers import embed_markers
from sentkit.training.classifier import Classifier
from sentkit.training.recipe import Recipe
from sentkit.training.text import extend_text, is_mostly_chinese, prepare_text, select_default_base
from sentkit.training.vocabulary import embed_added_tokens


class Base(ABC):
    """The encoder of a run, with its tokenizer and text settings for the training posts.

    Attributes:
        name: The pretrained or imported checkpoint from which the encoder derives, at the commit `revision`.
        fingerprint: Differs between bases whose `name` and `revision` do not identify their weights.
        config: The encoder's configuration, with the layers of the recipe.
        max_length: The most tokens that the encoder takes.
        classifier: The fine-tuned model whose heads a run continues, or None.
        has_known_texts: False for a fine-tuned checkpoint, which has no record of its training texts.
    """

    name: str
    revision: str | None
    fingerprint: str = ""
    config: PreTrainedConfig
    max_length: int
    classifier: Classifier | None = None
    has_known_texts: bool = True
    tokenizer_json: str
    text_settings: TextSettings

    def __init__(self, posts: Posts) -> None:
        self._language = "zh" if is_mostly_chinese(posts.texts) else "en"

    @abstractmethod
    def load_encoder(self) -> PreTrainedModel:
        """Return a new copy of the encoder, with an embedding for each token of `tokenizer_json`."""

    def load_baseline(self) -> Floor | None:
        """Return the base's own TF-IDF baseline, if it has one."""
        return None

    def _restrict_layers(self, recipe: Recipe) -> None:
        layer_count = self.config.num_hidden_layers
        if recipe.layers is not None:
            if recipe.layers > layer_count:
                problem = f"must be from 0 to {layer_count} for {recipe.base or self.name}."
                raise ParameterError("layers", recipe.layers, problem)
            set_layer_count(self.config, recipe.layers)


class CheckpointBase(Base):
    """The `checkpoint` that the recipe names, or the default for the language of `posts`."""

    def __init__(self, posts: Posts, recipe: Recipe) -> None:
        super().__init__(posts)
        self.checkpoint = checkpoint = _open_checkpoint(posts, recipe)
        self.name, self.revision = checkpoint.name, checkpoint.revision
        self.config, self.max_length = checkpoint.config, checkpoint.max_length
        self.has_known_texts = not _is_classifier(checkpoint)
        if _is_classifier(checkpoint) and not recipe.new_heads:  # first, because it needs all layers
            self.classifier = _convert_classifier(checkpoint, posts.aspect_column)
        self._restrict_layers(recipe)
        self.tokenizer_json, self.text_settings = prepare_text(checkpoint, posts.inputs, recipe, posts.aspect_column)

    def load_encoder(self) -> PreTrainedModel:
        encoder, missing_weights = self.checkpoint.load_model(AutoModel)
        if required_weights := [name for name in missing_weights if not name.startswith("pooler.")]:
            raise ParameterError("base", self.name, f"has no weight {min(required_weights)}. Choose another encoder.")
        embed_added_tokens(encoder, self.checkpoint.tokenizer_json, self.tokenizer_json, self._language)
        if (aspect := self.text_settings.aspect) and aspect.markers:
            embed_markers(encoder, self.tokenizer_json)
        return encoder


class ModelBase(Base):
    """The sentkit model in `directory`."""

    def __init__(self, posts: Posts, recipe: Recipe, directory: ModelDirectory) -> None:
        super().__init__(posts)
        manifest, base_json = directory.manifest, directory.require_file(TOKENIZER).read_bytes().decode("utf-8")
        self.name, self.revision, self.fingerprint = manifest.base, manifest.revision, directory.fingerprint
        self.config = load_config(directory)
        self.max_length = max(get_max_length(self.config), manifest.text.max_length)
        self._restrict_layers(recipe)
        self.tokenizer_json, self.text_settings = extend_text(
            base_json, manifest.text, posts.texts, recipe, self.max_length
        )
        self._directory, self._model = directory, Classifier(manifest, load_network(directory), base_json)
        self.classifier = None if recipe.new_heads else self._model

    def load_baseline(self) -> Floor | None:
        return Floor.load(self._directory)

    def load_encoder(self) -> PreTrainedModel:
        encoder, weights = make_encoder(copy.deepcopy(self.config)), self._model.network.encoder.state_dict()
        encoder.load_state_dict({name: weights[name] for name in encoder.state_dict()})
        embed_added_tokens(encoder, self._model.tokenizer_json, self.tokenizer_json, self._language)
        return encoder


def find_base_model(recipe: Recipe) -> ModelDirectory | None:
    """Return the sentkit model that `recipe.base` names, or None if it names a checkpoint."""
    if not recipe.base or not Path(recipe.base, MANIFEST).is_file():
        return None
    if recipe.revision:
        raise ParameterError(
            "revision", recipe.revision, f"does not apply to the sentkit model {recipe.base}. Omit it."
        )
    return ModelDirectory(recipe.base)


def open_base(posts: Posts, recipe: Recipe) -> Base:
    """Return the base of `recipe`, whose language and vocabulary `posts` determine."""
    directory = find_base_model(recipe)
    return ModelBase(posts, recipe, directory) if directory else CheckpointBase(posts, recipe)


def _open_checkpoint(posts: Posts, recipe: Recipe) -> Checkpoint:
    try:
        return Checkpoint(str(recipe.base or "") or select_default_base(posts.texts), recipe.revision)
    except InputError as error:
        if recipe.base:
            raise
        raise InputError(
            f"{error} It is the default encoder: name another, or a local copy, with {format_parameter('base')}."
        ) from error


def _is_classifier(checkpoint: Checkpoint) -> bool:
    adapter = checkpoint.adapter
    class_names = [adapter.task_type] if adapter else checkpoint.config_fields.get("architectures") or ()
    return any(str(name).endswith(("ForSequenceClassification", "SEQ_CLS")) for name in class_names)


def _convert_classifier(checkpoint: Checkpoint, aspect_column: str | None) -> Classifier | None:
    """Return the classifier in `checkpoint`, or None if sentkit cannot run its head."""
    try:
        manifest, network = convert_checkpoint(checkpoint, ImportSettings(aspect_column=aspect_column))
    except (InputError, CheckError) as error:
        logger.warning("Training new heads, because that of %s cannot be used. %s", checkpoint.name, error)
        return None
    return Classifier(manifest, network, checkpoint.tokenizer_json)
