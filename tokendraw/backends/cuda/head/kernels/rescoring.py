"""Computes the logits that a row needs from the real weights. Top-p may need a second round."""

import triton
import triton.language as tl

from ...kernels.base.arguments import FeatureBuffers, OptionalInputs, Rows, Scratch, State
from ...kernels.base.constants import GROUP, INF, PURPOSE
from ...kernels.base.prefetch import prefetch_lines
from ...kernels.base.primitives import log2, widen
from ...kernels.rows.noise import noise_keys, token_noise
from ...kernels.rows.row import Row
from ...kernels.rows.settings import load_settings
from .arguments import MOST_LISTED, Bounds, Findings, Round, States, Weights
from .common import edited, finish, let_next_start, open_bounds, wait_for_last, with_bias
from .nucleus import Draw, is_settled, make_draw
from .selection import Rule, make_rule, select

_TILE = tl.constexpr(64)  # groups


@triton.jit
def rescoring_kernel(
    weights: Weights,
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
    """In the first round each row has its own programs. In the second, pending rows take turns."""
    let_next_start(SPEC)
    program, count = tl.program_id(0), bounds.rows
    part = program % rows.parts
    if this.second != 0:
        wait_for_last(SPEC)
        count = tl.load(findings.pending)
    for turn in range(program // rows.parts, count, tl.num_programs(0) // rows.parts):
        index = tl.load(findings.pending + 1 + turn, this.second != 0, turn).to(tl.int64)
        settings = load_settings(index, rows, state, SPEC)
        upper = open_bounds(index, bounds, settings, scratch, state, optional, buffers, SPEC)[1]
        draw = make_draw(settings, noise_keys(settings, PURPOSE.DRAW), SPEC)
        wait_for_last(SPEC)
        if settings.valid:
            entry, group = tl.arange(0, SPEC.entries), tl.arange(0, SPEC.groups)
            lows = tl.load(
                findings.lows + index * SPEC.entries + entry,
                entry < SPEC.singles + SPEC.vocab_groups,
                -INF,
            )
            highs = findings.highs + index * SPEC.entries
            highs = tl.load(highs + group, group < SPEC.vocab_groups, -INF)
            rule = make_rule(lows, highs, settings, draw, this, SPEC)
            opened = findings.opened + program * SPEC.entries
            queue = findings.queues + program * SPEC.most_queued
            queued = select(upper, highs, rule, draw, part, rows.parts, opened, queue, SPEC)
            if queued > SPEC.most_queued:
                tl.store(findings.dense, 1)
                queued = 0
            _rescore(queue, queued, states.padded + index * SPEC.depth, upper.logits, weights, SPEC)
            if rule.by_mass:
                _weigh_tail(
                    upper,
                    rule,
                    draw,
                    part,
                    rows.parts,
                    findings.tails + index * 2 * GROUP,
                    this,
                    SPEC,
                )
                _prove(index, upper, rule, draw, queue, queued, rows.parts, findings, this, SPEC)
            tl.debug_barrier()


@triton.jit
def _rescore(
    queue: tl.tensor,
    count: tl.tensor,
    hidden: tl.tensor,
    logits: tl.tensor,
    weights: Weights,
    SPEC: tl.constexpr,
) -> None:
    column = tl.arange(0, SPEC.block_width)[None, :]
    for start in range(0, count, SPEC.block_tokens):
        place = start + tl.arange(0, SPEC.block_tokens)
        token = tl.load(queue + place, place < count, SPEC.vocab)
        real = token < SPEC.vocab
        starts = weights.weight + token.to(tl.int64)[:, None] * SPEC.weight_stride
        weight = tl.load(starts + column, real[:, None] & (column < SPEC.width), 0.0)
        state = tl.load(hidden + column, column < SPEC.depth, 0.0)
        if start + SPEC.block_tokens < count:
            place += SPEC.block_tokens
            later = tl.load(queue + place, place < count, 0).to(tl.int64)[:, None]
            LINE: tl.constexpr = 1024 // weights.weight.dtype.element_ty.primitive_bitwidth
            line = tl.arange(0, SPEC.block_width // LINE)[None, :] * LINE
            wanted = (place < count)[:, None] & (line < SPEC.width)
            prefetch_lines(weights.weight + later * SPEC.weight_stride + line, wanted, SPEC)
        dot = with_bias(tl.sum(widen(weight) * widen(state), 1), token, weights, SPEC)
        tl.store(logits + token, finish(dot, 0, logits.dtype.element_ty, SPEC), real)


@triton.jit
def _weigh_tail(
    upper: Row,
    rule: Rule,
    draw: Draw,
    part: tl.tensor,
    parts: tl.tensor,
    tails: tl.tensor,
    this: Round,
    SPEC: tl.constexpr,
) -> None:
    """Bound the mass and the best score under the threshold. The first round spares the noise.

    A listed token counts again if it has just been rescored to there, which only widens the bounds.
    """
    masses = tl.zeros((_TILE, GROUP), tl.float32)
    rivals = tl.full((_TILE,), -INF, tl.float32)
    for start in range(part * _TILE, SPEC.vocab_groups, parts * _TILE):
        group = start + tl.arange(0, _TILE)
        x = edited(upper, group, SPEC)
        drop = tl.where(x < rule.threshold, x - rule.top, -INF)
        masses += tl.exp2(drop * draw.filter_factor)
        if this.second != 0:
            noise = token_noise(draw.keys, group[:, None], tl.arange(0, GROUP)[None, :])
            rivals = tl.maximum(rivals, tl.max(drop * draw.factor - log2(noise), 1))
    tl.store(tails + part, tl.sum(masses))
    tl.store(tails + GROUP + part, tl.where(this.second != 0, tl.max(rivals, 0), INF))


@triton.jit
def _prove(
    index: tl.tensor,
    upper: Row,
    rule: Rule,
    draw: Draw,
    queue: tl.tensor,
    queued: tl.tensor,
    parts: tl.tensor,
    findings: Findings,
    this: Round,
    SPEC: tl.constexpr,
) -> None:
    """Add this program's tokens to the row's list. The last to do so tries to settle the row."""
    listed, place = findings.listed + index * MOST_LISTED, tl.arange(0, SPEC.most_queued)
    tokens = tl.load(queue + place, place < queued, 0)
    start = tl.atomic_add(findings.counts + index, queued, sem="relaxed")
    tl.store(listed + start + place, tokens, (place < queued) & (start + place < MOST_LISTED))
    tl.debug_barrier()
    if tl.atomic_add(findings.arrivals + index, 1, sem="acq_rel") == parts - 1:
        count, tails = tl.load(findings.counts + index), findings.tails + index * 2 * GROUP
        if not is_settled(upper, draw, rule.top, rule.threshold, listed, count, tails, parts, SPEC):
            if this.second != 0:
                tl.store(findings.dense, 1)
            else:
                turn = tl.atomic_add(findings.pending, 1, sem="relaxed")
                tl.store(findings.pending + 1 + turn, index)
        tl.debug_barrier()
        tl.store(findings.arrivals + index, 0)
        tl.store(findings.counts + index, 0)
