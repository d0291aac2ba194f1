"""The text of a report in each language, from the catalogues in `locales/`."""

import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from sentkit.monitor.settings import Language
from sentkit.monitor.topics import NO_TOPIC
from sentkit.runtime.markup import decode_entities


@dataclass(frozen=True)
class Messages:
    """`templates` are for `str.format`. A key with the suffix "_one" is the form for `count` = 1."""

    templates: Mapping[str, str]

    def format(self, key: str, **values: object) -> str:
        """Return the message `key` with `values`, as plain text."""
        singular = self.templates.get(f"{key}_one") if values.get("count") == 1 else None
        return (singular or self.templates[key]).format(**values)

    def format_time(self, iso_time: str, *, date_only: bool = False) -> str:
        """Return the date of `iso_time`, and unless `date_only` its hour and minute."""
        year, month, day = iso_time[:10].split("-")
        date = self.format("date", YYYY=year, MM=month, DD=day, M=int(month), D=int(day))
        return date if date_only else f"{date} {iso_time[11:16]}"

    def format_topic(self, name: str) -> str:
        """Return the stored topic `name` for a reader."""
        return self.format("no_topic") if name == NO_TOPIC else decode_entities(name)

    def join_items(self, items: Iterable[str]) -> str:
        """Return `items` as a list within a sentence."""
        return self.format("item_separator").join(items)

    def join_sentences(self, sentences: Iterable[str]) -> str:
        """Return those `sentences` that are not empty as a paragraph."""
        return self.format("sentence_separator").join(filter(None, sentences))


@cache
def load_messages(language: Language) -> Messages:
    """Return the catalogue of `language`."""
    return Messages(tomllib.loads((Path(__file__).parent / f"locales/{language}.toml").read_text(encoding="utf-8")))
