"""Options from the declarations of settings, and parameters shown as options in messages."""

import inspect
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import Field
from functools import partial, wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import typer
from typer.core import TyperCommand

from sentkit.runtime.errors import ParameterError, format_keyword, use_parameter_formatter
from sentkit.settings import PostsSource, describe_setting, get_declaration

CommandFunction = Callable[..., None]


def _parse_pairs(pairs: list[str]) -> dict[str, str]:
    return dict(pair.split("=") for pair in pairs)


# Settings with a syntax of their own on the command line: the option's type, its parser, and an example.
_SYNTAXES: dict[str, tuple[Any, Callable[[Any], Any], str]] = {
    "label_map": (list[str], _parse_pairs, "OLD=NEW, and repeat the option for each label"),
    "tasks": (list[str], _parse_pairs, "COLUMN=TASK, like emotions=multilabel, and repeat the option for each column"),
    "labels": (str, lambda text: [label.strip() for label in text.split(",")], "names like negative,positive"),
    "concurrency": (str, lambda text: list(map(int, text.split(","))), "numbers like 1,4,16"),
    "request_rates": (str, lambda text: list(map(float, text.split(","))), "numbers like 100,200,400"),
}


def _make_option(setting: Field[Any]) -> inspect.Parameter:
    """Return the Typer parameter for `setting`. It defaults to None, and the setting itself validates its value."""
    declaration = get_declaration(setting)
    value_type: Any = Path if setting.type == PostsSource | None else setting.type
    if get_origin(value_type) in (Union, UnionType):
        value_type = next(member for member in get_args(value_type) if member is not NoneType)
    if is_repeatable := get_origin(value_type) is Sequence:
        (value_type,) = get_args(value_type)
    metavar = declaration.metavar or {int: "N", float: "X"}.get(value_type)
    if get_origin(value_type) is Literal:
        value_type, metavar = str, f"[{'|'.join(get_args(value_type))}]"
    if setting.name in _SYNTAXES:
        value_type = _SYNTAXES[setting.name][0]
    elif is_repeatable:
        value_type = list[value_type]
    help_text = describe_setting(setting) + (" Repeatable." if get_origin(value_type) is list else "")
    option = typer.Option(
        *[declaration.option] if declaration.option else [], metavar=metavar, help=help_text, show_default=False
    )
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(setting.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def add_options(*sources: Any) -> Callable[[CommandFunction], CommandFunction]:
    """Return a decorator that gives a command an option for each setting, and passes those given as `**settings`.

    Args:
        sources: Fields of `Settings` classes, or API functions, which stand for all the settings that they accept.
    """
    settings = [setting for source in sources for setting in getattr(source, "settings", [source])]
    options = {
        setting.name: _make_option(setting) for setting in settings if get_declaration(setting).option is not False
    }

    def decorate_command(command: CommandFunction) -> CommandFunction:
        @wraps(command)
        def call_command(**arguments: Any) -> None:
            arguments = {name: value for name, value in arguments.items() if name not in options or value is not None}
            for name in arguments.keys() & _SYNTAXES.keys() & options.keys():
                _, parse_value, example = _SYNTAXES[name]
                try:
                    arguments[name] = parse_value(arguments[name])
                except ValueError:
                    raise ParameterError(name, arguments[name], f"cannot be parsed. Write {example}.") from None
            command(**arguments)

        parameters = [*list(inspect.signature(command).parameters.values())[:-1], *options.values()]
        vars(call_command)["__signature__"] = inspect.Signature(parameters)
        call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return call_command

    return decorate_command


def _iter_parameters(command: Any) -> Iterator[Any]:
    yield from command.params
    for subcommand in getattr(command, "commands", {}).values():
        yield from _iter_parameters(subcommand)


def _format_option(context: Any, name: str, value: object) -> str:
    """Format the parameter `name` as the running command's option or argument, or else as another command's."""
    parameters = (*context.command.params, *_iter_parameters(context.find_root().command))
    if not (parameter := next((parameter for parameter in parameters if parameter.name == name), None)):
        return format_keyword(name, value)
    option = str(parameter.opts[0] if parameter.param_type_name == "option" else parameter.metavar)
    if value is ... or (isinstance(value, bool) and parameter.is_flag):
        return parameter.secondary_opts[0] if value is False and parameter.secondary_opts else option
    if isinstance(value, Mapping):
        value = [f"{old}={new}" for old, new in value.items()]
    items = list(map(str, value)) if isinstance(value, list | tuple) else [str(value)]
    return " ".join(f"{option} {shlex.quote(item)}" for item in (items if parameter.multiple else [",".join(items)]))


class Command(TyperCommand):
    """A command that rejects a repeated single-value option, and whose messages show each parameter as its option."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        # The parser consumes its list. `ctx.fail` raises the usage error of the Click that Typer imports or vendors.
        _, _, occurrences = self.make_parser(ctx).parse_args(list(args))
        parameter: Any
        for parameter, count in Counter(occurrences).items():
            if count > 1 and not (parameter.multiple or parameter.is_flag):
                ctx.fail(f"{parameter.opts[0]} takes one value, but was given {count} times. Give it once.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with use_parameter_formatter(partial(_format_option, ctx)):
            return super().invoke(ctx)
