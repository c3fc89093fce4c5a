"""The one switch between inline PTX and its twins in plain Triton.

The twins serve the interpreter, and GPUs that are not NVIDIA's.
"""

from contextvars import ContextVar

import triton
import triton.language as tl

# Read as a kernel compiles, so that the switch need not be handed down to every small function.
PTX = ContextVar("PTX", default=True)

if triton.knobs.runtime.interpret:

    def has_ptx() -> bool:
        return False

else:

    @tl.core.builtin
    def has_ptx(_semantic: object = None) -> tl.constexpr:
        return tl.constexpr(PTX.get())
