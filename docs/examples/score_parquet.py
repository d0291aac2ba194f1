"""Score a directory of Parquet files on Ray Data.

    python score_parquet.py MODEL INPUT_DIRECTORY OUTPUT_DIRECTORY

It joins the cluster in RAY_ADDRESS, or starts a local one. Every node needs sentkit[runtime], and all three paths.
"""

import sys

import pyarrow
import ray

import sentkit


class BatchScorer:
    """A Ray actor. It receives the pickled model, and loads the engine once, at its first batch."""

    def __init__(self, model: sentkit.Model) -> None:
        self.model = model

    def __call__(self, batch: pyarrow.Table) -> pyarrow.Table:
        scored = self.model.predict_frame(batch)
        # Only a batch with an empty or oversized text has this column, and all output files need one schema.
        if "unscored_reason" not in scored.column_names:
            scored = scored.append_column("unscored_reason", pyarrow.nulls(len(scored), pyarrow.string()))
        return scored


def score_directory(model_path: str, input_directory: str, output_directory: str) -> None:
    """Write the rows in `input_directory` to `output_directory`, with the predictions of the model at `model_path`."""
    model = sentkit.load_model(model_path, threads=1)  # Ray gives each actor one core
    ray.data.read_parquet(input_directory).map_batches(
        BatchScorer,
        fn_constructor_args=[model],
        batch_format="pyarrow",
        batch_size=1024,
        compute=ray.data.ActorPoolStrategy(min_size=1),
    ).write_parquet(output_directory)


if __name__ == "__main__":
    score_directory(*sys.argv[1:])
