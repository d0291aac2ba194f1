"""Reading the posts that calibrate, test or distil a model. Unlabelled ones need no aspect column."""

from dataclasses import replace

from sentkit.data.aspects import find_aspect_column, select_aspect_column
from sentkit.data.posts import (
    Posts,
    open_tables,
    parse_table,
    parse_table_leniently,
    read_posts,
    read_posts_leniently,
)
from sentkit.data.schema import Schema
from sentkit.data.settings import ReadOptions
from sentkit.data.table import Table
from sentkit.data.table_columns import expand_columns
from sentkit.io.progress import logger
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.runtime.manifest import Manifest
from sentkit.settings import PostsSource


def read_tuning_posts(source: PostsSource, options: ReadOptions, manifest: Manifest) -> Posts:
    """Return the posts of `source`, with labels if they parse. A table with no aspect column gets empty aspects."""
    if not manifest.text.aspect:
        return read_posts_leniently(source, options, manifest)
    schema, parts = Schema.from_model(manifest), []
    for table in open_tables(source, options, schema):
        if _find_aspect_column_error(table, options, schema):
            posts = parse_table_leniently(table, ReadOptions(), Schema())
            parts.append(_add_empty_aspects(posts, options, schema))
        else:
            parts.append(parse_table_leniently(table, options, schema))
    return Posts.from_parts(parts)


def read_evaluation_posts(source: PostsSource, options: ReadOptions, manifest: Manifest) -> Posts:
    """Return the posts of `source`, which may have no labels. Only then may a table lack the default aspect column."""
    if not manifest.text.aspect or options.aspect_column is not None:
        return read_posts(source, options, manifest, labels_required=False)
    schema, parts = Schema.from_model(manifest), []
    for table in open_tables(source, options, schema):
        error = _find_aspect_column_error(table, options, schema)
        table_schema = replace(schema, aspect_column=None) if error else schema
        posts = parse_table(table, options, table_schema, labels_required=False).posts
        if error and any(map(any, posts.labels.values())):
            raise error  # a label means nothing without its aspect
        parts.append(_add_empty_aspects(posts, options, schema) if error else posts)
    return Posts.from_parts(parts)


def _find_aspect_column_error(table: Table, options: ReadOptions, schema: Schema) -> InputError | None:
    try:
        table = expand_columns(table, [select_aspect_column(options.aspect_column, schema)])
        find_aspect_column(table, options.aspect_column, schema)
    except InputError as error:
        return error
    return None


def _add_empty_aspects(posts: Posts, options: ReadOptions, schema: Schema) -> Posts:
    logger.warning(
        '%s has no aspect column "%s", so aspects are taken from its texts. If it has one of another name, set %s.',
        posts.source,
        select_aspect_column(options.aspect_column, schema),
        format_parameter("aspect_column"),
    )
    return replace(posts, aspects=[""] * len(posts), aspect_column=schema.aspect_column)
