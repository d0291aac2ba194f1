"""Builder selection. Each backend's `builder_module` holds the steps of a build that depend on its runtime.

Such a module defines `ENGINE_BUILDER`, a subclass of `base.BaseBuilder`. If it can prepare a graph on a machine
that cannot build the engine, it also defines `GRAPH_BUILDER`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from sentkit.engines.settings import BuildSettings
from sentkit.io.progress import logger
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.choices import Precision, Runtime
from sentkit.runtime.errors import ParameterError, format_parameter

if TYPE_CHECKING:  # `doctor` imports this package without the training stack
    from sentkit.engines.builders.base import BaseBuilder

    BuilderClasses = dict[Runtime, type[BaseBuilder]]


def load_builder_classes(graph_only: bool = False) -> "BuilderClasses":
    """Return each backend's builder of engines or, with `graph_only`, of graphs, in order of preference."""
    attribute = "GRAPH_BUILDER" if graph_only else "ENGINE_BUILDER"
    return {
        name: builder_class
        for name, backend in BACKENDS.items()
        if (builder_class := getattr(import_module(backend.builder_module), attribute, None))
    }


def select_builder(settings: BuildSettings) -> "BaseBuilder":
    """Return the builder for the `runtime` and `graph_only` of `settings`. It must support their `precision`."""
    builder_classes, precision = load_builder_classes(settings.graph_only), settings.precision
    runtime = _select_runtime(builder_classes, precision) if settings.runtime == "auto" else settings.runtime
    if runtime not in builder_classes:
        choices = " or ".join(format_parameter("runtime", name) for name in builder_classes)
        problem = f"is not supported with {format_parameter('runtime', runtime)}. Omit it, or use {choices}."
        raise ParameterError("graph_only", True, problem)
    if precision:
        _check_precision(builder_classes[runtime], runtime, precision)
    return builder_classes[runtime](BACKENDS[runtime])


def _check_precision(builder_class: "type[BaseBuilder]", runtime: Runtime, precision: Precision) -> None:
    def list_descriptions(graph_only: bool) -> list[str]:
        builder_classes = load_builder_classes(graph_only).items()
        return [other.description for name, other in builder_classes if precision in BACKENDS[name].precisions]

    precisions = " or ".join(
        name for name in BACKENDS[runtime].precisions if not builder_class.find_precision_error(name)
    )
    if precision not in BACKENDS[runtime].precisions:
        problem = f"needs {' or '.join(list_descriptions(False))}. For {builder_class.description}, use {precisions}."
        if list_descriptions(True):
            problem += f" To prepare the graph for another machine, set {format_parameter('graph_only', True)}."
        raise ParameterError("precision", precision, problem)
    if cause := builder_class.find_precision_error(precision):
        raise ParameterError("precision", precision, f"is not available on this machine: {cause}. Use {precisions}.")


def _select_runtime(builder_classes: "BuilderClasses", precision: Precision | None) -> Runtime:
    """Return the first runtime that this machine can build `precision` for, and log why it is not a preferred one."""
    errors = {name: builder_class.find_host_error() for name, builder_class in builder_classes.items()}
    usable_runtimes = [name for name, error in errors.items() if error is None]
    runtime = next((name for name in usable_runtimes if precision in BACKENDS[name].precisions), usable_runtimes[0])
    skipped_runtimes = list(errors)[: list(errors).index(runtime)]
    causes = [errors[name] or f"{builder_classes[name].description} has no {precision}" for name in skipped_runtimes]
    if causes:
        logger.info(
            "Building for %s, because %s", builder_classes[runtime].description, " and ".join(dict.fromkeys(causes))
        )
    return runtime
