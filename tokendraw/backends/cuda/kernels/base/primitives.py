"""Arithmetic that the stages share. No result here depends on how Triton lays a tensor out."""

import triton
import triton.language as tl

from .constants import GROUP, LARGEST, NO_ID, THREADS
from .switch import has_ptx

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

# For large stages, which take and return scalars only. Triton's time to compile a function grows
# with the cube of its size, so these are called and not inlined. Each must begin and end with a
# barrier: Triton reuses shared memory across a call, and does not always put one there.
noinline = triton.jit(noinline=True)


@triton.jit
def opaque(x: tl.tensor) -> tl.tensor:
    """An optimisation barrier on a 32-bit `x`: no work on it is hoisted or merged.

    Most loops here run once, and what the compiler hoists only fills the registers.
    """
    if has_ptx():
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 1)
    return x


@triton.jit
def opaque_copy(x: tl.tensor) -> tl.tensor:
    """As `opaque`, but free to move: it only keeps two uses from sharing their work."""
    if has_ptx():
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, True, 1)
    return x


@triton.jit
def one_if_above(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """1.0 or 0.0 in one instruction. A tile of plain comparisons runs out of predicates."""
    if has_ptx():
        flag = tl.inline_asm_elementwise(
            "set.gt.f32.f32 $0, $1, $2;", "=f,f,f", [x, limit], tl.float32, True, 1
        )
    else:
        flag = (x > limit).to(tl.float32)
    return flag


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    """One instruction, good to 2^-22, where `tl.log2` is a routine."""
    if has_ptx():
        x = tl.inline_asm_elementwise(
            "lg2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        x = tl.log2(x)
    return x


@triton.jit
def scatter(base: tl.tensor, place: tl.tensor, value: tl.tensor, limit: tl.tensor) -> None:
    """Store each value whose place is under `limit`, from the thread that holds it.

    `tl.store` first moves them all through shared memory, to coalesce the writes.
    """
    BITS: tl.constexpr = value.dtype.primitive_bitwidth
    if has_ptx():
        tl.inline_asm_elementwise(
            _store_assembly(BITS),
            "=r,l,r,r,l" if BITS == 64 else "=r,l,r,r,r" if BITS == 32 else "=r,l,r,r,h",
            [base.to(tl.int64), place, tl.cast(limit, tl.int32), value],
            tl.int32,
            False,
            1,
        )
    else:
        tl.store(base + place, value, place < limit)


@triton.constexpr_function
def _store_assembly(bits: int) -> str:
    return (
        "{ .reg .pred p; .reg .b64 a; setp.lt.s32 p, $2, $3; "
        f"mad.wide.s32 a, $2, {bits // 8}, $1; @p st.global.b{bits} [a], $4; mov.b32 $0, 0; }}"
    )


@triton.jit
def _larger_or_nan(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def max_or_nan(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    if _INTERPRETED:  # which would run a custom reduction element by element
        most = tl.where(tl.max((x != x).to(tl.int32), axis) > 0, float("nan"), tl.max(x, axis))
    else:
        most = tl.reduce(x, axis, _larger_or_nan)
    return most


@triton.jit
def pause(nanoseconds: tl.tensor) -> None:
    """PTX only. It changes no result, so its twin is to leave it out."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 start, now; mov.u32 start, %globaltimer_lo; "
        "AGAIN: nanosleep.u32 200; mov.u32 now, %globaltimer_lo; sub.u32 $0, now, start; "
        "setp.lt.u32 p, $0, $1; @p bra AGAIN; }",
        "=&r,r",
        [nanoseconds],
        tl.int32,
        False,
        1,
    )


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """To float32, exactly: the interpreter's own cast from bfloat16 misreads subnormals."""
    if x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def highest(x: tl.tensor) -> tl.tensor:
    """Of float32s that fill the threads, or NaN. A warp compares integers in one instruction."""
    x = max_or_nan(tl.reshape(x, (x.shape[0] // THREADS, THREADS)), 0)
    rank = tl.where(x != x, NO_ID, ordered(x.to(tl.int32, bitcast=True)))
    return ordered(tl.max(rank, 0)).to(tl.float32, bitcast=True)


@triton.jit
def ordered(bits: tl.tensor) -> tl.tensor:
    """From a float's bits to an integer of the same order, and back."""
    return bits ^ ((bits >> 31) & NO_ID)


@triton.jit
def group_sums(x: tl.tensor) -> tl.tensor:
    """Sum [groups, 64] pair by pair, so that every variant rounds alike."""
    x = tl.reshape(x, (x.shape[0], 2, 2, 2, 2, 2, 2))
    for axis in tl.static_range(6, 3, -1):
        x = tl.sum(x, axis)
    for _ in tl.static_range(3):
        x = tl.sum(x, 1)
    return x


@triton.jit
def to_fixed(mass: tl.tensor) -> tl.tensor:
    """A mass in fixed point, whose sums are the same in any order. 2^20 tokens stay under 2^61."""
    return (mass * 2.0**40).to(tl.int64)


@triton.jit
def from_fixed(mass: tl.tensor) -> tl.tensor:
    return mass.to(tl.float32) * 2.0**-40


@triton.jit
def total(masses: tl.tensor) -> tl.tensor:
    """Sum a row's groups: first in a fixed tree, which each thread does alone, then as integers."""
    masses = tl.reshape(masses, (2, 2, 2, masses.shape[0] // 8))
    return from_fixed(tl.sum(to_fixed(tl.sum(tl.sum(tl.sum(masses, 0), 0), 0)), 0))


@triton.jit
def rounded_up(exact: tl.tensor) -> tl.tensor:
    """The least float32 that is not under a float64, and never -inf."""
    exact = tl.maximum(exact, -LARGEST)
    nearest = exact.to(tl.float32)
    bits = nearest.to(tl.int32, bitcast=True)
    above = (bits + tl.where(bits < 0, -1, 1)).to(tl.float32, bitcast=True)
    return tl.where(nearest.to(tl.float64) < exact, above, nearest)


@triton.jit
def pack(value: tl.tensor, token: tl.tensor) -> tl.tensor:
    """An integer that is larger for a higher value, and then for a lower id."""
    bits = (value + 0.0).to(tl.int32, bitcast=True)  # -0.0 + 0.0 is 0.0
    return (ordered(bits).to(tl.int64) << 32) | (token ^ NO_ID).to(tl.uint32).to(tl.int64)


@triton.jit
def unpack(packed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    rank = (packed >> 32).to(tl.int32)
    return ordered(rank).to(tl.float32, bitcast=True), packed.to(tl.int32) ^ NO_ID


@triton.jit
def tokens_of(group: tl.tensor) -> tl.tensor:
    """The ids in these groups, [groups, 64]."""
    return group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def f32(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.float32)


@triton.jit
def i32(value: tl.constexpr) -> tl.tensor:
    return tl.full((), value, tl.int32)


@triton.jit
def false() -> tl.tensor:
    return i32(0) != 0
