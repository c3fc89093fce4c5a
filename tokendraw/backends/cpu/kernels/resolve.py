"""From a scanned row to its token.

The winner of a race also wins among any shorter prefix that holds it. So the race comes first,
and a filter is worked out only as far as it takes to accept or reject the winner.
"""

import math
from typing import NamedTuple

import numpy as np

from .cutoffs import level_cutoff, prefix_cutoff, top_p_limit
from .mass import Softmax, kept_mass, maxima_mass, softmax_at
from .native import inlined
from .noise import Keys
from .race import race
from .row import Cutoff, Row, nth_tie, peak_logit

NO_TOKEN = -1
_REDRAWS = 8  # about what the search for top-p's cut-off costs


class Filters(NamedTuple):
    temperature: float
    top_k: int
    top_p: float
    min_p: float


@inlined
def resolve(row: Row, filters: Filters, keys: Keys) -> int:
    """The row's token, or NO_TOKEN if every logit is -inf."""
    peak = peak_logit(row)
    if peak == -np.inf:
        return NO_TOKEN
    first = nth_tie(row, peak, np.int64(1))
    if filters.temperature == 0 or filters.top_k == 1 or filters.top_p == 0:
        return first
    softmax = softmax_at(peak, filters.temperature)
    cutoff = level_cutoff(softmax, math.log(filters.min_p) if filters.min_p > 0 else -np.inf)
    token, logit = race(row, softmax, keys, cutoff, first)
    if token != first and 0 < filters.top_k < row.vocab_size:
        cutoff = prefix_cutoff(row, softmax, cutoff, filters.top_k, np.bool_(False))
        if logit < cutoff.logit or (logit == cutoff.logit and token > cutoff.token):
            token, logit = race(row, softmax, keys, cutoff, first)
    if token != first and filters.top_p < 1:
        token = _apply_top_p(row, softmax, keys, cutoff, first, filters.top_p, token, logit)
    return token


@inlined
def _apply_top_p(
    row: Row,
    softmax: Softmax,
    keys: Keys,
    cutoff: Cutoff,
    first: int,
    top_p: float,
    token: int,
    logit: np.float32,
) -> int:
    """The winner under top-p, given the token and logit of the winner under `cutoff` alone."""
    ahead = kept_mass(row, softmax, Cutoff(logit, token - 1))
    if ahead < top_p_limit(maxima_mass(row, softmax, cutoff), top_p):
        return token
    limit = top_p_limit(kept_mass(row, softmax, cutoff), top_p)
    for _ in range(_REDRAWS):
        if ahead < limit:
            return token
        token, logit = race(row, softmax, keys, Cutoff(logit, token - 1), first)
        ahead = kept_mass(row, softmax, Cutoff(logit, token - 1))
    cutoff = prefix_cutoff(row, softmax, cutoff, limit, np.bool_(True))
    return race(row, softmax, keys, cutoff, first)[0]
