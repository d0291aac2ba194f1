"""The arguments that several commands share, other than settings. Each is named as the API names it."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from sentkit import api
from sentkit.model import Model
from sentkit.runtime.errors import InputError, format_parameter
from sentkit.serving.settings import LoadSettings
from sentkit.triton.settings import AccessSettings, EnsembleSettings

if TYPE_CHECKING:
    from sentkit_client import Client

DEMO_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ENGINE, PYTORCH = LoadSettings.select_fields("engine", "pytorch")
(ENSEMBLE_NAME,) = EnsembleSettings.select_fields("name")
ACCESS_SETTINGS = AccessSettings.select_fields()

ModelPath = Annotated[Path, typer.Argument(metavar="MODEL", help="A model directory.")]
OutputDirectory = Annotated[Path, typer.Option("--out", metavar="DIRECTORY", help="The directory to write.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output. An input is never replaced.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
HtmlPath = Annotated[Path | None, typer.Option("--html", metavar="FILE", dir_okay=False, help="Write the report here.")]
RemoteUrl = Annotated[str | None, typer.Option(metavar="HOST:PORT", help="Classify on this server, over gRPC.")]
LocalModelPath = Annotated[Path | None, typer.Option("--model", metavar="DIRECTORY", help="Run this model in process.")]
ServerUrl = Annotated[str, typer.Option(metavar="HOST:PORT", help="The server's gRPC address.")]


def create_client(url: str, settings: dict[str, Any]) -> "Client":
    """Return a client for `url`. Remove the settings it uses from `settings`, and reject those for a local model."""
    for name in settings.keys() & {ENGINE.name, PYTORCH.name}:
        raise InputError(f"Give --url or --{name}, not both. To change a server's engine, use `sentkit release`.")
    names = settings.keys() & {setting.name for setting in (ENSEMBLE_NAME, *ACCESS_SETTINGS)}
    return api.create_client(url, **{name: settings.pop(name) for name in names})


def discard_client_settings(settings: dict[str, Any]) -> None:
    """Remove the model's name on a server from `settings`, and reject credentials, for a command without a URL."""
    settings.pop(ENSEMBLE_NAME.name, None)
    for name in (setting.name for setting in ACCESS_SETTINGS if setting.name in settings):
        option = format_parameter(name, settings[name] if isinstance(settings[name], bool) else ...)
        raise InputError(f"{option} goes with --url. Without it, the model runs in this process.")


def open_model(model_path: Path, settings: dict[str, Any]) -> Model:
    """Return the model at `model_path`. Remove the settings that select its runner from `settings`."""
    return Model(model_path, **{name: settings.pop(name) for name in (ENGINE.name, PYTORCH.name) if name in settings})


def create_classifier(model_path: Path | None, url: str | None, settings: dict[str, Any]) -> "Model | Client":
    """Return a model or a client, for whichever argument was given. Remove the settings it uses from `settings`."""
    if (model_path is None) == (url is None):
        raise InputError("Give either --model DIRECTORY or --url HOST:PORT.")
    if model_path is None:
        return create_client(url or "", settings)
    discard_client_settings(settings)
    return open_model(model_path, settings)
