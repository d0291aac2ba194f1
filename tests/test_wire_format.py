"""client/proto/inference.proto and the Go example of docs/wire-format.md, with the real protoc, Go and Triton."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from google.protobuf import descriptor_pb2, descriptor_pool
from tiny import ANY_PORT
from tritonclient.grpc import service_pb2

from sentkit.triton.server import run_server
from sentkit_client import Client

ROOT = Path(__file__).parents[1]
PROTO_ARGUMENTS = (f"--proto_path={ROOT}/client/proto", "inference.proto")
DEBIAN_GOPATH = Path("/usr/share/gocode")


def test_proto_is_a_subset_of_the_protocol_of_triton(tool, tmp_path):
    subprocess.run([tool("protoc"), f"--descriptor_set_out={tmp_path}/descriptors", *PROTO_ARGUMENTS], check=True)
    (file,) = descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "descriptors").read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    (service,) = pool.FindFileByName(file.name).services_by_name.values()

    def describe_field(message, field):
        proto = descriptor_pb2.DescriptorProto()
        message.CopyToProto(proto)
        return next((item.number, item.type, item.label) for item in proto.field if item.name == field.name)

    def compare_messages(message, expected):
        assert message.full_name == expected.full_name
        for field in message.fields:
            assert describe_field(message, field) == describe_field(expected, field), field.full_name
            if field.message_type:
                compare_messages(field.message_type, expected.fields_by_name[field.name].message_type)

    for method in service.methods:
        expected_method = service_pb2.DESCRIPTOR.pool.FindMethodByName(method.full_name)
        compare_messages(method.input_type, expected_method.input_type)
        compare_messages(method.output_type, expected_method.output_type)


@pytest.fixture(scope="module")
def go_client(tool, tmp_path_factory):
    """The example, built against Debian's Go libraries, which need no download."""
    tmp_path = tmp_path_factory.mktemp("go")
    go, protoc, *_ = map(tool, ("go", "protoc", "protoc-gen-go", "protoc-gen-go-grpc"))
    if not (DEBIAN_GOPATH / "src/google.golang.org/grpc").is_dir():
        reason = "needs Debian's gRPC for Go: run `.ci/install-packages go`"
        (pytest.fail if os.environ.get("SENTKIT_REQUIRE_TOOLS") else pytest.skip)(reason)
    shutil.copytree(ROOT / "docs/examples/go", tmp_path / "src/classify")
    outputs = [f"--{plugin}_out=Minference.proto=classify/inference:{tmp_path}/src" for plugin in ("go", "go-grpc")]
    subprocess.run([protoc, *outputs, *PROTO_ARGUMENTS], check=True)
    environment = os.environ | {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:{DEBIAN_GOPATH}"}
    # Without optimization and debug information, the libraries compile faster.
    flags = [f"-gcflags={domain}/...=-N -l -dwarf=false" for domain in ("google.golang.org", "golang.org/x")]
    command = [go, "build", *flags, "-ldflags=-w", "-o", tmp_path / "client", "classify"]
    subprocess.run(command, env=environment, check=True)
    return tmp_path / "client"


def test_go_example_returns_the_results_of_the_sdk(go_client, server):
    texts = ["I love this phone", "又下雨又堵车，心情糟透了", "", "awful " * 600, *(f"day {day}" for day in range(70))]
    output = subprocess.check_output([go_client, "-url", server.url, *texts], timeout=120)
    with Client(server.url) as client:
        expected_results = client.classify(texts)
    assert {result.truncated for result in expected_results} == {False, True}
    for result, expected in zip(map(json.loads, output.splitlines()), expected_results, strict=True):
        assert (result["truncated"], result["release"]) == (expected.truncated, expected.release)
        assert result["heads"] == {
            name: {"label": head.label, "probabilities": pytest.approx(dict(head.probabilities), abs=0.02)}
            for name, head in expected.heads.items()
        }

    failure = subprocess.run([go_client, "-url", server.url, b"\xff"], capture_output=True, text=True, timeout=120)
    assert "code = InvalidArgument" in failure.stderr


def test_go_example_sends_an_aspect_and_reads_label_sets_and_scores(go_client, mixed_model):
    texts = ["I love this phone", "又下雨又堵车，心情糟透了"]
    with run_server(mixed_model, ANY_PORT) as server, Client(server.url) as client:
        output = subprocess.check_output([go_client, "-url", server.url, "-aspect", "service", *texts], timeout=120)
        expected_results = client.classify(texts, aspects="service")
    for result, expected in zip(map(json.loads, output.splitlines()), expected_results, strict=True):
        assert result["heads"]["topics"]["labels"] == expected.heads["topics"].labels
        assert result["heads"]["rating"] == {"score": pytest.approx(expected.heads["rating"].score, rel=1e-3)}
