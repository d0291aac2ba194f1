"""The command `demo`."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from sentkit.api import import_model
from sentkit.cli import options
from sentkit.cli.console import MAX_FLIPS_SHOWN, print_line, print_page
from sentkit.cli.predict import print_results
from sentkit.extras import suggest_extra

_TEXTS = [
    "The crew turned a long delay into a really pleasant evening",
    "Third time this month that my bag has gone missing",
    "not bad at all, actually",
]


def run_demo_command(
    base: Annotated[
        str, typer.Option(metavar="NAME", help="A classifier whose labels are positive and negative.")
    ] = options.DEMO_MODEL,
) -> None:
    """Import a public model, build INT8, serve it and call it."""
    from sentkit.data.posts import get_bundled_sample_path

    with suggest_extra("all"), tempfile.TemporaryDirectory(prefix="sentkit-demo-") as temporary_directory:
        print_line(f"1. Importing {base}")
        model = import_model(base, Path(temporary_directory, "model"))
        print_line("\n2. Building INT8, and measuring its drop on a small model-labelled sample")
        report = model.build_engine(runtime="onnxruntime", calibration=get_bundled_sample_path("en"))
        print_page(report.to_page(MAX_FLIPS_SHOWN))
        print_line("\n3. Starting Triton")
        with model.start_server() as client:
            print_line(f"\n4. Classifying over gRPC at {client.url}")
            print_results(_TEXTS, client.classify(_TEXTS))
    print_line("\nTriton has stopped. For your own posts, start with `sentkit train --help`.")
