"""HTML, URLs and platform markup, as version 1 of the cleaner removes them, together with some adjacent words.

Stored models were trained and measured with these patterns, so they must not change. New models use `markup`.
"""

import html
import re

from .choices import Platform

_TAG = re.compile(
    r"</?(?:a|b|i|u|p|br|hr|em|div|img|span|font|strong|small|h[1-6]|[uo]l|li|t[dhr]|table|body|html|blockquote)"
    r"(?:\s++[\w-]++\s*+=[^<>]*+|\s*+/?)>",
    re.IGNORECASE,
)
_ALT = re.compile(r"""\balt=["']?([^"'\s>]*+)""")
_ENTITY = re.compile(r"&(?:amp;)?#?\w{1,10};", re.ASCII)
# A URL stops before Chinese text, an emoticon's bracket and a repost marker.
_URL = re.compile(
    r"(?:https?://|(?<![\w.])(?:www\.(?=[\w-]{1,63}\.)|t\.cn/|t\.co/|pic\.twitter\.com/))"
    r"(?:(?!//@)[\w\-.~:/?#@&=+%])*+",
    re.ASCII | re.IGNORECASE,
)
_EMAIL = re.compile(r"(?<![\w.+-])[\w.+-]++@(?:[\w-]{1,63}+\.){1,8}[a-z]{2,24}+", re.ASCII | re.IGNORECASE)

_PLATFORM_MARKUP = {
    "weibo": re.compile(
        # Chinese has no spaces, so a long run after "@" is a name only if a space or a colon ends it.
        r"(?://\s?|回复)?@(?:[\w·-]{1,30}+(?::|(?=[\s@/]))|[\w·-]{1,12}+(?![\w·-])|[A-Za-z0-9_-]{1,30}+)"
        r"|#|\[超话\]|转发微博|轉發微博|O?网页链接|(?:展开|收起)全文[cd]?|(?<=\.\.\.)全文"
    ),
    "twitter": re.compile(r"\bRT:? ?@\w{1,30}+:?|(?<!\w)@\w{1,30}+|(?<!\w)#(?=\d{0,9}+[^\W\d])|#(?=[A-Za-z]{2})"),
}


def _get_alt_text(tag: re.Match[str]) -> str:
    """Return the `alt` attribute of `tag`, or a space. Crawled pages have emoticons as images, named in `alt`."""
    alt = _ALT.search(tag[0])
    return alt[1] if alt else " "


def strip_web_markup(text: str) -> str:
    """Return `text` without HTML, URLs and e-mail addresses."""
    if "&" in text:
        text = _ENTITY.sub(lambda entity: html.unescape(entity[0].replace("&amp;", "&")), text)
    if "<" in text:
        text = _TAG.sub(_get_alt_text, text)
    if "." in text or "/" in text:
        text = _URL.sub(" ", text)
    return _EMAIL.sub(" ", text) if "@" in text else text


def strip_platform_markup(text: str, platform: Platform) -> str:
    """Return `text` without the mentions, repost markers, hashtag signs and boilerplate of `platform`."""
    return _PLATFORM_MARKUP[platform].sub(" ", text)
