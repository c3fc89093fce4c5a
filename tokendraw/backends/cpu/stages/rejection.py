"""The classical rule of speculative sampling."""

import math
from typing import NamedTuple

import numpy as np

from ....interface.limits import GROUP
from ....interface.noise import Purpose
from ..kernels.cutoffs import level_cutoff
from ..kernels.mass import Softmax, level, softmax_at, weights
from ..kernels.noise import floor_bounds, group_bounds, group_noise, noise_keys, token_noise
from ..kernels.race import SLACK
from ..kernels.records import NO_TOKEN, Draw, Row, as_call, as_draw
from ..kernels.row import Cutoff, kept, live_groups, open_group, peak_logit
from ..simd.lanes import load
from ..simd.native import compiled, inlined, invoke
from ..simd.predicates import true_lanes
from .coin import coin
from .lookup import kept_logit
from .moments import moments
from .support import support

_LEAST_CHANCE = 2.0**-126


class _Distribution(NamedTuple):
    row: Row
    softmax: Softmax
    cutoff: Cutoff
    log_total: float


def reject_draft(call_address: int, draw_address: int) -> int:
    """The row's token, or NO_TOKEN if it is to be drawn from the target, under `draw.purpose`."""
    call, draw = as_call(call_address), as_draw(draw_address)
    drafts, source, row = call.drafts, call.proposals, draw.proposal
    owner = min(max(drafts.owners[draw.index], 0), drafts.requests - 1)
    if drafts.depths[draw.index] >= drafts.counts[owner] or draw.temperature == 0:
        return NO_TOKEN
    draw.purpose = Purpose.DRAW_AFTER_REJECTION.value
    depth = min(max(drafts.depths[draw.index], 0), drafts.width - 1)
    draft = drafts.tokens[owner * drafts.width + depth]
    row.read, row.stride = source.read, source.stride
    row.logits = source.logits + owner * call.proposal_request_bytes + depth * source.row_bytes
    if invoke(source.scan, row) or peak_logit(row) == -np.inf:
        return NO_TOKEN
    softmax = softmax_at(peak_logit(row), 1.0)
    proposal = _distribution(row, softmax, level_cutoff(softmax, -np.inf))
    chance = np.float32(_probability(proposal, draft))
    if chance < _LEAST_CHANCE:
        return NO_TOKEN
    cutoff = support(call, draw)
    target = _distribution(draw.row, softmax_at(draw.peak, draw.temperature), cutoff)
    if np.float32(coin(draw, Purpose.ACCEPT_DRAFT.value)) * chance < _probability(target, draft):
        return draft
    return _race_for_the_lack(draw, target, proposal, draft)


@compiled
def _distribution(row: Row, softmax: Softmax, cutoff: Cutoff) -> _Distribution:
    return _Distribution(row, softmax, cutoff, moments(row, softmax, cutoff).log_total)


@compiled
def _probability(distribution: _Distribution, token: int) -> float:
    row, softmax, cutoff, log_total = distribution
    return math.exp(level(softmax, kept_logit(row, cutoff, token)) - log_total)


@inlined
def _race_for_the_lack(
    draw: Draw, target: _Distribution, proposal: _Distribution, draft: int
) -> int:
    """A draw by what the proposal lacks of the target, which the target's weights bound."""
    row, softmax, cutoff, log_total = target
    keys = noise_keys(draw.seed, draw.step, draw.sample_index, draw.purpose)
    ratio = math.exp(log_total - proposal.log_total) * SLACK
    winner, best, bar = NO_TOKEN, 0.0, 0.0
    for block in range(0, row.groups, GROUP):
        hopeful = weights(softmax, load(row.maxima, block)) >= floor_bounds(keys, block) * bar
        for offset in true_lanes(hopeful & live_groups(row, cutoff, block)):
            group = block + offset
            floor, leader = group_noise(keys, group)
            least_noise = group_bounds(keys, group, floor, leader)
            offered = weights(proposal.softmax, open_group(proposal.row, group)) * ratio
            logits = open_group(row, group)
            rivals = weights(softmax, logits) - offered >= least_noise * bar
            for lane in true_lanes(rivals & kept(cutoff, logits, group)):
                token = group * GROUP + lane
                lack = _probability(target, token) - _probability(proposal, token)
                score = lack / token_noise(keys, token, floor, leader)
                if score > best and token != draft:
                    winner, best, bar = token, score, score * math.exp(log_total) * SLACK
    return winner
