"""New labels for stored posts. A prediction records its release, so a run continues where a killed one stopped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from sqlalchemy import Connection, select

from sentkit.io.progress import logger, track_progress
from sentkit.monitor import schema
from sentkit.monitor.brands import BrandMatcher
from sentkit.monitor.database import ASPECT_COLUMN_SETTING, Database, store_setting
from sentkit.monitor.ingest import BATCH_SIZE
from sentkit.monitor.labels import delete_unused_releases
from sentkit.monitor.links import link_topics, load_linked_topics, load_links
from sentkit.monitor.predictions import load_predictions
from sentkit.monitor.rows import StoredPost, find_max_id, match_ids
from sentkit.monitor.schema import NO_ASPECT
from sentkit.monitor.scope import Window, resolve_window
from sentkit.monitor.settings import RescoreSettings
from sentkit.monitor.source import Post
from sentkit.monitor.store import PendingInput, store_results
from sentkit.monitor.topics import Aspect
from sentkit.runtime.errors import format_parameter
from sentkit.runtime.tasks.labels import normalize_name
from sentkit.serving.bulk import Classifier
from sentkit_client import ModelInfo


@dataclass
class RescoreResult:
    """The fields are JSON keys of `monitor rescore`. All but `release` are counts of posts."""

    release: str
    rescored: int = 0
    up_to_date: int = 0
    """Posts that this release had already labelled."""
    skipped: int = 0
    """Posts that keep their labels: they have no aspect and the model needs one, or the reverse."""
    with_brands: int = 0
    """Posts that name one of the brands of this run."""


class _Batch(NamedTuple):
    posts: list[Post]
    """The posts that need new labels or that name a brand."""
    ids: dict[bytes, int]
    pending_inputs: list[PendingInput]


def rescore_posts(database_url: str, classifier: Classifier, settings: RescoreSettings) -> RescoreResult:
    """Label the posts at `database_url` that `settings` selects with `classifier`, one transaction for each batch.

    Corrections still apply. With a model that takes aspects, each brand of a post becomes one of its aspects.
    """
    brand_matcher, info = BrandMatcher(settings.brands), classifier.info()
    result = RescoreResult(info.release)
    with Database(database_url, migrate=True) as database:
        with database.begin_read() as connection:
            window, max_id = resolve_window(connection, settings), find_max_id(connection, schema.posts)
        for start in track_progress(range(1, max_id + 1, BATCH_SIZE), "Rescoring"):
            with database.begin_read() as connection:
                batch = _load_batch(connection, range(start, start + BATCH_SIZE), window, info, brand_matcher, result)
            if batch.posts:
                _rescore_batch(database, batch, classifier, info)
        with database.begin_write() as connection:
            delete_unused_releases(connection)
    if result.skipped:
        cause = "have aspects, and the model takes none"
        if info.aspect_column:
            cause = f"have no aspect, and the model needs one. {format_parameter('brands')} finds brands in them"
        logger.warning("%d posts keep their labels: they %s", result.skipped, cause)
    return result


def _load_batch(
    connection: Connection,
    id_range: range,
    window: Window,
    info: ModelInfo,
    brand_matcher: BrandMatcher,
    result: RescoreResult,
) -> _Batch:
    """Return the work for the posts in `id_range` and `window`, and add their counts to `result`."""
    columns, takes_aspects = schema.posts.c, bool(info.aspect_column)
    query = select(schema.posts).where(columns.id.between(id_range[0], id_range[-1]))
    rows = connection.execute(query.where(*window.build_time_conditions(columns.posted_at)).order_by(columns.id)).all()
    predictions = load_predictions(connection, [row.id for row in rows])
    links = load_links(connection, predictions if takes_aspects else ())
    topics = load_linked_topics(connection, links)
    batch = _Batch([], {}, [])
    for row in rows:
        post = brand_matcher.add_brands(
            Post(row.digest, row.source_id, row.posted_at, True, row.text, ()), takes_aspects
        )
        releases = {prediction.aspect_id: prediction.label.model_release for prediction in predictions[row.id]}
        if not takes_aspects and NO_ASPECT not in releases:
            result.skipped += 1
            continue
        if takes_aspects:
            # In order of precedence: the stored aspects, the brands of this run, and the stored brands.
            candidates = [
                (Aspect(topics[topic_id].name, topics[aspect_id].name), releases[aspect_id] == info.release)
                for topic_id, aspect_id in links[row.id].items()
                if aspect_id != NO_ASPECT
            ]
            stored_brands = [topics[topic_id].name for topic_id in links[row.id] if topics[topic_id].is_brand]
            candidates += [(aspect, False) for aspect in (*post.aspects, *map(Aspect, stored_brands, stored_brands))]
            if not candidates:
                result.skipped += 1
                continue
            post = replace(post, aspects=tuple(_select_outdated_aspects(candidates)))
            pending_inputs = [PendingInput(post, aspect) for aspect in post.aspects]
        else:
            pending_inputs = [] if releases[NO_ASPECT] == info.release else [PendingInput(post, None)]
        result.rescored += bool(pending_inputs)
        result.up_to_date += not pending_inputs
        result.with_brands += bool(post.brands)
        if pending_inputs or post.brands:
            batch.posts.append(post)
            batch.ids[post.key] = row.id
            batch.pending_inputs.extend(pending_inputs)
    return batch


def _select_outdated_aspects(candidates: Sequence[tuple[Aspect, bool]]) -> list[Aspect]:
    """Return the first of `candidates` for each topic, unless its flag says that it is up to date."""
    by_topic: Mapping[str, tuple[Aspect, bool]] = {
        normalize_name(aspect.topic): (aspect, is_up_to_date) for aspect, is_up_to_date in reversed(candidates)
    }
    return [aspect for aspect, is_up_to_date in by_topic.values() if not is_up_to_date]


def _rescore_batch(database: Database, batch: _Batch, classifier: Classifier, info: ModelInfo) -> None:
    inputs = [pending.model_input for pending in batch.pending_inputs]
    results = list(zip(batch.pending_inputs, classifier.classify(inputs) if inputs else [], strict=True))
    with database.begin_write() as connection:
        # A concurrent ingest may have corrected a time, which is part of the key of a post's rows.
        columns = schema.posts.c
        query = select(columns.id, columns.posted_at).where(match_ids(columns.id, batch.ids.values()))
        posts_by_id = {row.id: StoredPost(*row) for row in connection.execute(query)}
        stored_posts = {key: posts_by_id[post_id] for key, post_id in batch.ids.items()}
        store_results(connection, results, stored_posts, stored_posts)
        if linked_posts := [post for post in batch.posts if post.brands or post.aspects]:
            link_topics(connection, linked_posts, stored_posts)
        if info.aspect_column:
            store_setting(connection, ASPECT_COLUMN_SETTING, info.aspect_column)
