"""The check of topics against their history or a threshold, with one notification for each incident."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import get_args

from sqlalchemy import Connection

from sentkit.io.progress import logger
from sentkit.monitor.alert import Alert, Change, TopicAlert
from sentkit.monitor.check_window import CheckWindow, count_future_posts, resolve_check_window
from sentkit.monitor.database import Database
from sentkit.monitor.detection import Metric, detect_rises
from sentkit.monitor.history import list_windows, load_window_counts
from sentkit.monitor.incidents import NO_TOPIC_ID, Incident, claim_incidents, load_incidents, release_claim
from sentkit.monitor.negative_rule import NegativeRule, exclude_unrelated_releases, resolve_negative_rule
from sentkit.monitor.queries import TopicCount, count_by_topic, count_mostly_unknown
from sentkit.monitor.schema import compute_digest
from sentkit.monitor.scope import Scope, parse_duration, resolve_scope
from sentkit.monitor.settings import CheckSettings
from sentkit.monitor.timezones import format_iso_time
from sentkit.monitor.webhook import Webhook
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.tasks.labels import normalize_name


@dataclass(frozen=True)
class CheckResult:
    """The fields after `alert` are JSON keys of `monitor check`."""

    alert: Alert
    """Has every topic that fails, including those of earlier notifications."""
    judged: int
    """The number of topics with at least `min_posts` posts."""
    too_small: int
    """The number of topics with fewer."""
    mostly_unknown: int
    """The number of posts that were left out because they are mostly unknown tokens."""
    without_history: int = 0
    """The number of `judged` topics with too few earlier posts for a baseline of their own."""
    without_baseline: int = 0
    """The number of those that could not be compared with other posts either, and so cannot fail."""
    notified: tuple[str, ...] = ()
    """The topics that this check sent to the webhook."""
    notified_stale: bool = False
    """Whether this check notified the webhook that the data is stale."""
    undelivered: str | None = None
    """The error message, if the delivery failed."""


@dataclass(frozen=True)
class _Findings:
    failing: list[TopicAlert]
    ongoing: set[tuple[int, Metric]]
    """The topic ids and metrics whose incidents continue. Few posts, as at night, do not end an incident."""
    without_history: int = 0
    without_baseline: int = 0


def check_topics(database_url: str, settings: CheckSettings, webhook: Webhook | None = None) -> CheckResult:
    """Return the topics at `database_url` that fail `settings`, and notify `webhook` of new incidents.

    Without a webhook, nothing is written to the database.
    """
    with Database(database_url) as database:
        with database.begin_read() as connection:
            scope = resolve_scope(connection, settings)
            window = resolve_check_window(connection, scope, settings)
            scope = replace(scope, since=window.since, until=window.until)
            scope = exclude_unrelated_releases(connection, scope, settings)
            rule = resolve_negative_rule(connection, scope, settings)
            topics = count_by_topic(connection, scope, rule)
            mostly_unknown_count = count_mostly_unknown(connection, scope)
            _log_window_warnings(connection, is_empty=not topics and not mostly_unknown_count)
            watch_keys = _WatchKeys(settings, scope, window, webhook) if webhook else None
            stored = set(load_incidents(connection, watch_keys.list_keys())) if watch_keys else set()
            if settings.threshold is None:
                incident_ids = {incident.topic_id for incident in stored}
                findings = _compare_with_history(connection, scope, rule, window, topics, settings, incident_ids)
            else:
                findings = _compare_with_threshold(topics, settings.threshold, settings.min_posts)
        alert = Alert(
            settings.threshold,
            settings.min_posts,
            format_iso_time(window.since, window.zone),
            findings.failing,
            settings.negative_below,
            settings.negative_above,
            tuple(settings.aspects),
            window.staleness,
        )
        judged_count = sum(topic.posts >= settings.min_posts for topic in topics)
        result = CheckResult(
            alert,
            judged_count,
            len(topics) - judged_count,
            mostly_unknown_count,
            findings.without_history,
            findings.without_baseline,
        )
        if not webhook or not watch_keys:
            return result
        ongoing = {Incident(watch_keys.by_metric[metric], topic_id) for topic_id, metric in findings.ongoing}
        return _notify_new_incidents(database, result, webhook, watch_keys, stored - ongoing)


def _log_window_warnings(connection: Connection, is_empty: bool) -> None:
    if is_empty:
        logger.warning(
            "No post is in this window. Check %s, and that `sentkit monitor ingest` still runs",
            format_parameter("since"),
        )
    if future_count := count_future_posts(connection):
        logger.warning(
            "Left out %d posts that are dated in the future. If their time zone is wrong, ingest them again with %s",
            future_count,
            format_parameter("timezone"),
        )


def _compare_with_threshold(topics: Sequence[TopicCount], threshold: float, min_posts: int) -> _Findings:
    topics = [topic for topic in topics if topic.negative_share > threshold]
    failing = [TopicAlert(**vars(topic)) for topic in topics if topic.posts >= min_posts]
    return _Findings(failing, {(topic.id, "negative_share") for topic in topics})


def _compare_with_history(
    connection: Connection,
    scope: Scope,
    rule: NegativeRule,
    window: CheckWindow,
    topics: Sequence[TopicCount],
    settings: CheckSettings,
    incident_ids: Container[int],
) -> _Findings:
    """Test those `topics` that have enough posts to fail, or that are in `incident_ids` and so may be ongoing."""
    topics = [topic for topic in topics if topic.posts >= settings.min_posts or topic.id in incident_ids]
    detection = detect_rises(load_window_counts(connection, scope, rule, window, topics), settings.min_posts)
    (bounds, _), changes = list_windows(window), defaultdict(list)
    for rise in detection.rises:
        topic = topics[rise.topic_index]
        value = topic.posts if rise.metric == "volume" else topic.negative_share
        since = format_iso_time(bounds[rise.onset_index][0], window.zone)
        changes[topic].append(Change(rise.metric, value, rise.baseline, value - rise.baseline, rise.reference, since))
    return _Findings(
        [TopicAlert(**vars(topic), changes=tuple(changes[topic])) for topic in topics if topic in changes],
        {(topics[index].id, metric) for index, metric in detection.ongoing},
        detection.without_history,
        detection.without_baseline,
    )


def compute_watch_key(settings: CheckSettings, scope: Scope, webhook: Webhook) -> bytes:
    """Return the stored key that separates the incidents of checks with different `settings`, `scope` or `webhook`.

    `since` is part of it only as a duration, because a script may compute another date for every run.
    """
    # Omitted at their defaults, so that the keys of schema versions 1 and 2 stay valid.
    added_parts = [settings.negative_below, settings.negative_above, scope.aspect_topic_ids, scope.groups_by_aspect]
    return compute_digest(
        webhook.fingerprint,
        settings.threshold,
        settings.min_posts,
        parse_duration(settings.since),
        sorted(scope.topic_ids),
        normalize_name(settings.head or ""),
        sorted(map(normalize_name, settings.negative)),
        *([] if added_parts == [None, None, [], False] else added_parts),
    )


class _WatchKeys:
    """The keys of one check's incidents. A topic has an incident for each metric, and stale data is one more."""

    def __init__(self, settings: CheckSettings, scope: Scope, window: CheckWindow, webhook: Webhook) -> None:
        key = compute_watch_key(settings, scope, webhook)
        key = compute_digest(key.hex(), window.until_key) if window.until_key else key
        self.by_metric: dict[Metric, bytes] = {
            metric: key if metric == "negative_share" else compute_digest(key.hex(), metric)
            for metric in get_args(Metric)
        }
        # Checks of different topics or thresholds share this one, so that a webhook is notified once.
        self.stale_incident = Incident(compute_digest(webhook.fingerprint, "stale", window.staleness_key), NO_TOPIC_ID)

    def list_keys(self) -> list[bytes]:
        return [*self.by_metric.values(), self.stale_incident.watch]

    def collect_topic_incidents(self, topic: TopicAlert) -> set[Incident]:
        metrics: list[Metric] = [change.metric for change in topic.changes] or ["negative_share"]
        return {Incident(self.by_metric[metric], topic.id) for metric in metrics}

    def collect_incidents(self, alert: Alert) -> set[Incident]:
        stale_incidents = {self.stale_incident} if alert.stale else set()
        return stale_incidents.union(*map(self.collect_topic_incidents, alert.topics))


def _notify_new_incidents(
    database: Database, result: CheckResult, webhook: Webhook, watch_keys: _WatchKeys, inactive: set[Incident]
) -> CheckResult:
    """Notify `webhook` of the incidents of `result` that are new. Those of `inactive` end unless they fail."""
    alert, failing = result.alert, watch_keys.collect_incidents(result.alert)
    claim = claim_incidents(database, failing, inactive - failing)
    if claim.is_blocked:
        result = replace(result, undelivered="another check has not finished sending. The next check tries again")
    if not claim.incidents:
        return result
    new_topics = [topic for topic in alert.topics if claim.incidents & watch_keys.collect_topic_incidents(topic)]
    stale = alert.stale if watch_keys.stale_incident in claim.incidents else None
    completed: set[Incident] = set()
    try:
        delivery = webhook.send_alert(replace(alert, topics=new_topics, stale=stale))
        completed = claim.incidents - watch_keys.collect_incidents(delivery.pending)
    finally:
        release_claim(database, claim, completed)
    return replace(
        result,
        notified=tuple(topic.topic for message in delivery.messages for topic in message.topics),
        notified_stale=any(message.stale for message in delivery.messages),
        undelivered=delivery.error or result.undelivered,
    )
