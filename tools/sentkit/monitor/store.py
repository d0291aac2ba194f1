"""Storage of posts and predictions. The caller holds the write lock, so a lookup and its insert cannot race."""

from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from sqlalchemy import Connection, select

from sentkit.monitor import schema
from sentkit.monitor.labels import list_release_labels, store_labels
from sentkit.monitor.links import link_topics, load_linked_topics, load_links, store_topics
from sentkit.monitor.predictions import (
    LabelledPost,
    StoredPrediction,
    convert_result,
    delete_predictions,
    insert_predictions,
    load_predictions,
)
from sentkit.monitor.rows import StoredPost, insert_with_ids, match_ids, match_post, select_where_in
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.source import Post
from sentkit.monitor.timezones import SECONDS_PER_DAY
from sentkit.monitor.topics import Aspect, compute_topic_key
from sentkit.runtime.aspects import ModelInput, TextPair
from sentkit.runtime.tasks.labels import normalize_name
from sentkit_client import Result


class PendingInput(NamedTuple):
    """A post, or one of its aspects, that needs a prediction."""

    post: Post
    aspect: Aspect | None

    @property
    def key(self) -> bytes:
        """The key of its result."""
        return self.post.key + compute_topic_key(self.aspect.topic) if self.aspect else self.post.key

    @property
    def model_input(self) -> ModelInput:
        return TextPair(self.post.text, self.aspect.term) if self.aspect else self.post.text


class StoreCounts(NamedTuple):
    inserted_posts: int
    inserted_aspects: int
    repeated_rows: int
    """The rows that added neither a post nor an aspect."""
    corrected_times: int


def find_posts(connection: Connection, keys: Iterable[bytes]) -> dict[bytes, StoredPost]:
    """Return the stored posts that have one of `keys`, by key."""
    posts = schema.posts.c
    rows = select_where_in(connection, select(posts.digest, posts.id, posts.posted_at), posts.digest, keys)
    return {row.digest: StoredPost(row.id, row.posted_at) for row in rows}


def migrate_legacy_keys(connection: Connection, posts: Sequence[Post]) -> None:
    """Give each of `posts` that is stored only under its legacy key its current key.

    Different posts can share a legacy key. One of them takes over the stored row, and the others remain new.
    """
    stored_posts = find_posts(connection, {key for post in posts for key in (post.key, *post.legacy_keys)})
    for post in posts:
        legacy_key = next((key for key in post.legacy_keys if key in stored_posts), None)
        if post.key in stored_posts or legacy_key is None:
            continue
        stored = stored_posts[legacy_key]
        if post.has_time and not _is_offset_difference(post.posted_at - stored.posted_at):
            continue
        statement = schema.posts.update().where(schema.posts.c.id == stored.id)
        connection.execute(statement.values(digest=post.key, source_id=post.source_id))
        stored_posts[post.key] = stored_posts.pop(legacy_key)
        if post.has_time and post.time_is_assumed and post.posted_at != stored.posted_at:
            _update_time(connection, stored, post.posted_at)  # `store_posts` corrects the times that are not assumed


def _is_offset_difference(seconds: int) -> bool:
    """Whether two Unix times that are `seconds` apart can be one written time, read at two UTC offsets."""
    return abs(seconds) < 2 * SECONDS_PER_DAY and seconds % (15 * 60) == 0


def match_truncated_tweets(connection: Connection, posts: Sequence[Post]) -> list[Post]:
    """Return `posts`, with the stored key for each tweet whose id and time are stored, if either text is truncated."""
    tweets = [post for post in posts if post.is_tweet and post.source_id and post.has_time]
    # The table of predictions is the index by time.
    predictions, source_ids = schema.predictions.c, schema.posts.c.source_id
    query = (
        select(schema.posts)
        .join(schema.predictions, predictions.post_id == schema.posts.c.id)
        .where(predictions.head_number == 0, match_ids(predictions.posted_at, {post.posted_at for post in tweets}))
    )
    rows = select_where_in(connection, query, source_ids, {post.source_id for post in tweets})
    rows_by_tweet = {(row.source_id, row.posted_at): row for row in rows}
    return [
        replace(post, key=row.digest)
        if (row := rows_by_tweet.get((post.source_id, post.posted_at))) and "…" in row.text + post.text
        else post
        for post in posts
    ]


def list_pending_inputs(
    connection: Connection, posts: Sequence[Post], existing: Mapping[bytes, StoredPost]
) -> list[PendingInput]:
    """Return each of `posts` and of their aspects that is not stored, once. `existing` is from `find_posts`."""
    links = load_links(connection, {existing[post.key].id for post in posts if post.aspects and post.key in existing})
    topics = load_linked_topics(connection, links) if links else {}
    seen_inputs: set[tuple[bytes, str | None]] = {(key, None) for key in existing}
    seen_inputs.update(
        (key, normalize_name(topics[topic_id].name))
        for key, stored in existing.items()
        for topic_id, aspect_id in links.get(stored.id, {}).items()
        if aspect_id != NO_ASPECT
    )
    pending_inputs = []
    for post in posts:
        for aspect in post.aspects or [None]:
            if (identity := (post.key, normalize_name(aspect.topic) if aspect else None)) not in seen_inputs:
                seen_inputs.add(identity)
                pending_inputs.append(PendingInput(post, aspect))
    return pending_inputs


def store_posts(connection: Connection, posts: Sequence[Post], results: Mapping[bytes, Result]) -> StoreCounts:
    """Insert the new `posts` and aspects, and update the times and topics of the others.

    Args:
        connection: A connection from `Database.begin_write`.
        posts: One batch. Of posts with the same key, the first gives the text and the time.
        results: The prediction for each of `list_pending_inputs`, by its key.
    """
    existing = find_posts(connection, {post.key for post in posts})
    first_by_key = {post.key: post for post in reversed(posts)}
    corrected = [
        post
        for key, post in first_by_key.items()
        if key in existing and not post.time_is_assumed and post.posted_at != existing[key].posted_at
    ]
    for post in corrected:
        existing[post.key] = _update_time(connection, existing[post.key], post.posted_at)

    pending_inputs = list_pending_inputs(connection, posts, existing)
    new_posts = [post for post in reversed(first_by_key.values()) if post.key not in existing]
    rows = {
        post.key: {"source_id": post.source_id, "posted_at": post.posted_at, "text": post.text} for post in new_posts
    }
    ids = insert_with_ids(connection, schema.posts, rows)
    stored_posts = existing | {post.key: StoredPost(ids[post.key], post.posted_at) for post in new_posts}
    store_results(connection, [(pending, results[pending.key]) for pending in pending_inputs], stored_posts, existing)
    link_topics(connection, posts, stored_posts)
    return StoreCounts(
        inserted_posts=len(new_posts),
        inserted_aspects=sum(pending.aspect is not None for pending in pending_inputs),
        repeated_rows=len(posts) - len({id(pending.post) for pending in pending_inputs}),
        corrected_times=len(corrected),
    )


def _update_time(connection: Connection, stored: StoredPost, posted_at: int) -> StoredPost:
    connection.execute(schema.posts.update().where(schema.posts.c.id == stored.id).values(posted_at=posted_at))
    for table in (schema.predictions, schema.post_topics):
        connection.execute(table.update().where(match_post(table, stored)).values(posted_at=posted_at))
    return StoredPost(stored.id, posted_at)


def store_results(
    connection: Connection,
    results: Sequence[tuple[PendingInput, Result]],
    stored_posts: Mapping[bytes, StoredPost],
    labelled_keys: Container[bytes],
) -> None:
    """Store `results`. Each replaces its post's predictions for the same aspect, and those without an aspect.

    Args:
        connection: A connection from `Database.begin_write`.
        results: Each input with its result.
        stored_posts: The row of each input's post, by key.
        labelled_keys: The keys of the posts that already have predictions.
    """
    # Labels are read from the results, since a server can switch to another release during a run.
    for result in {result.release: result for _, result in results}.values():
        store_labels(connection, list_release_labels(result))
    aspect_ids = store_topics(connection, (pending.aspect.term for pending, _ in results if pending.aspect))
    texts = {pending.post.key: pending.post.text for pending, _ in results}
    predictions: dict[bytes, dict[int, list[StoredPrediction]]] = defaultdict(dict)
    for pending, result in results:
        aspect_id = aspect_ids[pending.aspect.term] if pending.aspect else NO_ASPECT
        predictions[pending.post.key][aspect_id] = convert_result(result, aspect_id)

    updated_posts = [stored_posts[key] for key in texts if key in labelled_keys]
    old_predictions = load_predictions(connection, [stored.id for stored in updated_posts])
    delete_predictions(connection, updated_posts)
    labelled_posts = []
    for key, by_aspect in predictions.items():
        rows = [
            old
            for old in old_predictions.get(stored_posts[key].id, ())
            if old.aspect_id != NO_ASPECT and old.aspect_id not in by_aspect
        ]
        labelled_posts.append(LabelledPost(stored_posts[key], texts[key], [*rows, *chain(*by_aspect.values())]))
    insert_predictions(connection, labelled_posts)
