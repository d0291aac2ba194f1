"""Whether a stream's source can be read on another thread.

It cannot be tried: a generator is finished once it has raised, as one over a sqlite3 cursor does on another thread.
"""

import gc
import threading
from collections import deque
from collections.abc import Iterable, Iterator, Sized
from itertools import islice
from types import CodeType, FunctionType, ModuleType

_MAX_VISITED_OBJECTS, _MAX_REFERENTS = 2000, 200


def should_read_in_thread(*sources: Iterable[object] | None) -> bool:
    """Return whether one of `sources` may block, and none refers to a database connection or thread-local state."""
    if all(source is None or isinstance(source, Sized) for source in sources):
        return False
    objects: deque[object] = deque(sources)
    visited: dict[int, object] = {}
    while objects and len(visited) < _MAX_VISITED_OBJECTS:
        value = objects.popleft()
        if id(value) not in visited and not issubclass(type(value), str | bytes | int | float | type | ModuleType):
            visited[id(value)] = value
            if _is_bound_to_thread(type(value)):
                return False
            objects.extend(islice(_iter_referents(value), _MAX_REFERENTS))
    return True


def _is_bound_to_thread(value_type: type) -> bool:
    # DB-API connections and cursors, and ORM sessions, which most drivers do not let two threads share.
    is_database = hasattr(value_type, "fetchone") or (hasattr(value_type, "commit") and hasattr(value_type, "rollback"))
    return is_database or issubclass(value_type, threading.local)


def _iter_referents(value: object) -> Iterator[object]:
    if type(value) is not FunctionType:
        yield from gc.get_referents(value)
        if (
            type(method := getattr(type(value), "__next__", None) or getattr(type(value), "__iter__", None))
            is FunctionType
        ):
            yield method
        return
    # Of a function's globals and their attributes, only those that its code names.
    yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
    names = list(dict.fromkeys(_iter_names(value.__code__)))
    for variable in (value.__globals__.get(name) for name in names):
        yield variable
        if issubclass(type(variable), ModuleType | type):
            yield from (vars(variable)[name] for name in names if name in vars(variable))


def _iter_names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_names(constant)
