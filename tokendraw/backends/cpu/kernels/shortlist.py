"""A small top-k: its candidates are copied into a short row, and the draw goes on in that.

The copy keeps them in the order of their ids, so ties fall as in the whole row.
"""

import math

import numpy as np

from ....interface.limits import GROUP
from ..simd.lanes import full, highest, load, store
from ..simd.native import compiled, inlined, pointer
from ..simd.predicates import count, true_lanes
from .cutoffs import prefix_cutoff, top_p_limit
from .mass import Softmax, kept_mass, level, weights
from .noise import Keys, noise_bounds, noise_of
from .race import SLACK
from .records import SHORTLIST, Draw
from .row import Cutoff, kept, open_group


@compiled
def fill_shortlist(draw: Draw, least: np.float32) -> bool:
    """List the tokens at or above `least`. False if there are too many."""
    row, short, ids, length = draw.row, draw.shortlist, draw.shortlist_ids, 0
    listed = pointer(short.logits, np.float32)
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(load(row.maxima, block) >= least):
            taken = open_group(row, block + offset) >= least
            if length + count(taken) > SHORTLIST:
                return False
            for lane in true_lanes(taken):
                listed[length], ids[length] = row.opened[lane], (block + offset) * GROUP + lane
                length += 1
    store(listed, length, full(-np.inf, np.float32))
    store(short.maxima, 0, full(-np.inf, np.float32))
    short.vocab_size, short.groups = length, (length + GROUP - 1) // GROUP
    for group in range(short.groups):
        short.maxima[group] = highest(load(listed, group * GROUP))
    return True


@inlined
def draw_from_shortlist(draw: Draw, softmax: Softmax, keys: Keys, cutoff: Cutoff) -> int:
    """The winner under top-k and top-p, from a list of all that `cutoff` keeps."""
    short = draw.shortlist
    cutoff = prefix_cutoff(short, softmax, cutoff, draw.top_k, np.bool_(False))
    token, logit = _race(draw, softmax, keys, cutoff)
    if token == draw.first or draw.top_p == 1:
        return token
    limit = top_p_limit(kept_mass(short, softmax, cutoff), draw.top_p)
    if kept_mass(short, softmax, Cutoff(logit, short.vocab_size)) < limit:  # with all its ties
        return token
    cutoff = prefix_cutoff(short, softmax, cutoff, limit, np.bool_(True))
    return _race(draw, softmax, keys, cutoff)[0]


@compiled
def _race(draw: Draw, softmax: Softmax, keys: Keys, cutoff: Cutoff) -> tuple[int, np.float32]:
    """As `race`. The ties of `cutoff` are by place in the list."""
    short = draw.shortlist
    ids, listed = draw.shortlist_ids, pointer(short.logits, np.float32)
    winner, winner_logit = draw.first, softmax.peak
    best = -math.log(noise_of(keys, winner))
    for group in range(short.groups):
        start, bar = group * GROUP, math.exp(best) * SLACK
        logits = load(listed, start)
        rivals = weights(softmax, logits) >= noise_bounds(keys, load(ids, start)) * bar
        for lane in true_lanes(rivals & kept(cutoff, logits, group)):
            token, logit = ids[start + lane], listed[start + lane]
            score = level(softmax, logit) - math.log(noise_of(keys, token))
            if score > best or (score == best and token < winner):
                winner, winner_logit, best = token, logit, score
    return winner, winner_logit
