"""Loading a stored engine, with checks that it reproduces the outputs recorded when it was measured."""

from .backends import BACKENDS
from .choices import Precision
from .distance import compute_probability_distance
from .errors import CheckError, InputError
from .manifest import Engine
from .model_directory import ModelDirectory
from .packing import FloatArray
from .postprocess import compute_probabilities
from .runner import Runner
from .tokenizer import Tokenizer

# The mean change in a correct engine's probabilities when the order of floating-point summation changes.
# In INT8 and FP8, a difference in the last bit can round a value to the next quantization level.
PROBABILITY_TOLERANCE: dict[Precision, float] = {"fp32": 1e-3, "bf16": 0.03, "fp16": 0.01, "fp8": 0.05, "int8": 0.03}


def check_host(model_directory: ModelDirectory, engine: Engine, device_index: int = 0) -> None:
    """Raise InputError if this machine cannot run `engine` (on GPU `device_index`, if it uses one)."""
    if cause := BACKENDS[engine.runtime].find_host_error(engine, device_index):
        raise InputError(model_directory.format_error_message(engine, cause))


def check_golden(model_directory: ModelDirectory, engine: Engine, probabilities: FloatArray) -> None:
    """Raise CheckError if `probabilities`, computed for the golden texts of `engine`, differ from the stored ones."""
    expected = [golden.probabilities for golden in engine.golden]
    distance = compute_probability_distance(probabilities, expected, model_directory.manifest.output_ranges)
    if distance > PROBABILITY_TOLERANCE[engine.precision]:
        cause = (
            f"the probabilities of its golden texts differ by {distance:.2g} on average from those measured with "
            f"{engine.runtime_version} on {engine.device}"
        )
        raise CheckError(model_directory.format_error_message(engine, cause))


def check_golden_tokens(model_directory: ModelDirectory, engine: Engine, tokenizer: Tokenizer) -> None:
    """Raise CheckError if `tokenizer` produces other token ids than when `engine` was measured."""
    tokens = tokenizer([golden.model_input for golden in engine.golden_tokens])
    for index, golden in enumerate(engine.golden_tokens):
        if tuple(tokens[index : index + 1].flatten_ids()) != golden.token_ids:
            cause = (
                f"the token ids of the golden text {golden.text[:60]!r} differ from the stored ones, so the "
                "text handling of sentkit, tokenizers or opencc has changed since it was measured"
            )
            raise CheckError(model_directory.format_error_message(engine, cause))


def load_engine(
    model_directory: ModelDirectory,
    engine: Engine,
    tokenizer: Tokenizer,
    threads: int | None = None,
    *,
    device_index: int = 0,
) -> Runner:
    """Return a runner for `engine`, after checking the host and golden texts.

    It uses at most `threads` CPU threads. A GPU engine runs on the visible GPU `device_index`.
    """
    check_host(model_directory, engine, device_index)
    check_golden_tokens(model_directory, engine, tokenizer)
    backend, engine_path = BACKENDS[engine.runtime], model_directory.require_file(engine.file)
    runner = backend.create_runner(
        model_directory.manifest,
        engine_path,
        engine.precision,
        threads,
        device_index=device_index,
        device=backend.get_device(engine),
    )
    logits = runner.compute_logits(tokenizer([golden.model_input for golden in engine.golden]))
    check_golden(model_directory, engine, compute_probabilities(model_directory.manifest, logits))
    return runner
