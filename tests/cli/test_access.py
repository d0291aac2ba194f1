"""TLS, mTLS and tokens in every command with --url, and in `serve`."""

from datetime import datetime

import psutil
import pytest
import trustme
import typer
from cryptography.hazmat.primitives import serialization
from hypothesis import given
from hypothesis import strategies as st

import sentkit
from sentkit.cli.app import app
from sentkit.triton import admin
from sentkit.triton.access import resolve_access
from sentkit.triton.golden import ProbeClient
from sentkit.triton.liveness import LivenessProbe
from sentkit.triton.settings import AccessSettings

TOKEN = "s3cret-t0ken"
CA, CLIENT_CERT = "--tls-ca ca.pem", "--tls-cert client.pem --tls-key client.key"
SERVER_NAME = "--tls-server-name a.sentkit.test"
MUTUAL_TLS = f"{CA} {CLIENT_CERT}"

# The arguments of each command with --url, and a part of its output. They run in this order.
URL_COMMANDS = {
    "predict": (["good"], "good"),
    "evaluate": (["{model}", "{posts}"], "Triton at"),
    "monitor ingest": (["dated.csv", "--db", "posts.db", "--timezone", "UTC"], "Stored 1 new posts"),
    "monitor rescore": (["--db", "posts.db"], "1 already had it"),
    "bench": (["--input", "{posts}", "--concurrency", "2", "--seconds", "0.3"], "queue + compute"),
    "release": (["{other_model}", "--allow-new-labels"], "in place of"),
    "rollback": ([], "in place of"),
    "releases": ([], "rolled back"),
}


def find_url_commands(command=None, path=()):
    command = command or typer.main.get_command(app)
    if any("--url" in parameter.opts for parameter in command.params):
        yield " ".join(path), {parameter.name for parameter in command.params}
    for name, subcommand in getattr(command, "commands", {}).items():
        yield from find_url_commands(subcommand, (*path, name))


def write_certificate(certificate, path):
    certificate.private_key_pem.write_to_path(path.with_suffix(".key"))
    path.with_suffix(".pem").write_bytes(b"".join(pem.bytes() for pem in certificate.cert_chain_pems))


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Certificates. The clients' authority is not the server's, which signs through an intermediate."""
    path, authority, client_authority = tmp_path_factory.mktemp("access"), trustme.CA(), trustme.CA()
    authority.cert_pem.write_to_path(path / "ca.pem")
    client_authority.cert_pem.write_to_path(path / "client-ca.pem")
    write_certificate(authority.create_child_ca().issue_cert("*.sentkit.test", "127.0.0.1"), path / "server")
    write_certificate(authority.issue_cert("127.0.0.1"), path / "untrusted")
    write_certificate(client_authority.issue_cert("client.test"), path / "client")
    validity = {"not_before": datetime(2020, 1, 1), "not_after": datetime(2021, 1, 1)}
    write_certificate(authority.issue_cert("127.0.0.1", **validity), path / "expired")
    key = serialization.load_pem_private_key((path / "client.key").read_bytes(), None)
    key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    (path / "encrypted.key").write_bytes(key.private_bytes(*key_format, serialization.BestAvailableEncryption(b"a")))
    (path / "dated.csv").write_text("time,text\n2024-03-01 09:30,good phone\n")
    return path


@pytest.fixture(autouse=True)
def use_directory(directory, monkeypatch):
    monkeypatch.chdir(directory)


@pytest.fixture(scope="module")
def tls_server(int8_model, directory):
    """Its teardown checks the draining, whose errors the server suppresses."""
    paths = {"server_cert": "server.pem", "server_key": "server.key", "client_ca": "client-ca.pem"}
    with (
        pytest.MonkeyPatch.context() as patch,
        sentkit.run_server(int8_model.path, port=0, **{key: directory / name for key, name in paths.items()}) as server,
    ):
        yield server
        results, classify = [], ProbeClient.classify
        patch.setattr(ProbeClient, "classify", lambda *arguments: results.append(classify(*arguments)))
    assert len(results) == 2


def test_every_url_command_has_the_access_options_and_a_tls_test():
    commands = dict(find_url_commands())
    assert commands.keys() == URL_COMMANDS.keys()
    for name, parameters in commands.items():
        assert {setting.name for setting in AccessSettings.select_fields()} <= parameters, name


def test_every_url_command_works_over_mutual_tls(cli, tool, tls_server, int8_model, imported_model, posts_file):
    tool("perf_analyzer")
    paths = {"model": int8_model.path, "other_model": imported_model.path, "posts": posts_file}
    for name, (arguments, expected) in URL_COMMANDS.items():
        command = [*name.split(), *(argument.format(**paths) for argument in arguments), "--url", tls_server.url]
        result = cli(*command, *MUTUAL_TLS.split())
        assert (result.status, expected in result.out) == (0, True), (name, result.err)


@pytest.mark.parametrize("command", ["predict good", "releases"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "as a server with TLS does if the client has none. Turn on --tls, or set --tls-ca"),
        (f"--tls-ca client-ca.pem {CLIENT_CERT}", "from an unknown authority. Set --tls-ca to"),
        (
            f"{MUTUAL_TLS} --tls-server-name other.test",
            "for another host name. Use that name in the address, or set --tls-server-name",
        ),
        (CA, "client certificate is missing or untrusted. Set --tls-cert and --tls-key"),
        (f"{CA} --tls-cert untrusted.pem --tls-key untrusted.key", "client certificate is missing or untrusted"),
    ],
)
def test_handshake_error_names_the_cause_and_the_option(cli, tls_server, monkeypatch, command, options, expected):
    monkeypatch.setattr("sentkit_client.retry._INITIAL_BACKOFF_SECONDS", 0)
    result = cli(*command.split(), "--url", tls_server.url, *options.split())
    assert (result.status, expected in result.err) == (2, True), result.err


def test_variables_apply_unless_an_option_overrides_them_and_errors_name_them(cli, tls_server, server, monkeypatch):
    for name, value in {"CA": "client-ca.pem", "CERT": "client.pem", "KEY": "client.key"}.items():
        monkeypatch.setenv(f"SENTKIT_TLS_{name}", value)
    assert "Set SENTKIT_TLS_CA to" in cli("releases", "--url", tls_server.url).err
    assert "has no TLS, but SENTKIT_TLS_CA turns it on" in cli("releases", "--url", server.url).err
    assert cli("releases", "--url", server.url, "--no-tls").status == 0
    for command in (["releases"], ["predict", "good"]):
        assert cli(*command, "--url", tls_server.url, *f"{CA} {SERVER_NAME}".split()).status == 0
    with sentkit.create_client(tls_server.url, tls_ca="ca.pem") as client:
        assert client.classify("good").release == tls_server.engine.release
    with pytest.raises(sentkit.ParameterError, match="or set tls_server_name to it"):
        sentkit.list_releases(tls_server.url, tls_ca="ca.pem", tls_server_name="other.test")


def test_client_errors_show_options_and_no_keywords(cli, server):
    assert "has no --name other. " in cli("predict", "good", "--url", server.url, "--name", "other").err
    step = f"engine-{server.engine.release}"
    assert f"--name {step} is not a sentkit" in cli("predict", "good", "--url", server.url, "--name", step).err
    assert "--url http://name is invalid" in cli("predict", "good", "--url", "http://name").err
    assert "--tls-ca goes with --url" in cli("predict", "good", "--model", "absent", *CA.split()).err


@pytest.mark.parametrize(
    ("options", "variables", "expected"),
    [
        ("--tls-ca absent.pem", {}, "--tls-ca absent.pem cannot be read"),
        ("", {"SENTKIT_TLS_CA": "dated.csv"}, "SENTKIT_TLS_CA=dated.csv is not a certificate"),
        ("--tls-cert client.pem", {}, "--tls-cert needs --tls-key"),
        ("--tls-cert client.pem --tls-key server.key", {}, "--tls-key server.key is not the certificate's private key"),
        ("--tls-cert client.pem --tls-key encrypted.key", {}, "--tls-key encrypted.key is encrypted"),
        ("--tls-server-name a:1", {}, "--tls-server-name a:1 is invalid"),
        (f"{CA} --no-tls", {}, "--tls-ca cannot be combined with --no-tls"),
        ("", {"SENTKIT_TLS": "maybe"}, "SENTKIT_TLS=maybe is invalid"),
        ("", {"SENTKIT_TLS_KEY": f"-----BEGIN KEY-----{TOKEN}"}, "SENTKIT_TLS_KEY should be the path"),
        ("", {"SENTKIT_TOKEN": f"{TOKEN}\nb"}, "SENTKIT_TOKEN must be printable ASCII"),
        (f"--token-header=authorization:{TOKEN}", {}, "--token-header should be only the name"),
    ],
)
def test_invalid_setting_is_named_as_given_and_no_secret_is_shown(
    cli, server, monkeypatch, options, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    result = cli("predict", "good", "--url", server.url, *options.split())
    assert (result.status, expected in result.err, TOKEN in result.err) == (2, True, False), result.err


@given(st.lists(st.ip_addresses(v=4) | st.ip_addresses(network="127.0.0.0/8"), min_size=1, max_size=3))
def test_token_without_tls_is_accepted_only_for_loopback(addresses):
    # resolve_access opens no connection.
    url = ",".join(f"{address}:1" for address in addresses)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SENTKIT_TOKEN", TOKEN)
        for settings in (AccessSettings(tls=True), AccessSettings(allow_plaintext_token=True)):
            access = resolve_access(url, settings)
            assert (access.metadata, TOKEN in repr(access)) == ({"authorization": f"Bearer {TOKEN}"}, False)
        if all(address.is_loopback for address in addresses):
            assert resolve_access(url).metadata
        else:
            with pytest.raises(sentkit.InputError, match="SENTKIT_TOKEN would be sent without encryption"):
                resolve_access(url)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--client-ca ca.pem", "TLS needs both --server-cert and --server-key"),
        ("--server-cert server.pem --server-key client.key", "--server-key client.key is not the certificate's"),
        ("--server-cert expired.pem --server-key expired.key", "--server-cert expired.pem is valid only from 2020"),
        ("--server-cert server.pem --server-key server.key --http-port 0", "--http-port 0 would bypass --server-cert"),
        (f"-- --grpc-restricted-protocol=inference:a={TOKEN}", "could read its token"),
    ],
)
def test_serve_rejects_invalid_tls_before_it_starts(cli, int8_model, options, expected):
    result = cli("serve", int8_model.path, "--port", "0", *options.split())
    assert (result.status, expected in result.err, TOKEN in result.err) == (2, True, False), result.err


def test_token_header_sets_the_header_and_only_authorization_gets_a_scheme(server, monkeypatch):
    for header, token, expected in [
        ("Authorization", "Basic abc", {"authorization": "Basic abc"}),
        ("X-API-Key", "abc\n", {"x-api-key": "abc"}),
    ]:
        monkeypatch.setenv("SENTKIT_TOKEN", token)
        assert resolve_access(server.url, AccessSettings(token_header=header)).metadata == expected


def test_management_calls_carry_the_token(server, monkeypatch):
    monkeypatch.setenv("SENTKIT_TOKEN", TOKEN)
    with admin.connect_to_triton(resolve_access(server.url)) as triton:
        assert dict(triton._get_metadata(None)) == {"authorization": f"Bearer {TOKEN}"}


def test_probes_survive_a_renewed_certificate_which_a_restart_serves(tls_server, directory):
    renewed_authority = trustme.CA()
    renewed_authority.cert_pem.write_to_path(directory / "ca.pem")
    write_certificate(renewed_authority.issue_cert("127.0.0.1", "a.sentkit.test"), directory / "server")
    with tls_server.access.create_client("sentiment") as client:
        assert client.classify("good")
    probe = LivenessProbe(tls_server.access, "sentiment")
    assert (probe.find_failure(), probe._stalled_probe_count) == (None, 0)
    children = psutil.Process(tls_server.triton.process.pid).children()
    next(child for child in children if child.name() == "tritonserver").kill()
    assert admin.wait_until(lambda: tls_server.restart_count == 1, 120)
    assert sentkit.list_releases(tls_server.url, tls_ca="ca.pem", tls_cert="client.pem", tls_key="client.key")
