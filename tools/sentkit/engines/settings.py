"""The settings of `build_engine`."""

from dataclasses import dataclass
from typing import Literal

from sentkit.evaluation.settings import declare_max_drop
from sentkit.runtime.choices import Precision, RangeMethod, Runtime
from sentkit.settings import PostsSource, Settings, declare_seed, declare_setting


@dataclass(frozen=True)
class BuildSettings(Settings):
    runtime: Literal["auto", Runtime] = declare_setting(
        "auto", "The backend; auto is TensorRT or else PyTorch where there is a GPU."
    )
    precision: Precision | None = declare_setting(
        None, "The engine's precision. By default int8, or fp16 for PyTorch on a GPU."
    )
    calibration: PostsSource | None = declare_setting(
        None, "Posts that calibrate INT8, with or without labels. By default, training posts.", metavar="FILE"
    )
    evaluation: PostsSource | None = declare_setting(
        None, "Posts on which the drop is measured. By default, the validation split.", option="--eval", metavar="FILE"
    )
    max_drop: float = declare_max_drop()
    min_agreement: float | None = declare_setting(
        None,
        "The lowest accepted agreement with FP32. By default 90, or 98 with no labels.",
        metavar="PERCENT",
        ge=0,
        le=100,
    )
    calibration_texts: int = declare_setting(512, "The size of the calibration sample.", ge=1)
    method: RangeMethod | None = declare_setting(
        None, "How activation ranges are calibrated. By default, the first method within the limits."
    )
    smoothing: float | None = declare_setting(
        None, "SmoothQuant's alpha; 0 is off. By default, chosen for each layer.", metavar="ALPHA", ge=0, le=1
    )
    search: bool = declare_setting(True, "Try other quantisation recipes if the first loses too much accuracy.")
    graph_only: bool = declare_setting(
        False, "Prepare and check TensorRT's graph, with no GPU, and build no plan.", option="--graph-only"
    )
    seed: int = declare_seed()

    @property
    def requests_calibration(self) -> bool:
        """Whether a setting that affects calibration differs from its default."""
        names = ("calibration_texts", "method", "smoothing", "search", "seed")
        return self.calibration is not None or any(
            getattr(self, name) != getattr(BuildSettings, name) for name in names
        )
