"""Accuracy and speed of a runner against the FP32 PyTorch model."""

from dataclasses import dataclass
from statistics import mean

from sentkit.data.posts import Posts
from sentkit.engines.comparison_page import BenchmarkResult
from sentkit.engines.speed import measure_speed
from sentkit.evaluation.comparison import HeadComparison, compare_heads
from sentkit.evaluation.floor import Floor
from sentkit.evaluation.metrics import score_heads
from sentkit.io.progress import make_tracker
from sentkit.modeling.storage import load_network
from sentkit.modeling.torch_runner import TorchRunner
from sentkit.runtime.choices import Device
from sentkit.runtime.cpu import get_cpu_name
from sentkit.runtime.gpu import get_gpu_name
from sentkit.runtime.manifest import Manifest
from sentkit.runtime.model_directory import WEIGHTS, ModelDirectory
from sentkit.runtime.packing import FloatArray, PackedBatch
from sentkit.runtime.postprocess import compute_probabilities
from sentkit.runtime.runner import Runner
from sentkit.runtime.tasks.scores import HeadScores

HeadComparisons = dict[str, HeadComparison]


@dataclass(frozen=True)
class Reference:
    """The FP32 PyTorch model's results on `posts`."""

    manifest: Manifest
    posts: Posts
    tokens: PackedBatch
    logits: FloatArray
    baseline_scores: dict[str, HeadScores]
    """Of the TF-IDF baseline, if the model has one."""

    def compare_logits(self, manifest: Manifest, logits: FloatArray) -> HeadComparisons:
        """Compare `logits` with the reference's. `manifest` has the temperature and thresholds for `logits`."""
        reference_probabilities = compute_probabilities(self.manifest, self.logits)
        heads = compare_heads(
            self.manifest, self.posts, reference_probabilities, compute_probabilities(manifest, logits), manifest
        )
        return heads | {name: heads[name].add_baseline(scores) for name, scores in self.baseline_scores.items()}


def get_device_name(device: Device) -> str:
    """Return the model name of the GPU or the CPU that `device` selects."""
    return (device == "cuda" and get_gpu_name()) or get_cpu_name()


def compute_reference(
    model_directory: ModelDirectory, posts: Posts, tokens: PackedBatch, benchmark_name: str | None
) -> tuple[Reference, list[BenchmarkResult]]:
    """Run the PyTorch model on `tokens`. With a `benchmark_name`, also return its speed under that name."""
    manifest, baseline = model_directory.manifest, Floor.load(model_directory)
    baseline_scores = (
        score_heads(baseline.heads, posts.encode_targets(baseline.heads), baseline.predict(posts.inputs))
        if baseline
        else {}
    )
    with TorchRunner(manifest, load_network(model_directory)) as runner:
        logits = runner.compute_logits(tokens, make_tracker("Scoring PyTorch"))
        reference = Reference(manifest, posts, tokens, logits, baseline_scores)
        if benchmark_name is None:
            return reference, []
        heads, size_bytes = (
            reference.compare_logits(manifest, logits),
            model_directory.require_file(WEIGHTS).stat().st_size,
        )
        return reference, [benchmark_runner(benchmark_name, runner, tokens, heads, size_bytes)]


def benchmark_runner(
    name: str, runner: Runner, tokens: PackedBatch, heads: HeadComparisons, size_bytes: int
) -> BenchmarkResult:
    """Time `runner` on `tokens`, and return the result `name`, with its accuracy in `heads` and its `size_bytes`."""
    texts_per_second, latency_ms = measure_speed(runner, tokens)
    macro_f1_scores = [head.macro_f1 for head in heads.values() if head.macro_f1 is not None]
    scores = [head.score for head in heads.values() if head.score is not None]
    return BenchmarkResult(
        name=name,
        device=get_device_name(runner.device),
        size_bytes=size_bytes,
        texts_per_second=texts_per_second,
        tokens_per_second=texts_per_second * tokens.lengths.mean(),
        latency_ms=latency_ms,
        macro_f1=mean(macro_f1_scores) if macro_f1_scores else None,
        score=mean(scores) if scores else None,
        agreement=mean(head.agreement for head in heads.values()),
    )
