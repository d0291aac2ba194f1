"""The flags of the server image, as an nginx configuration and the arguments of Triton.

nginx owns the public ports. So the flags for Triton's addresses, TLS and connection age configure nginx, and every
other flag goes to Triton, which listens on loopback.
"""

import argparse
import json
import re
import secrets
import socket
import string
from collections.abc import Sequence
from pathlib import Path

LOOPBACK, WILDCARD = "127.0.0.1", "0.0.0.0"
_MANAGEMENT_APIS = ("model-repository", "shared-memory", "trace", "logging")
_TEXT_OVERHEAD_BYTES = 4  # a length prefix, or a protobuf field's tag and length
_REQUEST_OVERHEAD_BYTES = 64 * 1024  # names, the id and parameters
_MAX_JSON_BYTES_PER_BYTE = 6  # a control character is escaped as \u0001


class _Template(string.Template):
    delimiter = "@"  # nginx's own variables start with "$"


def _parse_boolean(text: str) -> bool:
    if text.lower() not in ("true", "on", "1", "false", "off", "0"):
        raise argparse.ArgumentTypeError(f'expected true or false, got "{text}"')
    return text.lower() in ("true", "on", "1")


def parse_flags(flags: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the values of the `flags` that the gateway reads, and the other flags. Exit if one is invalid."""
    parser = argparse.ArgumentParser("start_server.py", description=__doc__, allow_abbrev=False)
    parser.add_argument("--rest-address", help="serve REST on this address too, and not only on 127.0.0.1")
    parser.add_argument("--grpc-gateway", type=_parse_boolean, default=True, help="false: Triton owns the gRPC port")
    parser.add_argument("--model-repository", "--model-store", type=Path, default=Path("/models"))
    parser.add_argument("--http-address", default=LOOPBACK)
    parser.add_argument("--http-port", type=int, default=8000)
    parser.add_argument("--grpc-address", default=WILDCARD)
    parser.add_argument("--grpc-port", type=int, default=8001)
    parser.add_argument("--grpc-max-connection-age", type=int, default=0)
    parser.add_argument("--grpc-restricted-protocol", action="append", default=[])
    parser.add_argument("--grpc-use-ssl", type=_parse_boolean, default=False)
    parser.add_argument("--grpc-use-ssl-mutual", type=_parse_boolean, default=False)
    for name in ("server-cert", "server-key", "root-cert"):
        parser.add_argument(f"--grpc-{name}", type=lambda path: Path(path).absolute())
    options, other_flags = parser.parse_known_args(flags)

    options.grpc_use_ssl |= options.grpc_use_ssl_mutual
    if options.grpc_use_ssl and not (options.grpc_server_cert and options.grpc_server_key):
        parser.error("TLS needs --grpc-server-cert and --grpc-server-key.")
    if options.grpc_use_ssl_mutual and not options.grpc_root_cert:
        parser.error("--grpc-use-ssl-mutual needs --grpc-root-cert.")
    if options.http_address not in (LOOPBACK, "localhost"):
        parser.error(f"--http-address={options.http_address} is not loopback. To serve REST, use --rest-address.")
    if options.rest_address and "inference" in _get_restricted_apis(options):
        parser.error("--rest-address would bypass --grpc-restricted-protocol=inference. Use mutual TLS instead.")
    return options, other_flags


def _get_restricted_apis(options: argparse.Namespace) -> set[str]:
    return {api for value in options.grpc_restricted_protocol for api in value.partition(":")[0].split(",")}


def read_request_limits(repository: Path) -> dict[str, int]:
    """Return the bytes of the largest valid gRPC request of each sentkit ensemble in `repository`, by its name."""
    limits = {}
    for path in sorted(repository.glob("*/config.pbtxt")):
        config = path.read_text(encoding="utf-8")
        parameter = re.search(r'key:\s*"sentkit"\s*value:?\s*{\s*string_value:\s*("(?:[^"\\]|\\.)*")', config)
        if parameter and re.search(r'platform:\s*"ensemble"', config):
            max_text_bytes = json.loads(json.loads(parameter[1]))["max_text_bytes"]
            # Triton enforces this field, which an edit of the file can make differ from the parameter's copy.
            max_batch_size = int(re.findall(r"^\s*max_batch_size:\s*(\d+)", config, re.MULTILINE)[0])
            text_count = max_batch_size * len(re.findall(r"^\s*input\b", config, re.MULTILINE))
            limits[path.parent.name] = text_count * (max_text_bytes + _TEXT_OVERHEAD_BYTES) + _REQUEST_OVERHEAD_BYTES
    if not limits:
        raise SystemExit(f"{repository} has no sentkit ensemble. Use the output directory of `sentkit package`.")
    return limits


def _format_listeners(address: str, port: int, parameters: str) -> str:
    # Like gRPC's own server, the IPv4 wildcard includes IPv6.
    addresses = [address, "[::]"] if address == WILDCARD and socket.has_dualstack_ipv6() else [address]
    return "".join(f"listen {address}:{port} {parameters};" for address in addresses)


def _quote_path(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def render_nginx_config(options: argparse.Namespace, directory: Path, triton_ports: dict[str, int]) -> str:
    """Return the configuration of an nginx that runs in `directory`, for Triton's "grpc" and "http" `triton_ports`."""
    limits = read_request_limits(options.model_repository)
    ssl, tls_directives = "ssl" if options.grpc_use_ssl else "", []
    if options.grpc_use_ssl:
        tls_directives.append(f"ssl_certificate {_quote_path(options.grpc_server_cert)};")
        tls_directives.append(f"ssl_certificate_key {_quote_path(options.grpc_server_key)};")
    if options.grpc_use_ssl_mutual:
        tls_directives.append(f"ssl_client_certificate {_quote_path(options.grpc_root_cert)}; ssl_verify_client on;")
    # The probes use the loopback listener, so it never has TLS.
    rest_listeners = _format_listeners(LOOPBACK, options.http_port, "")
    if options.rest_address not in (None, LOOPBACK):
        rest_listeners += _format_listeners(options.rest_address, options.http_port, ssl)
    return _Template(Path(__file__).with_name("nginx.conf").read_text(encoding="utf-8")).substitute(
        # A server with no listener would get nginx's default, a public one.
        grpc_listeners=_format_listeners(options.grpc_address, options.grpc_port, f"{ssl} http2")
        if options.grpc_gateway
        else f"listen unix:{directory}/unused.sock;",
        rest_listeners=rest_listeners,
        tls_directives=" ".join(tls_directives),
        connection_age_ms=options.grpc_max_connection_age or 2**31 - 1,
        max_message_bytes=max(limits.values()),
        max_json_bytes=max(limits.values()) * _MAX_JSON_BYTES_PER_BYTE,
        model_pattern="|".join(map(re.escape, limits)),
        model_names=", ".join(limits),
        rest_module_path=_quote_path(Path(__file__).with_name("rest.js").absolute()),
        triton_grpc_port=triton_ports["grpc"],
        triton_http_port=triton_ports["http"],
    )


def build_triton_flags(options: argparse.Namespace, triton_ports: dict[str, int]) -> list[str]:
    """Return the flags of Triton that follow from `options`, with its "grpc" and "http" `triton_ports`."""
    restrictions = list(options.grpc_restricted_protocol)
    # Triton cannot turn these APIs off, but can require a header. No client knows its random value.
    if closed_apis := [api for api in _MANAGEMENT_APIS if api not in _get_restricted_apis(options)]:
        restrictions.append(f"{','.join(closed_apis)}:closed={secrets.token_hex()}")
    values = {
        "model_repository": options.model_repository,
        "metrics_address": WILDCARD,  # it would default to http_address
        "http_address": LOOPBACK,
        "http_port": triton_ports["http"],
    }
    if options.grpc_gateway:
        values |= {"grpc_address": LOOPBACK, "grpc_port": triton_ports["grpc"]}
    else:
        # Triton turns TLS on for any value of --grpc-use-ssl-mutual, so a false flag is omitted.
        values |= {
            name: value
            for name, value in vars(options).items()
            if value and name.startswith("grpc_") and name not in ("grpc_gateway", "grpc_restricted_protocol")
        }
    return [
        *(f"--{name.replace('_', '-')}={value}" for name, value in values.items()),
        *(f"--grpc-restricted-protocol={restriction}" for restriction in restrictions),
    ]
