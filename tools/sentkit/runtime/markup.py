"""HTML, URLs and platform markup, as version 2 of the cleaner removes them.

Text that may be either markup or the author's words is kept. Backtracking is bounded, so each pattern runs in linear
time. Stored models depend on these patterns: a change needs a new `Cleaner.version`.
"""

import html
import re
from html.entities import html5

from .choices import Platform

_ATTRIBUTE_VALUE = r"""(?:"[^"<>]*+"|'[^'<>]*+'|[^\s"'<>]*+)"""
_TAG = re.compile(
    r"</?(?:a|b|i|u|p|br|hr|em|div|img|span|font|strong|small|h[1-6]|[uo]l|li|t[dhr]|table|body|html|blockquote)"
    rf"""(?:\s++(?:[\w-]++(?:\s*+=\s*+(?=["'])|=){_ATTRIBUTE_VALUE}|data-[\w-]++))*+\s*+/?>""",
    re.ASCII | re.IGNORECASE,
)
_ALT = re.compile(rf"\salt=({_ATTRIBUTE_VALUE})", re.IGNORECASE)
_ENTITY = re.compile(r"&(?:amp;)?(#\d{1,7};|#[xX][0-9A-Fa-f]{1,6};|\w{1,10};)", re.ASCII)
# A URL stops before Chinese text, a repost marker, an emoticon, and the punctuation that ends or starts a sentence.
_URL_TAIL = r"(?:[\w=&%+-]|/(?!/@)|[~:?#@](?!_@)(?=[\w/])|\.(?=\w)(?!(?-i:[A-Z][a-z]++)(?![\w/-]|\.\w)))*+"
_URL = re.compile(
    r"(?=[hwtp])(?:"
    # The path of a short link has a known maximum length, so any further characters are text.
    r"(?:https?://|(?<![\w.]))(?:t\.cn/[a-z0-9]{1,8}+|(?:t\.co|pic\.twitter\.com)/[a-z0-9]{1,10}+)"
    rf"(?:\?\w{{1,30}}+={_URL_TAIL})?"
    rf"|(?:https?://|(?<![\w.])www\.[\w-]{{1,63}}+(?=\.\w)){_URL_TAIL})",
    re.ASCII | re.IGNORECASE,
)
# The top-level domains are listed, because "dinner@home.Great" is not an address.
_EMAIL = re.compile(
    r"(?<![\w+-])(?<![\w+-]\.)[\w+-]++(?:\.[\w+-]++)*+@(?:[\w-]{1,63}+\.){1,8}"
    r"(?:com|net|org|edu|gov|info|io|cn|hk|tw|uk|au|ca|de|fr|jp|ru)(?![\w-])",
    re.ASCII | re.IGNORECASE,
)

# An "@" is not a mention inside a word, or as the second eye of an emoticon such as "@.@".
_MENTION_START = r"@(?<![A-Za-z0-9_\u00c0-\u024f@]@)(?<!@\S@)"
# A Twitter handle has at most 15 characters. One that starts with a digit is more often a time or a price.
_HANDLE = r"(?=_{0,14}+[A-Za-z])[A-Za-z0-9_]{1,15}+(?![A-Za-z0-9_\u00c0-\u024f@])"
# Chinese has no spaces, so a name and the clause after it are one run of characters. A run is taken as a name only
# if a space and more text follow it, and it is short, with no negation, intensifier, pronoun or final particle.
_WEIBO_NAME = (
    r"(?:(?=[_-]{0,29}+[A-Za-z])[A-Za-z0-9_-]{1,30}+|(?=[_-]{0,5}+[^\W\d_])(?:(?![不没沒很太真好最我你了吗嗎吧啊呢])[\w·-]){1,6}+)"
    r"(?= \s*+\S)"
)
_WEIBO_AUTHOR = r"\s{0,2}+@[\w·-]{1,30}+\s{0,2}+:"
_DEFAULT_REPOST_TEXT = r"(?:转发微博|轉發微博)(?=。?\s*+(?://|$))"
_PLATFORM_MARKUP = {
    # Each alternative starts with a literal, so that `re` skips to the next candidate character.
    "weibo": re.compile(
        rf"//{_WEIBO_AUTHOR}(?:\s*+{_DEFAULT_REPOST_TEXT})?|回(?<![^\s:]回)[复覆復]{_WEIBO_AUTHOR}"
        rf"|//{_MENTION_START}{_WEIBO_NAME}|{_MENTION_START}{_WEIBO_NAME}|\[超话\]"
        r"|O(?<![A-Za-z]O)网页链接|网(?<!\S网)页链接(?!\S)"
        r"|展开全文c(?![A-Za-z])|收起全文d(?![A-Za-z])|展(?<![^\s.]展)开全文(?!\S)|收(?<![^\s.]收)起全文(?!\S)"
        r"|全(?<=\.\.\.全)文(?!\S)"
    ),
    "twitter": re.compile(
        rf"R(?<!\wR)T:? ?@{_HANDLE}(?::(?![^\s\w]))?|{_MENTION_START}{_HANDLE}"
        r"|#(?:(?<!\w#)(?=\d{0,9}+[^\W\d_])|(?=[A-Za-z]{2}))"
    ),
}
_WEIBO_REPOST_PREFIX = re.compile(rf"\s*+{_DEFAULT_REPOST_TEXT}")
_WEIBO_TOPIC = re.compile(r"#(?=[^#\w]{0,3}+[^\W_])([^#]{1,64}+)#")


def _decode_entity(entity: re.Match[str]) -> str:
    """Return the characters of `entity`. Its name must match whole: `html.unescape` reads "&notgood;" as "¬good;"."""
    name = entity[1]
    return html.unescape(f"&{name}") if name[0] == "#" or name in html5 else entity[0].replace("&amp;", "&")


def decode_entities(text: str) -> str:
    """Return `text` with its HTML character references decoded. The result is plain text, to be escaped on output."""
    return _ENTITY.sub(_decode_entity, text) if "&" in text else text


def _get_alt_text(tag: re.Match[str]) -> str:
    """Return the `alt` attribute of `tag`, between newlines. Crawled pages have emoticons as images, named in `alt`."""
    alt = _ALT.search(tag[0])
    return "\n" + alt[1].strip("\"'") + "\n" if alt else "\n"


def strip_web_markup(text: str) -> str:
    """Return `text` without HTML, URLs and e-mail addresses. Each becomes a newline, as a space would end a mention."""
    text = decode_entities(text)
    if "<" in text:
        text = _TAG.sub(_get_alt_text, text)
    if "." in text or "/" in text:
        text = _URL.sub("\n", text)
    return _EMAIL.sub("\n", text) if "@" in text else text


def strip_platform_markup(text: str, platform: Platform) -> str:
    """Return `text` without the mentions, repost markers, hashtag signs and boilerplate of `platform`."""
    if platform == "twitter":
        return _PLATFORM_MARKUP[platform].sub(" ", text)
    if prefix := _WEIBO_REPOST_PREFIX.match(text):
        text = text[prefix.end() :]
    text = _PLATFORM_MARKUP[platform].sub(" ", text)
    return _WEIBO_TOPIC.sub(r" \1 ", text) if "#" in text else text
