"""The cause and the fix of a failure of TLS or of authentication."""

import re
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn


@dataclass(frozen=True)
class ParameterNames:
    """How errors refer to a client's parameters. A program with options of its own passes their names."""

    model: str = 'model="{}"'
    """`{}` stands for the model's name."""
    timeout: str | None = "timeout"
    """None if the user cannot set it."""
    tls: str = "tls"
    ca: str = "tls.ca"
    cert: str = "tls.cert"
    key: str = "tls.key"
    server_name: str = "tls.server_name"
    metadata: str = "the client's metadata"

    def format_model(self, name: str) -> str:
        """Return the parameter `model` with the value `name`."""
        return self.model.replace("{}", name)


_CLOSED_PATTERN = "socket closed|connection reset|broken pipe|end of tcp stream|handshake read failed"
_CERTIFICATE_HINT = "Set {cert} and {key} to a certificate that the server's client authority has signed."
_UNKNOWN_AUTHORITY_HINT = "Set {ca} to the certificate of the authority that signed it."

# Patterns of gRPC's messages for a failed connection attempt, in order of priority.
_TLS_FAILURES = {
    "wrong_version_number": "has no TLS, but {tls} turns it on. Turn it off, or check the port.",
    "certificate (has expired|is not yet valid)": (
        "has a certificate that has expired or is not valid yet. Renew it, or correct this machine's clock."
    ),
    "hostname verification|not in peer certificate": (
        "has a certificate for another host name. Use that name in the address, or set {server_name} to it."
    ),
    "certificate_verify_failed": "has a certificate from an unknown authority. " + _UNKNOWN_AUTHORITY_HINT,
    # In TLS 1.3 the client's handshake ends before the server checks its certificate, so gRPC sees only the close.
    f"{_CLOSED_PATTERN}|alert_(certificate|bad_certificate|unknown_ca|handshake_failure)": (
        "closed the connection, as a server with mTLS does if the client certificate is missing or untrusted. "
        + _CERTIFICATE_HINT
    ),
}
_PLAINTEXT_FAILURES = {
    rf"{_CLOSED_PATTERN}|http1\.x|parsing http/2": (
        "closed the connection, as a server with TLS does if the client has none. "
        "Turn on {tls}, or set {ca} for a private authority."
    )
}


def describe_connection_failure(details: str, has_tls: bool, names: ParameterNames) -> str | None:
    """Return what is wrong with TLS as a predicate of "the server", or None if gRPC's `details` have another cause."""
    if "failed to connect" in details:  # and not a connection that was established and then lost
        for pattern, template in (_TLS_FAILURES if has_tls else _PLAINTEXT_FAILURES).items():
            if re.search(pattern, details, re.IGNORECASE):
                return template.format_map(vars(names))
    return None


def describe_rejection(status_name: str, details: str, names: ParameterNames) -> str | None:
    """Return which credentials were rejected as a predicate of "the server", or None for another kind of error."""
    if status_name not in ("UNAUTHENTICATED", "PERMISSION_DENIED") and "is restricted" not in details:
        return None
    hint = _CERTIFICATE_HINT if "client certificate" in details else "Check {metadata}."
    return f"rejected the call ({details.rstrip('.')}). {hint.format_map(vars(names))}"


def find_pem_error(ca: Path | str | None, cert: Path | str | None, key: Path | str | None) -> tuple[str, str] | None:
    """Return the parameter whose file is unusable and its problem, or None. gRPC would only fail to connect."""
    for parameter, path in {"ca": ca, "cert": cert, "key": key}.items():
        try:
            if path and parameter != "key":
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
            elif path and cert:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_cert_chain(cert, path, _reject_password)
        except _PasswordError:
            return parameter, "is encrypted, which gRPC does not support. Use a key with no password."
        except ssl.SSLError:
            expected = "the certificate's private key" if parameter == "key" else "a certificate"
            return parameter, f"is not {expected} in PEM format."
        except OSError as error:
            return parameter, f"cannot be read: {error.strerror}."
    return None


class _PasswordError(Exception):
    pass


def _reject_password() -> NoReturn:
    raise _PasswordError  # otherwise OpenSSL prompts on the terminal
