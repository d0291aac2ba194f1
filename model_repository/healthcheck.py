"""A probe that classifies real texts. Triton's own health endpoints pass even when a Python backend process has died.

    python3 healthcheck.py golden|live [PORT]

`golden` compares the probabilities of each model's golden texts with the stored ones, and sends one request of the
max_batch_size in its config.pbtxt. Use it as a startup probe.
`live` classifies one text with each model, and passes when the server is overloaded, which a restart would not fix.
It requires only the standard library, the package, and Triton's HTTP endpoint on 127.0.0.1.
"""

import http.client
import json
import re
import sys
import time
from pathlib import Path
from typing import Any

TIMEOUT_SECONDS = 60
REQUEST_ID = "sentkit-probe"
"""The steps leave requests with this id out of the prediction metrics."""
PACKAGE_DIRECTORY = Path(__file__).parent


class ProbeError(Exception):
    """The server is not healthy."""


def fetch_probabilities(name: str, samples: list[dict[str, Any]], port: int, deadline: float) -> list[list[float]]:
    """Return the model `name`'s probabilities for `samples`, each a text with any aspect, sent as one request."""
    inputs = [
        {"name": key.upper(), "datatype": "BYTES", "shape": [len(samples), 1], "data": [item[key] for item in samples]}
        for key in ("text", "aspect")
        if key in samples[0]
    ]
    request = json.dumps({"id": REQUEST_ID, "inputs": inputs, "outputs": [{"name": "PROBS"}]})
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=max(0.001, deadline - time.monotonic()))
    try:
        connection.request("POST", f"/v2/models/{name}/infer", request)
        response = json.load(connection.getresponse())
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise ProbeError(f"Triton does not respond on 127.0.0.1:{port}: {error}") from error
    finally:
        connection.close()
    if error_message := response.get("error"):
        raise ProbeError(error_message)
    values, (_, label_count) = response["outputs"][0]["data"], response["outputs"][0]["shape"]
    return [values[start : start + label_count] for start in range(0, len(values), label_count)]


def is_overload_error(model: dict[str, Any], error: ProbeError) -> bool:
    """Return whether `error` is a rejection by a full queue of `model`."""
    return any(message in str(error) for message in model["overload_messages"])


def check_live(model: dict[str, Any], port: int, deadline: float) -> None:
    """Raise ProbeError unless `model` classifies a text, or is overloaded."""
    try:
        fetch_probabilities(model["name"], model["golden"][:1], port, deadline)
    except ProbeError as error:
        if not is_overload_error(model, error):
            raise


def check_golden(model: dict[str, Any], port: int, deadline: float) -> None:
    """Raise ProbeError unless `model` reproduces its golden probabilities, and accepts a full request."""
    name, samples = model["name"], model["golden"]
    config = (PACKAGE_DIRECTORY / name / "config.pbtxt").read_text(encoding="utf-8")
    match = re.search(r"^[^#\n]*?\bmax_batch_size\s*:\s*(\d+)", config, re.MULTILINE)
    batch_size = max(1, int(match[1])) if match else 1
    batches = [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]
    rows = [row for batch in batches for row in fetch_probabilities(name, batch, port, deadline)]
    sys.path.append(str(PACKAGE_DIRECTORY / f"postprocess-{model['release']}" / "1"))
    from sentkit_runtime.distance import compute_probability_distance

    distance = compute_probability_distance(
        rows, [sample["probabilities"] for sample in samples], model["output_ranges"]
    )
    if distance > model["tolerance"]:
        raise ProbeError(
            f"The probabilities of the golden texts differ from the stored ones by {distance:.2g} on average "
            f"(tolerance={model['tolerance']}). Rebuild the engine on this hardware."
        )
    try:
        fetch_probabilities(name, [samples[0] | {"text": "ok"}] * batch_size, port, deadline)
    except ProbeError as error:
        if not is_overload_error(model, error):
            raise ProbeError(
                f"A request of max_batch_size={batch_size} texts fails: {error}. "
                "Do not edit config.pbtxt: set the batch size in `sentkit package`."
            ) from error


def run_probe(mode: str, port: str = "8000") -> str | None:
    """Return an error message, or None if every model of the server on `port` is healthy."""
    package = json.loads((PACKAGE_DIRECTORY / "sentkit-package.json").read_bytes())
    models, deadline = package.get("models", [package]), time.monotonic() + TIMEOUT_SECONDS
    for model in models:
        try:
            (check_golden if mode == "golden" else check_live)(model, int(port), deadline)
        except ProbeError as error:
            return f"{model['name']}: {error}" if len(models) > 1 else str(error)
    return None


if __name__ == "__main__":
    sys.exit(run_probe(*sys.argv[1:3]) if sys.argv[1:2] in (["golden"], ["live"]) else __doc__)
