"""Sums over the slice's part of a window."""

import math

import numpy as np

from ....interface.keys import IS_INVALID
from ....interface.limits import GROUP
from ....interface.slices import Total
from ..kernels.lanes import convert, full, multiply_add, real_total, where
from ..kernels.masks import count, true_lanes
from ..kernels.mass import exponents, softmax_at, weights
from ..kernels.native import address_of, advance, merged, pointer
from ..kernels.records import Call, Draw
from ..kernels.row import kept, live_groups, open_group
from ..stages.filters import _last_kept
from .reading import enter
from .records import Task, from_key, to_key

_TOTALS = len(Total)


@merged
def weigh(call: Call, draw: Draw, task: Task) -> None:
    out = advance(task.out, draw.index * _TOTALS)
    sums = pointer(address_of(out), np.float64)
    for column in range(Total.LAST.value):
        sums[column] = 0
    out[Total.LAST.value] = IS_INVALID
    first, last = task.window[2 * draw.index], task.window[2 * draw.index + 1]
    if not enter(draw, first, last):
        return
    row, cutoff, filters = draw.row, from_key(last), call.stages.extra_filter
    softmax = softmax_at(from_key(first).logit, np.float64(task.reals[draw.index]))
    for block in range(0, row.groups, GROUP):  # float32 sums last for one block
        masses, moments = full(0, np.float32), full(0, np.float32)
        for offset in true_lanes(live_groups(row, cutoff, block)):
            logits = open_group(row, block + offset)
            inside = kept(cutoff, logits, block + offset)
            weight = where(inside, weights(softmax, logits), 0)
            masses = masses + weight
            moments = multiply_add(weight, exponents(softmax, logits), moments)
            sums[Total.COUNT.value] += count(inside)
            if filters:
                gaps = convert(where(inside, logits, softmax.peak), np.float64) - softmax.peak
                sums[Total.DEPTH.value] -= real_total(gaps)
                sums[Total.SQUARED_DEPTH.value] += real_total(gaps * gaps)
        sums[Total.MASS.value] += real_total(masses)
        sums[Total.MOMENT.value] += real_total(moments) * math.log(2)
    if filters:
        logit, token = _last_kept(row, cutoff)
        out[Total.LAST.value] = to_key(logit, token)
