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
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from ....interface.notice import compiling
from ..kernels.base.arguments import LOGITS
from .binding import Bind, Launch, bind_through_triton, checked_binding, prebuild_launcher
from .variants import SELF_TEST, Variant, field_types
from .workers import precompile

INTERPRETED: bool = triton.knobs.runtime.interpret
_DTYPES = {
    "*i8": torch.int8,
    "*i16": torch.int16,
    "*i32": torch.int32,
    "*i64": torch.int64,
    "*fp32": torch.float32,
}
_MOST_THREADS = 8  # each may start a process that imports torch

# Loaded kernels are immutable, so samplers share them. They stay loaded, as graphs may hold them.
_loaded: dict[tuple[Variant, torch.device, bool], Launch] = {}
_bind: Bind | None = None  # once it is checked
_loading = threading.Lock()
_interpreting = threading.Lock()  # the interpreter patches Triton's globals as it runs

# How a tensor goes into an argument tuple. A launcher checks a tensor with the driver, slowly.
address: Callable[[Tensor], Any] = Tensor.detach if INTERPRETED else Tensor.data_ptr


def address_or_null(tensor: Tensor | None) -> Any:
    return 0 if tensor is None else address(tensor)


def launcher(variant: Variant, device: torch.device, ptx: bool = True) -> Launch:
    if (variant, device, ptx) not in _loaded:
        load([variant], device, ptx)
    return _loaded[variant, device, ptx]


def load(wanted: Collection[Variant], device: torch.device, ptx: bool = True) -> None:
    """Compile what is missing, side by side, and put it on the device."""
    with _loading:
        missing = [variant for variant in wanted if (variant, device, ptx) not in _loaded]
        if INTERPRETED:
            launches = [_interpreted(variant) for variant in missing]
        elif missing:
            with compiling("cuda" if ptx else "triton"), torch.cuda.device(device):
                launches = _compiled(missing, device.index, ptx)
        for place, variant in enumerate(missing):
            _loaded[variant, device, ptx] = launches[place]


def _compiled(variants: list[Variant], index: int, ptx: bool) -> list[Launch]:
    target, threads = current_target(index), min(len(os.sched_getaffinity(0)), _MOST_THREADS)
    # This process compiles the first draw, and the small kernels.
    others = [variant for variant in variants if variant.kernel == "draw"][1:] * (threads > 1)

    def build(variant: Variant) -> Any:
        if variant in others:
            if kernel := variant.cached(target, ptx):
                return kernel
            precompile(variant, target, ptx)
        return variant.compile(target, ptx)

    with ThreadPoolExecutor(threads) as pool:
        kernels = pool.map(build, variants)
        # Meanwhile the C compiler, which Triton runs for its own needs, takes other cores.
        for variant in {variant.kernel: variant for variant in variants}.values():
            pool.submit(prebuild_launcher, variant.source(target, ptx))
        bind = _binding(target, index)
        return [bind(kernel, v.spec, index) for v, kernel in zip(variants, kernels, strict=True)]


def current_target(index: int) -> GPUTarget:
    if torch.version.hip:
        return driver.active.get_current_target()
    major, minor = torch.cuda.get_device_capability(index)  # without waiting for Triton's driver
    return GPUTarget("cuda", 10 * major + minor, 32)


def _binding(target: GPUTarget, index: int) -> Bind:
    global _bind
    if _bind is None:
        if torch.cuda.is_current_stream_capturing():  # no answer can be waited for
            return bind_through_triton
        _bind = checked_binding(SELF_TEST.compile(target), index)
    return _bind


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
            variant.function[(programs,)](*records, variant.spec)

    return launch
