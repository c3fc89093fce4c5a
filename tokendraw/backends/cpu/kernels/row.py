"""A scanned row, and prefixes of its order: higher logit first, then lower id."""

from typing import NamedTuple

import numpy as np

from ....interface.limits import GROUP, MAX_VOCAB_SIZE
from ..simd.lanes import Lanes, highest, lane_numbers, load
from ..simd.native import compiled, inlined, invoke, pointer
from ..simd.predicates import count, true_lanes
from .records import Row

ALL_TIES = MAX_VOCAB_SIZE
_SIGN = 1 << 31


class Cutoff(NamedTuple):
    """Keeps the tokens above `logit`, and those equal to it with ids up to `token`."""

    logit: np.float32
    token: int


@inlined
def ordinal(logit: np.float32) -> int:
    """Numbers the float32 values in order, with both zeros at 0."""
    bits = int(np.int64(np.float32(logit).view(np.int32)))
    return bits if bits >= 0 else -_SIGN - bits


@inlined
def from_ordinal(number: int) -> np.float32:
    return np.int32(number if number >= 0 else -_SIGN - number).view(np.float32)


@inlined
def open_group(row: Row, group: int) -> Lanes:
    if not row.read:
        return load(pointer(row.logits, np.float32), group * GROUP)
    invoke(row.read, row, group, 1)
    return load(row.opened, 0)


@inlined
def kept_ties(cutoff: Cutoff, logits: Lanes, group: int) -> Lanes:
    return (logits == cutoff.logit) & (lane_numbers() <= cutoff.token - group * GROUP)


@inlined
def kept(cutoff: Cutoff, logits: Lanes, group: int) -> Lanes:
    return (logits > cutoff.logit) | kept_ties(cutoff, logits, group)


@inlined
def live_groups(row: Row, cutoff: Cutoff, block: int) -> Lanes:
    """Which of the 64 groups from `block` on may hold a kept token."""
    by_group = Cutoff(cutoff.logit, cutoff.token // GROUP)
    return kept(by_group, load(row.maxima, block), block // GROUP)


@compiled
def peak_logit(row: Row) -> np.float32:
    peak = np.float32(-np.inf)
    for block in range(0, row.groups, GROUP):
        peak = max(peak, highest(load(row.maxima, block)))
    return peak


@compiled
def nth_tie(row: Row, logit: np.float32, nth: int) -> int:
    """The id of the nth token that equals `logit`, from 1, or ALL_TIES if there are fewer."""
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(load(row.maxima, block) >= logit):
            ties = open_group(row, block + offset) == logit
            if count(ties) < nth:
                nth -= count(ties)
                continue
            for lane in true_lanes(ties):
                nth -= 1
                if nth == 0:
                    return (block + offset) * GROUP + lane
    return ALL_TIES
