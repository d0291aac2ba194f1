import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import sentkit.runtime
from sentkit.engines.golden import compute_golden_tokens
from sentkit.runtime import cleaner, markup, markup_v1
from sentkit.runtime.cleaner import Cleaner
from sentkit.runtime.errors import CheckError
from sentkit.runtime.manifest import TextSettings
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.local import LocalModel

NEVER_MATCHING = re.compile("(?!)()()")
RULES = {"plain_forms": True, "lowercase": True, "simplified": True, "number": "0"}
PHRASES = {"replacements": {"yyds": "great"}, "stop_words": ("的",)}


@pytest.fixture(scope="module")
def compute_ids(tmp_path_factory):
    """Return the golden token ids for a cleaner. The tokenizer is byte-level, so it keeps every difference."""
    definition = Path(tiny.save_checkpoint(tmp_path_factory.mktemp("bytes"), "roberta"), "tokenizer.json").read_text(
        "utf-8"
    )
    settings = TextSettings(
        tokenizer_sha256="", max_length=128, cleaner=Cleaner(**RULES, **PHRASES, protected_tokens=("[BRAND]",))
    )

    def compute_token_ids(**fields):
        return compute_golden_tokens(
            settings, Tokenizer(definition, settings.model_copy(update={"cleaner": Cleaner(**fields)}))
        )

    return compute_token_ids


@pytest.mark.parametrize("rule", [*RULES, *PHRASES])
def test_every_cleaner_setting_changes_a_golden_text(compute_ids, rule):
    assert Cleaner.model_fields.keys() == {*RULES, *PHRASES, "platform", "version", "convention", "protected_tokens"}
    other_rules = {name: value for name, value in (RULES | PHRASES).items() if name != rule}
    assert compute_ids(**other_rules) != compute_ids(**RULES, **PHRASES)


def test_each_convention_and_a_protected_token_change_a_golden_text(compute_ids):
    assert len({compute_ids(convention=convention) for convention in (None, "cardiffnlp", "bertweet")}) == 3
    assert compute_ids(lowercase=True, protected_tokens=("[BRAND]",)) != compute_ids(lowercase=True)


@pytest.mark.parametrize("platform", ["weibo", "twitter"])
@pytest.mark.parametrize(("version", "rules"), [(1, markup_v1), (2, markup)])
def test_every_cleaner_pattern_changes_a_golden_text(compute_ids, monkeypatch, platform, version, rules):
    expected = compute_ids(version=version, platform=platform, **RULES)
    assert compute_ids(version=3 - version, platform=platform, **RULES) != expected
    for namespace in (vars(cleaner), vars(rules), rules._PLATFORM_MARKUP):
        for name in [name for name, value in namespace.items() if isinstance(value, re.Pattern)]:
            if name == platform or (name.startswith("_") and (platform == "weibo" or "WEIBO" not in name)):
                with monkeypatch.context() as patch:
                    patch.setitem(namespace, name, NEVER_MATCHING)
                    assert compute_ids(version=version, platform=platform, **RULES) != expected, name


def test_an_engine_is_rejected_after_a_cleaner_rule_changes(int8_model, monkeypatch):
    monkeypatch.setattr(markup, "_EMAIL", NEVER_MATCHING)
    with pytest.raises(CheckError, match=r"token ids of the golden text .*example\.com.*build-engine"):
        LocalModel(int8_model.path)


def test_a_release_changes_with_the_text_handling_code(int8_model, tmp_path):
    package = shutil.copytree(Path(sentkit.runtime.__file__).parent, tmp_path / "copy_of_runtime")
    script = (
        "import sys; from copy_of_runtime.model_directory import ModelDirectory; "
        "print(ModelDirectory(sys.argv[1]).manifest.engines[0].release)"
    )

    def get_release():
        return subprocess.check_output([sys.executable, "-c", script, int8_model.path], cwd=tmp_path, text=True).strip()

    engine = int8_model.manifest.engines[0]
    assert get_release() == engine.release
    (package / "markup.py").write_text((package / "markup.py").read_text("utf-8").replace("{1,30}", "{1,31}"), "utf-8")
    release = get_release()
    assert release != engine.release
    assert release.startswith(engine.release_prefix)
