"""Bounds on the share of the mass ahead of a token, from one pass with a crude exponential.

They settle top-p for all but a few rows in a hundred, at a fraction of the cost of exact masses.
"""

import numpy as np

from ....interface.limits import GROUP
from ..simd.lanes import full, load, multiply_add, real_total, view, where
from ..simd.native import compiled, inlined, invoke
from ..simd.predicates import count
from .mass import Softmax
from .records import RUN, Row
from .row import ALL_TIES, Cutoff, from_ordinal, kept_ties, open_group, ordinal

# Added to an exponent, this leaves the bits of 2^whole * (1 + fraction), 9 places to the right.
_EXPONENT_TO_BITS = 512.0 + 127
_OVERSHOOT = 1.0625  # the most that (1 + fraction) / 2^fraction can be, with room for rounding
_LEAST_EXPONENT = -60.0  # weights below it have no mass
_SHARE_OF_GROUPS = 8  # exact masses are cheaper if they open under one group in this many


@compiled
def worth_estimating(row: Row, softmax: Softmax, within: Cutoff, ahead: Cutoff) -> bool:
    """Also False where `share_ahead` does not hold: a cut tie run, or an extreme softmax."""
    groups = 0
    for block in range(0, row.groups, GROUP):
        groups += count(load(row.maxima, block) >= ahead.logit)
    ordinary = (softmax.prescale == 1) & (abs(softmax.peak) < 2.0**64)
    return ordinary & (within.token == ALL_TIES) & (groups * _SHARE_OF_GROUPS > row.groups)


@inlined
def share_ahead(row: Row, softmax: Softmax, within: Cutoff, ahead: Cutoff) -> tuple[float, float]:
    """The least and the most that the mass of `ahead` can be, as a share of that of `within`."""
    peak, scale = softmax.peak, softmax.scale
    least_logit = max(within.logit, np.float32(peak + _LEAST_EXPONENT / scale))
    if (np.float64(least_logit) - peak) * scale < 2 * _LEAST_EXPONENT:  # it was rounded too far
        return 0.0, 1.0
    own, above = (ahead.token + 1) // GROUP, from_ordinal(ordinal(ahead.logit) + 1)
    front, whole = full(0, np.float32), full(0, np.float32)
    for start in range(0, row.groups, RUN):
        length = min(RUN, row.groups - start)
        invoke(row.read, row, start, length)
        opened = row.opened
        for offset in range(length):
            logits = load(opened, offset * GROUP)
            bits = view(multiply_add(logits - peak, scale, _EXPONENT_TO_BITS), np.int32) << 9
            weights = where(logits >= least_logit, view(bits, np.float32), 0)
            whole = whole + weights
            pivot = ahead.logit if start + offset < own else above
            front = front + where(logits >= pivot, weights, 0)
    ties = count(kept_ties(ahead, open_group(row, own), own))
    total, before = real_total(whole), real_total(front)
    # Rounding in the sums, and the ties in the token's own group, whose weights are at most 1.
    margin = 2.0**-12 + row.groups * 2.0**-22
    extra = ties * _OVERSHOOT / total
    share = before / total
    least = share / (share + (1 - share) * _OVERSHOOT)
    share = min(share + extra, 1.0)
    return least - margin, share / (share + (1 - share) / _OVERSHOOT) + margin
