"""The enumerated values of the manifest, the library and the command line."""

from typing import Literal

Runtime = Literal["onnxruntime", "pytorch", "tensorrt"]
Precision = Literal["fp32", "bf16", "fp16", "fp8", "int8"]
Device = Literal["cpu", "cuda"]
DType = Precision
HeadKind = Literal["cls", "mean", "attention", "han", "rtb", "textcnn", "lstm", "bilstm", "bigru", "bigru-attention"]
TaskName = Literal["multiclass", "multilabel", "regression"]
RangeMethod = Literal["minmax", "percentile", "entropy"]
Platform = Literal["weibo", "twitter"]
Convention = Literal["cardiffnlp", "bertweet"]
Preset = Literal["auto", "weibo", "twitter", "cardiffnlp", "bertweet", "none"]
Truncation = Literal["head", "tail", "head-tail", "window"]


def format_engine_key(runtime: Runtime, precision: Precision) -> str:
    """Return the name that selects the engine of `runtime` and `precision`, such as "onnxruntime-int8"."""
    return f"{runtime}-{precision}"
