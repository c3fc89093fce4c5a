"""Computes queued tokens' logits from the real weights, and checks their low estimates."""

import triton
import triton.language as tl

from ...kernels.base.constants import GROUP, INF, THREADS
from ...kernels.base.prefetch import prefetch_lines
from ...kernels.base.primitives import widen
from .arguments import MOST_ROWS, Bounds, Findings, States, Weights
from .common import (
    as_logits,
    finish,
    lane_of,
    let_next_start,
    row_start,
    wait_for_last,
    with_bias,
    without_lane,
)


@triton.jit
def rescore_queue(
    index: tl.tensor,
    queue: tl.tensor,
    count: tl.tensor,
    failed: tl.tensor,
    weights: Weights,
    states: States,
    bounds: Bounds,
    findings: Findings,
    SPEC: tl.constexpr,
) -> None:
    column = tl.arange(0, SPEC.block_width)[None, :]
    state = tl.load(states.padded + index * SPEC.depth + column, column < SPEC.depth, 0.0)
    for start in range(0, count, SPEC.block_tokens):
        place = start + tl.arange(0, SPEC.block_tokens)
        token = tl.load(queue + place, place < count, SPEC.vocab)
        weight = _load_weights(token, weights, SPEC)
        low = _load_estimates(index, token, bounds, findings, SPEC)
        if start + SPEC.block_tokens < count:
            _prefetch(queue, start + SPEC.block_tokens, count, weights, SPEC)
        _store_logits(index, token, weight, state, low, failed, weights, bounds, SPEC)


@triton.jit
def pool_queue(
    index: tl.tensor, queue: tl.tensor, count: tl.tensor, findings: Findings, SPEC: tl.constexpr
) -> None:
    """Leave the tokens to `pool_kernel`: some rows have several times as many as others."""
    first = tl.atomic_add(findings.pool, count, sem="relaxed")
    place = tl.arange(0, SPEC.most_queued)
    token = tl.load(queue + place, place < count, 0)
    fits = (place < count) & (first + place < SPEC.budget)
    tl.store(findings.pool + 1 + first + place, token * MOST_ROWS + index.to(tl.int32), fits)


@triton.jit
def pool_kernel(
    weights: Weights, states: States, bounds: Bounds, findings: Findings, SPEC: tl.constexpr
) -> None:
    """Each program takes an equal run of the pool, which is mostly of one row."""
    let_next_start(SPEC)
    wait_for_last(SPEC)
    count, failed = tl.load(findings.pool), findings.dense + 1
    if count > SPEC.budget:
        tl.store(failed, 1)
        return
    each, column = tl.cdiv(count, tl.num_programs(0)), tl.arange(0, SPEC.block_width)[None, :]
    first = tl.program_id(0) * each
    stop = tl.minimum(first + each, count)
    for start in range(first, stop, SPEC.block_tokens):
        place = start + tl.arange(0, SPEC.block_tokens)
        pair = tl.load(findings.pool + 1 + place, place < stop, SPEC.vocab * MOST_ROWS)
        token, index = pair // MOST_ROWS, pair % MOST_ROWS
        weight = _load_weights(token, weights, SPEC)
        hidden = states.padded + index[:, None] * SPEC.depth + column
        state = tl.load(hidden, column < SPEC.depth, 0.0)
        low = _load_estimates(index, token, bounds, findings, SPEC)
        _store_logits(index, token, weight, state, low, failed, weights, bounds, SPEC)


@triton.jit
def _load_weights(token: tl.tensor, weights: Weights, SPEC: tl.constexpr) -> tl.tensor:
    token, column = token[:, None], tl.arange(0, SPEC.block_width)[None, :]
    place = weights.weight + token.to(tl.int64) * SPEC.weight_stride + column
    return tl.load(place, (token < SPEC.vocab) & (column < SPEC.width), 0.0, cache_modifier=".cg")


@triton.jit
def _load_estimates(
    index: tl.tensor, token: tl.tensor, bounds: Bounds, findings: Findings, SPEC: tl.constexpr
) -> tl.tensor:
    """What a rule may have taken for these tokens' lower bounds, before any edit."""
    real = token < SPEC.vocab
    if SPEC.doubt == 1:  # they are bounds indeed
        low = tl.full(token.shape, -INF, tl.float32)
    elif SPEC.keeps_lower:
        lower = as_logits(bounds.lower, SPEC) + row_start(index, bounds)
        low = widen(tl.load(lower + token, real, -INF))
    else:
        single = token < SPEC.singles
        entry = tl.where(single, token, SPEC.singles + (token >> 6))
        low = tl.load(findings.lows + index * SPEC.entries + entry, real, -INF)
        low = tl.where(single | (lane_of(low) == token & (GROUP - 1)), without_lane(low), -INF)
    return low


@triton.jit
def _store_logits(
    index: tl.tensor,
    token: tl.tensor,
    weight: tl.tensor,
    state: tl.tensor,
    low: tl.tensor,
    failed: tl.tensor,
    weights: Weights,
    bounds: Bounds,
    SPEC: tl.constexpr,
) -> None:
    place = as_logits(bounds.upper, SPEC) + row_start(index, bounds) + token
    dot = with_bias(tl.sum(widen(weight) * widen(state), 1), token, weights, SPEC)
    logit = finish(dot, 0, place.dtype.element_ty, SPEC)
    tl.store(place, logit, token < SPEC.vocab)
    tl.store(failed + token * 0, 1, widen(logit) < low)


@triton.jit
def _prefetch(
    queue: tl.tensor, start: tl.tensor, count: tl.tensor, weights: Weights, SPEC: tl.constexpr
) -> None:
    """The weights of the next block of tokens."""
    LINE: tl.constexpr = 1024 // weights.weight.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = SPEC.block_width // LINE
    line = tl.arange(0, max(THREADS, SPEC.block_tokens * LINES))
    place, column = start + line // LINES, line % LINES * LINE
    wanted = (place < tl.minimum(count, start + SPEC.block_tokens)) & (column < SPEC.width)
    token = tl.load(queue + place, wanted, 0).to(tl.int64)
    prefetch_lines(weights.weight + token * SPEC.weight_stride + column, wanted, SPEC)
