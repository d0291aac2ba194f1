import pytest

from sentkit.runtime.errors import ParameterError
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.training.config import read_config
from sentkit.training.report import TrainingReport
from sentkit.training.word_lists import read_replacements, read_stop_words

CONFIG = 'epochs = 5\nseed = 1\nfgm = 1\nlabel_columns = ["label", "语言"]\nstop_words = "stop.txt"'


def test_read_config_resolves_paths_against_the_directory_of_the_file(tmp_path):
    (tmp_path / "run.toml").write_text(CONFIG, "utf-8-sig")
    expected = {
        "epochs": 5,
        "seed": 1,
        "fgm": 1,
        "label_columns": ["label", "语言"],
        "stop_words": tmp_path / "stop.txt",
    }
    assert read_config(tmp_path / "run.toml") == expected


def test_options_override_assignments_and_assignments_override_the_config(cli, tmp_path, base, posts_file):
    (tmp_path / "run.toml").write_text(CONFIG, "utf-8")
    (tmp_path / "stop.txt").write_text("the")
    arguments = ["--config", tmp_path / "run.toml", "--set=seed=2", "--set=epochs=6", "--set=head=mean", "--epochs=1"]
    arguments.append("--no-check")
    assert cli("train", posts_file, "--base", base, "--out", tmp_path / "model", *arguments).status == 0
    model_directory = ModelDirectory(tmp_path / "model")
    recipe, manifest = TrainingReport.from_directory(model_directory).recipe, model_directory.manifest
    assert (recipe.epochs, recipe.seed, recipe.fgm, recipe.head) == (1, 2, 1.0, "mean")
    assert ([head.name for head in manifest.heads], manifest.text.cleaner.stop_words) == (["label", "语言"], ("the",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("epoch = 3", 'Did you mean "epochs"'),
        ('epochs = "3"', 'epochs="3" is invalid. It should be a number'),
        ("ema = 1.0", "less than 1"),
        ("fgm = nan", "finite"),
        ('head = "big"', "'cls', 'mean'"),
        ("epochs: 3", "is not TOML"),
    ],
)
def test_train_command_names_an_invalid_setting_in_the_config(cli, tmp_path, posts_file, content, message):
    (tmp_path / "run.toml").write_text(content)
    result = cli("train", posts_file, "--config", tmp_path / "run.toml", "--out", tmp_path / "model")
    assert (result.status, message in result.err) == (2, True)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "gb18030"])
@pytest.mark.parametrize("separator", ["\t", ",", "，", " = "])
def test_word_lists_are_read_in_any_encoding_and_with_any_separator(tmp_path, encoding, separator):
    pairs = {"蓝瘦": "难受", "香菇": "想哭", "yyds": "永远的神", "酱紫": "这样子"}
    (tmp_path / "pairs").write_text("\r\n\r\n".join(map(separator.join, pairs.items())), encoding)
    (tmp_path / "words").write_text("\n".join(pairs.values()) + "\n\n", encoding)
    assert read_replacements(tmp_path / "pairs") == pairs
    assert read_stop_words(tmp_path / "words") == tuple(pairs.values())


def test_read_replacements_skips_the_title_header_and_empty_rows_of_a_spreadsheet(tmp_path):
    (tmp_path / "pairs").write_text('My list;;\nNew;Old;Note\nwink;";)";seen\n;;\nha, ha;lol;\n;um;\n')
    assert read_replacements(tmp_path / "pairs") == {";)": "wink", "lol": "ha, ha", "um": ""}


@pytest.mark.parametrize("line", ["lol", "lol,ha,checked", ",ha"])
def test_read_replacements_names_a_malformed_line(tmp_path, line):
    (tmp_path / "pairs").write_text(f"u,you\n{line}\n")
    with pytest.raises(ParameterError, match="line 2"):
        read_replacements(tmp_path / "pairs")
