import re
from string import Formatter
from typing import get_args

import pytest

from sentkit.monitor.messages import load_messages
from sentkit.monitor.settings import Language

FORMAT_KEYS = {"language_tag", "date", "item_separator", "sentence_separator"}


def list_placeholders(language):
    return {
        key: key in FORMAT_KEYS or {(name, spec) for _, name, spec, _ in Formatter().parse(template) if name}
        for key, template in load_messages(language).templates.items()
        if not key.endswith("_one")
    }


@pytest.mark.parametrize("language", [language for language in get_args(Language) if language != "en"])
def test_catalogue_has_every_key_and_placeholder(language):
    assert list_placeholders(language) == list_placeholders("en")


def test_chinese_catalogue_has_no_english_words():
    templates = [template for key, template in load_messages("zh").templates.items() if key not in FORMAT_KEYS]
    assert re.findall("[A-Za-z]+", re.sub(r"\{.*?\}|report\.html", "", " ".join(templates))) == []


def test_terminal_report_is_in_chinese_and_json_is_unchanged(cli, sqlite, ingest_texts):
    texts = ["甲 消极", "甲 积极", "积极", "[UNK]"]
    ingest_texts(sqlite, texts, [1, 1, 12, 12], ["甲=甲"], labels=("消极", "积极", "中性"))
    arguments = ["monitor", "report", "--db", sqlite]
    output = cli(*arguments, "--lang", "zh").out
    assert output.startswith(
        "2024年3月1日 00:00 至 2024年3月12日 00:00（UTC），共 3 条帖子（已存储 4 条）。负面（消极）占"
    )
    assert re.findall("[A-Za-z]+", output) == ["UTC", "out", "report", "html"]
    assert cli(*arguments, "--json", "--lang", "zh").out == cli(*arguments, "--json").out
