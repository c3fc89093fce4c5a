"""Integer work that Triton compiles poorly: in assembly, and in a twin for the interpreter."""

import triton
import triton.language as tl

if triton.knobs.runtime.interpret:

    @triton.jit
    def _spread(words: tl.tensor) -> tl.tensor:
        return (tl.expand_dims(words, -1).to(tl.int32) >> tl.arange(0, 32)) & 1

    @triton.jit
    def count_bits(words: tl.tensor) -> tl.tensor:
        return tl.sum(_spread(words), -1)

    @triton.jit
    def count_greater(count: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
        return count + (a > b).to(tl.int32)

    @triton.jit
    def scatter_bits(
        base: tl.tensor, place: tl.tensor, words: tl.tensor, first: tl.tensor, STEP: tl.constexpr
    ) -> None:
        flags = _spread(words)
        above = tl.expand_dims(tl.sum(flags, 2), 2) - tl.cumsum(flags, 2)
        value = first[:, :, None] + tl.arange(0, 32) * STEP
        tl.store(base + place[:, :, None] + above, value, flags != 0)

else:

    @triton.jit
    def count_bits(words: tl.tensor) -> tl.tensor:
        return tl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [words], tl.int32, True, 1)

    @triton.jit
    def count_greater(count: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
        """Adds 1 where one int64 is above another, in half of the compiler's instructions."""
        return tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s64 p, $2, $3; @p add.s32 $0, $0, 1; }",
            "=r,0,l,l",
            [count, a, b],
            tl.int32,
            True,
            1,
        )

    @triton.jit
    def scatter_bits(
        base: tl.tensor, place: tl.tensor, words: tl.tensor, first: tl.tensor, STEP: tl.constexpr
    ) -> None:
        """From `place` on, store `first + b * STEP` for each set bit b, the highest first.

        Each thread loops over its own bits, which Triton has no way to say.
        """
        tl.inline_asm_elementwise(
            _loop_assembly(base.dtype.element_ty.primitive_bitwidth, STEP),
            "=r,l,r,r,r",
            [base.to(tl.int64), place, words, first],
            tl.int32,
            False,
            1,
        )

    @triton.constexpr_function
    def _loop_assembly(bits: int, step: int) -> str:
        return (
            "{ .reg .pred p; .reg .b64 a; .reg .b32 left, b, one; mov.b32 left, $3; "
            f"mad.wide.s32 a, $2, {bits // 8}, $1; setp.eq.b32 p, left, 0; @p bra DONE; "
            "NEXT: bfind.u32 b, left; shl.b32 one, 1, b; xor.b32 left, left, one; "
            f"mad.lo.s32 b, b, {step}, $4; st.global.u{bits} [a], b; add.s64 a, a, {bits // 8}; "
            "setp.ne.b32 p, left, 0; @p bra NEXT; DONE: mov.b32 $0, 0; }"
        )
