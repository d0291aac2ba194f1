"""What a check has found, as text and as JSON."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from sentkit.monitor.detection import Metric, Reference
from sentkit.monitor.negative_rule import describe_cutoff
from sentkit.monitor.queries import TopicCount

# These keep a message well under the 20 KB limit of DingTalk and Feishu.
MAX_NAMED_TOPICS = 20
_MAX_TOPIC_LENGTH = 80
_WITHHELD_NAME = "(name withheld)"


@dataclass(frozen=True)
class Change:
    """A rise of `metric` from `baseline` to `value`. The fields are JSON keys."""

    metric: Metric
    value: float
    baseline: float
    increase: float
    reference: Reference
    since: str
    """The start of the first window of the rise."""

    def to_text(self, window_since: str | None) -> str:
        """Return what changed and by how much, and since when if that is before `window_since`."""
        if self.metric == "volume":
            ratio = f"{self.value / self.baseline:.1f} times its" if self.baseline else "up from its"
            text = f"volume {self.value:.0f} posts, {ratio} usual {round(self.baseline, 1):g}"
        else:
            source = "its usual" if self.reference == "history" else "the other posts'"
            text = f"negative share {self.value:.1%}, {100 * self.increase:.1f} points above"
            text += f" {source} {self.baseline:.1%}"
        return text if self.since == window_since else f"{text}, since {self.since[:10]}"


@dataclass(frozen=True)
class TopicAlert(TopicCount):
    changes: tuple[Change, ...] = ()
    """Empty in a check against a threshold."""

    def to_dict(self) -> dict[str, Any]:
        """Return the topic as a JSON object."""
        keys = ("topic", "posts", "negative", "negative_share", "mean_score")
        values = {key: value for key in keys if (value := getattr(self, key)) is not None}
        return values | ({"changes": [vars(change) for change in self.changes]} if self.changes else {})


@dataclass(frozen=True)
class Alert:
    """The fields are JSON keys, of `monitor check` and of the webhook. Those with a default are omitted at it."""

    threshold: float | None
    """None in a check against each topic's history."""
    min_posts: int
    since: str | None
    topics: list[TopicAlert]
    negative_below: float | None = None
    negative_above: float | None = None
    aspects: tuple[str, ...] = ()
    stale: str | None = None
    """Why the data is stale."""

    @property
    def is_empty(self) -> bool:
        return not self.topics and not self.stale

    def withhold_names(self) -> Self:
        """Return this alert without the names of its topics and aspects, which are the only text that users wrote."""
        topics = [replace(topic, topic=_WITHHELD_NAME) for topic in self.topics]
        return replace(self, topics=topics, aspects=(_WITHHELD_NAME,) if self.aspects else ())

    def to_text(self, max_topics: int = MAX_NAMED_TOPICS) -> str:
        """Return the chat message, with a line for `max_topics` topics. Its "sentkit" can be a bot's keyword."""
        lines = [f"sentkit: the data is stale: {self.stale}"] if self.stale else []
        if self.topics:
            lines += [self._format_heading(), *map(self.format_topic, self.topics[:max_topics])]
        if (omitted_count := len(self.topics) - max_topics) > 0:
            lines.append(f"and {omitted_count} more")
        return "\n".join(lines)

    def _format_heading(self) -> str:
        cutoff = describe_cutoff(self.negative_below, self.negative_above)
        subject = f"negative share ({cutoff})" if cutoff else "negative share"
        subject += " or volume" if self.threshold is None else ""
        subject += f" toward {_shorten_name(', '.join(self.aspects))}" if self.aspects else ""
        condition = "higher than usual" if self.threshold is None else f"over {100 * self.threshold:g}%"
        return f"sentkit: {subject} {condition}" + (f" since {self.since}" if self.since else "")

    def format_topic(self, topic: TopicAlert) -> str:
        """Return the line of `topic` in a message."""
        score = "" if topic.mean_score is None else f", mean score {topic.mean_score:.4g}"
        if topic.changes:
            finding = "; ".join(change.to_text(self.since) for change in topic.changes)
            counts = f"{topic.negative} of {topic.posts} posts negative"
        else:
            finding, counts = f"{topic.negative_share:.1%}", f"{topic.negative} of {topic.posts} posts"
        return f"- {_shorten_name(topic.topic)}: {finding} ({counts}{score})"

    def to_dict(self) -> dict[str, Any]:
        """Return the alert as a JSON object."""
        values = {field.name: value for field in fields(self) if (value := getattr(self, field.name)) != field.default}
        return values | {"topics": [topic.to_dict() for topic in self.topics]}


def _shorten_name(name: str) -> str:
    return "".join(filter(str.isprintable, name))[:_MAX_TOPIC_LENGTH]
