"""The settings of a connection, and their validation."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path

from sentkit_client.errors import InvalidInputError, make_argument_error

Metadata = Mapping[str, str] | Callable[[], Mapping[str, str]]


@dataclass(frozen=True)
class TLS:
    """Paths of PEM files. With no `ca`, the public authorities are trusted. `cert` and `key` are for mTLS."""

    ca: Path | str | None = None
    cert: Path | str | None = None
    key: Path | str | None = None

    def to_absolute(self) -> "TLS":
        """Return a copy with absolute paths, which stay valid in another working directory."""
        return TLS(*(path and Path(path).absolute() for path in astuple(self)))

    def read_files(self) -> list[bytes | None]:
        """Return the contents of `ca`, `key` and `cert`, in the order of `grpc.ssl_channel_credentials`."""
        if bool(self.cert) != bool(self.key):
            raise InvalidInputError(f"tls={self} is invalid. mTLS needs both cert and key.")
        try:
            return [Path(path).read_bytes() if path else None for path in (self.ca, self.key, self.cert)]
        except OSError as error:
            raise InvalidInputError(f'The tls file "{error.filename}" cannot be read: {error.strerror}.') from error


@dataclass(frozen=True)
class ClientSettings:
    """The validated arguments of a client. A pickled client holds only these."""

    urls: Sequence[str]
    model: str
    timeout: float
    retries: float
    min_confidence: float
    in_flight: int | None
    tls: TLS | None
    metadata: Metadata


def parse_urls(url: str | Sequence[str]) -> list[str]:
    """Return the validated addresses in `url`, which is a sequence or a comma-separated string."""
    urls = [part.strip() for part in url.split(",")] if isinstance(url, str) else url
    addresses = list(map(str, urls)) if isinstance(urls, Iterable) else []
    if not (addresses and all(re.fullmatch(r"(\[[\w:.%]+\]|[\w.-]+):\d{1,5}", address) for address in addresses)):
        raise make_argument_error("url", url, "one or more gRPC addresses as HOST:PORT, like 127.0.0.1:8001")
    return addresses
