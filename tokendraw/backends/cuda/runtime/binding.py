"""Two ways to call a compiled kernel, and the check that chooses between them."""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
import triton
from triton.runtime import driver

from ....interface.errors import BackendError, BackendWarning
from ..kernels.base.spec import Spec

Launch = Callable[..., None]  # takes the number of programs, then a plain tuple for each argument
Bind = Callable[[Any, Spec, int], Launch]  # takes a compiled kernel, its spec and a device's index


def bind_directly(kernel: Any, spec: Spec, index: int) -> Launch:
    """Calls the binary as torch's own compiler does: Triton's dispatch would outlast the kernel."""
    run = kernel.run  # loads it
    metadata = kernel.packed_metadata
    # What `torch.cuda.current_device` calls, once it has made sure that CUDA is initialised.
    current_device, current_stream = torch._C._cuda_getDevice, driver.active.get_current_stream

    def launch(programs: int, *arguments: Any) -> None:
        if current_device() == index:
            stream, function = current_stream(index), kernel.function  # so `kernel` stays loaded
            run(programs, 1, 1, stream, function, metadata, None, None, None, *arguments, spec)
        else:
            with torch.cuda.device(index):
                launch(programs, *arguments)

    return launch


def bind_through_triton(kernel: Any, spec: Spec, index: int) -> Launch:
    kernel[1, 1, 1]  # loads it

    def launch(programs: int, *arguments: Any) -> None:
        with torch.cuda.device(index):
            kernel[programs, 1, 1](*arguments, spec)

    return launch


def prebuild_launcher(source: Any) -> None:
    """Triton 3.6 compiles a C launcher for each signature, but only once it has the kernel.

    This leaves one in the cache, and then fails for want of the kernel's metadata.
    """
    with suppress(Exception):
        driver.active.launcher_cls(source, None)


def checked_binding(self_test: Any, index: int) -> Bind:
    """`bind_directly` rests on Triton's private interface, so it has to give known answers."""
    if not (fault := _fault(bind_directly, self_test, index)):
        return bind_directly
    version = f"Triton {triton.__version__}"
    if second := _fault(bind_through_triton, self_test, index):
        raise BackendError(
            f"{version} cannot launch tokendraw's kernels ({second}); "
            "install another Triton, or set TOKENDRAW_BACKEND=portable"
        )
    warnings.warn(
        f"tokendraw's own launcher fails with {version} ({fault}); falling back to Triton's, "
        "which gives the same tokens and takes the host longer",
        BackendWarning,
        stacklevel=2,
    )
    return bind_through_triton


def _fault(bind: Bind, self_test: Any, index: int) -> str | None:
    # Pinned memory and a stream of its own: this takes no device memory, and waits for nothing.
    answers, spec = torch.zeros(2, 2, dtype=torch.int64, device="cpu", pin_memory=True), Spec()
    first, second = (answers[0].data_ptr(), 2**40, 3), (answers[1].data_ptr(), -5, -7)
    due = [[3 * 2**40, 3 * 2**40 + 1], [35 + spec.tile] * 2]
    try:
        with torch.cuda.stream(stream := torch.cuda.Stream(index)):
            bind(self_test, spec, index)(2, first, None, second)
        stream.record_event().synchronize()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None if answers.tolist() == due else f"it gave {answers.tolist()} for {due}"
