"""Parsing of the database URL. It may hold a password, so no error shows it and none is a ParameterError."""

import re
from pathlib import Path

from sqlalchemy import URL, make_url
from sqlalchemy.exc import ArgumentError

from sentkit.runtime.errors import InputError, format_parameter

_SYNTAX_HINT = "Write a file's path, sqlite:///PATH or mysql://USER:PASSWORD@HOST:PORT/NAME"
_URL_LIKE = re.compile(r"://|:.*@|^(sqlite|mysql|mariadb)[\w+]*:", re.IGNORECASE)


def parse_database_url(text: str) -> URL:
    """Return the SQLAlchemy URL for `text`, which is a SQLite file's path or a SQLite, MySQL or MariaDB URL."""
    parameter = format_parameter("database_url")
    syntax_error = InputError(f'Cannot parse {parameter}. {_SYNTAX_HINT}, with %40 for an "@" in the password.')
    try:
        url = make_url(text.strip()) if _URL_LIKE.search(text) else URL.create("sqlite", database=text)
    except (ArgumentError, ValueError):
        raise syntax_error from None
    dialect = url.drivername.partition("+")[0].lower()
    if dialect not in ("sqlite", "mysql", "mariadb"):
        raise InputError(f"{parameter} is not SQLite, MySQL or MariaDB. {_SYNTAX_HINT}.")
    if not url.database or url.database == ":memory:":
        raise InputError(f"{parameter} names no database. {_SYNTAX_HINT}.")
    if dialect == "sqlite":
        if url.host or url.username:
            raise syntax_error
        return URL.create("sqlite", database=str(Path(url.database).expanduser()))
    if "@" in f"{url.host}{url.database}":  # the remainder of a password with an unescaped "@"
        raise syntax_error
    # MySQL's "utf8" has at most 3 bytes per character, which excludes emoji.
    return url.set(drivername="mysql+pymysql").update_query_dict({"charset": "utf8mb4"})


def get_sqlite_path(database_url: str) -> Path | None:
    """Return the file that `database_url` names, or None if it names a server."""
    url = parse_database_url(database_url)
    return Path(str(url.database)) if url.drivername == "sqlite" else None


def describe_database(url: URL) -> str:
    """Return the name of the database at `url` for messages, without its user or password."""
    if url.drivername == "sqlite":
        return str(url.database)
    return f'The database "{url.database}" on {url.host or "localhost"}'
