"""From a scanned row to its token.

The winner of a race also wins among any shorter prefix that holds it. So the race comes first,
and a filter is worked out only as far as it takes to accept or reject the winner.
"""

import math

import numpy as np

from ..simd.native import inlined
from .cutoffs import level_cutoff, prefix_cutoff, top_k_bound, top_p_limit
from .estimate import share_ahead, worth_estimating
from .mass import Softmax, kept_mass, maxima_mass, softmax_at
from .noise import Keys, noise_keys
from .race import race
from .records import SHORTLIST, Draw
from .row import Cutoff
from .shortlist import draw_from_shortlist, fill_shortlist

_REDRAWS = 8  # about what the search for top-p's cut-off costs


@inlined
def resolve(draw: Draw) -> int:
    row, first = draw.row, draw.first
    if draw.temperature == 0:
        return first
    softmax = softmax_at(draw.peak, draw.temperature)
    keys = noise_keys(draw.seed, draw.step, draw.sample_index, draw.purpose)
    if draw.has_support:
        return race(row, softmax, keys, Cutoff(draw.cutoff_logit, draw.cutoff_token), first)[0]
    if draw.top_k == 1 or draw.top_p == 0:
        return first
    cutoff = level_cutoff(softmax, math.log(draw.min_p) if draw.min_p > 0 else -np.inf)
    if draw.top_k > 0:
        cutoff = top_k_bound(row, cutoff, draw.peak, draw.top_k)
        if draw.top_k < SHORTLIST and not draw.top_p_first and fill_shortlist(draw, cutoff.logit):
            return draw_from_shortlist(draw, softmax, keys, cutoff)
    token, logit = race(row, softmax, keys, cutoff, first)
    if token != first and 0 < draw.top_k < row.vocab_size:
        cutoff = prefix_cutoff(row, softmax, cutoff, draw.top_k, np.bool_(False))
        if logit < cutoff.logit or (logit == cutoff.logit and token > cutoff.token):
            token, logit = race(row, softmax, keys, cutoff, first)
    if token != first and draw.top_p < 1:
        if draw.top_p_first:  # any redraw is among tokens ahead, which the others keep too
            cutoff = level_cutoff(softmax, -np.inf)
        token = _apply_top_p(draw, softmax, keys, cutoff, token, logit)
    return token


@inlined
def _apply_top_p(
    draw: Draw, softmax: Softmax, keys: Keys, cutoff: Cutoff, token: int, logit: np.float32
) -> int:
    """The winner under top-p, given the token and logit of the winner under `cutoff` alone."""
    row, top_p, limit = draw.row, draw.top_p, 0
    for _ in range(_REDRAWS):
        ahead = Cutoff(logit, token - 1)
        least, most = 0.0, 1.0
        if limit == 0 and worth_estimating(row, softmax, cutoff, ahead):
            least, most = share_ahead(row, softmax, cutoff, ahead)
        if most < top_p:
            return token
        if least <= top_p:
            mass = kept_mass(row, softmax, ahead)
            if limit == 0:
                if mass < top_p_limit(maxima_mass(row, softmax, cutoff), top_p):
                    return token
                limit = top_p_limit(kept_mass(row, softmax, cutoff), top_p)
            if mass < limit:
                return token
        token, logit = race(row, softmax, keys, ahead, draw.first)
    limit = limit or top_p_limit(kept_mass(row, softmax, cutoff), top_p)
    cutoff = prefix_cutoff(row, softmax, cutoff, limit, np.bool_(True))
    return race(row, softmax, keys, cutoff, draw.first)[0]
