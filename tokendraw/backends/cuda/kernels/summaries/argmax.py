"""The first token in order: the highest logit, and the lowest id among equals."""

import triton
import triton.language as tl

from ..base.constants import NO_ID
from ..base.primitives import noinline, tokens_of
from ..rows.row import Row, fetch, values


@triton.jit
def first_in_order(row: Row, maxima: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    group = tl.min(tl.where(maxima == peak, tl.arange(0, SPEC.groups), NO_ID), 0)
    if SPEC.edited:
        token = _first_in_edited_group(row, group, peak, SPEC)
    else:
        token = _first_in_group(row, group, peak, SPEC)
    return token


@noinline
def _first_in_edited_group(
    row: Row, group: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    tl.debug_barrier()
    found = _first_in_group(row, group, peak, SPEC)
    tl.debug_barrier()
    return found


@triton.jit
def _first_in_group(row: Row, group: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    group += tl.zeros((1,), tl.int32)
    x = values(row, group, fetch(row, group, SPEC), SPEC)
    return tl.min(tl.min(tl.where(x == peak, tokens_of(group), NO_ID), 1), 0)
