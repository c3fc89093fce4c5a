"""Gumbel-max by branch and bound: the argmax of `level - log2 E`, from as few groups as it takes.

No score in a group exceeds `level(its maximum) - log2(its least E)`. Groups are opened by falling
bound, until no bound that is left reaches the best score.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import DraftLogits
from ..base.constants import GROUP, INF, LARGEST, NO_GROUP, NO_ID, ROUTE, THREADS
from ..base.order import Window, groups_reach, in_window
from ..base.primitives import f32, highest, log2, noinline
from ..base.softmax import Scale, level
from ..rows.noise import least_noise
from ..rows.row import Row, fetch, note, summaries_of, values
from ..rows.scores import Noise, score
from ..rows.watermark import LARGEST_GUMBEL
from ..summaries.scan import Job
from .rejection import Proposal, residual_levels

_LANES = THREADS // 8  # a lane is eight threads, which open one group at a time
# The peak's level is 0 and its E is at most 33 ln 2 * (1 + 1/64) = 23.2, or 16.7 under a watermark.
# So it scores at least -log2(23.2) = -4.54, and this leaves room for rounding.
_LEAST_WINNING_SCORE = tl.constexpr(-4.7)
_HOPELESS = tl.constexpr(-1000.0)  # a bound never opened; -inf with a depth in its bits is NaN
# A bound within 128 of 0 is good to 2^-17, and gives up to 9 bits to its depth: 2^-8, and rounding.
_SLACK = tl.constexpr(2.0**-6)


class BoundTerms(NamedTuple):
    """The two terms of each group's bound, in `lane_order`."""

    maxima: tl.tensor
    max_gumbel: tl.tensor  # no score in the group exceeds `level(maximum)` by more


@triton.jit
def lane_order(SPEC: tl.constexpr) -> tl.tensor:
    """Every group, in a race's order: eight threads in a row hold one lane's groups.

    Groups are dealt out in turn to the lanes, as likely tokens crowd the low ids.
    """
    place = tl.arange(0, SPEC.groups)
    return (place & -THREADS) + ((place & 7) * _LANES + ((place >> 3) & (_LANES - 1)))


@triton.jit
def load_bound_terms(row: Row, job: Job, noise: Noise, SPEC: tl.constexpr) -> BoundTerms:
    group = lane_order(SPEC)
    maxima = summaries_of(row.maxima, row, group, True, -INF, SPEC)
    if SPEC.watermark and noise.watermark.active:
        hashed = ~job.plan.shortlisted
        max_gumbel = summaries_of(job.buffers.max_gumbels, row, group, hashed, LARGEST_GUMBEL, SPEC)
    else:
        max_gumbel = -log2(least_noise(noise.keys, group))
    return BoundTerms(maxima, max_gumbel)


@triton.jit
def no_terms(like: tl.tensor) -> BoundTerms:
    return BoundTerms(tl.zeros_like(like), tl.zeros_like(like))


@noinline
def race_noinline(
    row: Row,
    job: Job,
    scale: Scale,
    noise: Noise,
    window: Window,
    proposal: Proposal,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> tl.tensor:
    tl.debug_barrier()
    terms = load_bound_terms(row, job, noise, SPEC)
    token = race(row, terms, scale, noise, window, proposal, draft_logits, SPEC)
    tl.debug_barrier()
    return token


@triton.jit
def race(
    row: Row,
    terms: BoundTerms,
    scale: Scale,
    noise: Noise,
    window: Window,
    proposal: Proposal,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The token in the window with the highest score, and the lowest id among equals.

    Each round, every lane opens its group with the best bound, and starts to load its next. Under
    an active proposal q it draws from the residual max(p - q, 0), and returns -1 if that is empty.
    """
    note(row, ROUTE.RACE, SPEC)
    bounds = _bounds(terms, scale, noise, window, SPEC)
    needed = f32(_LEAST_WINNING_SCORE)
    if SPEC.rejection and proposal.active:
        needed = f32(-100.0)  # the peak may have no residual; a score this low counts as none
    best = f32(-INF).to(tl.float64 if SPEC.float64 else tl.float32)
    bests, winners = tl.zeros((_LANES, 8), best.dtype) + best, tl.full((_LANES, 8), -1, tl.int32)
    heads = tl.max(bounds, 0)
    group = _opened(heads, needed, SPEC)
    fetched = fetch(row, group, SPEC)
    open_more = True
    while open_more:
        heads = tl.max(tl.where(bounds < heads[None, :], bounds, _HOPELESS), 0)
        next_group = _opened(heads, needed, SPEC)
        following = fetch(row, next_group, SPEC)
        highest_left = tl.max(heads, 0)
        x = values(row, group, fetched, SPEC)
        levels = tl.where(in_window(x, group, window, SPEC.filters), level(x, scale), -INF)
        if SPEC.rejection and proposal.active:
            levels = residual_levels(proposal, draft_logits, row, group, levels)
        # Each thread keeps the best of its own tokens.
        scores = tl.reshape(score(x, levels, group, scale, noise, SPEC), (_LANES, 8, 8))
        rival = tl.max(scores, 2)
        token = tl.min(tl.where(scores == rival[:, :, None], tl.arange(0, 8)[None, None, :], 8), 2)
        token += group[:, None] * GROUP + tl.arange(0, 8)[None, :] * 8
        winners = tl.where((rival > bests) | ((rival == bests) & (token < winners)), token, winners)
        bests = tl.maximum(bests, rival)
        best = tl.max(bests) if SPEC.float64 else highest(tl.reshape(bests, (THREADS,)))
        needed = tl.maximum(needed, best.to(tl.float32) - _SLACK)
        open_more = highest_left >= needed
        group, fetched = next_group, following
    return tl.min(tl.reshape(tl.where(bests == best, winners, NO_ID), (THREADS,)), 0)


@triton.jit
def _bounds(
    terms: BoundTerms, scale: Scale, noise: Noise, window: Window, SPEC: tl.constexpr
) -> tl.tensor:
    """Each group's upper bound, as [depth, lane]. Its lowest bits are replaced by its depth."""
    DEPTH: tl.constexpr = SPEC.groups // _LANES
    group, max_gumbel = lane_order(SPEC), terms.max_gumbel
    if SPEC.watermark and noise.watermark.active:
        max_gumbel = tl.where(terms.maxima > scale.peak, LARGEST_GUMBEL, max_gumbel)
    bounds = tl.maximum(level(terms.maxima, scale) + max_gumbel, _HOPELESS)
    if window.stop.logit > -LARGEST:
        bounds = tl.where(groups_reach(terms.maxima, group, window.stop), bounds, _HOPELESS)
    bounds = tl.where(tl.arange(0, SPEC.groups) < SPEC.capacity, bounds, _HOPELESS)
    bits = (bounds.to(tl.int32, bitcast=True) & -DEPTH) | (group // _LANES)
    bounds = tl.reshape(bits.to(tl.float32, bitcast=True), (DEPTH // 8, _LANES, 8))
    return tl.reshape(tl.permute(bounds, (0, 2, 1)), (DEPTH, _LANES))


@triton.jit
def _opened(heads: tl.tensor, needed: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The group that each lane's best bound stands for, or NO_GROUP if it cannot win."""
    depth = heads.to(tl.int32, bitcast=True) & (SPEC.groups // _LANES - 1)
    return tl.where(heads >= needed, depth * _LANES + tl.arange(0, _LANES), NO_GROUP)
