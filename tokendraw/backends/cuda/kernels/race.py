"""Finds the first token in order, or the highest-scoring one, opening as few groups as it can."""

from typing import NamedTuple

import triton
import triton.language as tl

from .arguments import DraftLogits
from .noise import least_noise
from .primitives import (
    GROUP,
    INF,
    LARGEST,
    NO_GROUP,
    NO_ID,
    THREADS,
    highest,
    log2,
    real,
    shared,
    tokens_of,
)
from .rejection import Proposal, lacking_levels
from .row import (
    Row,
    Scale,
    Window,
    fetch,
    groups_reach,
    in_window,
    level,
    summaries_of,
    values,
)
from .scan import Job
from .scores import Noise, score
from .watermark import LARGEST_BONUS

_LANES = THREADS // 8  # groups that are opened at a time
_LEAST_WINNING_SCORE = tl.constexpr(-4.7)  # the peak scores more, whatever its noise
_HOPELESS = tl.constexpr(-1000.0)
_SLACK = tl.constexpr(2.0**-6)  # covers rounding, and the bits that a bound gives to its depth


class Field(NamedTuple):
    """The groups in a race, as they are `dealt`."""

    maxima: tl.tensor
    bonus: tl.tensor  # the most by which a score can pass the level of its group's maximum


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
def dealt(SPEC: tl.constexpr) -> tl.tensor:
    """Every group, in a race's order: eight threads in a row hold one lane's groups.

    Groups are dealt out in turn to the lanes, as likely tokens crowd the low ids.
    """
    place = tl.arange(0, SPEC.groups)
    return (place & -THREADS) + ((place & 7) * _LANES + ((place >> 3) & (_LANES - 1)))


@triton.jit
def line_up(row: Row, job: Job, noise: Noise, SPEC: tl.constexpr) -> Field:
    group = dealt(SPEC)
    maxima = summaries_of(row.maxima, row, group, True, -INF, SPEC)
    if SPEC.watermark and noise.mark.active:
        hashed = ~job.plan.shortlisted
        bonus = summaries_of(job.more.bonuses, row, group, hashed, LARGEST_BONUS, SPEC)
    else:
        bonus = -log2(least_noise(noise.keys, group))
    return Field(maxima, bonus)


@triton.jit
def no_field(like: tl.tensor) -> Field:
    return Field(tl.zeros_like(like), tl.zeros_like(like))


@shared
def race_apart(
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
    field = line_up(row, job, noise, SPEC)
    token = race(row, field, scale, noise, window, proposal, draft_logits, SPEC)
    tl.debug_barrier()
    return token


@triton.jit
def race(
    row: Row,
    field: Field,
    scale: Scale,
    noise: Noise,
    window: Window,
    proposal: Proposal,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The token in the window with the highest score, and the lowest id among equals.

    Each round, every lane opens its group with the best bound, and starts to load its next.
    Under an active proposal tokens score by what it lacks, and -1 says that it lacks nothing.
    """
    bounds = _bounds(field, scale, noise, window, SPEC)
    needed = real(_LEAST_WINNING_SCORE)
    if SPEC.rejection and proposal.active:
        needed = real(-100.0)
    best = real(-INF).to(tl.float64 if SPEC.float64 else tl.float32)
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
            levels = lacking_levels(proposal, draft_logits, row, group, levels)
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
    field: Field, scale: Scale, noise: Noise, window: Window, SPEC: tl.constexpr
) -> tl.tensor:
    """Above each group's scores, by lane. The lowest bits hold its depth in its lane."""
    DEPTH: tl.constexpr = SPEC.groups // _LANES
    group, bonus = dealt(SPEC), field.bonus
    if SPEC.watermark and noise.mark.active:
        bonus = tl.where(field.maxima > scale.peak, LARGEST_BONUS, bonus)
    bounds = tl.maximum(level(field.maxima, scale) + bonus, _HOPELESS)
    if window.stop.logit > -LARGEST:
        bounds = tl.where(groups_reach(field.maxima, group, window.stop), bounds, _HOPELESS)
    bounds = tl.where(tl.arange(0, SPEC.groups) < SPEC.capacity, bounds, _HOPELESS)
    bits = (bounds.to(tl.int32, bitcast=True) & -DEPTH) | (group // _LANES)
    bounds = tl.reshape(bits.to(tl.float32, bitcast=True), (DEPTH // 8, _LANES, 8))
    return tl.reshape(tl.permute(bounds, (0, 2, 1)), (DEPTH, _LANES))


@triton.jit
def _opened(heads: tl.tensor, needed: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    depth = heads.to(tl.int32, bitcast=True) & (SPEC.groups // _LANES - 1)
    return tl.where(heads >= needed, depth * _LANES + tl.arange(0, _LANES), NO_GROUP)
