"""The translation of a missing optional module into the extra that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager

from sentkit.runtime.errors import InputError

# tests/test_dependencies.py compares both tables with pyproject.toml. A module in two extras suggests the first.
MODULES_BY_EXTRA = {
    "monitor": ("dateutil", "pymysql", "regex", "requests", "sqlalchemy", "tzdata"),
    "data": ("scipy", "sklearn"),
    "runtime": ("emoji", "onnxruntime", "opencc", "regex", "rjieba", "tokenizers"),
    "serve": ("cryptography", "pytriton"),
    "train": (
        "accelerate",
        "onnx",
        "onnx_ir",
        "onnxscript",
        "peft",
        "safetensors",
        "sentencepiece",
        "torch",
        "transformers",
    ),
    "fp8": ("torchao",),
    "tensorrt": ("polygraphy", "tensorrt"),
    "tensorrt-rtx": ("tensorrt_rtx",),
    "parquet": ("pyarrow",),
    "typos": ("pycorrector", "pypinyin"),
}
INCLUDED_EXTRAS = {
    "serve": ("runtime",),
    "train": ("data", "runtime"),
    "fp8": ("data", "runtime", "train"),
    "tensorrt": ("data", "runtime", "train"),
    "tensorrt-rtx": ("data", "runtime", "train"),
    "typos": ("data", "runtime", "train"),
    "all": ("data", "monitor", "parquet", "runtime", "serve", "train"),
}


@contextmanager
def suggest_extra(required_extra: str | None = None) -> Iterator[None]:
    """Within the block, turn the import error of an optional module into an InputError that names its extra.

    Args:
        required_extra: An extra that the block is certain to need. It is named in place of a smaller one that it
            includes, so that one install is enough.
    """
    try:
        yield
    except (ModuleNotFoundError, InputError) as error:
        # A nested block has already translated the error, but `required_extra` may include the extra it named.
        cause = error.__cause__ if isinstance(error, InputError) else error
        module = (cause.name or "").partition(".")[0] if isinstance(cause, ModuleNotFoundError) else ""
        extra = next((extra for extra, modules in MODULES_BY_EXTRA.items() if module in modules), None)
        if extra in INCLUDED_EXTRAS.get(required_extra or "", ()):
            extra = required_extra
        elif extra is None or cause is not error:
            raise
        raise InputError(
            f'This needs {module}, which comes with the extra "{extra}" (sentkit[{extra}]). '
            f"In sentkit's checkout, run: pip install '.[{extra}]'"
        ) from cause
