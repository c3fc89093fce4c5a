"""A kernel with known answers, which takes an argument of each kind that the others take."""

from typing import NamedTuple

import triton
import triton.language as tl

from .base.arguments import Int, Long, Longs


class Question(NamedTuple):
    answers: Longs
    wide: Long
    narrow: Int


@triton.jit
def self_test_kernel(
    first: Question, unused: Question, second: Question, SPEC: tl.constexpr
) -> None:
    program = tl.program_id(0)
    tl.store(first.answers + program, first.wide * first.narrow + program)
    tl.store(second.answers + program, second.wide * second.narrow + SPEC.tile)
