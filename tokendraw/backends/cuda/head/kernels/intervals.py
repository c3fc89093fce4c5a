"""Bounds on every logit, from the int8 copy. `QuantisedHead.intervals` is their twin."""

import triton
import triton.language as tl

from .....interface import quantised
from ...kernels.base.arguments import Rows
from ...kernels.base.constants import GROUP, INF
from ...kernels.base.prefetch import prefetch_lines
from ...kernels.base.primitives import widen
from .arguments import CODE_TILE, Bounds, Copy, Findings, Hidden, States, Weights
from .backoff import is_dense, start_call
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
from .staleness import check_witnesses, compare_checksum, load_witnesses

_STEPS, _SIZE_RATIO = tl.constexpr(quantised.STEPS), tl.constexpr(quantised.SIZE_RATIO)
_TINY, _HUGE = tl.constexpr(quantised.TINY), tl.constexpr(quantised.HUGE)
_KEEP = tl.constexpr("evict_last")
_PREFETCHED = tl.constexpr(32_768)  # about the tokens of the programs that start first


@triton.jit
def quantise_kernel(
    hidden: Hidden, copy: Copy, states: States, findings: Findings, rows: Rows, SPEC: tl.constexpr
) -> None:
    """A program for each row, and one more that starts the call."""
    let_next_start(SPEC)
    count = tl.num_programs(0) - 1
    if tl.program_id(0) < count:
        _quantise(hidden, copy, states, SPEC)
    else:
        wait_for_last(SPEC)
        start_call(rows, count, findings, SPEC)


@triton.jit
def _quantise(hidden: Hidden, copy: Copy, states: States, SPEC: tl.constexpr) -> None:
    """One hidden state as integers, in two int8 digits each."""
    row, column = tl.program_id(0).to(tl.int64), tl.arange(0, SPEC.block_width)
    inside = column < SPEC.depth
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
    token, row = first + tl.arange(0, SPEC.block_tokens), tl.arange(0, SPEC.block_rows)
    within = token % CODE_TILE
    codes = (copy.codes + (token - within).to(tl.int64) * SPEC.depth + within * CODE_TILE)[:, None]
    ahead = tl.arange(0, 2)[None, :] * CODE_TILE
    prefetch_lines(
        codes + ahead * CODE_TILE, (token[:, None] < _PREFETCHED) & (ahead < SPEC.depth), SPEC
    )
    wait_for_last(SPEC)
    let_next_start(SPEC)
    turn = tl.load(findings.sweep)
    if is_dense(findings, 1):
        _prefetch_weights(token, weights, SPEC)
        return
    now, then = load_witnesses(first, weights, copy, SPEC)
    compare_checksum(first, turn, weights, copy, findings, SPEC)
    live = row < bounds.rows
    step, reach = tl.load(states.steps + row, live, 0), tl.load(states.reaches + row, live, 0)
    shift = tl.load(states.shifts + row, live, 0)
    if SPEC.tokens_across:  # these would take too many registers through the product
        prefetch_lines(copy.scales + token, token % 32 == 0, SPEC)
        prefetch_lines(copy.radii + token, token % 32 == 0, SPEC)
    else:
        scale, radius = tl.load(copy.scales + token), tl.load(copy.radii + token)
    products = _multiply(codes, states.digits, bounds.rows, SPEC)
    if SPEC.tokens_across:
        scale, radius = tl.load(copy.scales + token), tl.load(copy.radii + token)
    guess = tl.fma(products * scale[None, :], step[:, None], shift[:, None])
    slack = radius[None, :] * reach[:, None]
    bounded = slack < _HUGE
    lower = tl.where(
        bounded, with_bias(guess - slack * SPEC.doubt, token[None, :], weights, SPEC), -INF
    )
    upper = tl.where(bounded, with_bias(guess + slack, token[None, :], weights, SPEC), INF)
    _store(lower, upper, first, bounds, findings, SPEC)
    check_witnesses(now, then, copy, findings)


@triton.jit
def _prefetch_weights(token: tl.tensor, weights: Weights, SPEC: tl.constexpr) -> None:
    """What `dense` reads first. Memory would idle while the kernels before it start and stop."""
    LINE: tl.constexpr = 1024 // weights.weight.dtype.element_ty.primitive_bitwidth
    token, column = token.to(tl.int64)[:, None], tl.arange(0, 2)[None, :] * LINE
    wanted = (token < min(_PREFETCHED, SPEC.vocab)) & (column < SPEC.width)
    prefetch_lines(weights.weight + token * SPEC.weight_stride + column, wanted, SPEC)


@triton.jit
def _multiply(
    codes: tl.tensor, digits: tl.tensor, rows: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """The wholes times the codes, [rows, tokens]."""
    ROWS: tl.constexpr = SPEC.block_rows
    TOKENS: tl.constexpr = SPEC.block_tokens
    digit, column = tl.arange(0, 2 * ROWS)[:, None], tl.arange(0, CODE_TILE)[None, :]
    if SPEC.tokens_across:  # a thread holds rows of the result that are 8 apart
        digit = digit // 16 * 16 + digit % 8 * 2 + digit // 8 % 2
        sums = tl.zeros((2 * ROWS, TOKENS), tl.int32)
    else:
        sums = tl.zeros((TOKENS, 2 * ROWS), tl.int32)
    for start in range(0, SPEC.depth, CODE_TILE):
        weights = tl.load(codes + start * CODE_TILE + column)
        states = tl.load(digits + digit * SPEC.depth + start + column, digit < 2 * rows, 0)
        if SPEC.tokens_across:
            sums = tl.dot(states, weights.T, sums, out_dtype=tl.int32)
        else:
            sums = tl.dot(weights, states.T, sums, out_dtype=tl.int32)
    if SPEC.tokens_across:
        pairs = tl.permute(tl.reshape(sums, (ROWS // 8, 2, 8, TOKENS)), (0, 2, 3, 1))
    else:
        pairs = tl.permute(tl.reshape(sums, (TOKENS, ROWS, 2)), (1, 0, 2))
    high, low = tl.split(tl.reshape(pairs, (ROWS, TOKENS, 2)).to(tl.float32))
    return tl.fma(high, 128.0, low)


@triton.jit
def _store(
    lower: tl.tensor,
    upper: tl.tensor,
    first: tl.tensor,
    bounds: Bounds,
    findings: Findings,
    SPEC: tl.constexpr,
) -> None:
    """Of bounds [rows, tokens] that are yet to be finished."""
    DTYPE: tl.constexpr = tl.float32 if SPEC.wide else bounds.upper.dtype.element_ty
    ROWS: tl.constexpr = SPEC.block_rows
    GROUPS: tl.constexpr = SPEC.block_tokens // GROUP
    row, token = tl.arange(0, ROWS)[:, None], first + tl.arange(0, SPEC.block_tokens)[None, :]
    place, live = row_start(row, bounds) + token, row < bounds.rows
    stored = live & (token < SPEC.vocab_groups * GROUP)
    # What the next kernels read should outlast the codes in the cache, unless it would fill it.
    POLICY: tl.constexpr = _KEEP if ROWS <= 16 else ""
    logits = finish(upper, 1, DTYPE, SPEC)
    tl.store(as_logits(bounds.upper, SPEC) + place, logits, stored, eviction_policy=POLICY)
    if SPEC.keeps_lower:
        tl.store(as_logits(bounds.lower, SPEC) + place, finish(lower, -1, DTYPE, SPEC), stored)
    if SPEC.vocab_groups * GROUP > SPEC.vocab:
        lower = tl.where(token < SPEC.vocab, lower, -INF)
        upper = tl.where(token < SPEC.vocab, upper, -INF)
    lows, highs = findings.lows + row * SPEC.entries, findings.highs + row * SPEC.entries
    best = tl.max(tl.reshape(with_lane(lower, token & (GROUP - 1)), (ROWS, GROUPS, GROUP)), 2)
    high = tl.max(tl.reshape(upper, (ROWS, GROUPS, GROUP)), 2)
    if first < SPEC.singles:
        tl.store(lows + token, widen(finish(lower, -1, DTYPE, SPEC)), live & (token < SPEC.vocab))
    group = first // GROUP + tl.arange(0, GROUPS)[None, :]
    low = with_lane(widen(finish(without_lane(best), -1, DTYPE, SPEC)), lane_of(best))
    stored = live & (group < SPEC.vocab_groups)
    grouped = stored & (group >= SPEC.singles // GROUP)
    tl.store(lows + SPEC.singles + group, low, grouped, eviction_policy=_KEEP)
    tl.store(highs + group, widen(finish(high, 1, DTYPE, SPEC)), stored, eviction_policy=_KEEP)
