"""The TLS of `serve`: Triton's flags, and the credentials of the server's own calls."""

import shutil
from datetime import UTC, datetime
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from sentkit.runtime.errors import ParameterError, format_parameter
from sentkit.triton.access import check_pem_path
from sentkit.triton.settings import ServerSettings
from sentkit_client import TLS
from sentkit_client.diagnosis import find_pem_error

_PARAMETERS = {"ca": "client_ca", "cert": "server_cert", "key": "server_key"}


def prepare_server_tls(settings: ServerSettings, directory: Path) -> tuple[list[str], TLS]:
    """Check the files of `settings`. Return Triton's flags, and a client's TLS with files in the private `directory`.

    That client trusts a copy of the server's certificate, so it needs no authority, and a renewal does not affect it.
    For mTLS it has a certificate of its own, which only this server trusts.
    """
    paths: dict[str, Path | None] = {}
    for field_name, parameter in _PARAMETERS.items():
        check_pem_path(format_parameter(parameter), path := getattr(settings, parameter))
        paths[field_name] = path and path.expanduser().absolute()
    if error := find_pem_error(**paths):
        raise ParameterError(_PARAMETERS[error[0]], getattr(settings, _PARAMETERS[error[0]]), error[1])
    assert paths["cert"]
    certificate_path = shutil.copyfile(paths["cert"], directory / "server.pem")
    server_name = _read_server_name(certificate_path, settings)
    flags = ["--grpc-use-ssl=true", f"--grpc-server-cert={certificate_path}", f"--grpc-server-key={paths['key']}"]
    if not paths["ca"]:
        return flags, TLS(certificate_path, server_name=server_name)
    probe_path, authorities_path = directory / "probe.pem", directory / "client-authorities.pem"
    key_path = probe_path.with_suffix(".key")
    if not probe_path.exists():  # a client keeps its certificate when Triton restarts
        _write_probe_certificate(probe_path, key_path)
    authorities_path.write_bytes(probe_path.read_bytes() + paths["ca"].read_bytes())
    flags += ["--grpc-use-ssl-mutual=true", f"--grpc-root-cert={authorities_path}"]
    return flags, TLS(certificate_path, probe_path, key_path, server_name)


def _read_server_name(path: Path, settings: ServerSettings) -> str:
    """Return a host name that matches the certificate at `path`. Raise ParameterError if no client would accept it."""
    certificate = x509.load_pem_x509_certificates(path.read_bytes())[0]
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start <= datetime.now(UTC) <= end:
        problem = f"is valid only from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} UTC. Renew it."
        raise ParameterError("server_cert", settings.server_cert, problem)
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            for name in extension.value.get_values_for_type(x509.DNSName):
                return name.replace("*", "probe")
            for address in extension.value.get_values_for_type(x509.IPAddress):
                return f"[{address}]" if address.version == 6 else str(address)
    problem = "has no host name or IP address in its subjectAltName. Issue one with the name that clients call."
    raise ParameterError("server_cert", settings.server_cert, problem)


def _write_probe_certificate(certificate_path: Path, key_path: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "sentkit probe")])
    builder = (
        x509.CertificateBuilder()
        .issuer_name(name)
        .subject_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(datetime(2000, 1, 1))
        .not_valid_after(datetime(9999, 12, 31))  # it is trusted only while this server runs
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
    )
    encoding = serialization.Encoding.PEM
    key_path.touch(0o600)
    key_path.write_bytes(key.private_bytes(encoding, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
    certificate_path.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(encoding))
