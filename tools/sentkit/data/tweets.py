"""The whole text of a tweet, which Twitter's APIs truncate in `text` and store in another field."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from sentkit.data.formats import TableContent
from sentkit.data.records import Record, list_objects

_TEXT_KEYS = ("text", "full_text")
_SOURCE_KEYS = ("extended_tweet", "note_tweet", "retweeted_status", "referenced_tweets")
# Weibo has `retweeted_status` too, but there the text is the user's own comment, without this prefix.
_RETWEET_PREFIX = re.compile(r"RT @\w+: ")


def _get_full_text(tweet: Record) -> str:
    for fields in list_objects([tweet.get("extended_tweet"), tweet.get("note_tweet"), tweet]):
        for text in (fields.get("full_text"), fields.get("text")):
            if text and isinstance(text, str):
                return text
    return ""


def _get_whole_text(tweet: Record, tweets_by_id: Mapping[str, Record]) -> str:
    """Return the text of `tweet`. That of a retweet is completed from an original in `tweet` or `tweets_by_id`."""
    text = _get_full_text(tweet)
    if not (prefix := _RETWEET_PREFIX.match(text)):
        return text
    originals = list_objects(tweet.get("retweeted_status")) + [
        tweets_by_id.get(str(reference.get("id")), reference)
        for reference in list_objects(tweet.get("referenced_tweets"))
        if reference.get("type") == "retweeted"
    ]
    return max([text, *(prefix[0] + _get_full_text(original) for original in originals)], key=len)


def complete_page(document: Record) -> Record:
    """Return `document`. In an API v2 response, the retweets in `data` get their texts from `includes`."""
    if isinstance(includes := document.get("includes"), dict):
        tweets_by_id = {str(tweet.get("id")): tweet for tweet in list_objects(includes.get("tweets"))}
        for tweet in list_objects(document.get("data")):
            if text := _get_whole_text(tweet, tweets_by_id):
                tweet["text"] = text
    return document


def complete_tweets(content: TableContent) -> TableContent:
    """Return `content` with each tweet's whole text in its columns `text` and `full_text`, if its rows are tweets."""
    indices = {name: index for index, name in enumerate(content.columns) if name in (*_TEXT_KEYS, *_SOURCE_KEYS)}
    text_indices = [indices[key] for key in _TEXT_KEYS if key in indices]
    # A file that joins API v1's two modes has `text` in some tweets and `full_text` in the others.
    has_both_modes = len(text_indices) == 2 and "id_str" in content.columns
    if not text_indices or not (has_both_modes or indices.keys() & _SOURCE_KEYS):
        return content

    def iter_rows() -> Iterator[list[Any]]:
        for row in content.iter_rows():
            if text := _get_whole_text({name: row[index] for name, index in indices.items()}, {}):
                row[text_indices[0]] = text
                if row[text_indices[-1]]:
                    row[text_indices[-1]] = text
            yield row

    return content._replace(iter_rows=iter_rows)
