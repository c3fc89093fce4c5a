"""Counts and weighs the tokens ahead of a cut, opening only the groups that reach it."""

import triton
import triton.language as tl

from .primitives import INF, NO_GROUP, from_fixed, group_sums, pinned, to_fixed
from .row import Cut, Row, Scale, fetch, into_lanes, reaches, values_ahead, weight


@triton.jit
def measure(row: Row, maxima: tl.tensor, scale: Scale, cut: Cut) -> tuple[tl.tensor, tl.tensor]:
    """The number of tokens ahead of the cut, and their mass."""
    LANES: tl.constexpr = max(64, maxima.shape[0] // 64)  # each lists its groups in 64 bits
    wanted = into_lanes(reaches(maxima, cut), LANES)
    one = pinned(tl.full((), 1, tl.uint32)).to(tl.uint64)
    depth_bits = one << tl.arange(0, wanted.shape[0]).to(tl.uint64)
    pending = tl.sum(tl.where(wanted, depth_bits[:, None], 0), 0)
    rounds = tl.max(_count_bits(pending), 0)

    count = tl.zeros((LANES,), tl.int32)
    mass = tl.zeros((LANES,), tl.int64)
    group, fetched, pending = _fetch_next(row, pending)
    for _ in range(rounds):
        next_group, following, pending = _fetch_next(row, pending)
        x = values_ahead(row, group, fetched, cut)
        count += tl.sum((x > -INF).to(tl.int32), 1)
        mass += to_fixed(group_sums(weight(x, scale)))
        group, fetched = next_group, following
    return tl.sum(count, 0), from_fixed(tl.sum(mass, 0))


@triton.jit
def _fetch_next(row: Row, pending: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fetch the group that each lane's lowest pending bit stands for, and clear that bit."""
    rest = pending & (pending - 1)
    exponent = (pending ^ rest).to(tl.float32).to(tl.int32, bitcast=True) >> 23
    group = (exponent - 127) * pending.shape[0] + tl.arange(0, pending.shape[0])
    group = tl.where(pending != 0, group, NO_GROUP)
    return group, fetch(row, group), rest


@triton.jit
def _count_bits(x: tl.tensor) -> tl.tensor:
    """The compiler knows this idiom, and the interpreter has no `popc`."""
    x -= (x >> 1) & 0x5555555555555555
    x = (x & 0x3333333333333333) + ((x >> 2) & 0x3333333333333333)
    return ((((x + (x >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101) >> 56).to(tl.int32)
