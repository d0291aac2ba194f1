"""A post's topics, from its hashtags or from a topic column."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import regex

from sentkit.monitor.schema import compute_digest
from sentkit.runtime.limits import MAX_ASPECT_BYTES
from sentkit.runtime.tasks.labels import normalize_name

NO_TOPIC = "(no topic)"
MAX_TOPIC_LENGTH = 200
ASPECT_LIMITS = f"{MAX_TOPIC_LENGTH} characters or {MAX_ASPECT_BYTES} bytes"

_HASHTAGS = regex.compile(
    r"""
    # Weibo's #topic#. Unless it contains Chinese, a "#" before a letter opens a hashtag and does not close one.
    (?<!&(?=\#[xX]?\d)) \# (?P<closed> (?=[^\#\n]{0,99}\p{Han}) [^\s\#] [^\#\n]{0,99} ) (?<!\s) \#
    | (?<!/|&(?=\#[xX]?\d)) \# (?P<closed> [^\s\#] [^\#\n]{0,99} ) (?<!\s) \# (?![A-Za-z0-9])
    # Twitter's #tag, unless it is inside a word, a URL or an HTML entity.
    | (?<![A-Za-z0-9/]|&(?=\#[xX]?\d)) (?: \# (?P<open> \w{1,100} ) (?!\w) )+
    """,
    regex.VERBOSE,
)
_SEPARATOR = regex.compile(
    r"""
    # Punctuation within a #topic#, a number or a company's name does not separate.
    (?: [\#＃] (?![,，、;；|\s]) [^\#＃\n]{1,100} (?<![,，、;；|\s]) [\#＃]
      | (?<=(?<!\d)\d{1,3}) , (?=\d{3}(?!\d))
      | , \ ? (?i:inc|ltd|llc) \b
    ) (*SKIP)(*FAIL)
    | [,，、;；|\n]
    """,
    regex.VERBOSE,
)
# A list of strings, as pandas or a JSON encoder writes it into a CSV cell.
_STRING = r"""(?:'(?:[^'\\\n]|\\['"\\nt]|\\u\p{AHex}{4})*'|"(?:[^"\\\n]|\\['"\\nt]|\\u\p{AHex}{4})*")"""
_STRING_LIST = regex.compile(rf"\[\s*(?:{_STRING}\s*(?:,\s*{_STRING}\s*)*)?\]")


class Aspect(NamedTuple):
    """A topic of a post that gets its own label."""

    topic: str
    term: str
    """What the model receives as the aspect. It differs from `topic` if the post calls a brand by another name."""


def exceeds_aspect_limits(name: str) -> bool:
    """Return whether `name` is over `ASPECT_LIMITS`, which are those of a topic and of a model's input."""
    return len(name) > MAX_TOPIC_LENGTH or len(name.encode("utf-8", "replace")) > MAX_ASPECT_BYTES


def compute_topic_key(name: str) -> bytes:
    """Return the stored key of the topic `name`, which ignores letter case, character width and spacing."""
    return compute_digest(normalize_name(name))


def deduplicate_topics(names: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct `names` that are not blank, each in its first spelling."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalize_name(name), " ".join(name.split()))
    return tuple(name for name in spellings.values() if name)


def extract_hashtags(text: str) -> tuple[str, ...]:
    """Return the distinct hashtags in `text`, without their "#"."""
    names: list[str] = []
    for match in _HASHTAGS.finditer(text.replace("＃", "#")):
        names += match.captures("closed") or (name for name in match.captures("open") if not name.isdigit())
    return deduplicate_topics(names)


def split_topics(cell: str) -> tuple[str, ...]:
    """Return the distinct topics in `cell`, which holds one topic, a list literal, or topics with separators."""
    if _STRING_LIST.fullmatch(cell.strip()):
        with suppress(SyntaxError, ValueError):
            # The round trip joins the surrogate pairs of JSON's escapes.
            names = ast.literal_eval(cell.strip())
            return parse_topics(name.encode("utf-16", "surrogatepass").decode("utf-16", "replace") for name in names)
    return parse_topics(_SEPARATOR.split(cell))


def parse_topics(cells: Iterable[str]) -> tuple[str, ...]:
    """Return the distinct topics in `cells`. A cell is one topic, unless it starts with a hashtag."""
    return deduplicate_topics(
        name for cell in cells for name in (cell.lstrip().startswith(("#", "＃")) and extract_hashtags(cell)) or [cell]
    )
