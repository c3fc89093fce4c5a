"""The exact cut-off of each filter, found by bisection with no sort and no list of candidates."""

import math

import numpy as np

from ....interface.limits import FLOAT32_MAX, GROUP, TOP_P_MARGIN
from ..simd.lanes import highest, load, lowest, where
from ..simd.native import compiled, inlined
from ..simd.predicates import count, true_lanes
from .mass import Softmax, lanes_mass, level, token_mass
from .records import Row
from .row import ALL_TIES, Cutoff, from_ordinal, nth_tie, open_group, ordinal

_BOUND_HALVINGS = 17  # the sign, the exponent and 8 bits: as fine as bfloat16


@compiled
def level_cutoff(softmax: Softmax, least_level: float) -> Cutoff:
    """Keeps the tokens whose level reaches `least_level`, and none that has no chance."""
    if softmax.peak == np.inf:
        return Cutoff(softmax.peak, ALL_TIES)
    low, high = ordinal(np.float32(-FLOAT32_MAX)), ordinal(softmax.peak)
    while low < high and least_level > -np.inf:
        middle = (low + high) >> 1
        if level(softmax, from_ordinal(middle)) >= least_level:
            high = middle
        else:
            low = middle + 1
    return Cutoff(from_ordinal(low), ALL_TIES)


@compiled
def top_k_bound(row: Row, within: Cutoff, peak: np.float32, top_k: int) -> Cutoff:
    """`within`, shortened as far as the maxima alone show to leave the first `top_k` tokens in."""
    low, high = ordinal(within.logit), ordinal(peak)
    if top_k <= GROUP:  # each lane's highest is another group's, so 64 reach the least of them
        by_lane = load(row.maxima, 0)
        for block in range(GROUP, row.groups, GROUP):
            maxima = load(row.maxima, block)
            by_lane = where(maxima > by_lane, maxima, by_lane)
        low = max(low, ordinal(lowest(by_lane)))
    for _ in range(_BOUND_HALVINGS if top_k < row.groups else 0):
        middle, groups = (low + high + 1) >> 1, 0
        for block in range(0, row.groups, GROUP):
            groups += count(load(row.maxima, block) >= from_ordinal(middle))
        if groups < top_k:
            high = max(low, middle - 1)
            continue
        low = middle
        if groups <= top_k + top_k // 4:
            break
    return Cutoff(from_ordinal(low), ALL_TIES) if from_ordinal(low) > within.logit else within


@inlined
def top_p_limit(mass: int, top_p: float) -> int:
    """A token stays while the mass ahead of it is below this."""
    return max(1, math.ceil(mass * (top_p * TOP_P_MARGIN)))


@inlined
def _tally(
    row: Row, softmax: Softmax, pivot: np.float32, limit: int, by_mass: bool
) -> tuple[int, np.float32]:
    """Count or weigh the tokens at or above `pivot`, and stop on reaching `limit`.

    Also returns a bound on the cut-off: the lowest logit taken if the limit was reached, or else
    the highest one left out. Being a logit of the row, it lets the search skip empty ranges.
    """
    amount, least_taken, best_left = 0, np.float32(np.inf), np.float32(-np.inf)
    for block in range(0, row.groups, GROUP):
        maxima = load(row.maxima, block)
        best_left = max(best_left, highest(where(maxima < pivot, maxima, -np.inf)))
        for offset in true_lanes(maxima >= pivot):
            logits = open_group(row, block + offset)
            taken = logits >= pivot
            least_taken = min(least_taken, lowest(where(taken, logits, np.inf)))
            best_left = max(best_left, highest(where(taken, -np.inf, logits)))
            amount += lanes_mass(softmax, logits, taken) if by_mass else count(taken)
            if amount >= limit:
                return amount, least_taken
    return amount, best_left


@compiled
def prefix_cutoff(row: Row, softmax: Softmax, within: Cutoff, limit: int, by_mass: bool) -> Cutoff:
    """The shortest prefix whose count or mass reaches `limit`, or `within` if that is shorter.

    It takes at most 32 tallies. Each opened group adds a token, so top-k opens at most k a tally.
    """
    low, high = ordinal(within.logit), ordinal(softmax.peak)
    above = 0  # the amount held by logits over `high`
    while low < high:
        middle = (low + high + 1) >> 1
        amount, bound = _tally(row, softmax, from_ordinal(middle), limit, by_mass)
        # `bound` alone would not end the loop where the CPU is set to read subnormals as zero.
        if amount >= limit:
            low = max(middle, ordinal(bound))
        else:
            high, above = min(middle - 1, ordinal(bound)), amount
    if from_ordinal(high) < within.logit:
        return within
    logit = from_ordinal(low)
    each = max(1, token_mass(softmax, logit)) if by_mass else 1
    token = nth_tie(row, logit, (limit - above + each - 1) // each)
    return Cutoff(logit, min(token, within.token) if logit == within.logit else token)
