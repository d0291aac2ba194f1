"""The forms in which the public Twitter models saw mentions, links and emoji when they were trained.

Each pattern runs in linear time. Stored models depend on these rules: a change needs a new `Convention`.
"""

import re
from functools import cache
from html.entities import name2codepoint
from typing import Any

from .choices import Convention

# The model cards split a text at spaces only, and so would drop the first word of the line after a link.
_CARDIFFNLP_WORD = re.compile(r"(?<!\S)(?:@\S+|http\S*)")

_ENTITY = re.compile(r"&([^&;\s]++);")
_SYMBOL_RUN = re.compile(r"([^A-Za-z0-9])\1{3,}+")
_BRACKETED = r"(?>\([^\s()]{0,99}+\([^\s()]{1,99}+\)[^\s()]{0,99}+\)|\(\S[^\s)]{0,99}+\))"
_EYES, _NOSE, _MOUTH = "[:;=8]", "[-o*']?", r"[][(){}dp/\\:@|]"
_DIGIT_GAP = "[-*.) ]{0,20}+"
# The tokens of NLTK's tweet tokenizer, with which BERTweet's texts were split, in order of precedence.
_TWEET_TOKENS = {
    "link": r"(?:https?:[/a-z0-9%]|[a-z0-9.-]{1,64}\.[a-z]{2,13}+/)"
    rf"(?:[^][\s(){{}}<>]|{_BRACKETED}){{1,500}}(?:{_BRACKETED}|[^][\s(){{}}<>`!;:'\".,?«»“”‘’])",
    "domain": r"(?<!@)[a-z0-9]{1,63}+(?:[.-][a-z0-9]{1,63}+){0,12}\.[a-z]{2,13}+\b/?(?!@)",
    "telephone": rf"(?:\+?[01]{_DIGIT_GAP})?(?:\(?\d{{3}}{_DIGIT_GAP})?\d{{3}}{_DIGIT_GAP}\d{{4}}",
    "emoticon": f"[<>]?{_EYES}{_NOSE}{_MOUTH}|{_MOUTH}{_NOSE}{_EYES}[<>]?|<3",
    "tag": r"<[^>\s]{1,200}+>",
    "arrow": "-+>|<-+",
    "mention": r"@\w+",
    "hashtag": r"#+\w[\w'-]*\w",
    "email": r"[\w.+-]{1,64}+@[\w-]{1,63}+\.(?:[\w-]\.?){1,200}[\w-]",
    "compound": r"[^\W\d_](?:[^\W\d]|['-]){1,200}[^\W\d_]",
    "number": r"[+-]?\d{1,200}+[-,/.:]\d+[+-]?",
    "word": r"\w+",
    "ellipsis": r"\.(?:\s*+\.)+",
    "symbol": r"\S",
}
# Applied in this order, to tokens that single spaces separate.
_SPACING_RULES = (
    *(("cannot ", "can not "), ("n't ", " n't "), ("n 't ", " n't "), ("ca n't", "can't"), ("ai n't", "ain't")),
    *((f"'{clitic} ", f" '{clitic} ") for clitic in ("m", "re", "s", "ll", "d", "ve")),
    *((f" {half} . m{end}", f" {half}.m{form}") for half in "pa" for end, form in ((" .", "."), (" ", " "))),
)


def apply_convention(text: str, convention: Convention) -> str:
    """Return `text` as the models of `convention` expect it."""
    if convention == "cardiffnlp":
        return _CARDIFFNLP_WORD.sub(lambda word: "@user" if word[0][0] == "@" else "http", text)
    text = _ENTITY.sub(_decode_entity, text.replace("’", "'").replace("…", "..."))
    text = " ".join(map(_replace_token, _compile_token_pattern().findall(_SYMBOL_RUN.sub(r"\1\1\1", text))))
    for old, new in _SPACING_RULES:
        text = text.replace(old, new)
    return " ".join(text.split())


@cache
def _compile_token_pattern() -> Any:
    import regex  # unlike `re`, it counts combining marks and variation selectors as word characters

    return regex.compile("|".join(_TWEET_TOKENS.values()), regex.IGNORECASE)


def _decode_entity(entity: re.Match[str]) -> str:
    """Return the character of an HTML 4 `entity`, or nothing if it is invalid."""
    name = entity[1]
    try:
        if name[0] != "#":
            return chr(name2codepoint[name])
        code = int(name[2:], 16) if name[1] == "x" else int(name[1:])
        # Browsers read 0x80 to 0x9F as Windows-1252. A surrogate cannot be encoded, and so is invalid.
        return bytes([code]).decode("cp1252") if 0x80 <= code < 0xA0 else chr(code).encode().decode()
    except (LookupError, ValueError, OverflowError):
        return ""


def _replace_token(token: str) -> str:
    if token[0] == "@":
        return "@USER"
    if token.lower().startswith(("http", "www")):
        return "HTTPURL"
    return token if len(token) > 1 or token.isascii() else _name_symbol(token)


def _name_symbol(symbol: str) -> str:
    import emoji

    return {"’": "'", "…": "..."}.get(symbol) or emoji.demojize(symbol)
