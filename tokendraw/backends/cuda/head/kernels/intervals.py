"""Bounds on every logit, from the int8 copy. `QuantisedHead.intervals` is their twin."""

import triton
import triton.language as tl

from .....interface import quantised
from ...kernels.base.constants import GROUP, INF
from ...kernels.base.prefetch import prefetch_lines
from ...kernels.base.primitives import widen
from .arguments import Bounds, Copy, Findings, Hidden, States, Weights
from .common import (
    as_logits,
    finish,
    lane_of,
    let_next_start,
    row_start,
    wait_for_last,
    with_bias,
    with_lane,
    without_lane,
)

_STEPS, _SIZE_RATIO = tl.constexpr(quantised.STEPS), tl.constexpr(quantised.SIZE_RATIO)
_TINY, _HUGE = tl.constexpr(quantised.TINY), tl.constexpr(quantised.HUGE)
_WITNESSES = tl.constexpr(quantised.WITNESSES)
_PREFETCHED = tl.constexpr(32_768)  # about the tokens of the programs that start first


@triton.jit
def quantise_kernel(
    hidden: Hidden, copy: Copy, states: States, findings: Findings, SPEC: tl.constexpr
) -> None:
    """One hidden state as integers, in two int8 digits each."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPEC.block_width)
    inside = column < SPEC.depth
    let_next_start(SPEC)
    columns = tl.load(copy.columns + column, inside, 0)
    mean = tl.load(copy.mean + column, inside, 0)
    wait_for_last(SPEC)
    place = hidden.start + row * hidden.row_stride + column * hidden.column_stride
    given = tl.load(place, column < SPEC.width, 0.0)
    tl.store(states.padded + row * SPEC.depth + column, given, inside)
    scaled = widen(given) * columns
    step = tl.maximum(tl.max(tl.abs(scaled), 0), _TINY) / _STEPS
    steps = scaled * (1 / step)
    whole = tl.floor(steps + 0.5)
    high = (whole.to(tl.int32) + 64) >> 7
    digits = states.digits + 2 * row * SPEC.depth + column
    tl.store(digits, high.to(tl.int8), inside)
    tl.store(digits + SPEC.depth, (whole.to(tl.int32) - (high << 7)).to(tl.int8), inside)
    rest = steps - whole
    norm, rest_norm = tl.sqrt(tl.sum(steps * steps, 0)), tl.sqrt(tl.sum(rest * rest, 0))
    tl.store(states.steps + row, step)
    tl.store(states.reaches + row, step * (norm + _SIZE_RATIO * rest_norm + 1))
    tl.store(states.shifts + row, tl.sum(widen(given) * mean, 0))
    tl.store(findings.dense, 0)
    tl.store(findings.pending, 0)


@triton.jit
def intervals_kernel(
    weights: Weights,
    copy: Copy,
    states: States,
    bounds: Bounds,
    findings: Findings,
    SPEC: tl.constexpr,
) -> None:
    """Some tokens' bounds in every row, and their groups' summaries before any edit."""
    first = tl.program_id(0) * SPEC.block_tokens
    token = first + tl.arange(0, SPEC.block_tokens)
    row, digit = tl.arange(0, SPEC.block_rows), tl.arange(0, 2 * SPEC.block_rows)
    column = tl.arange(0, SPEC.block_depth)
    codes = copy.codes + token.to(tl.int64)[:, None] * SPEC.depth
    line = tl.arange(0, 2)[None, :] * 128
    prefetch_lines(codes + line, token[:, None] < _PREFETCHED, SPEC)
    wait_for_last(SPEC)
    let_next_start(SPEC)
    live = row < bounds.rows
    step, reach = tl.load(states.steps + row, live, 0), tl.load(states.reaches + row, live, 0)
    shift = tl.load(states.shifts + row, live, 0)
    scale, radius = tl.load(copy.scales + token), tl.load(copy.radii + token)
    now, then = _load_witnesses(token, weights, copy, SPEC)

    digits = states.digits + digit[None, :] * SPEC.depth + column[:, None]
    sums = tl.zeros((token.shape[0], digit.shape[0]), tl.int32)
    for start in range(0, SPEC.depth, SPEC.block_depth):
        left = tl.load(codes + start + column[None, :], eviction_policy="evict_first")
        right = tl.load(digits + start, digit[None, :] < 2 * bounds.rows, 0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    high, low = tl.split(tl.reshape(sums.to(tl.float32), (token.shape[0], row.shape[0], 2)))
    guess = tl.fma(tl.fma(high, 128.0, low) * scale[:, None], step[None, :], shift[None, :])
    slack = radius[:, None] * reach[None, :]
    bounded = slack < _HUGE
    lower = tl.where(bounded, with_bias(guess - slack, token[:, None], weights, SPEC), -INF)
    upper = tl.where(bounded, with_bias(guess + slack, token[:, None], weights, SPEC), INF)
    _store(lower, upper, first, bounds, findings, SPEC)

    changed = now != then
    anywhere = tl.zeros(changed.shape, tl.int32)
    tl.store(findings.dense + anywhere, 1, changed)
    tl.store(copy.stale + anywhere, 1, changed)


@triton.jit
def _store(
    lower: tl.tensor,
    upper: tl.tensor,
    first: tl.tensor,
    bounds: Bounds,
    findings: Findings,
    SPEC: tl.constexpr,
) -> None:
    """Of bounds [tokens, rows] that are yet to be finished."""
    DTYPE: tl.constexpr = tl.float32 if SPEC.wide else bounds.upper.dtype.element_ty
    GROUPS: tl.constexpr = lower.shape[0] // GROUP
    token, row = (
        first + tl.arange(0, lower.shape[0])[:, None],
        tl.arange(0, lower.shape[1])[None, :],
    )
    place, live = row_start(row, bounds) + token, row < bounds.rows
    stored = live & (token < SPEC.vocab_groups * GROUP)
    tl.store(as_logits(bounds.upper, SPEC) + place, finish(upper, 1, DTYPE, SPEC), stored)
    if SPEC.keeps_lower:
        tl.store(as_logits(bounds.lower, SPEC) + place, finish(lower, -1, DTYPE, SPEC), stored)
    if SPEC.vocab_groups * GROUP > SPEC.vocab:
        lower, upper = (
            tl.where(token < SPEC.vocab, lower, -INF),
            tl.where(token < SPEC.vocab, upper, -INF),
        )
    lows = findings.lows + row * SPEC.entries
    if first < SPEC.singles:
        tl.store(lows + token, widen(finish(lower, -1, DTYPE, SPEC)), live & (token < SPEC.vocab))
    group = first // GROUP + tl.arange(0, GROUPS)[:, None]
    best = tl.max(
        tl.reshape(with_lane(lower, token & (GROUP - 1)), (GROUPS, GROUP, row.shape[1])), 1
    )
    high = tl.max(tl.reshape(upper, (GROUPS, GROUP, row.shape[1])), 1)
    low = with_lane(widen(finish(without_lane(best), -1, DTYPE, SPEC)), lane_of(best))
    stored = live & (group < SPEC.vocab_groups)
    tl.store(lows + SPEC.singles + group, low, stored & (group >= SPEC.singles // GROUP))
    tl.store(
        findings.highs + row * SPEC.entries + group, widen(finish(high, 1, DTYPE, SPEC)), stored
    )


@triton.jit
def _load_witnesses(
    token: tl.tensor, weights: Weights, copy: Copy, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bits that these tokens' witnesses have in the weight, and those that they had."""
    BITS: tl.constexpr = tl.int32 if weights.weight.dtype.element_ty == tl.float32 else tl.int16
    token, nearby = token[:, None], tl.arange(0, _WITNESSES)[None, :]
    if SPEC.width // _WITNESSES * _WITNESSES == SPEC.width:  # so that they load as one vector
        column = token % (SPEC.width // _WITNESSES) * _WITNESSES + nearby
    else:
        column = (token * _WITNESSES + nearby) % SPEC.width
    place = weights.weight + token.to(tl.int64) * SPEC.weight_stride + column
    now = tl.load(place, token < SPEC.vocab, 0.0)
    then = tl.load(copy.witnesses + token * _WITNESSES + nearby, token < SPEC.vocab, 0.0)
    return now.to(BITS, bitcast=True), then.to(BITS, bitcast=True)
