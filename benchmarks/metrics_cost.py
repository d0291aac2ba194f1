"""What the steps' metrics cost: two servers with a negligible encoder, with and without them, under the same load.

python benchmarks/metrics_cost.py MODEL POSTS

Both run at once, so that noise affects them alike. The front end is CPU-bound, so the cost is that in CPU time.
"""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import typer
from contenders import make_grpc_predictor, make_predictor
from front_end import measure_cpu_seconds, save_trivial_model

import sentkit
from sentkit.data.sources import open_table
from sentkit.runtime.model_directory import ModelDirectory
from sentkit_client import Client

LIST_TEXT_COUNT, SINGLE_TEXT_COUNT, CONCURRENCY = 10_000, 1000, 64


def main(model: Path, posts: Path, rounds: int = 30) -> None:
    texts = [text for text in open_table(posts).iter_texts() if text]
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
        trivial_model = sentkit.load_model(save_trivial_model(ModelDirectory(model), directory))
        servers = [stack.enter_context(trivial_model.run_server(port=0, step_metrics=flag)) for flag in (True, False)]
        urls, pool = [server.url for server in servers], stack.enter_context(ThreadPoolExecutor(2))
        scenarios = {
            "SDK, one list": ([make_predictor(stack.enter_context(Client(url))) for url in urls], LIST_TEXT_COUNT),
            f"Raw gRPC, {CONCURRENCY} single requests at once": (
                [make_grpc_predictor(url, stack, CONCURRENCY) for url in urls],
                SINGLE_TEXT_COUNT,
            ),
        }
        for name, (predictors, text_count) in scenarios.items():
            cpu_seconds = []
            for _ in range(1 + rounds):  # the first round is a warm-up
                for future in [pool.submit(predict, texts[:text_count]) for predict in predictors]:
                    future.result()
                cpu_times = map(measure_cpu_seconds, servers)
                cpu_seconds.append([times.total() - times["client"] for times in cpu_times])
            with_metrics, without_metrics = np.diff(cpu_seconds, axis=0).T
            costs = 100 * (with_metrics - without_metrics) / without_metrics.mean()
            margin = 1.96 * costs.std(ddof=1) / np.sqrt(rounds)
            print(f"{name}: the metrics add {costs.mean():.1f}% ± {margin:.1f}% to the server's CPU time")


if __name__ == "__main__":
    typer.run(main)
