"""Import from a local server that answers as the hub does."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from checkpoint_edits import pop_weights

from sentkit.runtime.model_directory import ModelDirectory

COMMITS = {"main": "a" * 40, "v1": "b" * 40}
# A process of its own, because huggingface_hub reads its endpoint when it is imported.
SCRIPT = """
import sys, threading, sentkit
from sentkit.runtime.errors import InputError
sentkit.import_model("owner/model", sys.argv[1] + "/main")
sentkit.import_model("owner/model", sys.argv[1] + "/v1", revision="v1")
try:
    sentkit.import_model("owner/model", sys.argv[1] + "/v2", revision="v2")
except InputError as error:
    print(error)
print([thread.name for thread in threading.enumerate()])
"""


@contextmanager
def serve_repository(directory):
    """Yield the URL of a hub that has `directory` as owner/model, and the list of the requests that it receives."""
    requests = []

    class Handler(BaseHTTPRequestHandler):
        def answer_request(self):
            requests.append(f"{self.command} {self.path}")
            file_match = re.fullmatch(r"/owner/model/resolve/(\w+)/([\w.-]+)", self.path)
            info_match = re.fullmatch(r"/api/models/owner/model(?:/revision/(\w+))?(?:\?.*)?", self.path)
            revision = match[1] or "main" if (match := file_match or info_match) else "main"
            commit, body, error_code = COMMITS.get(revision, revision), b"", None
            if commit not in COMMITS.values():
                error_code = "RevisionNotFound"
            elif info_match:
                body = json.dumps({"id": "owner/model", "sha": commit}).encode()
            elif file_match and (directory / file_match[2]).exists():
                body = (directory / file_match[2]).read_bytes()
                if (commit, file_match[2]) == (COMMITS["v1"], "config.json"):
                    body = body.replace(b"positive", b"good")
            else:
                error_code = "EntryNotFound"
            self.send_response(404 if error_code else 200)
            headers = {"X-Repo-Commit": commit, "ETag": hashlib.sha256(body).hexdigest(), "Content-Length": len(body)}
            for name, value in (headers | ({"X-Error-Code": error_code} if error_code else {})).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        do_GET = do_HEAD = do_POST = do_CONNECT = answer_request

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", requests
        finally:
            server.shutdown()


def make_environment(url, home):
    """The server is also the proxy, so it records a request for any other host, which goes no further."""
    inherited = {key: value for key, value in os.environ.items() if not re.search("(?i)^HF_|_proxy$|^DISABLE_", key)}
    proxies = {"HTTPS_PROXY": url, "HTTP_PROXY": url, "NO_PROXY": "127.0.0.1"}
    return inherited | proxies | {"HF_ENDPOINT": url, "HF_HOME": str(home), "HF_HUB_DISABLE_TELEMETRY": "1"}


def test_pickled_hub_model_is_imported_at_a_recorded_commit_with_no_conversion_request(make_checkpoint, tmp_path):
    directory = make_checkpoint()
    torch.save(pop_weights(directory), directory / "pytorch_model.bin")
    with serve_repository(directory) as (url, requests):
        environment = make_environment(url, tmp_path / "home")
        result = subprocess.run(
            [sys.executable, "-c", SCRIPT, tmp_path], env=environment, capture_output=True, text=True, check=False
        )
    assert result.returncode == 0, result.stderr
    manifests = {revision: ModelDirectory(tmp_path / revision).manifest for revision in COMMITS}
    assert {revision: manifest.revision for revision, manifest in manifests.items()} == COMMITS
    assert [manifest.heads[0].labels[0] for manifest in manifests.values()] == ["positive", "good"]
    assert 'the revision "v2"' in result.stdout
    assert "conversion" not in result.stdout
    assert f"HEAD /owner/model/resolve/{COMMITS['v1']}/pytorch_model.bin" in requests
    assert [request for request in requests if re.search("^(POST|CONNECT)|/(discussions|commits)", request)] == []
