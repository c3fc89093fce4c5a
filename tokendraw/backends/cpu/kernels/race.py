"""The draw among the tokens that a cut-off keeps."""

import math

import numpy as np

from ....interface.limits import GROUP
from ..simd.lanes import load
from ..simd.native import compiled
from ..simd.predicates import true_lanes
from .mass import Softmax, level, weights
from .noise import Keys, floor_bounds, group_bounds, group_noise, noise_of, token_noise
from .records import Row
from .row import Cutoff, kept, live_groups, open_group

SLACK = 1 - 2.0**-12  # far more than float32 can misjudge a weight by


@compiled
def race(
    row: Row, softmax: Softmax, keys: Keys, cutoff: Cutoff, first: int
) -> tuple[int, np.float32]:
    """The kept token with the highest weight over noise, and its logit.

    `first`, the first token in the order, sets the score to beat. Bounds in float32 rule out
    nearly all groups, then nearly all tokens of the rest. Those left are scored in float64.
    """
    winner, winner_logit = first, softmax.peak
    best = -math.log(noise_of(keys, first))
    bar = math.exp(best) * SLACK
    for block in range(0, row.groups, GROUP):
        hopeful = weights(softmax, load(row.maxima, block)) >= floor_bounds(keys, block) * bar
        for offset in true_lanes(hopeful & live_groups(row, cutoff, block)):
            group = block + offset
            floor, leader = group_noise(keys, group)
            logits = open_group(row, group)
            least_noise = group_bounds(keys, group, floor, leader)
            rivals = weights(softmax, logits) >= least_noise * bar
            for lane in true_lanes(rivals & kept(cutoff, logits, group)):
                token, logit = group * GROUP + lane, row.opened[lane]
                score = level(softmax, logit) - math.log(token_noise(keys, token, floor, leader))
                if score > best or (score == best and token < winner):
                    winner, winner_logit, best = token, logit, score
                    bar = math.exp(best) * SLACK
    return winner, winner_logit
