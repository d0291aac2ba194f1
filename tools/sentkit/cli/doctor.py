"""The command `doctor`."""

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sentkit.cli import options
from sentkit.cli.console import escape_controls, print_json, print_line, print_table
from sentkit.runtime.errors import CheckError


def run_doctor_command(
    gpu: Annotated[
        bool, typer.Option("--gpu", help="Build, gate, serve and call GPU engines, and print a bug report.")
    ] = False,
    base: Annotated[str, typer.Option(metavar="NAME", help="The classifier for --gpu.")] = options.DEMO_MODEL,
    as_json: options.AsJson = False,
) -> None:
    """List this machine's capabilities, and how to install the missing ones."""
    from sentkit.triton.doctor import check_machine

    if gpu:
        _print_gpu_report(base, as_json)
    elif as_json:
        print_json([asdict(capability) for capability in check_machine()])
    else:
        rows = [
            [capability.task, "yes" if capability.possible else "no", capability.detail]
            for capability in check_machine()
        ]
        print_table("This machine", ["Task", "Possible", "With, or how to get it"], rows)


def _print_gpu_report(base: str, as_json: bool) -> None:
    from sentkit.runtime.gpu import get_gpu_name
    from sentkit.triton.doctor import check_machine
    from sentkit.triton.self_test import get_versions, list_gpu_engines, run_self_test

    versions, capabilities, gpu = get_versions(), check_machine(), get_gpu_name()
    # NVIDIA's image has a Triton with the native TensorRT backend, which is the one that production uses.
    tritonserver = Path(path) if (path := shutil.which("tritonserver")) else None
    steps = list(run_self_test(base, list_gpu_engines(), tritonserver)) if gpu else []
    if as_json:
        print_json(
            {"versions": versions, "machine": list(map(asdict, capabilities)), "steps": list(map(asdict, steps))}
        )
    else:
        print_line("```\nsentkit doctor --gpu\n")
        print_line("\n".join(f"{name} {version}" for name, version in versions.items()) + "\n")
        for capability in capabilities:
            print_line(
                escape_controls(f"[{'yes' if capability.possible else 'no'}] {capability.task}: {capability.detail}")
            )
        for step in steps:
            outcome = "passed" if step.passed else "skipped" if step.skipped else "FAILED"
            print_line(escape_controls(f"[{outcome}] {step.step} ({step.seconds:.0f} s)"))
            for line in step.detail.splitlines():
                print_line(f"    {escape_controls(line)}")
        print_line("```")
    if not gpu:
        raise CheckError(
            "No NVIDIA GPU was found, so no engine was built. Check `nvidia-smi`. In Docker, add --gpus all."
        )
    if failed_steps := [step.step for step in steps if not step.passed and not step.skipped]:
        raise CheckError(f"These steps failed: {', '.join(failed_steps)}. Paste the report above into a bug report.")
    if all(step.skipped for step in steps[1:]):
        raise CheckError("No runtime can use this GPU, so no engine was built. The report above has the causes.")
