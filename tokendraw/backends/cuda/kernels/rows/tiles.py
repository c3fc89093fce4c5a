"""How a scan reads its tiles. Aligned 16-bit logits stay in pairs, which halves the work."""

import triton
import triton.language as tl

from ..base.constants import GROUP
from ..base.primitives import max_or_nan, widen
from ..base.spec import Spec
from .row import Row, fetch_logits, in_slice, unedited_values


@triton.constexpr_function
def is_paired(dtype: tl.dtype, spec: Spec) -> bool:
    return spec.aligned and not spec.ragged and dtype != tl.float32


@triton.constexpr_function
def pair_of_nothing(dtype: tl.dtype) -> int:
    """The bits of two -inf."""
    return (0xFF80FF80 if dtype == tl.bfloat16 else 0xFC00FC00) - 2**32


@triton.jit
def fetch_tile(row: Row, first: tl.tensor, FULL: tl.constexpr, SPEC: tl.constexpr) -> tl.tensor:
    """Start loading the tile from the group `first` on. FULL says that the row has all of it."""
    if is_paired(row.logits.dtype.element_ty, SPEC):
        # A thread gets 16 bytes of each half, so that only four share a group's reductions.
        within = tl.arange(0, 2)[:, None] * (GROUP // 4) + tl.arange(0, GROUP // 4)[None, :]
        place = tl.arange(0, SPEC.tile)[:, None, None] * (GROUP // 2) + within[None, :, :]
        pairs = row.logits.to(tl.pointer_type(tl.int32)) + first * (GROUP // 2) + place
        # Logits leave the cache first, so that the summaries are never written out to memory.
        if FULL:
            fetched = tl.load(pairs, eviction_policy="evict_first")
        else:
            pair = first * (GROUP // 2) + place
            inside = in_slice(pair, (row.start >> 3) * 4, (row.stop >> 3) * 4, SPEC)
            fetched = tl.load(
                pairs,
                inside,
                pair_of_nothing(row.logits.dtype.element_ty),
                eviction_policy="evict_first",
            )
    else:
        fetched = fetch_logits(row, first + tl.arange(0, SPEC.tile), SPEC)
    return fetched


@triton.jit
def read_tile(
    row: Row, group: tl.tensor, fetched: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The unedited logits in float32, and each group's maximum or NaN."""
    DTYPE: tl.constexpr = row.logits.dtype.element_ty
    if fetched.dtype == tl.int32:
        fetched = tl.reshape(fetched, (group.shape[0], GROUP // 2))
        low, high = halves(fetched, DTYPE)
        x = tl.reshape(tl.join(low, high), (group.shape[0], GROUP))
    else:
        x = unedited_values(row, group, fetched, SPEC)
    if SPEC.ptx and fetched.dtype == tl.int32:
        if tl.bfloat16 == DTYPE:
            low, high = halves(tl.reduce(fetched, 1, _larger_bfloat16s), DTYPE)
        else:
            low, high = halves(tl.reduce(fetched, 1, _larger_float16s), DTYPE)
        maximum = tl.maximum(low, high, propagate_nan=tl.PropagateNan.ALL)
    else:
        maximum = max_or_nan(x, 1)
    return x, maximum


@triton.jit
def halves(pairs: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    low, high = pairs.to(tl.int16), (pairs >> 16).to(tl.int16)
    return widen(low.to(DTYPE, bitcast=True)), widen(high.to(DTYPE, bitcast=True))


@triton.jit
def _larger_bfloat16s(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "max.NaN.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1
    )


@triton.jit
def _larger_float16s(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(
        "max.NaN.f16x2 $0, $1, $2;", "=r,r,r", [a, b], tl.int32, True, 1
    )
