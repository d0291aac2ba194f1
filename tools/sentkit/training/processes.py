"""The processes of a training run: a single one, or one for each GPU under `accelerate launch`."""

from collections.abc import Callable
from typing import TypeVar

from accelerate import Accelerator
from accelerate.utils import broadcast_object_list

from sentkit.modeling.torch_runner import select_device

ValueT = TypeVar("ValueT")


def make_accelerator() -> Accelerator:
    """Return an Accelerator without mixed precision, because the objective applies autocast itself."""
    return Accelerator(cpu=select_device().type == "cpu", mixed_precision="no")


def run_on_main_process(function: Callable[[], None]) -> None:
    """Call `function` on the main process only, between two barriers."""
    accelerator = make_accelerator()
    accelerator.wait_for_everyone()
    if accelerator.is_main_process:
        function()
    accelerator.wait_for_everyone()


def broadcast_from_main_process(value: ValueT) -> ValueT:
    """Return the main process's `value`. Results that differ by rounding could otherwise desynchronise the others."""
    make_accelerator()  # initialises the process group
    values = [value]
    broadcast_object_list(values)
    return values[0]
