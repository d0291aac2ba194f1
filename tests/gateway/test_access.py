"""The commands through the gateway, with mutual TLS and a token that Triton checks."""

import shlex

import pytest

TOKEN = "s3cret-t0ken"


@pytest.fixture(scope="module")
def token_gateway(start_gateway):
    flags = (f"--grpc-restricted-protocol=inference:token={TOKEN}", "--grpc-max-connection-age=500")
    with start_gateway(*flags, has_mutual_tls=True) as gateway:
        yield gateway


@pytest.fixture(autouse=True)
def set_variables(token_gateway, monkeypatch):
    for name in ("ca", "cert", "key"):
        monkeypatch.setenv(f"SENTKIT_TLS_{name.upper()}", str(getattr(token_gateway.tls, name)))
    monkeypatch.setenv("SENTKIT_TOKEN", TOKEN)
    monkeypatch.setenv("SENTKIT_TOKEN_HEADER", "triton-grpc-protocol-token")
    monkeypatch.setattr("sentkit_client.retry._INITIAL_BACKOFF_SECONDS", 0)


def test_token_is_in_no_output_file_or_argument_of_perf_analyzer(cli, tool, token_gateway, posts_file, tmp_path):
    program = tmp_path / "record"
    recorded_path, perf_analyzer = shlex.quote(str(tmp_path / "arguments")), shlex.quote(tool("perf_analyzer"))
    program.write_text(f'#!/bin/sh\necho "$@" "$SENTKIT_TOKEN" > {recorded_path}\nexec {perf_analyzer} "$@"\n')
    program.chmod(0o755)
    arguments = ("--url", token_gateway.url, "--input", posts_file)
    bench_options = ("--concurrency", 2, "--seconds", 0.3, "--perf-analyzer", program, "--out", tmp_path / "bench")
    results = [cli("predict", *arguments, "--output", tmp_path / "out.csv"), cli("bench", *arguments, *bench_options)]
    for result in results:
        assert (result.status, TOKEN in result.out + result.err) == (0, False), result.err
    assert all(part in results[1].out for part in ("include a local proxy", "queue + compute"))
    assert "unix:" in (tmp_path / "arguments").read_text()
    assert [path for path in tmp_path.rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()] == []


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"TOKEN": "other"}, "'triton-grpc-protocol-token'). Check SENTKIT_TOKEN and SENTKIT_TOKEN_HEADER."),
        ({"TOKEN": ""}, "Check SENTKIT_TOKEN (not set)"),
        ({"TLS_CERT": "", "TLS_KEY": ""}, "authority). Set --tls-cert and --tls-key"),
        ({"TLS": "0"}, "as a server with TLS does if the client has none"),
    ],
)
def test_rejection_names_the_cause_and_the_setting(
    cli, tool, token_gateway, posts_file, tmp_path, monkeypatch, variables, expected
):
    for name, value in variables.items():
        monkeypatch.setenv(f"SENTKIT_{name}", value)
    for command in (["predict"], ["bench", "--out", tmp_path, "--perf-analyzer", tool("perf_analyzer")]):
        result = cli(*command, "--input", posts_file, "--url", token_gateway.url)
        assert (result.status, expected in result.err) == (2, True), result.err
