"""A scanned row, and prefixes of its order: higher logit first, then lower id."""

from typing import NamedTuple

import numpy as np

from ....interface.limits import GROUP, MAX_VOCAB_SIZE
from .lanes import Lanes, highest, lane_numbers, load
from .masks import count, true_lanes
from .native import Pointer, call, compiled, inlined, pointer

ALL_TIES = MAX_VOCAB_SIZE


class Row(NamedTuple):
    read_group: int  # address of the dtype's function
    logits: int  # address
    stride: int
    vocab_size: int
    opened: int  # address of the group that was opened last, as float32
    maxima: Pointer  # float32 by group, padded with -inf to whole blocks of 64 groups
    groups: int


class Cutoff(NamedTuple):
    """Keeps the tokens above `logit`, and those equal to it with ids up to `token`."""

    logit: np.float32
    token: int


@inlined
def open_group(row: Row, group: int) -> Lanes:
    call(row.read_group, (row.logits, row.stride, row.vocab_size, group, row.opened))
    return load(pointer(row.opened, np.float32), 0)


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
