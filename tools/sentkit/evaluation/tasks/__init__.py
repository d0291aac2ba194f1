"""The statistics that depend on a head's task and that a server does not need, so that no release has them."""

from sentkit.evaluation.tasks.base import Evaluator
from sentkit.evaluation.tasks.multiclass import MulticlassEvaluator
from sentkit.evaluation.tasks.multilabel import MultilabelEvaluator
from sentkit.evaluation.tasks.regression import RegressionEvaluator
from sentkit.runtime.manifest import Head

EVALUATORS: dict[str, type[Evaluator]] = {
    "multiclass": MulticlassEvaluator,
    "multilabel": MultilabelEvaluator,
    "regression": RegressionEvaluator,
}


def create_evaluator(head: Head) -> Evaluator:
    """Return the evaluator for the task of `head`."""
    return EVALUATORS[head.task](head)
