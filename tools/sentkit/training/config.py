"""A training run's settings from a TOML file."""

import tomllib
from pathlib import Path
from typing import Any

from sentkit.data.settings import ReadOptions
from sentkit.runtime.errors import InputError, ParameterError, format_keyword, use_parameter_formatter
from sentkit.settings import check_setting_names, validate_setting
from sentkit.training.recipe import Recipe

TRAINING_SETTINGS = {setting.name: setting for setting in (*Recipe.select_fields(), *ReadOptions.select_fields())}
_PATH_SETTINGS = ("replacements", "stop_words")


def read_config(path: Path) -> dict[str, Any]:
    """Return the validated settings in the TOML file `path`. A path in it is relative to the file's directory."""
    try:
        values = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        with use_parameter_formatter(format_keyword):  # a TOML key is written like a keyword, also on the command line
            check_setting_names(values, list(TRAINING_SETTINGS))
            for name, value in values.items():
                validate_setting(TRAINING_SETTINGS[name], value)
    except ValueError as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}. Write each setting like `epochs = 3`.") from error
    except ParameterError as error:
        raise ParameterError("config", path, f"has an error: {error}") from error
    return values | {name: path.parent / values[name] for name in _PATH_SETTINGS if isinstance(values.get(name), str)}
