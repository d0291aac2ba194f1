"""What a model, or its training posts, require of a file that is read for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self, cast

from sentkit.runtime.choices import TaskName
from sentkit.runtime.manifest import Manifest

if TYPE_CHECKING:
    from sentkit_client import ModelInfo

    ModelDescription = Manifest | ModelInfo | Sequence[str] | Mapping[str, Sequence[str]]
    """A model, or only the names of its heads, or the labels of its multiclass heads by their names."""


@dataclass(frozen=True)
class Schema:
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The known labels of each head. One of them, such as "N/A", is never read as missing or as several labels."""
    tasks: Mapping[str, TaskName] = field(default_factory=dict)
    """A head that is not in it has the task that the options or its cells give."""
    aspect_column: str | None = None
    is_model: bool = False
    """Whether a model exists, so that the options cannot change a task or add aspects."""

    @classmethod
    def from_model(cls, model: "ModelDescription") -> Self:
        """Return the schema of `model`."""
        if isinstance(model, Manifest):
            return cls(
                {head.name: head.labels for head in model.heads},
                {head.name: head.task for head in model.heads},
                model.aspect_column,
                is_model=True,
            )
        if isinstance(model, Mapping):
            return cls(model, dict.fromkeys(model, "multiclass"))
        if isinstance(model, Sequence):
            return cls(dict.fromkeys(model, ()))
        return cls(model.heads, cast(Mapping[str, TaskName], model.tasks), model.aspect_column, is_model=True)
