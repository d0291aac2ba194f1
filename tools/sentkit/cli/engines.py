"""The command `build-engine`."""

from typing import Any

from sentkit.cli import options
from sentkit.cli.console import print_gate_report
from sentkit.cli.parameters import add_options
from sentkit.model import Model
from sentkit.runtime.errors import GateError


@add_options(Model.build_engine)
def run_build_engine_command(
    path: options.ModelPath,
    html_path: options.HtmlPath = None,
    overwrite: options.Overwrite = False,
    as_json: options.AsJson = False,
    **settings: Any,
) -> None:
    """Build an engine, and store it if it passes the accuracy gate."""
    try:
        report = Model(path).build_engine(html_path=html_path, overwrite=overwrite, **settings)
    except GateError as error:
        report = error.report
    print_gate_report(report, as_json, f"\nReport: {report.page}" + (f"\nSaved {report.file}" if report.file else ""))
