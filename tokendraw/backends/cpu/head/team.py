"""Runs a C function on torch's own OpenMP threads.

Those spin for milliseconds after a model's last layer, so a thread of ours would find no free core.
"""

import ctypes
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

import torch

from .. import workers


def run(function: Any, argument: int, threads: int) -> None:
    """Call a cfunc that claims its work piece by piece, on about this many threads."""
    if threads > 1 and (parallel := _parallel()):
        # Always the whole team: libgomp ends the threads that a smaller one leaves out.
        parallel(function.address, argument, torch.get_num_threads(), 0)
    else:
        workers.run(lambda thread: function.ctypes(argument), (), threads)


@cache
def _parallel() -> Callable[[int, int, int, int], None] | None:
    """GCC's entry to a parallel region, which Intel's and LLVM's libraries have too."""
    if not torch.backends.openmp.is_available():
        return None
    kinds = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    for library in None, torch._C.__file__:  # as the linker looks: a preloaded one comes first
        with suppress(AttributeError, OSError, TypeError):
            return ctypes.CFUNCTYPE(None, *kinds)(("GOMP_parallel", ctypes.CDLL(library)))
    return None
