import json
from types import SimpleNamespace

import pytest
import tiny

from sentkit.engines.builders.pytorch import PyTorchBuilder
from sentkit.engines.builders.tensorrt import TensorRTBuilder
from sentkit.runtime.backends import BACKENDS
from sentkit.runtime.errors import CheckError
from sentkit.triton import self_test
from sentkit.triton.doctor import Capability


@pytest.fixture
def in_process_commands(cli, monkeypatch):
    def run_in_process(*arguments):
        """Replaces the child processes that would each import torch. `serve` still runs in one."""
        result = cli(*arguments)
        return self_test._get_output(result.status, result.out, result.err)

    monkeypatch.setattr(self_test, "_run_command", run_in_process)


def test_self_test_reports_a_failed_step_and_continues_with_the_next_engine(
    in_process_commands, tmp_path, reuse_trace, imported_model
):
    reuse_trace(imported_model)
    engines = [("onnxruntime", "fp16"), ("onnxruntime", "fp32")]
    steps = list(self_test.run_self_test(tiny.save_checkpoint(tmp_path), engines))
    assert [(step.step, step.passed) for step in steps[1:]] == [
        ("build and gate onnxruntime-fp16", False),
        ("build and gate onnxruntime-fp32", True),
        ("serve and call onnxruntime-fp32", True),
    ]
    assert "exit status 2\nError: --precision fp16 needs TensorRT" in steps[1].detail
    assert "160 texts in a batch" in steps[3].detail


def test_self_test_skips_what_the_machine_lacks_and_calls_the_engine_in_process(
    in_process_commands, tmp_path, monkeypatch
):
    monkeypatch.setattr(TensorRTBuilder, "find_host_error", lambda: "TensorRT is not installed")
    monkeypatch.setattr(PyTorchBuilder, "find_host_error", lambda: None)
    monkeypatch.setattr(self_test, "check_triton", lambda: Capability("Serve", False, "no Triton"))
    steps = list(self_test.run_self_test(tiny.save_checkpoint(tmp_path), [("tensorrt", "fp16"), ("pytorch", "fp32")]))
    assert [(step.step, step.passed, step.skipped) for step in steps[1:]] == [
        ("build and gate tensorrt-fp16", False, True),
        ("build and gate pytorch-fp32", True, False),
        ("serve and call pytorch-fp32", False, True),
        ("load and call pytorch-fp32", True, False),
    ]
    assert [steps[index].detail for index in (1, 3, 4)] == [
        "TensorRT is not installed",
        "no Triton",
        "160 texts in process",
    ]


@pytest.mark.parametrize(("precision", "is_skipped"), [("fp8", True), ("fp16", False)])
def test_a_rejected_engine_fails_the_self_test_unless_it_is_fp8(monkeypatch, precision, is_skipped):
    report = json.dumps({"passed": False, "verdict": "failed", "failures": ["It is slower."], "heads": {"label": {}}})
    monkeypatch.setattr(self_test, "_run_command", lambda *_: self_test._get_output(1, report, ""))
    monkeypatch.setattr(PyTorchBuilder, "find_host_error", lambda: None)
    monkeypatch.setattr(PyTorchBuilder, "find_precision_error", lambda _: None)
    step = self_test._run_step("build", lambda: self_test._build_engine("model", "pytorch", precision))
    assert (step.passed, step.skipped, step.detail) == (False, is_skipped, "failed: It is slower.")


def test_run_command_returns_stdout_or_raises_with_the_exit_status_and_stderr(tmp_path):
    assert self_test._run_command("--version").startswith("sentkit ")
    with pytest.raises(CheckError, match=r"exit status 2\nError: .*missing-model"):
        self_test._run_command("serve", tmp_path / "missing-model", "--port=0")


def test_list_gpu_engines_follows_the_backend_table(monkeypatch):
    assert self_test.list_gpu_engines() == [
        ("tensorrt", "fp16"),
        ("tensorrt", "int8"),
        ("pytorch", "bf16"),
        ("pytorch", "fp16"),
        ("pytorch", "fp8"),
    ]
    monkeypatch.setitem(BACKENDS, "new", SimpleNamespace(name="new", device="cuda", precisions=("fp16",)))
    assert self_test.list_gpu_engines()[5:] == [("new", "fp16")]


@pytest.mark.no_gpu
def test_doctor_gpu_prints_its_report_and_exits_1_without_a_gpu(cli):
    result = cli("doctor", "--gpu")
    assert result.status == 1
    assert "polygraphy 0." in result.out
    assert "[no] Run on a GPU" in result.out
    assert "No NVIDIA GPU was found" in result.err
