"""The links from posts to their topics. A brand is a topic, and so is an aspect."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from sqlalchemy import Connection, select

from sentkit.monitor import schema
from sentkit.monitor.migration import select_readable_columns
from sentkit.monitor.rows import (
    StoredPost,
    delete_rows,
    find_ids,
    find_or_insert_rows,
    insert_rows,
    match_ids,
    select_post_rows,
)
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.source import Post
from sentkit.monitor.topics import NO_TOPIC, compute_topic_key


class Topic(NamedTuple):
    name: str
    is_brand: bool


def load_links(connection: Connection, post_ids: Collection[int]) -> dict[int, dict[int, int]]:
    """Return the links of `post_ids`: the aspect id, by post id and then by topic id."""
    links: dict[int, dict[int, int]] = {post_id: {} for post_id in post_ids}
    if post_ids:
        table = schema.post_topics
        columns = select_readable_columns(connection, table.c.post_id, table.c.topic_id, table.c.aspect_id)
        for link in connection.execute(select_post_rows(table, post_ids, *columns)).all():
            links[link.post_id][link.topic_id] = link.aspect_id
    return links


def load_linked_topics(connection: Connection, links: Mapping[int, Mapping[int, int]]) -> dict[int, Topic]:
    """Return the topics and aspects in `links`, which is from `load_links`, by id."""
    ids = {topic_id for post_links in links.values() for link in post_links.items() for topic_id in link}
    table = schema.topics
    query = select(*select_readable_columns(connection, table.c.id, table.c.name, table.c.is_brand))
    return {topic_id: Topic(*row) for topic_id, *row in connection.execute(query.where(match_ids(table.c.id, ids)))}


def store_topics(connection: Connection, names: Iterable[str]) -> dict[str, int]:
    """Insert those topic `names` that are new, each in its first spelling, and return the id of each."""
    keys = {name: compute_topic_key(name) for name in dict.fromkeys(names)}
    ids = find_or_insert_rows(connection, schema.topics, {key: {"name": name} for name, key in reversed(keys.items())})
    return {name: ids[key] for name, key in keys.items()}


def link_topics(connection: Connection, posts: Sequence[Post], stored_posts: Mapping[bytes, StoredPost]) -> None:
    """Link each of `posts` to the union of its stored and its new topics, or to `NO_TOPIC` if that is empty.

    A stored link to one of a post's `legacy_topics` is removed. A link keeps the first aspect that it gets.
    """
    brands = [name for post in posts for name in post.brands]
    aspect_names = [name for post in posts for aspect in post.aspects for name in aspect]
    ids = store_topics(
        connection, [NO_TOPIC, *brands, *aspect_names, *(name for post in posts for name in post.topics)]
    )
    if brands:
        is_brand = match_ids(schema.topics.c.id, {ids[name] for name in brands})
        connection.execute(schema.topics.update().where(is_brand).values(is_brand=True))
    legacy_keys = {name: compute_topic_key(name) for post in posts for name in post.legacy_topics}
    legacy_ids = find_ids(connection, schema.topics, legacy_keys.values())
    obsolete_ids: dict[int, set[int | None]] = defaultdict(lambda: {ids[NO_TOPIC]})
    for post in posts:
        obsolete_ids[stored_posts[post.key].id].update(legacy_ids.get(legacy_keys[name]) for name in post.legacy_topics)

    old_links = load_links(connection, obsolete_ids)
    new_links = {
        post_id: {
            topic_id: aspect_id
            for topic_id, aspect_id in links.items()
            if aspect_id != NO_ASPECT or topic_id not in obsolete_ids[post_id]
        }
        for post_id, links in old_links.items()
    }
    for post in posts:
        links = new_links[stored_posts[post.key].id]
        for name in (*post.topics, *post.brands):
            links.setdefault(ids[name], NO_ASPECT)
        for aspect in post.aspects:
            if links.get(ids[aspect.topic], NO_ASPECT) == NO_ASPECT:
                links[ids[aspect.topic]] = ids[aspect.term]

    removed_rows, added_rows = [], []
    for post_id, posted_at in sorted({stored_posts[post.key] for post in posts}):
        old_items, new_items = old_links[post_id].items(), (new_links[post_id] or {ids[NO_TOPIC]: NO_ASPECT}).items()
        key = {"posted_at": posted_at, "post_id": post_id}
        removed_rows += [{**key, "topic_id": topic_id} for topic_id, _ in old_items - new_items]
        added_rows += [{**key, "topic_id": link[0], "aspect_id": link[1]} for link in new_items - old_items]
    delete_rows(connection, schema.post_topics, removed_rows)
    insert_rows(connection, schema.post_topics, added_rows)
