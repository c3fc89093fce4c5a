"""One token's place in a row."""

import numpy as np

from ....interface.limits import GROUP
from ..kernels.records import Row
from ..kernels.row import Cutoff
from ..simd.native import compiled, invoke


@compiled
def kept_logit(row: Row, cutoff: Cutoff, token: int) -> np.float32:
    """-inf for a token that is cut off, or that is outside the vocabulary."""
    if 0 <= token < row.vocab_size:
        invoke(row.read, row, token // GROUP, 1)
        logit = row.opened[token % GROUP]
        if logit > cutoff.logit or (logit == cutoff.logit and token <= cutoff.token):
            return logit
    return np.float32(-np.inf)
