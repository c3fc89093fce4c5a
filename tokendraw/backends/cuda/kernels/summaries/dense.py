"""The mass ahead of a token, from one plain pass over a whole row of paired 16-bit logits.

On flat logits most groups reach a doubtful winner, and compacting them only slows the weighing.
This loop is kept so lean that the multiprocessor's rate of exponentials is its limit.
"""

import triton
import triton.language as tl

from ..base.constants import GROUP
from ..base.order import Cut
from ..base.primitives import i32, noinline, one_if_above, ordered, tokens_of
from ..base.softmax import Scale, weight
from ..rows.row import Row, fetch_logits, unedited_values
from ..rows.tiles import halves, pair_of_nothing

_RUN = tl.constexpr(1024)  # pairs that the threads load together, 16 bytes each
_RUNS = tl.constexpr(4)  # that are on their way while as many are weighed
# A level is one multiply-add here. Under this bound on its terms, that is good to 2^-16.
_LARGEST_TERM = tl.constexpr(256.0)


@triton.jit
def can_weigh_densely(scale: Scale) -> tl.tensor:
    slope = scale.unit * scale.factor
    return (slope < _LARGEST_TERM) & (tl.abs(scale.peak) * slope < _LARGEST_TERM)


@noinline
def weigh_densely(row: Row, scale: Scale, winner: Cut, SPEC: tl.constexpr) -> tl.tensor:
    """For an unedited row. It is a plain float sum, so a verdict from it needs a margin."""
    tl.debug_barrier()
    TILE: tl.constexpr = _RUNS * _RUN
    place = tl.arange(0, _RUNS)[:, None] * _RUN + tl.arange(0, _RUN)[None, :]
    # Tiles are laid so that one starts at the winner's group. Ties are ahead only before that.
    own_group = winner.token >> 6
    own, end = own_group * (GROUP // 2), (row.stop >> 3) * 4
    first = own - tl.cdiv(own, TILE) * TILE
    slope, just_under = scale.unit * scale.factor, _next_lower(winner.logit)
    offset, masses = -scale.peak * slope, tl.zeros((_RUN,), tl.float32)
    fetched = _fetch(row, first, place, end)
    while first < end:
        current, fetched = fetched, _fetch(row, first + TILE, place, end)
        behind = tl.where(first < own, just_under, winner.logit)
        low, high = halves(current, row.logits.dtype.element_ty)
        weights = tl.exp2(tl.fma(low, slope, offset)) * one_if_above(low, behind)
        weights = tl.fma(tl.exp2(tl.fma(high, slope, offset)), one_if_above(high, behind), weights)
        masses += tl.sum(weights, 0)
        first += TILE
    group = own_group + tl.zeros((1,), tl.int32)
    x = unedited_values(row, group, fetch_logits(row, group, SPEC), SPEC)
    ties = tl.sum(((x == winner.logit) & (tokens_of(group) < winner.token)).to(tl.float32))
    mass = tl.sum(masses, 0) + ties * weight(winner.logit, scale)
    tl.debug_barrier()
    return mass


@triton.jit
def _fetch(row: Row, first: tl.tensor, place: tl.tensor, end: tl.tensor) -> tl.tensor:
    pair = tl.multiple_of(first, GROUP // 2) + place
    pairs = row.logits.to(tl.pointer_type(tl.int32)) + pair
    return tl.load(pairs, (pair >= 0) & (pair < end), pair_of_nothing(row.logits.dtype.element_ty))


@triton.jit
def _next_lower(x: tl.tensor) -> tl.tensor:
    """The float32 just under `x`. Both zeros give the first one under -0.0."""
    bits = tl.where(x == 0, i32(-(2**31)), x.to(tl.int32, bitcast=True))
    return ordered(ordered(bits) - 1).to(tl.float32, bitcast=True)
