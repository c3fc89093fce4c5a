"""Launches a variant: compiled on a GPU, or through Triton's interpreter."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
from triton.runtime import driver

from .kernels.draw import draw_kernel
from .variants import Variant

Launch = Callable[..., None]  # takes the number of programs, then the run-time arguments

_compiling = threading.Lock()  # compiling one kernel from two threads at once is not safe
_interpreting = threading.Lock()  # the interpreter patches Triton's globals as it runs


@cache
def launcher(variant: Variant, device: torch.device) -> Launch:
    """Loaded kernels are immutable and shared. They stay loaded, as graphs may hold them."""
    if triton.knobs.runtime.interpret:
        return _interpreted(variant)
    with _compiling, torch.cuda.device(device):
        return _compiled(variant, device.index)


def _compiled(variant: Variant, index: int) -> Launch:
    """Calls the binary directly: Triton's own dispatch would take longer than the kernel."""
    kernel = variant.compile(driver.active.get_current_target())
    kernel[1, 1, 1]  # loads it onto the device
    constants = tuple(variant.constants.values())
    current_device, current_stream = torch.cuda.current_device, driver.active.get_current_stream

    def launch(programs: int, *arguments: Any) -> None:
        if current_device() == index:
            kernel[programs, 1, 1](*arguments, *constants, stream=current_stream(index))
        else:
            with torch.cuda.device(index):
                launch(programs, *arguments)

    return launch


def _interpreted(variant: Variant) -> Launch:
    def launch(programs: int, logits: Any, *arguments: Any) -> None:
        named = dict(zip(draw_kernel.arg_names[1:], arguments, strict=False))
        for name in ("seed", "top_k", "sample_index"):
            named[name] = named[name].view(torch.int32)
        for name in ("temperature", "top_p", "min_p"):
            named[name] = named[name].view(torch.float32)
        with _interpreting, np.errstate(all="ignore"):
            draw_kernel[(programs,)](logits.detach(), **named, **variant.constants)

    return launch
