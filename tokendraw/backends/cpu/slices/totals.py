"""Sums over the slice's part of a window."""

import math

import numpy as np

from ....interface.keys import IS_INVALID
from ....interface.limits import GROUP
from ....interface.slices import Total
from ..kernels.mass import softmax_at
from ..kernels.records import Draw
from ..kernels.row import kept, live_groups, open_group
from ..simd.lanes import convert, real_total, where
from ..simd.native import address_of, advance, inlined, pointer
from ..simd.predicates import count, true_lanes
from ..stages.filters import last_kept
from ..stages.moments import moments
from .reading import enter
from .records import Task, from_key, to_key

_TOTALS = len(Total)


@inlined
def weigh(draw: Draw, task: Task) -> None:
    out = advance(task.out, draw.index * _TOTALS)
    sums = pointer(address_of(out), np.float64)
    for column in range(Total.LAST.value):
        sums[column] = 0
    out[Total.LAST.value] = IS_INVALID
    first, last = task.window[2 * draw.index], task.window[2 * draw.index + 1]
    if not enter(draw, first, last):
        return
    row, cutoff = draw.row, from_key(last)
    softmax = softmax_at(from_key(first).logit, np.float64(task.reals[draw.index]))
    log_mass, entropy = moments(row, softmax, cutoff)
    sums[Total.MASS.value] = math.exp(log_mass)
    sums[Total.MOMENT.value] = math.exp(log_mass) * (log_mass - entropy)
    if not task.thorough:
        return
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(live_groups(row, cutoff, block)):
            logits = open_group(row, block + offset)
            inside = kept(cutoff, logits, block + offset)
            gaps = convert(where(inside, logits, softmax.peak), np.float64) - softmax.peak
            sums[Total.COUNT.value] += count(inside)
            sums[Total.DEPTH.value] -= real_total(gaps)
            sums[Total.SQUARED_DEPTH.value] += real_total(gaps * gaps)
    logit, token = last_kept(row, cutoff)
    out[Total.LAST.value] = to_key(logit, token)
