"""Training a model from labelled posts, and writing its directory."""

from dataclasses import replace
from pathlib import Path

from sentkit.data.heads import make_head
from sentkit.data.posts import read_posts
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.data.trained_texts import TrainedTexts
from sentkit.io.model_files import check_model_destination, check_private_root
from sentkit.io.progress import logger
from sentkit.modeling.storage import save_model
from sentkit.runtime.distributions import compute_reference_distributions
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.tasks import create_task, split_targets
from sentkit.settings import PathLike, PostsSource
from sentkit.training.assessment import assess_candidate
from sentkit.training.baseline import select_baseline
from sentkit.training.bases import find_base_model, open_base
from sentkit.training.fine_tuning import FineTuning
from sentkit.training.inherited_heads import make_base_schema, plan_heads
from sentkit.training.processes import run_on_main_process
from sentkit.training.recipe import Recipe
from sentkit.training.report import MethodTrial, TrainingReport
from sentkit.training.resume import delete_checkpoints
from sentkit.training.splits import TrainingSplits, make_stored_splits, make_training_splits
from sentkit.training.tracking import check_trackers_installed
from sentkit.training.unlabelled import Search, read_unlabelled_posts


def train(
    data: PostsSource,
    output_directory: PathLike,
    recipe: Recipe | None = None,
    *,
    valid: PostsSource | None = None,
    unlabelled: PostsSource | None = None,
    options: ReadOptions | None = None,
    overwrite: bool = False,
) -> ModelDirectory:
    """Fine-tune a model, or resume an interrupted run, and return its model directory.

    Args:
        data: The labelled posts.
        output_directory: The model directory to write.
        recipe: The training settings.
        valid: The validation posts. By default, a tenth of `data` is held out.
        unlabelled: Further posts, for the recipe's `unlabelled_methods`.
        options: How the posts are read.
        overwrite: Whether to replace a model that is already in `output_directory`.
    """
    output_directory, recipe, options = Path(output_directory), recipe or Recipe(), options or ReadOptions()
    check_trackers_installed(recipe.report_to)
    paths = [value for value in vars(recipe).values() if isinstance(value, Path)]
    destination = check_model_destination(output_directory, [data, valid, unlabelled, recipe.base, *paths], overwrite)
    check_private_root()
    fine_tuning, splits = _prepare_run(data, valid, recipe, options)
    options = replace(options, group_column=None)
    unlabelled_posts = None if unlabelled is None else read_unlabelled_posts(unlabelled, options, fine_tuning, splits)
    validation = fine_tuning.make_validation(splits.validation_posts)
    _log_posts(fine_tuning, splits)
    fold_scores = fine_tuning.cross_validate(splits, validation, output_directory)
    posts = splits.add_replayed_posts(splits.posts, fine_tuning.plan, fine_tuning.base.classifier, recipe)
    search = Search(fine_tuning, posts, splits.validation_posts, validation, output_directory)
    baseline = select_baseline(fine_tuning, splits)
    candidate, trials = search.fit_candidate("final"), list[MethodTrial]()
    if unlabelled_posts:
        candidate, trials = search.try_methods(candidate, baseline, unlabelled_posts)
    assessment = assess_candidate(candidate, baseline, fine_tuning, splits)

    def save_outputs() -> None:
        manifest, network = candidate.classifier.manifest, candidate.classifier.network
        inputs = splits.validation_posts.inputs
        reference = compute_reference_distributions(manifest, fine_tuning.tokenizer, inputs, candidate.logits)
        report = TrainingReport(
            recipe=recipe,
            posts=len(splits.posts),
            validation_posts=len(splits.validation_posts),
            history=candidate.history,
            floor_macro_f1=assessment.baseline_score,
            folds=fold_scores,
            score_name=validation.score_name,
            base_score=assessment.base_score,
            trials=tuple(trials),
            failures=tuple(assessment.failures),
            warnings=tuple(assessment.warnings),
        )
        save_model(
            destination,
            manifest.model_copy(update={"reference": reference}),
            network,
            fine_tuning.base.tokenizer_json,
            make_stored_splits(splits.all_posts, splits.validation_posts, recipe.seed),
            [report.write_json],
            baseline,
            splits.base_texts.merge_with(TrainedTexts.from_texts(splits.posts.texts, fine_tuning.base.has_known_texts)),
        )
        delete_checkpoints(output_directory)

    run_on_main_process(save_outputs)
    return ModelDirectory(output_directory)


def _prepare_run(
    data: PostsSource, valid: PostsSource | None, recipe: Recipe, options: ReadOptions
) -> tuple[FineTuning, TrainingSplits]:
    base_model = find_base_model(recipe)
    schema = make_base_schema(base_model.manifest, options, recipe) if base_model else Schema()
    posts = read_posts(data, options, schema)
    if not recipe.base:  # before the default encoder is downloaded
        for name in posts.labels:
            make_head(posts, name)
    validation_posts = None
    if valid is not None:
        validation_posts = read_posts(valid, replace(options, group_column=None), schema if schema.labels else posts)
    base = open_base(posts, recipe)
    plan = plan_heads(posts, base, recipe)
    validation_posts = None if validation_posts is None else plan.rename_columns(validation_posts)
    splits = make_training_splits(plan.rename_columns(posts), validation_posts, plan, base_model, recipe.seed)
    return FineTuning(splits.posts, plan, recipe, base), splits


def _log_posts(fine_tuning: FineTuning, splits: TrainingSplits) -> None:
    heads, counts = fine_tuning.manifest.heads, (len(splits.posts), len(splits.validation_posts))
    logger.info("Fine-tuning %s on %d posts, validating on %d", fine_tuning.recipe.base, *counts)
    for task, y_true in zip(
        map(create_task, heads), split_targets(heads, splits.posts.encode_targets(heads)), strict=True
    ):
        label_counts = task.count_labels(y_true[task.find_labelled_rows(y_true)])
        listing = ", ".join(f"{label} {count}" for label, count in label_counts.items())
        logger.info("Posts for %s (%s): %s", task.head.name, task.name, listing)
