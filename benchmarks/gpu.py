"""Throughput, latency and agreement of a GPU engine against stock transformers in FP16.

python benchmarks/gpu.py MODEL POSTS [--engine pytorch-fp16] [--no-triton]

MODEL needs that engine, and one `cls` head. Both sides use its cleaner and tokenizer, and run on the engine's device.
Stock transformers gets batches sorted by length, of the size that is fastest on POSTS. Agreement is with FP32 PyTorch.
"""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import transformers
import typer

from sentkit.data.posts import read_posts_leniently
from sentkit.data.settings import ReadOptions
from sentkit.engines.measure import get_device_name
from sentkit.modeling.stock_export import convert_to_stock
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.choices import Device
from sentkit.runtime.engine import load_engine
from sentkit.runtime.model_directory import ModelDirectory
from sentkit.runtime.packing import IntArray, PackedBatch
from sentkit.runtime.postprocess import compute_probabilities, predict_targets
from sentkit.runtime.runner import Runner
from sentkit.runtime.tokenizer import Tokenizer
from sentkit.serving.selection import select_engine
from sentkit.triton.doctor import check_triton
from sentkit.triton.server import run_server
from sentkit.triton.settings import ServerSettings
from sentkit_client import Client

ROUND_COUNT, LATENCY_TEXT_COUNT = 5, 100
BATCH_SIZES = (32, 64, 128, 256, 512)


@dataclass
class Measurement:
    """The timings of `predict`, which returns label ids, on all of `inputs` and on one at a time."""

    name: str
    predict: Callable[[Any], IntArray]
    inputs: list[str] | PackedBatch
    durations: list[float] = field(default_factory=list)
    latencies: list[float] = field(default_factory=list)

    def run_round(self) -> None:
        """Time one pass over all inputs, and a sample of single ones."""
        self.durations.append(time_prediction(self.predict, self.inputs))
        rows = range(0, len(self.inputs), -(-len(self.inputs) // LATENCY_TEXT_COUNT))
        self.latencies += [time_prediction(self.predict, self.inputs[row : row + 1]) for row in rows]


def time_prediction(predict: Callable[[Any], IntArray], inputs: list[str] | PackedBatch) -> float:
    """Return the seconds of `predict(inputs)`. Its result is on the host, so the GPU has finished."""
    start_time = time.perf_counter()
    predict(inputs)
    return time.perf_counter() - start_time


@torch.inference_mode()
def predict_with_stock(classifier: Any, device: Device, batch_size: int, tokens: PackedBatch) -> IntArray:
    """Return the label ids of the stock `classifier`, on sorted and padded batches of `batch_size` texts."""
    order, outputs = np.argsort(tokens.lengths), []
    for rows in np.split(order, range(batch_size, len(order), batch_size)):
        mask = np.arange(tokens.lengths[rows].max()) < tokens.lengths[rows, None]
        ids = np.full(mask.shape, classifier.config.pad_token_id or 0)
        ids[mask] = tokens[rows].flatten_ids()
        input_ids, attention_mask = torch.from_numpy(np.stack([ids, mask])).to(device, non_blocking=True)
        outputs.append(classifier(input_ids=input_ids, attention_mask=attention_mask).logits)
    label_ids: IntArray = torch.cat(outputs).argmax(1).cpu().numpy()[np.argsort(order)]
    return label_ids


def predict_with_runner(runner: Runner, tokens: PackedBatch) -> IntArray:
    """Return the label ids of `runner`."""
    probabilities = compute_probabilities(runner.manifest, runner.compute_logits(tokens))
    return predict_targets(runner.manifest, probabilities)[:, 0]


def print_table(title: str, measurements: list[Measurement], expected_label_ids: IntArray) -> None:
    """Run `measurements` in turn, and print them with their ratios to the first."""
    agreements = [np.mean(item.predict(item.inputs) == expected_label_ids) for item in measurements]  # also a warm-up
    for _ in range(ROUND_COUNT):
        for item in measurements:
            item.run_round()
    print(f"\n| {title} | Posts/s | Ratio | ms, one post | Ratio | Agreement |\n{'|---' * 6}|")
    stock_duration, stock_latency = median(measurements[0].durations), median(measurements[0].latencies)
    for item, agreement in zip(measurements, agreements, strict=True):
        duration, latency = median(item.durations), median(item.latencies)
        print(
            f"| {item.name} | {len(item.inputs) / duration:,.0f} | {stock_duration / duration:.2f} | "
            f"{1000 * latency:.2f} | {stock_latency / latency:.2f} | {agreement:.2%} |",
            flush=True,
        )


def main(model: Path, posts_path: Path, engine: str = "pytorch-fp16", triton: bool = True) -> None:
    model_directory, texts = ModelDirectory(model), read_posts_leniently(posts_path, ReadOptions()).texts
    manifest, tokenizer = model_directory.manifest, Tokenizer.from_directory(model_directory)
    tokens, stored_engine = tokenizer(texts), select_engine(model_directory, engine)
    assert stored_engine is not None
    with ExitStack() as stack:
        runner = stack.enter_context(load_engine(model_directory, stored_engine, tokenizer))
        classifier = convert_to_stock(model_directory).to(runner.device, torch.float16)
        with TorchRunner(manifest, load_network(model_directory), device=runner.device) as reference:
            expected_label_ids = predict_with_runner(reference, tokens)
        print(f"{len(texts):,} posts of {tokens.lengths.mean():.0f} tokens on {get_device_name(runner.device)}")
        print(f"torch {torch.__version__}, transformers {transformers.__version__}")

        predictors = {size: partial(predict_with_stock, classifier, runner.device, size) for size in BATCH_SIZES}
        seconds = {size: min(time_prediction(predictors[size], tokens) for _ in range(2)) for size in BATCH_SIZES}
        print(
            "Stock posts/s by batch size:", ", ".join(f"{size}: {len(texts) / seconds[size]:,.0f}" for size in seconds)
        )
        batch_size = min(seconds, key=lambda size: seconds[size])
        stock = Measurement(f"transformers FP16, {batch_size} sorted", predictors[batch_size], tokens)
        local = Measurement(f"sentkit {stored_engine.name}", partial(predict_with_runner, runner), tokens)
        print_table("From token ids", [stock, local], expected_label_ids)

        measurements = [
            Measurement(stock.name, lambda batch: stock.predict(tokenizer(batch)), texts),
            Measurement(f"{local.name}, in process", lambda batch: local.predict(tokenizer(batch)), texts),
        ]
        if triton and (capability := check_triton()).possible:
            server = stack.enter_context(run_server(model_directory, ServerSettings(port=0), engine_name=engine))
            client, labels = stack.enter_context(Client(server.url)), manifest.heads[0].labels

            def predict_with_client(batch: list[str]) -> IntArray:
                return np.array([labels.index(result.label) for result in client.classify(batch)])

            measurements.append(Measurement(f"{local.name}, SDK and Triton", predict_with_client, texts))
        elif triton:
            print(f"\nTriton is skipped: {capability.detail}")
        print_table("From texts", measurements, expected_label_ids)


if __name__ == "__main__":
    typer.run(main)
