"""The normaliser and the entropy of the tokens that a cut-off keeps."""

import math
from typing import NamedTuple

import numpy as np

from ....interface.limits import GROUP
from ..kernels.mass import Softmax, exponents, weights
from ..kernels.records import Row
from ..kernels.row import ALL_TIES, Cutoff, kept, live_groups, open_group
from ..simd.lanes import full, multiply_add, real_total, where
from ..simd.native import compiled
from ..simd.predicates import true_lanes


class Moments(NamedTuple):
    log_total: float  # a token's logprob is its level less this
    entropy: float


@compiled
def moments(row: Row, softmax: Softmax, cutoff: Cutoff) -> Moments:
    total, weighted = 0.0, 0.0
    for block in range(0, row.groups, GROUP):  # float32 sums last for one block
        totals, products = full(0, np.float32), full(0, np.float32)
        for offset in true_lanes(live_groups(row, cutoff, block)):
            logits = open_group(row, block + offset)
            if cutoff.token != ALL_TIES:
                logits = where(kept(cutoff, logits, block + offset), logits, -np.inf)
            weight = where(logits >= cutoff.logit, weights(softmax, logits), 0)
            totals = totals + weight
            products = multiply_add(weight, exponents(softmax, logits), products)
        total, weighted = total + real_total(totals), weighted + real_total(products)
    return Moments(math.log(total), math.log(total) - weighted * math.log(2) / total)
