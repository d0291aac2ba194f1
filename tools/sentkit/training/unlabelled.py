"""Trying each method that learns from unlabelled posts, and keeping those that validation accepts."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from sentkit.data.generated_aspects import AspectGenerator
from sentkit.data.post_files import read_tuning_posts
from sentkit.data.posts import Posts
from sentkit.data.sampling import make_text_key, sample_posts
from sentkit.data.settings import ReadOptions
from sentkit.evaluation.calibration import calibrated
from sentkit.evaluation.floor import Floor
from sentkit.io.progress import logger
from sentkit.modeling.network import Network
from sentkit.runtime.aspects import ModelInput
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.packing import FloatArray
from sentkit.settings import PostsSource
from sentkit.training.classifier import Classifier
from sentkit.training.fine_tuning import FineTuning, Weights
from sentkit.training.masked_lm import pretrain_encoder
from sentkit.training.processes import broadcast_from_main_process
from sentkit.training.recipe import UnlabelledMethod
from sentkit.training.report import MethodTrial
from sentkit.training.resume import History
from sentkit.training.self_training import SoftLabelObjective, fit_baseline_weights
from sentkit.training.splits import TrainingSplits
from sentkit.training.validation import Validation

MAX_UNLABELLED_POST_COUNT = 100_000


@dataclass(frozen=True)
class Candidate:
    """A fine-tuned and calibrated model, with its `logits` and `score` on the validation posts."""

    classifier: Classifier
    history: History
    logits: FloatArray
    score: float


def read_unlabelled_posts(
    source: PostsSource, options: ReadOptions, fine_tuning: FineTuning, splits: TrainingSplits
) -> Posts:
    """Return a sample of the posts of `source` that are distinct after cleaning, and not among those of `splits`."""
    manifest, seed = fine_tuning.manifest, fine_tuning.recipe.seed
    posts = replace(read_tuning_posts(source, options, manifest), labels={}, groups=None)
    posts, cleaner = sample_posts(posts, MAX_UNLABELLED_POST_COUNT, seed), manifest.text.cleaner
    excluded_keys = {make_text_key(cleaner(text)) for text in ("", *splits.posts.texts, *splits.validation_posts.texts)}
    keys = [make_text_key(cleaner(text)) for text in posts.texts]
    rows = {
        (key, posts.aspects and posts.aspects[row]): row for row, key in enumerate(keys) if key not in excluded_keys
    }
    if not rows:
        raise InputError(
            f"Every text of {posts.source} is also among the labelled posts, or is empty after cleaning. "
            f"Pass other posts as {format_parameter('unlabelled')}."
        )
    return AspectGenerator(manifest.text, [splits.posts], seed).add_aspects(posts.select_rows(rows.values()))


@dataclass(frozen=True)
class Search:
    """Fine-tunings on the labelled `posts` from different initial weights. Each resumes from its own checkpoint."""

    fine_tuning: FineTuning
    posts: Posts
    validation_posts: Posts
    validation: Validation
    output_directory: Path

    def fit_candidate(self, run_label: str, initial_weights: Weights | None = None) -> Candidate:
        """Fine-tune from `initial_weights`, or from those of the base."""
        arguments = self.validation, self.output_directory, run_label, initial_weights
        return self._make_candidate(*self.fine_tuning.fit_network(self.posts, *arguments))

    def try_methods(
        self, best: Candidate, baseline: Floor, unlabelled_posts: Posts
    ) -> tuple[Candidate, list[MethodTrial]]:
        """Return the best of `best` and the candidates of the recipe's methods, and a record of each method."""
        inputs, recipe, trials = [*unlabelled_posts.inputs, *self.posts.inputs], self.fine_tuning.recipe, []
        for method in (name for name in get_args(UnlabelledMethod) if name in recipe.unlabelled_methods):
            candidate = (
                self._fit_masked_lm(inputs) if method == "masked-lm" else self._fit_student(best, baseline, inputs)
            )
            if candidate is None:
                logger.info("Skipping %s: %s is not a masked language model", method, recipe.base)
                continue
            is_kept = self.validation.accepts_change(best.logits, candidate.logits)
            trials.append(
                MethodTrial(
                    method=method,
                    posts=len(unlabelled_posts),
                    score_before=best.score,
                    score=candidate.score,
                    kept=is_kept,
                )
            )
            logger.info("%s", trials[-1].format_line(self.validation.score_name))
            best = candidate if is_kept else best
        return best, trials

    def _fit_masked_lm(self, inputs: list[ModelInput]) -> Candidate | None:
        if self.fine_tuning.plan.base_indices:  # it would undo the base's fine-tuning
            return None
        weights = pretrain_encoder(self.fine_tuning, inputs, self.output_directory)
        return self.fit_candidate("after-masked-lm", weights) if weights else None

    def _fit_student(self, teacher: Candidate, baseline: Floor, inputs: list[ModelInput]) -> Candidate:
        """Return a copy of `teacher` after one pass over `inputs`, with the labels that it and `baseline` give."""
        fine_tuning, manifest = self.fine_tuning, self.fine_tuning.manifest
        margins = baseline.compute_margins(self.validation_posts.inputs)
        factors = fit_baseline_weights(manifest, teacher.logits, margins, self.validation.targets)
        logger.debug("Weights of the baseline: %s", factors)
        teacher_logits = teacher.classifier.compute_logits(inputs) + factors * baseline.compute_margins(inputs)
        network, weights = fine_tuning.load_network(manifest), teacher.classifier.network.state_dict()
        network.load_state_dict(weights)
        objective = SoftLabelObjective(
            manifest, network, fine_tuning.tokenizer(inputs), teacher_logits, fine_tuning.recipe
        )
        arrays = [factors, *(tensor.cpu().numpy() for tensor in weights.values())]
        history = fine_tuning.run_objective(
            objective, self.validation, self.output_directory, "self-training", arrays, is_single_pass=True
        )
        return self._make_candidate(network, history)

    def _make_candidate(self, network: Network, history: History) -> Candidate:
        fine_tuning, validation = self.fine_tuning, self.validation
        logits = broadcast_from_main_process(validation.compute_logits(network))
        manifest = calibrated(fine_tuning.manifest, logits, validation.targets, fine_tuning.recipe.thresholds)
        classifier = Classifier(manifest, network, fine_tuning.base.tokenizer_json)
        return Candidate(classifier, history, logits, validation.score_logits(logits))
