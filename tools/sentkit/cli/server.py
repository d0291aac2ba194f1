"""The commands that put a model on Triton: `serve`, `release`, `rollback`, `releases` and `package`."""

import logging
import signal
import sys
from itertools import takewhile
from typing import Annotated, Any

import typer

from sentkit import api
from sentkit.cli import options
from sentkit.cli.console import escape_controls, print_json, print_line, print_table
from sentkit.cli.parameters import add_options
from sentkit.io.progress import logger
from sentkit.model import Model
from sentkit.runtime.choices import Runtime
from sentkit.triton.settings import DEFAULT_URL, ReleaseSettings

_MODELS_HELP = "Model directories. Each of several is served under its directory's name, or as NAME=DIRECTORY."
(_MODEL_NAME,) = ReleaseSettings.select_fields("name")


@add_options(api.run_server)
def run_serve_command(
    arguments: Annotated[list[str], typer.Argument(metavar="MODEL... [-- TRITON_FLAG...]", help=_MODELS_HELP)],
    verbose: Annotated[bool, typer.Option("--verbose", help="Show Triton's log.")] = False,
    **settings: Any,
) -> None:
    """Serve models on Triton, over gRPC. A restart of the same command keeps the live releases."""
    if verbose:
        logger.setLevel(logging.DEBUG)
    models = list(takewhile(lambda argument: not argument.startswith("-"), arguments))
    with api.run_server(models, triton_flags=arguments[len(models) :], **settings) as server:
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, lambda *_: sys.exit(0))
        summary = "; ".join(
            f'model "{name}", {model.engine.name}, release {model.engine.release}'
            for name, model in server.models.items()
        )
        http = f", HTTP at {server.http_url}" if server.http_url else ""
        lines = [f"Triton is ready at {server.url} ({summary}), metrics at {server.metrics_url}{http}"]
        lines += [
            f'"{name}" is release {model.engine.release}. {model.reason}' for name, model in server.models.items()
        ]
        print_line("\n".join(map(escape_controls, lines)))
        server.wait()


@add_options(options.ENGINE, Model.activate_release)
def run_release_command(path: options.ModelPath, url: options.ServerUrl = DEFAULT_URL, **settings: Any) -> None:
    """Switch a running server to a model's engine."""
    model = options.open_model(path, settings)
    _print_switch(*model.activate_release(url, **settings))


@add_options(_MODEL_NAME)
def run_rollback_command(url: options.ServerUrl = DEFAULT_URL, **settings: Any) -> None:
    """Switch a running server back by one release of its history."""
    _print_switch(*api.rollback_release(url, **settings))


def _print_switch(previous: str, live: str) -> None:
    print_line(
        f"Release {live} is live already." if previous == live else f"Release {live} is live, in place of {previous}."
    )


@add_options(_MODEL_NAME)
def run_releases_command(
    url: options.ServerUrl = DEFAULT_URL, as_json: options.AsJson = False, **settings: Any
) -> None:
    """List the release history of a running server."""
    histories = api.list_releases(url, **settings)
    if as_json:
        print_json({name: [entry.model_dump(mode="json") for entry in entries] for name, entries in histories.items()})
        return
    for name, entries in histories.items():
        rows = [
            [
                *(str(entry.number), entry.release, entry.state, f"{entry.activated_at.astimezone():%Y-%m-%d %H:%M}"),
                *(entry.engine, entry.model_directory),
            ]
            for entry in entries
        ]
        print_table(name, ["Number", "Release", "State", "Released", "Engine", "Model directory"], rows)


@add_options(api.write_package)
def run_package_command(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help=_MODELS_HELP)],
    output_directory: options.OutputDirectory,
    runtime: Annotated[Runtime | None, typer.Option(help="Consider only this runtime's engines.")] = None,
    overwrite: options.Overwrite = False,
    **settings: Any,
) -> None:
    """Write a model repository for NVIDIA's Triton container."""
    engines = api.write_package(models, output_directory, runtime=runtime, overwrite=overwrite, **settings)
    for name, engine in engines.items():
        suffix = f', as "{name}"' if len(engines) > 1 else ""
        print_line(f"Packaged release {engine.release} ({engine.name}) in {output_directory}{suffix}")
