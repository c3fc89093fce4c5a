"""Launches a variant: compiled on a GPU, or through Triton's interpreter."""

import os
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
import triton
from torch import Tensor
from triton.runtime import driver

from ..kernels.base.arguments import LOGITS
from .variants import KERNELS, Variant, field_types

Launch = Callable[..., None]  # takes the number of programs, then a plain tuple for each argument

INTERPRETED: bool = triton.knobs.runtime.interpret
_DTYPES = {
    "*i8": torch.int8,
    "*i16": torch.int16,
    "*i32": torch.int32,
    "*i64": torch.int64,
    "*fp32": torch.float32,
}

# Loaded kernels are immutable, so samplers share them. They stay loaded, as graphs may hold them.
_loaded: dict[tuple[Variant, torch.device], Launch] = {}
_loading = threading.Lock()
_interpreting = threading.Lock()  # the interpreter patches Triton's globals as it runs

# How a tensor goes into an argument tuple. A launcher checks a tensor with the driver, slowly.
address: Callable[[Tensor], Any] = Tensor.detach if INTERPRETED else Tensor.data_ptr


def address_or_null(tensor: Tensor | None) -> Any:
    return 0 if tensor is None else address(tensor)


def launcher(variant: Variant, device: torch.device) -> Launch:
    if (variant, device) not in _loaded:
        load([variant], device)
    return _loaded[variant, device]


def load(wanted: Collection[Variant], device: torch.device) -> None:
    """Compile what is missing, on several threads, and put it on the device."""
    with _loading:
        missing = [variant for variant in wanted if (variant, device) not in _loaded]
        if INTERPRETED:
            _loaded.update({(variant, device): _interpreted(variant) for variant in missing})
            return
        with torch.cuda.device(device), ThreadPoolExecutor(os.cpu_count()) as pool:
            target = driver.active.get_current_target()
            kernels = pool.map(lambda variant: variant.compile(target), missing)
            for variant, kernel in zip(missing, kernels, strict=True):
                _loaded[variant, device] = _compiled(kernel, variant, device.index)


def _compiled(kernel: Any, variant: Variant, index: int) -> Launch:
    """Calls the binary as torch's own compiler does: Triton's dispatch would outlast the kernel."""
    run = kernel.run  # loads it
    metadata, spec = kernel.packed_metadata, variant.spec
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


def _interpreted(variant: Variant) -> Launch:
    def typed(kind: str, value: Any) -> Any:
        if kind in ("i32", "i64"):
            return int(value)
        dtype = variant.dtype if kind == LOGITS else _DTYPES[kind]
        if not isinstance(value, Tensor) or value.numel() == 0:
            return torch.zeros(1, dtype=dtype)
        return value if kind == LOGITS else value.view(-1).view(dtype)  # type: ignore[arg-type]

    def launch(programs: int, *arguments: Any) -> None:
        records = [
            record
            and record._make(
                typed(kind, value)
                for (kind, *_), value in zip(field_types(record), values, strict=True)
            )
            for record, values in zip(variant.records.values(), arguments, strict=True)
        ]
        with _interpreting, np.errstate(all="ignore"), torch.inference_mode():
            KERNELS[variant.kernel][(programs,)](*records, variant.spec)

    return launch
