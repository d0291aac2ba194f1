"""Errors that a user can act on, and how their messages name a parameter. Any other exception is a bug."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

ParameterFormatter = Callable[[str, object], str]
"""Formats a parameter's name and its value. The value is `...` if the message names only the parameter."""

_MAX_VALUE_LENGTH = 200


def format_keyword(name: str, value: object) -> str:
    """Format a parameter as a Python keyword argument, such as `head="cls"`."""
    if value is ...:
        return name
    if isinstance(value, str | os.PathLike):
        return f"{name}={json.dumps(os.fspath(value), ensure_ascii=False)}"
    text = repr(value)
    return f"{name}={text if len(text) <= _MAX_VALUE_LENGTH and text.isprintable() else f'<{type(value).__name__}>'}"


_formatter: ContextVar[ParameterFormatter] = ContextVar("parameter_formatter", default=format_keyword)


def format_parameter(name: str, value: object = ...) -> str:
    """Return the parameter `name`, with its `value` if given, as the caller writes it: a keyword or an option."""
    return _formatter.get()(name, value)


@contextmanager
def use_parameter_formatter(formatter: ParameterFormatter) -> Iterator[None]:
    """Make `format_parameter` call `formatter` within the block."""
    token = _formatter.set(formatter)
    try:
        yield
    finally:
        _formatter.reset(token)


class SentkitError(Exception):
    """The base class. The message names the cause and the fix."""


class InputError(SentkitError):
    """A file, parameter, text or environment that sentkit cannot work with."""


class ParameterError(InputError):
    """An invalid argument. The message is `parameter` with its `value`, followed by `problem`."""

    def __init__(self, parameter: str, value: object, problem: str) -> None:
        super().__init__(f"{format_parameter(parameter, value)} {problem}")
        self.parameter, self.value, self.problem = parameter, value, problem

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.parameter, self.value, self.problem)


class CheckError(SentkitError):
    """A graph, engine or server did not give the expected output."""


class GateError(CheckError):
    """An engine or a student did not pass the accuracy gate. `report` has the measurements."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class NotFiniteError(CheckError):
    """A logit is NaN or infinite."""
