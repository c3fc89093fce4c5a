"""Integer work that Triton compiles poorly: in PTX, and in a plain twin."""

import triton
import triton.language as tl

from .switch import has_ptx


@triton.jit
def count_bits(words: tl.tensor) -> tl.tensor:
    if has_ptx():
        count = tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)
    else:  # by pairs, then by fours and by bytes, which the product adds up
        x = words.to(tl.uint32, bitcast=True)
        x -= (x >> 1) & 0x55555555
        x = (x & 0x33333333) + ((x >> 2) & 0x33333333)
        count = ((((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)
    return count


@triton.jit
def count_greater(count: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Adds 1 where one int64 is above another, in half of the compiler's instructions."""
    if has_ptx():
        count = tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s64 p, $2, $3; @p add.s32 $0, $0, 1; }",
            "=r,0,l,l",
            [count, a, b],
            tl.int32,
            True,
            1,
        )
    else:
        count += (a > b).to(tl.int32)
    return count


@triton.jit
def scatter_bits(
    base: tl.tensor, place: tl.tensor, words: tl.tensor, first: tl.tensor, STEP: tl.constexpr
) -> None:
    """From `place` on, store `first + b * STEP` for each set bit b, the highest first.

    In PTX each thread loops over its own bits, which Triton has no way to say.
    """
    if has_ptx():
        tl.inline_asm_elementwise(
            _loop_assembly(base.dtype.element_ty.primitive_bitwidth, STEP),
            "=r,l,r,r,r",
            [base.to(tl.int64), place, words, first],
            tl.int32,
            False,
            1,
        )
    else:
        left = count_bits(words)
        while tl.max(left) > 0:
            rest, left = words & (words - 1), left - 1
            lowest = count_bits((words ^ rest) - 1)
            tl.store(base + place + left, first + lowest * STEP, left >= 0)
            words = rest


@triton.constexpr_function
def _loop_assembly(bits: int, step: int) -> str:
    return (
        "{ .reg .pred p; .reg .b64 a; .reg .b32 left, b, one; mov.b32 left, $3; "
        f"mad.wide.s32 a, $2, {bits // 8}, $1; setp.eq.b32 p, left, 0; @p bra DONE; "
        "NEXT: bfind.u32 b, left; shl.b32 one, 1, b; xor.b32 left, left, one; "
        f"mad.lo.s32 b, b, {step}, $4; st.global.u{bits} [a], b; add.s64 a, a, {bits // 8}; "
        "setp.ne.b32 p, left, 0; @p bra NEXT; DONE: mov.b32 $0, 0; }"
    )
