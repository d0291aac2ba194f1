"""How a setting is declared. Its validation, its keyword in the API and its CLI option all derive from that.

pydantic is imported only to validate a value, so that `sentkit --help` does not load it.
"""

import difflib
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cache, wraps
from pathlib import Path
from typing import Annotated, Any, Literal, ParamSpec, Self, TypeVar, get_origin

from sentkit.runtime.errors import ParameterError

P = ParamSpec("P")
T = TypeVar("T")

PathLike = str | os.PathLike[str]
PostsSource = PathLike | Iterable[Any]
"""A path, a list of paths, a pandas or Polars frame, a Hugging Face dataset, or a list of records."""
ModelPaths = PathLike | Sequence[PathLike] | Mapping[str, PathLike]
"""A model directory, a list of them, or a mapping from their names on the server."""

_BOUND_WORDS = {"ge": "at least", "gt": "above", "le": "at most", "lt": "below"}


@dataclass(frozen=True)
class Declaration:
    help: str
    bounds: Mapping[str, float]
    option: str | Literal[False] | None
    metavar: str | None


def declare_setting(
    default: T, help: str, *, option: str | Literal[False] | None = None, metavar: str | None = None, **bounds: float
) -> T:
    """Return a dataclass field for a subclass of `Settings`.

    Args:
        default: The default value.
        help: One or two sentences, which serve `--help` and the API's docstring.
        option: The CLI option, if it is not the field's name with hyphens. False declares no option.
        metavar: The placeholder for the value in `--help`.
        bounds: The valid range, as `ge`, `gt`, `le` and `lt`.
    """
    metadata = {Declaration: Declaration(help, bounds, option, metavar)}
    if isinstance(default, dict):
        return field(default_factory=default.copy, metadata=metadata)  # type: ignore[return-value]
    return field(default=default, metadata=metadata)


def declare_seed() -> int:
    """Return the field for a `seed` setting."""
    return declare_setting(0, "The seed of every random choice.", ge=0, lt=2**32)


def get_declaration(setting: Field[Any]) -> Declaration:
    """Return the arguments with which `setting` was declared."""
    declaration: Declaration = setting.metadata[Declaration]
    return declaration


def describe_setting(setting: Field[Any]) -> str:
    """Return the help of `setting`, followed by its default and its range."""
    declaration, default = get_declaration(setting), setting.default
    facts = [f"{_BOUND_WORDS[kind]} {bound}" for kind, bound in declaration.bounds.items()]
    if default not in (None, MISSING, ()) and default is not False:
        facts.insert(0, f"default {','.join(map(str, default)) if isinstance(default, tuple) else default}")
    return f"{declaration.help} ({', '.join(facts)})" if facts else declaration.help


@cache
def _make_validator(setting: Field[Any]) -> Callable[[object], Any]:
    import pydantic

    value_type = Annotated[setting.type, pydantic.Field(**get_declaration(setting).bounds)]  # type: ignore[name-defined]
    config = pydantic.ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)
    return pydantic.TypeAdapter(value_type, config=config).validate_python


def validate_setting(setting: Field[Any], value: Any) -> Any:
    """Return `value` converted to the type of `setting`. Raise ParameterError if its type or range is invalid."""
    if value is setting.default or setting.type == PostsSource | None:  # posts are validated when they are read
        return value
    from pydantic import ValidationError

    is_single_item = get_origin(setting.type) is Sequence and isinstance(value, str | int)
    try:
        converted = _make_validator(setting)([value] if is_single_item else value)
    except ValidationError as error:
        expected = dict.fromkeys(detail["msg"].removeprefix("Input should be ") for detail in error.errors())
        raise ParameterError(setting.name, value, f"is invalid. It should be {', or '.join(expected)}.") from None
    if isinstance(value, str | bool) and type(converted) in (int, float):
        raise ParameterError(setting.name, value, "is invalid. It should be a number.")
    return converted


@dataclass(frozen=True)
class Settings:
    """The base of a frozen dataclass whose fields come from `declare_setting`. Its constructor validates them."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, validate_setting(setting, getattr(self, setting.name)))

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """Construct the settings from those `keywords` that name one of their fields."""
        return cls(**{setting.name: keywords[setting.name] for setting in fields(cls) if setting.name in keywords})

    @classmethod
    def select_fields(cls, *names: str, exclude: Sequence[str] = ()) -> list[Field[Any]]:
        """Return the fields `names`, or all fields if there are none, without those in `exclude`."""
        return [
            setting
            for setting in fields(cls)
            if setting.name in (names or [setting.name]) and setting.name not in exclude
        ]


def convert_path(parameter: str, value: object) -> Path:
    """Return the argument `value` of `parameter` as a Path, with "~" expanded."""
    if not isinstance(value, str | os.PathLike):
        raise ParameterError(parameter, value, "is invalid. It should be a str or a Path.")
    return Path(value).expanduser()


def check_setting_names(keywords: Mapping[str, Any], valid_names: Sequence[str]) -> None:
    """Raise ParameterError for a key of `keywords` that is not in `valid_names`, and suggest the closest one."""
    for name in (name for name in keywords if name not in valid_names):
        closest = difflib.get_close_matches(name.lower(), valid_names, 1)
        hint = f'Did you mean "{closest[0]}"?' if closest else f"The settings are: {', '.join(valid_names)}."
        raise ParameterError(name, keywords[name], f"is not a setting. {hint}")


def accept_settings(*settings: Field[Any]) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Return a decorator for a function that takes `settings` as `**keywords`.

    The decorated function rejects other keywords, and lists the settings in its signature, in its docstring and in
    its attribute `settings`, from which the CLI makes its options.
    """

    def decorate_function(function: Callable[P, T]) -> Callable[P, T]:
        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())[:-1] + [
            inspect.Parameter(
                setting.name,
                inspect.Parameter.KEYWORD_ONLY,
                default={} if setting.default is MISSING else setting.default,
                annotation=setting.type,
            )
            for setting in settings
        ]

        @wraps(function)
        def call_function(*args: P.args, **keywords: P.kwargs) -> T:
            check_setting_names(keywords, [parameter.name for parameter in parameters if parameter.name != "self"])
            return function(*args, **keywords)

        entries = "".join(f"\n    {setting.name}: {describe_setting(setting)}" for setting in settings)
        call_function.__doc__ = f"{inspect.getdoc(function)}\n\nSettings:{entries}"
        vars(call_function).update(__signature__=signature.replace(parameters=parameters), settings=settings)
        return call_function

    return decorate_function
