"""Fine-tuning a base, once or for each fold of a cross-validation."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sentkit.data.partition import EXCLUDED, partition_posts
from sentkit.data.posts import Posts
from sentkit.io.progress import logger
from sentkit.modeling.conversion import create_network, describe_path
from sentkit.modeling.hierarchy import HierarchicalPooler
from sentkit.modeling.network import Network
from sentkit.runtime.errors import ParameterError
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.training.aspect_markers import find_marker_ids
from sentkit.training.bases import Base, open_base
from sentkit.training.inherited_heads import HeadPlan, copy_head_weights
from sentkit.training.max_length import warn_about_truncation
from sentkit.training.objective import AspectObjective, Objective, SupervisedObjective, initialize_output_biases
from sentkit.training.optimizer import get_encoder_learning_rate
from sentkit.training.recipe import Recipe
from sentkit.training.resume import History, TrainingCheckpoint
from sentkit.training.splits import TrainingSplits
from sentkit.training.trainer import Trainer
from sentkit.training.validation import Validation
from sentkit.training.vocabulary import find_sentence_end_ids

Weights = Mapping[str, Tensor]
_CONTINUED_RATE_FACTOR = 1 / 3


class FineTuning:
    """The base, tokenizer and manifest that all runs for one model share."""

    def __init__(self, posts: Posts, plan: HeadPlan, recipe: Recipe, base: Base | None = None) -> None:
        """Prepare to train the heads of `plan` on `base`, which by default is `open_base` of `posts` and `recipe`."""
        self.base = base = base or open_base(posts, recipe)
        self.plan, self.recipe = plan, replace(recipe, base=recipe.base or base.name)
        logger.info("%s", describe_path(base.config))
        warn_about_truncation(base.tokenizer_json, base.text_settings, posts.inputs, base.max_length)
        self.manifest = Manifest(base=base.name, revision=base.revision, text=base.text_settings, heads=plan.heads)
        self.tokenizer = Tokenizer(base.tokenizer_json, base.text_settings)

    def make_validation(self, posts: Posts) -> Validation:
        """Return `posts` tokenised, with their targets."""
        return Validation(self.manifest, self.tokenizer(posts.inputs), posts.encode_targets(self.manifest.heads))

    def fit_network(
        self,
        posts: Posts,
        validation: Validation,
        output_directory: Path,
        run_label: str = "final",
        initial_weights: Weights | None = None,
    ) -> tuple[Network, History]:
        """Train on `posts`, or resume the run for `output_directory`. Return the network and its history.

        `initial_weights` replace those of the base.
        """
        tokens, targets = self.tokenizer(posts.inputs), posts.encode_targets(self.manifest.heads)
        network = self.load_network(self.manifest)
        initialize_output_biases(network, self.manifest, targets)
        copy_head_weights(network, self.plan, self.base)
        network.load_state_dict(initial_weights or {}, strict=False)
        arguments, aspect = (self.manifest, network, tokens, targets, self.recipe), self.manifest.text.aspect
        objective = (
            AspectObjective(*arguments, marker_ids=find_marker_ids(self.base.tokenizer_json))
            if aspect and aspect.markers and network.is_packed and network.first_tokens_only
            else SupervisedObjective(*arguments)
        )
        arrays = [targets, *(tensor.cpu().numpy() for tensor in (initial_weights or {}).values())]
        return network, self.run_objective(objective, validation, output_directory, run_label, arrays)

    def run_objective(
        self,
        objective: Objective,
        validation: Validation | None,
        output_directory: Path,
        run_label: str,
        arrays: list[np.ndarray[Any, Any]],
        is_single_pass: bool = False,
    ) -> History:
        """Minimise `objective`, which `arrays` distinguish from others on the same tokens.

        With `is_single_pass`, the run has one epoch, and no FGM or moving average.
        """
        recipe, arrays = self.recipe, [objective.tokens.flatten_ids(), *arrays]
        if validation:
            arrays += [validation.tokens.flatten_ids(), validation.targets]
        if is_single_pass:
            recipe = replace(recipe, epochs=1, fgm=0.0, ema=0.0, dropout=recipe.dropout is not False)
        if self._is_continuing() and not recipe.learning_rate:
            rate = _CONTINUED_RATE_FACTOR * get_encoder_learning_rate(recipe, objective.network)
            recipe = replace(recipe, learning_rate=rate)
        # The settings that are reset here do not affect the weights, so changing them does not prevent a resume.
        settings = repr(replace(recipe, thresholds=False, folds=None, report_to=(), unlabelled_methods=()))
        checkpoint = TrainingCheckpoint(
            output_directory,
            (settings + self.manifest.model_dump_json() + self.base.fingerprint).encode(),
            *(hashlib.sha256(array.tobytes()).digest() for array in arrays),
        )
        return Trainer(objective, recipe, validation, checkpoint).run_training(run_label)

    def cross_validate(self, splits: TrainingSplits, validation: Validation, output_directory: Path) -> list[float]:
        """Return the score on each of the recipe's folds of `splits.posts`, after training on the other folds.

        `validation` selects the best epoch, so that a fold does not influence the network that it scores.
        """
        if not (fold_count := self.recipe.folds):
            return []
        posts, scores = splits.posts, []
        fold_ids = partition_posts(posts, [1 / fold_count] * fold_count, self.recipe.seed)
        fold_ids = np.where(splits.base_texts.find_rows(posts.texts), fold_count, fold_ids)  # never scored
        if len(set(fold_ids) - {EXCLUDED, fold_count}) < fold_count:
            raise ParameterError(
                "folds", fold_count, f"is too many for the distinct new texts or groups of {posts.source}."
            )
        for fold_id in range(fold_count):
            training_posts = posts.select_rows(np.flatnonzero((fold_ids != fold_id) & (fold_ids != EXCLUDED)))
            training_posts = splits.add_replayed_posts(training_posts, self.plan, self.base.classifier, self.recipe)
            network, _ = self.fit_network(training_posts, validation, output_directory, f"fold{fold_id + 1}")
            test_posts = posts.select_rows(np.flatnonzero(fold_ids == fold_id))
            scores.append(self.make_validation(test_posts).compute_score(network))
            logger.info("Fold %d of %d: %s %.4f", fold_id + 1, fold_count, validation.score_name, scores[-1])
        return scores

    def load_network(self, manifest: Manifest) -> Network:
        """Return the base's encoder with untrained heads for `manifest`."""
        torch.manual_seed(self.recipe.seed)
        network = create_network(self.base.load_encoder(), manifest)
        for module in network.modules():
            if isinstance(module, HierarchicalPooler):
                module.ends_sentence[find_sentence_end_ids(self.base.tokenizer_json)] = 1
        return network

    def _is_continuing(self) -> bool:
        """Return whether every weight but a new token's is already fine-tuned."""
        classifier, indices = self.base.classifier, self.plan.base_indices
        if not classifier or classifier.network.layer_count != self.base.config.num_hidden_layers:
            return False
        base_heads = {name: classifier.manifest.heads[index] for name, index in indices.items()}
        return all(
            (base_head := base_heads.get(head.name))
            and (base_head.kind, len(base_head.labels)) == (head.kind, len(head.labels))
            for head in self.plan.heads
        )
