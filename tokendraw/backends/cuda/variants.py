"""The list of kernels that a config can launch. Warm-up and dispatch both go by it."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

from ...interface.config import SamplerConfig, dtype_name
from ...interface.limits import GROUP
from .kernels.draw import draw_kernel

_CAPACITY_STEP = 256  # groups; vocabularies within one step share their kernels
_POINTERS = {torch.float16: "*fp16", torch.bfloat16: "*bf16", torch.float32: "*fp32"}
_ARGUMENT_TYPES = {
    **dict.fromkeys(("row_stride", "column_stride"), "i64"),
    **dict.fromkeys(("vocab", "given", "slot_count", "parts", "tiles_per_part"), "i32"),
    **dict.fromkeys(("slots", "steps", "tokens"), "*i64"),
    **dict.fromkeys(("seed", "top_k", "sample_index", "statuses", "arrivals"), "*i32"),
    **dict.fromkeys(("temperature", "top_p", "min_p", "summaries"), "*fp32"),
}


@dataclass(frozen=True)
class Variant:
    """All that a kernel is specialised on. Sizes, strides and settings are run-time values."""

    dtype: torch.dtype
    aligned: bool  # rows are contiguous and can be read 16 bytes at a time
    capacity: int  # in groups
    tile: int = 128
    warps: int = 8
    registers: int = 128
    lanes: int = 32

    def __str__(self) -> str:
        layout = "aligned" if self.aligned else "strided"
        return f"draw[{dtype_name(self.dtype)}, {layout}, vocabulary <= {self.capacity * GROUP}]"

    @property
    def constants(self) -> dict[str, Any]:
        return {
            "ALIGNED": self.aligned,
            "TILE": self.tile,
            "CAPACITY": self.capacity,
            "LANES": self.lanes,
        }

    def compile(self, target: GPUTarget) -> CompiledKernel:
        """Compile, or load from Triton's cache. This needs no GPU."""
        types = {"logits": _POINTERS[self.dtype], **_ARGUMENT_TYPES}
        names = draw_kernel.arg_names
        whole_vectors = ("logits",) if self.aligned else ()
        source = ASTSource(
            draw_kernel,
            {name: types.get(name, "constexpr") for name in names},
            self.constants,
            {(names.index(name),): [["tt.divisibility", 16]] for name in whole_vectors},
        )
        # Left to itself, the compiler could fuse a multiply and an add in one variant only.
        options = {"num_warps": self.warps, "maxnreg": self.registers, "enable_fp_fusion": False}
        return triton.compile(source, target, options)


def variants(config: SamplerConfig) -> list[Variant]:
    capacity = triton.cdiv(config.vocab_size, _CAPACITY_STEP * GROUP) * _CAPACITY_STEP
    return [
        Variant(dtype, aligned, capacity) for dtype in config.dtypes for aligned in (True, False)
    ]
