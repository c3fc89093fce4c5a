"""Stream compaction: lists the wanted groups or tokens, so that they load in full tiles."""

import triton
import triton.language as tl

from .bits import count_bits, scatter_bits
from .constants import NO_GROUP, THREADS


@triton.jit
def compact_bits(
    listed: tl.tensor, room: tl.tensor, bits: tl.tensor, first: tl.tensor, STEP: tl.constexpr
) -> tl.tensor:
    """For words [n, THREADS], list `first + b * STEP` for each set bit b. Return how many are set.

    The order is fixed, but not ascending. If they outnumber `room`, the list is of no use.
    """
    counts = count_bits(bits)
    by_thread = tl.sum(counts, 0)
    place = (tl.cumsum(by_thread, 0) - by_thread)[None, :] + tl.cumsum(counts, 0) - counts
    scatter_bits(listed, place, tl.where(place + counts <= room, bits, 0), first, STEP)
    return tl.sum(by_thread, 0)


@triton.jit
def compact_groups(listed: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Store the wanted groups' numbers, and return how many there are."""
    EACH: tl.constexpr = wanted.shape[0] // THREADS
    BITS: tl.constexpr = 32 if EACH > 32 else EACH
    flags = tl.reshape(wanted.to(tl.int32), (EACH // BITS, BITS, THREADS))
    bits = tl.sum(flags << tl.arange(0, BITS)[None, :, None], 1)
    first = tl.arange(0, EACH // BITS)[:, None] * (BITS * THREADS) + tl.arange(0, THREADS)
    tl.debug_barrier()  # the last list has been read
    count = compact_bits(listed, NO_GROUP, bits, first, THREADS)
    tl.debug_barrier()
    return count


@triton.jit
def listed_groups(
    listed: tl.tensor, start: tl.tensor, count: tl.tensor, SPAN: tl.constexpr
) -> tl.tensor:
    place = start + tl.arange(0, SPAN)
    return tl.load(listed + place, place < count, NO_GROUP).to(tl.int32)
