"""The `sentkit` command, and the one place where errors become messages and exit statuses."""

import gc
import io
import logging
import os
import signal
import sys
from typing import Annotated, NoReturn

import typer

from sentkit.cli import bench, data, demo, doctor, engines, evaluate, models, monitor, predict, server
from sentkit.cli.console import ProgressHandler
from sentkit.cli.parameters import Command, CommandFunction
from sentkit.extras import suggest_extra
from sentkit.io.progress import logger
from sentkit.runtime.errors import CheckError, SentkitError

_COMMANDS: dict[str, CommandFunction] = {
    "demo": demo.run_demo_command,
    "train": models.run_train_command,
    "import": models.run_import_command,
    "evaluate": evaluate.run_evaluate_command,
    "compare": evaluate.run_compare_command,
    "calibrate": evaluate.run_calibrate_command,
    "distill": models.run_distill_command,
    "export": models.run_export_command,
    "build-engine": engines.run_build_engine_command,
    "serve": server.run_serve_command,
    "predict": predict.run_predict_command,
    "release": server.run_release_command,
    "rollback": server.run_rollback_command,
    "releases": server.run_releases_command,
    "package": server.run_package_command,
    "bench": bench.run_bench_command,
    "tune": bench.run_tune_command,
    "doctor": doctor.run_doctor_command,
}

_GC_THRESHOLD = 20_000

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, command in _COMMANDS.items():
    app.command(name, cls=Command)(command)
app.add_typer(data.app, name="data")
app.add_typer(monitor.app, name="monitor")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(f"sentkit {version('sentkit')}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """From labelled social-media posts to a fast sentiment service on NVIDIA Triton."""


def _exit_with_error(message: object, exit_status: int) -> NoReturn:
    logger.error("%s", message)
    sys.exit(exit_status)


def main() -> None:
    """Run the command in `sys.argv`. Exit with 0 if it is done, 1 if a gate or check failed, and 2 for bad input."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    # With the default of 700, collections take a sixth of the time that importing torch or tracing a graph does.
    gc.set_threshold(_GC_THRESHOLD)
    logger.handlers = [ProgressHandler()]
    logger.setLevel(logging.INFO)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # otherwise gRPC logs each failed TLS handshake
    # SystemExit unwinds the stack, which removes temporary files and stops Triton.
    signal.signal(signal.SIGTERM, lambda signal_number, _: sys.exit(128 + signal_number))
    try:
        with suggest_extra():
            app(prog_name="sentkit")
    except SentkitError as error:
        _exit_with_error(error, 1 if isinstance(error, CheckError) else 2)
    except OSError as error:
        location = f"{error.filename}: " if error.filename else ""
        _exit_with_error(f"{location}{error.strerror or error}. Check the path, its permissions and the free space.", 2)
    except Exception as error:
        from sentkit_client import ClientError, ServerError  # gRPC's import would slow down every command

        if not isinstance(error, ClientError):
            raise
        _exit_with_error(error, 1 if isinstance(error, ServerError) else 2)
