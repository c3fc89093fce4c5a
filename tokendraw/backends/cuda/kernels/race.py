"""Finds the first token in order, or the highest-scoring one, opening as few groups as it can."""

import triton
import triton.language as tl

from .arguments import DraftLogits
from .noise import least_noise
from .primitives import GROUP, INF, LARGEST, NO_GROUP, NO_ID, log2, real, shared, tokens_of, whole
from .rejection import Proposal, lacking_levels
from .row import Row, Scale, Window, fetch, in_window, level, load_summaries, reaches, values
from .scan import Job
from .scores import Noise, best_of, score
from .watermark import LARGEST_BONUS

_LEAST_WINNING_SCORE = tl.constexpr(-4.7)  # the peak scores more, whatever its noise
_HOPELESS = tl.constexpr(-1000.0)
_SLACK = tl.constexpr(2.0**-6)  # covers rounding, and the bits that a bound gives to its depth


@triton.jit
def first_in_order(row: Row, maxima: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    group = tl.min(tl.where(maxima == peak, tl.arange(0, SPEC.groups), NO_ID), 0)
    if SPEC.edited:
        token = _first_in_edited_group(row, group, peak, SPEC)
    else:
        token = _first_in_group(row, group, peak, SPEC)
    return token


@shared
def _first_in_edited_group(
    row: Row, group: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    tl.debug_barrier()
    found = _first_in_group(row, group, peak, SPEC)
    tl.debug_barrier()
    return found


@triton.jit
def _first_in_group(row: Row, group: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    group += tl.zeros((1,), tl.int32)
    x = values(row, group, fetch(row, group, SPEC), SPEC)
    return tl.min(tl.min(tl.where(x == peak, tokens_of(group), NO_ID), 1), 0)


@triton.jit
def race(
    row: Row,
    job: Job,
    maxima: tl.tensor,
    scale: Scale,
    noise: Noise,
    window: Window,
    proposal: Proposal,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The token in the window with the highest score, and the lowest id among equals.

    Groups are dealt out in turn to lanes, as likely tokens crowd the low ids. Each round, every
    lane opens its group with the best bound, so a lane's depth limits the rounds.
    Under an active proposal tokens score by what it lacks, and -1 says that it lacks nothing.
    """
    LANES: tl.constexpr = SPEC.lanes
    DEPTH: tl.constexpr = SPEC.groups // LANES
    groups = tl.arange(0, SPEC.groups)
    if SPEC.watermark and noise.mark.active:
        bonus = load_summaries(job.more.bonuses, row, ~job.plan.shortlisted, LARGEST_BONUS, SPEC)
        bonus = tl.where(maxima > scale.peak, LARGEST_BONUS, bonus)
    else:
        bonus = -log2(least_noise(noise.keys, groups))
    bounds = tl.maximum(level(maxima, scale) + bonus, _HOPELESS)
    if window.stop.logit > -LARGEST:
        bounds = tl.where(reaches(maxima, window.stop), bounds, _HOPELESS)
    bounds = tl.where(groups < SPEC.capacity, bounds, _HOPELESS)
    # A bound carries its depth in its lowest bits, so that a maximum finds the group as well.
    bits = tl.reshape(bounds, (DEPTH, LANES)).to(tl.int32, bitcast=True)
    bounds = ((bits & -DEPTH) | tl.arange(0, DEPTH)[:, None]).to(tl.float32, bitcast=True)

    needed = real(_LEAST_WINNING_SCORE)
    if SPEC.rejection and proposal.active:
        needed = real(-100.0)
    best, winner = real(-INF).to(tl.float64 if SPEC.float64 else tl.float32), whole(-1)
    heads = tl.max(bounds, 0)
    open_more = True
    while open_more:
        depth = heads.to(tl.int32, bitcast=True) & (DEPTH - 1)
        group = tl.where(heads >= needed, depth * LANES + tl.arange(0, LANES), NO_GROUP)
        fetched = fetch(row, group, SPEC)
        heads = tl.max(tl.where(bounds < heads[None, :], bounds, _HOPELESS), 0)
        highest_left = tl.max(heads, 0)
        x = values(row, group, fetched, SPEC)
        levels = tl.where(in_window(x, group, window, SPEC.filters), level(x, scale), -INF)
        if SPEC.rejection and proposal.active:
            levels = lacking_levels(proposal, draft_logits, row, group, levels)
        scores = score(x, levels, group, scale, noise, SPEC)
        highest = tl.max(scores, 1)
        lane = tl.min(tl.where(scores == highest[:, None], tl.arange(0, GROUP)[None, :], GROUP), 1)
        rival, token = best_of(highest, group * GROUP + lane, SPEC)
        winner = tl.where((rival > best) | ((rival == best) & (token < winner)), token, winner)
        best = tl.maximum(best, rival)
        needed = tl.maximum(needed, best.to(tl.float32) - _SLACK)
        open_more = highest_left >= needed
    return winner
