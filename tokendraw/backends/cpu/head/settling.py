"""Rescores until the upper bounds give the token that the true logits give.

Lowering a logit never raises its score, or brings it ahead of a cut. So where the peak and the
cut are exact, an exact winner among the upper bounds is the true winner. Only top-p, which takes
a share of the whole, needs the lower bounds too.
"""

import math
from typing import NamedTuple

import numpy as np

from ....interface.limits import FLOAT32_MAX, GROUP
from ....interface.noise import Purpose
from ....interface.orders import STAGE_BITS, Stage
from ..kernels.cutoffs import level_cutoff, prefix_cutoff, top_k_bound
from ..kernels.entry import read_settings
from ..kernels.mass import Softmax, softmax_at, weights
from ..kernels.noise import noise_keys
from ..kernels.race import race
from ..kernels.records import Call, Draw, as_draw
from ..kernels.row import ALL_TIES, Cutoff, kept, nth_tie, open_group, peak_logit
from ..simd.lanes import full, real_total, where
from ..simd.native import address_of, advance, inlined, invoke, outlined
from .bounds import round_hidden
from .records import Job, as_job
from .rescoring import give_up, has_given_up, rescore, rescore_from

_MARGIN = 1e-4  # of a share of the mass: the contract's near-tie
_RACE_COST = 16  # in rescored tokens
_ROWS_PER_K = 3  # about what top-k has to rescore, with room to spare
_FIRST_DEPTH, _DEPTH_STEP, _LAST_DEPTH = 3.0, 1.0, 32.0  # levels under the peak, for top-p


class Filters(NamedTuple):
    """What the config's order means for a row."""

    min_p_temperature: float
    top_p_temperature: float
    min_p_first: bool  # before top-p
    top_k_first: bool


def begin(address: int) -> int:
    """Round the hidden states. Return 0 if a row is known to need too much of the weight."""
    job = as_job(address)
    call, draw = job.call, as_draw(job.call.draws)
    job.kind = job.next_chunk = job.spent = job.rescored = 0
    for row in range(call.rows):
        draw.index = row
        if read_settings(call, draw):
            settings = draw.temperature, draw.top_k, draw.top_p, draw.min_p
            job.kind = max(job.kind, abs(hash(settings)))
            limited = draw.temperature > 0 and draw.top_k < draw.raw.vocab_size
            if limited and draw.top_k * _ROWS_PER_K * call.rows > job.budget:
                return 0
        round_hidden(job, row)
    return 1


def settle(address: int) -> int:
    """Return 0 if the bounds will not do: a NaN, an infinite peak, or too many rows in doubt."""
    job = as_job(address)
    call, draw = job.call, as_draw(job.call.draws)
    stages, raw = call.stages, draw.raw
    raw.read, raw.stride = call.source.read, 1
    for row in range(call.rows):
        draw.index = row
        if read_settings(call, draw) and (not stages.admit or invoke(stages.admit, call, draw)):
            raw.logits = address_of(advance(job.upper, row * job.tokens))
            draw.raw_has_nan, draw.unfiltered = invoke(call.source.scan, raw) != 0, raw
            if invoke(stages.edit, call, draw) if stages.edit else draw.raw_has_nan:
                return 0
            draw.row = draw.unfiltered
            _settle_row(job, draw)
            if has_given_up(job):
                return 0
    return 1


@inlined
def _settle_row(job: Job, draw: Draw) -> None:
    row, lowest = draw.row, np.float32(-FLOAT32_MAX)
    _settle_prefix(job, draw, max(lowest, peak_logit(row)), lowest)
    peak = draw.peak = peak_logit(row)
    if peak == np.inf:
        give_up(job)
    greedy = (draw.temperature == 0) | (draw.top_k == 1) | (draw.top_p == 0)
    if greedy or peak == -np.inf or has_given_up(job):
        return
    filters = _read_order(job.call, draw)
    least_level = math.log(draw.min_p) if draw.min_p > 0 else -np.inf
    cutoff = level_cutoff(softmax_at(peak, filters.min_p_temperature), least_level)
    floor = cutoff.logit if filters.min_p_first else lowest
    if 0 < draw.top_k < row.vocab_size:
        # Top-p may weigh tokens that a later min-p drops.
        within = cutoff if draw.top_p == 1 else Cutoff(floor, ALL_TIES)
        _settle_prefix(job, draw, _top_k_cutoff(draw, within).logit, within.logit)
        if draw.top_p == 1 or filters.top_k_first:
            return
        cutoff = _top_k_cutoff(draw, cutoff)
    _settle_race(job, draw, cutoff, softmax_at(peak, filters.top_p_temperature), floor)


@inlined
def _settle_prefix(job: Job, draw: Draw, threshold: np.float32, floor: np.float32) -> None:
    """If n upper bounds reach `threshold`, make the first n tokens exact, down to `floor`."""
    rescore_from(job, draw, max(floor, rescore_from(job, draw, threshold)))


@inlined
def _read_order(call: Call, draw: Draw) -> Filters:
    stages, temperature, for_min_p, for_top_p = call.order, 1.0, 1.0, 1.0
    past_top_p = min_p_first = top_k_first = False
    while stages:
        stage, stages = stages % 2**STAGE_BITS, stages >> STAGE_BITS
        if stage == Stage.TEMPERATURE.value:
            temperature = draw.temperature
        elif stage == Stage.MIN_P.value:
            for_min_p, min_p_first = temperature, not past_top_p
        elif stage == Stage.TOP_K.value:
            top_k_first = not past_top_p
        elif stage == Stage.TOP_P.value:
            for_top_p, past_top_p = temperature, True
    return Filters(for_min_p, for_top_p, min_p_first, top_k_first)


@outlined
def _top_k_cutoff(draw: Draw, within: Cutoff) -> Cutoff:
    within = top_k_bound(draw.row, within, draw.peak, draw.top_k)
    return prefix_cutoff(draw.row, softmax_at(draw.peak, 1.0), within, draw.top_k, np.bool_(False))


@inlined
def _settle_race(job: Job, draw: Draw, cutoff: Cutoff, nucleus: Softmax, floor: np.float32) -> None:
    """Race until an exact token wins that top-p surely keeps. One that it drops is a pivot."""
    softmax, first = softmax_at(draw.peak, draw.temperature), nth_tie(draw.row, draw.peak, 1)
    keys = noise_keys(draw.seed, draw.step, draw.sample_index, np.int64(Purpose.DRAW.value))
    depth = _FIRST_DEPTH
    while not has_given_up(job):
        job.spent += _RACE_COST
        token, logit = race(draw.row, softmax, keys, cutoff, first)
        if rescore(job, draw, token // GROUP, 1 << token % GROUP):
            continue
        if token == first or draw.top_p == 1:
            return
        ahead = Cutoff(logit, token - 1)
        least, most = _share_ahead(job, draw, nucleus, floor, ahead)
        if most < draw.top_p * (1 - _MARGIN):
            return
        if least > draw.top_p * (1 + _MARGIN):
            cutoff = ahead
            continue
        before = job.rescored
        while job.rescored == before and not has_given_up(job):
            rescore_from(job, draw, max(floor, np.float32(draw.peak - depth * nucleus.temperature)))
            depth += _DEPTH_STEP
            if depth > _LAST_DEPTH:
                give_up(job)


@inlined
def _share_ahead(
    job: Job, draw: Draw, softmax: Softmax, floor: np.float32, ahead: Cutoff
) -> tuple[float, float]:
    """Bounds on the share that `ahead` has, of the mass of the logits from `floor` up."""
    raw, at = draw.raw, draw.index * job.tokens
    upper, lower = raw.logits, address_of(advance(job.lower, at))
    front_low = front_high = back_low = back_high = 0.0
    for start in range(0, raw.groups, GROUP):
        sure = maybe = rest_low = rest_high = full(0, np.float32)
        for group in range(start, min(start + GROUP, raw.groups)):
            if draw.row.maxima[group] < floor:
                continue
            raw.logits = lower
            low = open_group(draw.row, group)
            raw.logits = upper
            high = open_group(draw.row, group)
            light = where(low >= floor, weights(softmax, low), 0)
            heavy = where(high >= floor, weights(softmax, high), 0)
            surely, possibly = kept(ahead, low, group), kept(ahead, high, group)
            sure, rest_high = sure + where(surely, light, 0), rest_high + where(surely, 0, heavy)
            maybe = maybe + where(possibly, heavy, 0)
            rest_low = rest_low + where(possibly, 0, light)
        front_low, back_high = front_low + real_total(sure), back_high + real_total(rest_high)
        front_high, back_low = front_high + real_total(maybe), back_low + real_total(rest_low)
    return front_low / (front_low + back_high), front_high / (front_high + back_low)
