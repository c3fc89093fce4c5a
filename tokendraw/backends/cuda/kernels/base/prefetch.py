"""Hints that bring memory into the L2 cache early. They change no result, and need Hopper."""

import triton
import triton.language as tl


@triton.jit
def prefetch_lines(start: tl.tensor, wanted: tl.tensor, SPEC: tl.constexpr) -> None:
    """The 128 bytes at each wanted one of these addresses."""
    if SPEC.hopper:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; "
            "@p prefetch.global.L2 [$1+64]; mov.b32 $0, 0; }",
            "=r,l,r",
            [start.to(tl.int64), wanted.to(tl.int32)],
            tl.int32,
            False,
            1,
        )
