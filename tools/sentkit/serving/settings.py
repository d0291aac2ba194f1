"""How a model is loaded, and which columns its predictions have."""

from dataclasses import dataclass

from sentkit.runtime.errors import ParameterError, format_parameter
from sentkit.settings import Settings, declare_setting


@dataclass(frozen=True)
class LoadSettings(Settings):
    engine: str | None = declare_setting(
        None,
        "The engine, such as onnxruntime-int8. By default a GPU's first, then the lowest precision.",
        metavar="NAME",
    )
    pytorch: bool = declare_setting(False, "Run the FP32 PyTorch model, and no engine.", option="--pytorch")
    min_confidence: float = declare_setting(0.0, "A prediction with less confidence is marked uncertain.", ge=0, le=1)
    threads: int | None = declare_setting(None, "CPU threads of an engine. By default, one for each core.", ge=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.pytorch and self.engine:
            raise ParameterError("engine", self.engine, f"and {format_parameter('pytorch', True)} exclude each other.")


@dataclass(frozen=True)
class OutputSettings(Settings):
    """Which columns predictions add to a file or a frame."""

    details: bool = declare_setting(
        False,
        "Add each label's probability, truncated, release, unknown_token_fraction and uncertain.",
        option="--details",
    )
