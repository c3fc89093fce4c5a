"""Compiles large kernels in other processes, which leave them in Triton's cache.

Triton's front end is Python, so threads would take turns at it for seconds each.
"""

import gc
import os
import pickle
import subprocess
import sys
from contextlib import suppress

from triton.backends.compiler import GPUTarget

from .variants import Variant

_PROGRAM = f"import sys; sys.path[:] = sys.argv[1:]; import {__name__} as worker; worker.main()"


def precompile(variant: Variant, target: GPUTarget, ptx: bool) -> None:
    """If this fails, the caller's own compile finds no cached kernel, and does the work."""
    command = [sys.executable, "-c", _PROGRAM, *map(str, sys.path)]
    with suppress(OSError):
        subprocess.run(command, input=pickle.dumps((variant, target, ptx)), capture_output=True)


def main() -> None:
    gc.disable()  # the front end makes many objects, and each collection walks all of torch's
    variant, *how = pickle.load(sys.stdin.buffer)
    variant.compile(*how)
    os._exit(0)  # the caller need not wait for torch to be torn down
