"""Measure how often `monitor check` alerts against a topic's history, and how often it detects a planted rise.

python benchmarks/history_alerts.py DATA

DATA holds airline/tweets.csv. Its tweets are ingested and checked day by day, with their own labels in place of a
model's. A simulation then gives the rates on topics whose true share and volume are known.
"""

import csv
import logging
import random
import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import date, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import numpy as np
import typer

from sentkit.io.progress import logger
from sentkit.monitor.check import CheckResult, check_topics
from sentkit.monitor.detection import WindowCounts, detect_rises
from sentkit.monitor.ingest import ingest_files
from sentkit.monitor.settings import CheckSettings, IngestSettings
from sentkit_client import ModelInfo, Result

Tweet = dict[str, str]

LABELS = ("negative", "neutral", "positive")
PLANTED_POSTS, PLANTED_RISE = 100, 0.2
MIN_POSTS = CheckSettings().min_posts


class LabelLookup:
    """A classifier that returns the label that each text has in `tweets`."""

    def __init__(self, tweets: Sequence[Tweet]) -> None:
        self.labels = {tweet["text"].strip(): tweet["polarity"] for tweet in tweets}
        self.pools: dict[tuple[str, bool], list[Tweet]] = defaultdict(list)
        for tweet in tweets:
            self.pools[tweet["airline"], self.is_negative(tweet)].append(tweet)

    def info(self) -> ModelInfo:
        return ModelInfo({"polarity": LABELS}, "labels", 512, 1 << 16)

    def classify(self, texts: Sequence[Any]) -> list[Result]:
        labels = [self.labels[text.strip()] for text in texts]
        rows = [[float(name == label) for name in LABELS] for label in labels]
        return self.info().build_results([[label] for label in labels], rows, [False] * len(rows), 0)

    def is_negative(self, tweet: Tweet) -> bool:
        return self.labels[tweet["text"].strip()] == "negative"

    def compute_shares(self, tweets: Sequence[Tweet]) -> dict[str, float]:
        """Return the negative share of each airline that has `MIN_POSTS` of `tweets`."""
        totals = Counter(tweet["airline"] for tweet in tweets)
        negative = Counter(tweet["airline"] for tweet in tweets if self.is_negative(tweet))
        return {airline: negative[airline] / total for airline, total in totals.items() if total >= MIN_POSTS}


def ingest_tweets(database_path: Path, tweets: Sequence[Tweet], classifier: LabelLookup) -> None:
    """Store `tweets` at `database_path`, with each one's airline as its topic."""
    path = database_path.with_suffix(".csv")
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, ["id", "created_at", "airline", "text"], extrasaction="ignore")
        writer.writeheader()
        writer.writerows(tweets)
    ingest_files([path], str(database_path), classifier, IngestSettings(timezone="-08:00", topic_column="airline"))


def check_day(database_path: Path, day: str, threshold: float | None = None) -> CheckResult:
    """Return the result of the check of `day`."""
    until = str(date.fromisoformat(day) + timedelta(days=1))
    return check_topics(str(database_path), CheckSettings(since=day, until=until, threshold=threshold))


def detect_planted_rises(
    database_path: Path, day: str, negative_counts: dict[str, int], classifier: LabelLookup
) -> set[str]:
    """Check a copy of the database in which each airline has `PLANTED_POSTS` posts on `day`.

    Return the airlines of `negative_counts` whose share alerts. Each is tested on its own, so each is one trial.
    """
    tweets = []
    for airline, count in negative_counts.items():
        tweets += random.choices(classifier.pools[airline, True], k=min(count, PLANTED_POSTS))
        tweets += random.choices(classifier.pools[airline, False], k=max(PLANTED_POSTS - count, 0))
    planted = [{**tweet, "id": f"planted{index}", "created_at": f"{day} 12:00"} for index, tweet in enumerate(tweets)]
    trial_path = Path(shutil.copy(database_path, database_path.with_name("trial.db")))
    ingest_tweets(trial_path, planted, classifier)
    topics = check_day(trial_path, day).alert.topics
    return {topic.topic for topic in topics for change in topic.changes if change.metric == "negative_share"}


def sample_negative_count(share: float) -> int:
    """Return the number of negative posts in a sample of `PLANTED_POSTS` posts with the true `share`."""
    return sum(random.random() < share for _ in range(PLANTED_POSTS))


def replay_tweets(tweets: Sequence[Tweet], directory: Path, trial_count: int) -> None:
    """Print the alerts of each day of `tweets`, and the outcomes of `trial_count` planted rises for each topic-day."""
    classifier, database_path = LabelLookup(tweets), directory / "replay.db"
    counts: Counter[str] = Counter()
    outcomes: dict[str, dict[tuple[str, str], list[bool]]] = defaultdict(lambda: defaultdict(list))
    for day in sorted({tweet["created_at"][:10] for tweet in tweets}):
        day_tweets = [tweet for tweet in tweets if tweet["created_at"][:10] == day]
        usual_shares = classifier.compute_shares([tweet for tweet in tweets if tweet["created_at"][:10] < day])
        day_shares = classifier.compute_shares(day_tweets)
        airlines = sorted(usual_shares.keys() & day_shares.keys())
        for _ in range(trial_count if airlines else 0):
            plants = {
                "over the earlier days' share": {
                    airline: sample_negative_count(usual_shares[airline] + PLANTED_RISE) for airline in airlines
                },
                "over that day's share": {
                    airline: sample_negative_count(day_shares[airline]) + round(PLANTED_RISE * PLANTED_POSTS)
                    for airline in airlines
                },
            }
            for name, negative_counts in plants.items():
                detected = detect_planted_rises(database_path, day, negative_counts, classifier)
                for airline in airlines:
                    outcomes[name][day, airline].append(airline in detected)
        ingest_tweets(database_path, day_tweets, classifier)
        result = check_day(database_path, day)
        changes = [change for topic in result.alert.topics for change in topic.changes]
        counts.update(change.metric for change in changes)
        onset_metrics = [change.metric for change in changes if change.since == result.alert.since]
        counts.update(f"{metric}, first day only" for metric in onset_metrics)
        counts.update({"either": len(result.alert.topics), "topic-days": result.judged})
        counts["threshold=0.15"] += len(check_day(database_path, day, 0.15).alert.topics)
        for topic in result.alert.topics:
            print(day, result.alert.format_topic(topic))
    print(f"\n| Alert | Of {counts['topic-days']} topic-days | For every ten |\n|---|---|---|")
    for name in sorted(counts.keys() - {"topic-days"}):
        print(f"| {name} | {counts[name]} | {10 * counts[name] / counts['topic-days']:.2f} |")
    print("\n| Planted rise | Detected | Trials | Misses |\n|---|---|---|---|")
    for name, by_topic_day in outcomes.items():
        trials = [outcome for values in by_topic_day.values() for outcome in values]
        misses = [f"{' '.join(key)}: {values.count(False)}" for key, values in by_topic_day.items() if not all(values)]
        print(f"| {name} | {np.mean(trials):.1%} | {len(trials)} | {', '.join(misses)} |")


def simulate_check(
    generator: np.random.Generator, topic_count: int, volume: int, share_deviation: float, volume_deviation: float
) -> list[float]:
    """Return a check's false share and volume alerts, and whether a second one detects a rise in the first topic."""
    shape = (topic_count, 21)
    posts = generator.poisson(volume * generator.lognormal(0, volume_deviation, shape))
    angles = np.arcsin(np.sqrt(generator.uniform(0.1, 0.7, (topic_count, 1))))
    shares = np.sin(angles + generator.normal(0, share_deviation / 2, shape)) ** 2
    negative = generator.binomial(posts, shares)

    def list_rises() -> list[tuple[int, str]]:
        arrays = [posts, negative, posts.sum(axis=0, keepdims=True), negative.sum(axis=0, keepdims=True)]
        topic_posts, topic_negative, total_posts, total_negative = (array.astype(np.float64) for array in arrays)
        counts = WindowCounts(topic_posts, topic_negative, total_posts, total_negative, 14)
        return [(rise.topic_index, rise.metric) for rise in detect_rises(counts, MIN_POSTS).rises]

    metrics = [metric for _, metric in list_rises()]
    # Topics are tested independently, so a rise in each of them is that many trials.
    posts[:, 0] = PLANTED_POSTS
    negative[:, 0] = generator.binomial(PLANTED_POSTS, np.minimum(shares[:, 0] + PLANTED_RISE, 1))
    detected_count = sum(metric == "negative_share" for _, metric in list_rises())
    return [metrics.count("negative_share"), metrics.count("volume"), detected_count]


def print_simulation() -> None:
    """Print the false alerts and the detected rises of topics that vary between days by known amounts."""
    generator = np.random.default_rng(0)
    print("\n| Topics | Posts a day | Share SD | Log volume SD | False share | False volume | Rise detected |")
    print("|---" * 7 + "|")
    for topic_count, volume, *deviations in [
        (10, 30, 0.08, 0.4),
        (10, 100, 0.08, 0.4),
        (10, 1000, 0.08, 0.4),
        (10, 100, 0.2, 0.8),
        (100, 100, 0.08, 0.4),
        (3000, 100, 0.08, 0.4),
    ]:
        check_count = max(1000 // topic_count, 4)
        rates = np.mean([simulate_check(generator, topic_count, volume, *deviations) for _ in range(check_count)], 0)
        cells = [topic_count, volume, *deviations, *(f"{rate / topic_count:.2%}" for rate in rates)]
        print(f"| {' | '.join(map(str, cells))} |")


def main(
    data_directory: Path,
    trial_count: Annotated[int, typer.Option("--trials", help="Of each kind of rise, for each topic-day.")] = 8,
) -> None:
    logger.setLevel(logging.ERROR)
    random.seed(0)
    with (data_directory / "airline/tweets.csv").open(encoding="utf-8", newline="") as file:
        tweets = list(csv.DictReader(file))
    with TemporaryDirectory() as directory:
        replay_tweets(tweets, Path(directory), trial_count)
    print_simulation()


if __name__ == "__main__":
    typer.run(main)
