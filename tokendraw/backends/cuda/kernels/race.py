"""Finds the first token in order, or the highest-scoring one, opening as few groups as it can."""

import triton
import triton.language as tl

from .noise import Keys, least_noise, token_noise
from .primitives import GROUP, NO_GROUP, NO_ID, log2
from .row import Cut, Row, Scale, fetch, into_lanes, level, reaches, values, values_ahead

_LEAST_WINNING_SCORE = tl.constexpr(-4.7)  # the peak scores more, whatever its noise
_HOPELESS = tl.constexpr(-1000.0)
_SLACK = tl.constexpr(2.0**-6)  # covers rounding, and the bits that a bound gives to its depth


@triton.jit
def first_in_order(row: Row, maxima: tl.tensor, peak: tl.tensor) -> tl.tensor:
    group = tl.min(tl.where(maxima == peak, tl.arange(0, maxima.shape[0]), NO_ID), 0)
    group += tl.zeros((1,), tl.int32)
    x = values(row, group, fetch(row, group))
    return tl.min(tl.where(x == peak, group[:, None] * GROUP + tl.arange(0, GROUP)[None, :], NO_ID))


@triton.jit
def race(
    row: Row,
    maxima: tl.tensor,
    scale: Scale,
    keys: Keys,
    cut: Cut,
    CAPACITY: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """The token ahead of the cut with the highest score, and the lowest id among equals.

    Each round, every lane opens its group with the best bound, so there are at most DEPTH rounds.
    """
    DEPTH: tl.constexpr = maxima.shape[0] // LANES
    groups = tl.arange(0, maxima.shape[0])
    bounds = tl.maximum(level(maxima, scale) - log2(least_noise(keys, groups)), _HOPELESS)
    bounds = tl.where(reaches(maxima, cut) & (groups < CAPACITY), bounds, _HOPELESS)
    bounds = into_lanes(bounds, LANES)
    # A bound carries its depth in its lowest bits, so that a maximum finds the group as well.
    tagged = (bounds.to(tl.int32, bitcast=True) & -DEPTH) | tl.arange(0, DEPTH)[:, None]
    bounds = tagged.to(tl.float32, bitcast=True)

    needed = tl.full((), _LEAST_WINNING_SCORE, tl.float32)
    best = tl.zeros((), tl.int64)
    heads = tl.max(bounds, 0)
    open_more = True
    while open_more:
        group = (heads.to(tl.int32, bitcast=True) & (DEPTH - 1)) * LANES + tl.arange(0, LANES)
        group = tl.where(heads >= needed, group, NO_GROUP)
        fetched = fetch(row, group)
        heads = tl.max(tl.where(bounds < heads[None, :], bounds, _HOPELESS), 0)
        highest_left = tl.max(heads, 0)
        log_noise = log2(token_noise(keys, group))
        scores = level(values_ahead(row, group, fetched, cut), scale) - log_noise
        score = tl.max(scores, 1)
        lane = tl.min(tl.where(scores == score[:, None], tl.arange(0, GROUP)[None, :], GROUP), 1)
        best = tl.maximum(best, tl.max(_pack(score, group * GROUP + lane), 0))
        needed = tl.maximum(_score_of(best) - _SLACK, _LEAST_WINNING_SCORE)
        open_more = highest_left >= needed
    return NO_ID - (best & NO_ID).to(tl.int32)


@triton.jit
def _pack(score: tl.tensor, token: tl.tensor) -> tl.tensor:
    """A positive integer that is larger for a higher score, and then for a lower id."""
    bits = (score + 0.0).to(tl.int32, bitcast=True)
    rank = (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)
    return (rank.to(tl.int64) << 31) | (NO_ID - token)


@triton.jit
def _score_of(packed: tl.tensor) -> tl.tensor:
    rank = (packed >> 31).to(tl.int32)
    return (rank ^ ((~rank >> 31) | -(2**31))).to(tl.float32, bitcast=True)
