import os
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import tiny

import sentkit

EXAMPLE = Path(__file__).parents[2] / "docs/examples/score_parquet.py"
# The cluster stays on the loopback interface, and reports no usage.
START_RAY = """
import ray, runpy, sys
ray.init(address="local", num_cpus=3, include_dashboard=False, object_store_memory=100 << 20)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""
RAY_ENVIRONMENT = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def test_the_ray_example_scores_every_row_of_a_parquet_directory(int8_model, tmp_path):
    texts = [*tiny.SAMPLE.texts * 6, None]
    table = pyarrow.table({"id": range(len(texts)), "text": texts})
    (tmp_path / "input").mkdir()
    for start in (0, 1100):
        pyarrow.parquet.write_table(table.slice(start, 1100), tmp_path / f"input/{start}.parquet")
    command = [sys.executable, "-c", START_RAY, EXAMPLE, int8_model.path, tmp_path / "input", tmp_path / "output"]
    subprocess.run(command, env=os.environ | RAY_ENVIRONMENT, check=True, timeout=300)

    scored = pyarrow.parquet.read_table(tmp_path / "output").sort_by("id")
    expected = sentkit.load_model(int8_model.path).predict_frame(table)
    assert scored.select(["id", "predicted_label", "unscored_reason"]).equals(
        expected.select(["id", "predicted_label", "unscored_reason"])
    )
