"""Lists the groups that a stage has to open, so that it can go through them in full tiles."""

import triton
import triton.language as tl

from ..spec import THREADS
from .primitives import NO_GROUP, scatter

_THREADS = tl.constexpr(THREADS)


@triton.jit
def list_groups(listed: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store the wanted groups' numbers, in a fixed but not ascending order; return how many."""
    flags = tl.reshape(wanted.to(tl.int32), (wanted.shape[0] // _THREADS, _THREADS))
    by_thread = tl.sum(flags, 0)
    place = (tl.cumsum(by_thread, 0) - by_thread)[None, :] + tl.cumsum(flags, 0) - 1
    count = tl.sum(by_thread, 0)
    group = tl.reshape(tl.arange(0, wanted.shape[0]), flags.shape).to(tl.int16)
    tl.debug_barrier()  # the last list has been read
    scatter(listed, tl.where(flags != 0, place, NO_GROUP), group, NO_GROUP)
    tl.debug_barrier()
    return count


@triton.jit
def listed_groups(
    listed: tl.tensor, start: tl.tensor, count: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    place = start + tl.arange(0, SPAN)
    return tl.load(listed + place, place < count, NO_GROUP).to(tl.int32)
