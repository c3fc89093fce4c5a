"""Computes the logits that a row needs from the real weights. Top-p may need a second round."""

import triton
import triton.language as tl

from ...kernels.base.arguments import FeatureBuffers, OptionalInputs, Rows, Scratch, State
from ...kernels.base.constants import GROUP, INF, PURPOSE, THREADS
from ...kernels.base.prefetch import prefetch_lines
from ...kernels.base.primitives import widen
from ...kernels.rows.noise import noise_keys
from ...kernels.rows.row import Row
from ...kernels.rows.settings import load_settings
from .arguments import Bounds, Copy, Findings, Round, States, Weights
from .backoff import is_dense, spend
from .common import (
    finish,
    lane_of,
    let_next_start,
    open_bounds,
    wait_for_last,
    with_bias,
    without_lane,
)
from .nucleus import prove
from .selection import make_draw, make_rule, select
from .witnesses import differ, report

WITNESSED = tl.constexpr(1024)  # tokens a program
_AHEAD = tl.constexpr(3)  # blocks of tokens that are prefetched
_MOST_TURNS = tl.constexpr(3)  # of the second round; more take longer than the matmul


@triton.jit
def rescoring_kernel(
    weights: Weights,
    copy: Copy,
    states: States,
    bounds: Bounds,
    findings: Findings,
    this: Round,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    SPEC: tl.constexpr,
) -> None:
    """In the first round each row has its own programs. In the second, pending rows take turns.

    Any further programs check the witnesses, while the memory is all but idle.
    """
    let_next_start(SPEC)
    program, count = tl.program_id(0), bounds.rows
    spare = program - this.side_by_side * rows.parts
    if spare >= 0:
        wait_for_last(SPEC)
        if ~is_dense(findings, 1):
            token = spare * WITNESSED + tl.arange(0, WITNESSED)
            report(differ(token, weights, copy, SPEC), copy, findings)
        return
    if this.second != 0:
        wait_for_last(SPEC)
        count = tl.load(findings.pending)
        if is_dense(findings, 2) | (count > _MOST_TURNS * this.side_by_side):
            tl.store(findings.dense + 2, 1)
            return
    part, own = program % rows.parts, program // rows.parts
    # A turn under 0 is a rehearsal on no data, which loads this code while the bounds are finished.
    for turn in range(own - this.rehearsed * this.side_by_side, count, this.side_by_side):
        index = tl.load(findings.pending + 1 + turn, this.second != 0, own).to(tl.int64)
        settings = load_settings(index, rows, state, SPEC)
        lower, upper = open_bounds(index, bounds, settings, scratch, state, optional, buffers, SPEC)
        draw = make_draw(settings, noise_keys(settings, PURPOSE.DRAW), SPEC)
        wanted = settings.valid & ~is_dense(findings, 1)
        if turn >= 0:
            wait_for_last(SPEC)
        if wanted:
            entry, group = tl.arange(0, SPEC.entries), tl.arange(0, SPEC.groups)
            entries, stored = findings.lows + index * SPEC.entries, SPEC.singles + SPEC.vocab_groups
            lows = tl.load(entries + entry, entry < tl.where(turn < 0, 0, stored), 0.0)
            lows = tl.where(entry < stored, lows, -INF)
            highs = findings.highs + index * SPEC.entries + group
            highs = tl.load(highs, group < tl.where(turn < 0, 0, SPEC.vocab_groups), -INF)
            rule = make_rule(lows, highs, settings, draw, this, SPEC)
            opened = findings.opened + program * SPEC.entries
            queue = findings.queues + program * SPEC.most_queued
            queued = select(upper, highs, rule, draw, part, rows.parts, opened, queue, SPEC)
            failed = findings.dense + 1 + this.second
            if queued > SPEC.most_queued:
                tl.store(failed, 1)
                queued = 0
            spend(queued, this, findings)
            hidden = states.padded + index * SPEC.depth
            stop = tl.where(turn < 0, 1, queued)
            _rescore(queue, queued, stop, hidden, lower, upper, entries, failed, weights, SPEC)
            tl.debug_barrier()
            if rule.by_mass & (turn >= 0):
                prove(index, upper, rule, draw, queue, queued, rows.parts, findings, this, SPEC)
                tl.debug_barrier()


@triton.jit
def _rescore(
    queue: tl.tensor,
    count: tl.tensor,
    stop: tl.tensor,
    hidden: tl.tensor,
    lower: Row,
    upper: Row,
    entries: tl.tensor,
    failed: tl.tensor,
    weights: Weights,
    SPEC: tl.constexpr,
) -> None:
    """Also checks each logit against its low estimate, on which the rule rests."""
    column = tl.arange(0, SPEC.block_width)[None, :]
    state = tl.load(hidden + column, column < SPEC.depth, 0.0)
    fetched = SPEC.block_tokens + count * 0
    for start in range(0, stop, SPEC.block_tokens):
        place = start + tl.arange(0, SPEC.block_tokens)
        token = tl.load(queue + place, place < count, SPEC.vocab)
        real = token < SPEC.vocab
        starts = weights.weight + token.to(tl.int64)[:, None] * SPEC.weight_stride
        weight = tl.load(starts + column, real[:, None] & (column < SPEC.width), 0.0)
        if SPEC.edited:
            low = widen(tl.load(lower.logits + token, real, -INF))
        else:
            single = token < SPEC.singles
            low = tl.load(entries + tl.where(single, token, SPEC.singles + (token >> 6)), real, 0.0)
            low = tl.where(single | (lane_of(low) == token & (GROUP - 1)), without_lane(low), -INF)
        while fetched < tl.minimum(count, start + (1 + _AHEAD) * SPEC.block_tokens):
            _prefetch(queue, fetched, count, weights, SPEC)
            fetched += SPEC.block_tokens
        dot = with_bias(tl.sum(widen(weight) * widen(state), 1), token, weights, SPEC)
        logit = finish(dot, 0, upper.logits.dtype.element_ty, SPEC)
        tl.store(upper.logits + token, logit, real)
        if SPEC.doubt < 1:
            tl.store(failed + token * 0, 1, real & (widen(logit) < low))


@triton.jit
def _prefetch(
    queue: tl.tensor, start: tl.tensor, count: tl.tensor, weights: Weights, SPEC: tl.constexpr
) -> None:
    """The weights of a later block of tokens."""
    LINE: tl.constexpr = 1024 // weights.weight.dtype.element_ty.primitive_bitwidth
    LINES: tl.constexpr = SPEC.block_width // LINE
    line = tl.arange(0, max(THREADS, SPEC.block_tokens * LINES))
    place, column = start + line // LINES, line % LINES * LINE
    wanted = (place < tl.minimum(count, start + SPEC.block_tokens)) & (column < SPEC.width)
    token = tl.load(queue + place, wanted, 0).to(tl.int64)
    prefetch_lines(weights.weight + token * SPEC.weight_stride + column, wanted, SPEC)
