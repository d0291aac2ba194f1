"""Which predictions count as negative: by their labels, or by a cutoff on their scores."""

from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, func, or_, select
from sqlalchemy.sql.elements import ColumnElement

from sentkit.monitor import schema
from sentkit.monitor.labels import collect_head_labels
from sentkit.monitor.polarity import UnknownPolarityError, find_negative_labels
from sentkit.monitor.rows import match_ids
from sentkit.monitor.scope import Scope
from sentkit.monitor.settings import SentimentSelection
from sentkit.runtime.errors import ParameterError, format_parameter

_predictions = schema.predictions.c


@dataclass(frozen=True)
class NegativeRule:
    """A prediction is negative if it has one of `labels`, or a score under `below` or over `above`."""

    labels: list[str]
    label_ids: frozenset[int]
    """The rows of the table of labels that are, or that contain, one of `labels`."""
    below: float | None = None
    above: float | None = None

    def build_condition(self) -> ColumnElement[bool]:
        """Return the condition that a row of the table of predictions is negative."""
        conditions = [match_ids(_predictions.label_id, self.label_ids)]
        conditions += [] if self.below is None else [_predictions.score < self.below]
        conditions += [] if self.above is None else [_predictions.score > self.above]
        return or_(*conditions)

    def build_ordering(self) -> list[ColumnElement[Any]]:
        """Return the sort keys that put the most negative predictions first."""
        by_score = [] if self.below is None else [_predictions.score.asc()]
        by_score += [] if self.above is None else [_predictions.score.desc()]
        return [_predictions.confidence.desc(), *by_score]


def describe_cutoff(below: float | None, above: float | None) -> str:
    """Return the phrase for the scores that are negative by `below` or `above`, or "" if both are None."""
    if below is not None:
        return f"score below {below:g}"
    return "" if above is None else f"score above {above:g}"


def resolve_negative_rule(connection: Connection, scope: Scope, selection: SentimentSelection) -> NegativeRule:
    """Return the rule of `selection` for the head of `scope`. Raise UnknownPolarityError if it cannot be inferred.

    A score is never inferred to be negative: its scale is the user's, and a high one can mean pleased or furious.
    """
    below, above = selection.negative_below, selection.negative_above
    parameter, cutoff = ("negative_below", below) if above is None else ("negative_above", above)
    cutoff_options = f"{format_parameter('negative_below')} or {format_parameter('negative_above')}"
    if below is not None and above is not None:
        raise ParameterError(parameter, cutoff, f"cannot be combined with another cutoff. Give {cutoff_options}.")
    if cutoff is not None and not scope.has_scores:
        problem = f"needs a regression head. Set {format_parameter('head')}, or use {format_parameter('negative')}."
        raise ParameterError(parameter, cutoff, problem)
    labels = [label for label in scope.labels.values() if not label.is_score]
    if selection.negative and not labels:
        raise ParameterError("negative", selection.negative, f"does not apply to a score. Use {cutoff_options}.")
    if cutoff is None and scope.has_scores:
        head = next(label.head for label in scope.labels.values() if label.is_score)
        raise UnknownPolarityError(
            f'The head "{head}" predicts a score{_describe_score_range(connection, scope)}. '
            f"Set which scores are negative with {cutoff_options}."
        )
    members = {label_id: label.members for label_id, label in scope.labels.items()}
    corrected_labels = [name for label in labels if label.is_correction for name in label.members]
    names = find_negative_labels(list(collect_head_labels(labels).values()), selection.negative, corrected_labels)
    return NegativeRule(
        list(dict.fromkeys(name for label_names in members.values() for name in label_names if name in names)),
        frozenset(label_id for label_id, label_names in members.items() if not names.isdisjoint(label_names)),
        below,
        above,
    )


def exclude_unrelated_releases(connection: Connection, scope: Scope, selection: SentimentSelection) -> Scope:
    """Return `scope` without the releases that have no post in it, and for which `selection` defines no polarity."""
    releases = {label.model_release for label in scope.labels.values()}
    excluded_releases = set()
    if selection.negative_below is None and selection.negative_above is None:
        excluded_releases = {label.model_release for label in scope.labels.values() if label.is_score}
    labels = [label for label in scope.labels.values() if not label.is_score]
    all_names = [name for label in labels for name in label.members]
    for (release, _), names in collect_head_labels(labels).items():
        try:
            find_negative_labels([names], selection.negative, all_names)
        except UnknownPolarityError:
            excluded_releases.add(release)
    if excluded_releases:
        label_ids = connection.scalars(select(_predictions.label_id).where(*scope.build_conditions()).distinct())
        excluded_releases -= {scope.labels[label_id].model_release for label_id in label_ids}
    if excluded_releases == releases:  # so that the error of `resolve_negative_rule` names the missing setting
        return scope
    included = {key: label for key, label in scope.labels.items() if label.model_release not in excluded_releases}
    return replace(scope, labels=included)


def _describe_score_range(connection: Connection, scope: Scope) -> str:
    query = select(func.min(_predictions.score), func.max(_predictions.score)).where(*scope.build_conditions())
    min_score, max_score = connection.execute(query).one()
    return "" if min_score is None else f", here from {min_score:.3g} to {max_score:.3g}"
