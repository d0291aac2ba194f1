"""The address and the credentials of a server, from settings and from the environment."""

import ipaddress
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import grpc

from sentkit.runtime.errors import InputError, ParameterError, format_parameter
from sentkit.triton.settings import TOKEN_VARIABLE, AccessSettings, format_variable
from sentkit_client import TLS, Client, InvalidInputError
from sentkit_client.diagnosis import ParameterNames, find_pem_error
from sentkit_client.settings import SERVER_NAME_PATTERN, parse_urls

_BEARER_HEADER = "authorization"
_BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
_PEM_SETTINGS = ("tls_ca", "tls_cert", "tls_key")
_TLS_SETTINGS = (*_PEM_SETTINGS, "tls_server_name")


@dataclass(frozen=True)
class ServerAccess:
    """How to call the server at `url`. `metadata` holds the token."""

    url: str
    tls: TLS | None = None
    metadata: Mapping[str, str] = field(default_factory=dict, repr=False)
    parameter_names: ParameterNames = field(default_factory=ParameterNames)

    def get_client_arguments(self) -> dict[str, Any]:
        """Return the keyword arguments of a `Client` of this server."""
        return vars(self) | {"tls": self.tls or False}

    def create_client(self, name: str, **arguments: Any) -> Client:
        """Return a client of the model `name`, with further `arguments` of `Client`."""
        return Client(model=name, **self.get_client_arguments(), **arguments)

    def create_credentials(self) -> grpc.ChannelCredentials | None:
        """Return the credentials of a gRPC channel, or None without TLS."""
        return grpc.ssl_channel_credentials(*self.tls.read_files()) if self.tls else None

    def list_channel_options(self) -> list[tuple[str, Any]]:
        """Return the options of a gRPC channel with its own connection."""
        authority = [("grpc.default_authority", self.tls.server_name)] if self.tls and self.tls.server_name else []
        return [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1), *authority]


class _SettingReader:
    """Reads each of `settings`, or else its variable, and names it in errors as the user gave it."""

    def __init__(self, settings: AccessSettings) -> None:
        self._settings = settings

    def read_text(self, name: str) -> str:
        value = getattr(self._settings, name)
        return os.environ.get(format_variable(name), "") if value is None else str(value)

    def format_name(self, name: str) -> str:
        is_variable = getattr(self._settings, name) is None and self.read_text(name)
        return format_variable(name) if is_variable else format_parameter(name)

    def format_value(self, name: str) -> str:
        if (value := getattr(self._settings, name)) is None:
            return f"{format_variable(name)}={shlex.quote(self.read_text(name))}"
        return format_parameter(name, value)

    def read_boolean(self, name: str) -> bool | None:
        text = self.read_text(name).lower()
        if text and text not in _BOOLEANS:
            raise InputError(f"{self.format_value(name)} is invalid. It should be 1, 0, true or false.")
        return _BOOLEANS.get(text)


def resolve_access(url: str, settings: AccessSettings | None = None) -> ServerAccess:
    """Return the access to `url` with `settings`. The token, and each unset field, come from the environment."""
    try:
        urls = parse_urls(url)
    except InvalidInputError:
        raise ParameterError("url", url, "is invalid. It should be HOST:PORT, like 127.0.0.1:8001.") from None
    settings = settings or AccessSettings()
    reader = _SettingReader(settings)
    tls, metadata = _resolve_tls(settings, reader), _resolve_metadata(reader)
    if metadata and not (tls or all(map(_is_loopback, urls)) or reader.read_boolean("allow_plaintext_token")):
        raise InputError(
            f"{TOKEN_VARIABLE} would be sent without encryption to {format_parameter('url', url)}. Add "
            f"{format_parameter('tls', True)}, unset the variable, or add "
            f"{format_parameter('allow_plaintext_token', True)} if the network encrypts, as a service mesh does."
        )
    token_state = "" if metadata else " (not set)"
    names = ParameterNames(
        model=format_parameter("name", "MODEL").replace("MODEL", "{}"),
        timeout=None,
        tls=reader.format_name(
            next((name for name in ("tls", *_TLS_SETTINGS) if tls and reader.read_text(name)), "tls")
        ),
        metadata=f"{TOKEN_VARIABLE}{token_state} and {reader.format_name('token_header')}",
    )
    tls_names = {name.removeprefix("tls_"): reader.format_name(name) for name in _TLS_SETTINGS}
    return ServerAccess(",".join(urls), tls, metadata, replace(names, **tls_names))


def check_pem_path(parameter: str, path: object) -> None:
    """Raise InputError if `path` is a file's content. The message has only `parameter`, since it may be a key."""
    if re.search(r"-----BEGIN|\n|[\w+=]{200}", str(path)):
        raise InputError(f"{parameter} should be the path of a PEM file, and not its content.")


def _resolve_tls(settings: AccessSettings, reader: _SettingReader) -> TLS | None:
    values = {name: reader.read_text(name) for name in _TLS_SETTINGS}
    given_names = [name for name in _TLS_SETTINGS if getattr(settings, name) is not None]
    if settings.tls is False and given_names:
        raise InputError(f"{format_parameter(given_names[0])} cannot be combined with {reader.format_value('tls')}.")
    is_enabled = bool(given_names) or reader.read_boolean("tls")
    if not (any(values.values()) if is_enabled is None else is_enabled):
        return None
    for name in _PEM_SETTINGS:
        check_pem_path(reader.format_name(name), values[name])
    for name, other_name in (("tls_cert", "tls_key"), ("tls_key", "tls_cert")):
        if values[name] and not values[other_name]:
            raise InputError(f"{reader.format_name(name)} needs {format_parameter(other_name)}: mTLS uses both.")
    ca, cert, key = (Path(values[name]).expanduser() if values[name] else None for name in _PEM_SETTINGS)
    if error := find_pem_error(ca, cert, key):
        raise InputError(f"{reader.format_value(f'tls_{error[0]}')} {error[1]}")
    if (server_name := values["tls_server_name"]) and not re.fullmatch(SERVER_NAME_PATTERN, server_name):
        raise InputError(f"{reader.format_value('tls_server_name')} is invalid. It should be a host name.")
    return TLS(ca, cert, key, server_name or None).to_absolute()


def _resolve_metadata(reader: _SettingReader) -> dict[str, str]:
    # No message has a value, because either may hold the token.
    token, header = os.environ.get(TOKEN_VARIABLE, "").strip(), reader.read_text("token_header").lower()
    if not re.fullmatch(r"(?!grpc-)[a-z0-9_.-]*(?<!-bin)", header):
        raise InputError(
            f"{reader.format_name('token_header')} should be only the name of a text header, like x-api-key. "
            f"The token goes in {TOKEN_VARIABLE}."
        )
    if not re.fullmatch(r"[ -~]*", token):
        raise InputError(f"{TOKEN_VARIABLE} must be printable ASCII, with no line break.")
    header = header or _BEARER_HEADER
    has_no_scheme = header == _BEARER_HEADER and " " not in token
    return {header: f"Bearer {token}" if has_no_scheme else token} if token else {}


def _is_loopback(url: str) -> bool:
    host = url.rpartition(":")[0].strip("[]")
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"
