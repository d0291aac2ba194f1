"""From labelled social-media posts to a fast sentiment service on NVIDIA Triton."""

from sentkit.api import (
    compare_models,
    create_client,
    import_model,
    list_releases,
    load_model,
    propose_replacements,
    rollback_release,
    run_server,
    train_model,
    write_package,
)
from sentkit.model import Model
from sentkit.runtime.errors import CheckError, GateError, InputError, ParameterError, SentkitError

__all__ = [
    "CheckError",
    "GateError",
    "InputError",
    "Model",
    "ParameterError",
    "SentkitError",
    "compare_models",
    "create_client",
    "import_model",
    "list_releases",
    "load_model",
    "propose_replacements",
    "rollback_release",
    "run_server",
    "train_model",
    "write_package",
]
