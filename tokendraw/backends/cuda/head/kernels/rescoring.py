"""Chooses the tokens that each row needs, and rescores them. Top-p may need a second round."""

import triton
import triton.language as tl

from ...kernels.base.arguments import FeatureBuffers, OptionalInputs, Rows, Scratch, State
from ...kernels.base.constants import INF, PURPOSE
from ...kernels.rows.noise import noise_keys
from ...kernels.rows.settings import load_settings
from .arguments import Bounds, Findings, Round, States, Weights
from .backoff import is_dense, spend
from .common import let_next_start, open_bounds, wait_for_last
from .exact import pool_queue, rescore_queue
from .nucleus import prove
from .selection import make_draw, make_rule, select

_MOST_TURNS = tl.constexpr(3)  # of the second round; more take longer than the matmul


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
    part, own = program % rows.parts, program // rows.parts
    skipped, failed = is_dense(findings, 1), findings.dense + 1 + this.second
    if skipped | (this.second != 0):
        wait_for_last(SPEC)
        count = tl.load(findings.pending)
        if skipped:
            return
        if is_dense(findings, 2) | (count > _MOST_TURNS * this.side_by_side):
            tl.store(failed, 1)
            return
    for turn in range(own, count, this.side_by_side):
        index = tl.load(findings.pending + 1 + turn, this.second != 0, turn).to(tl.int64)
        settings = load_settings(index, rows, state, SPEC)
        upper = open_bounds(index, bounds, settings, scratch, state, optional, buffers, SPEC)[1]
        draw = make_draw(settings, noise_keys(settings, PURPOSE.DRAW), SPEC)
        wait_for_last(SPEC)
        if settings.valid:
            entry, group = tl.arange(0, SPEC.entries), tl.arange(0, SPEC.groups)
            lows, highs = (
                findings.lows + index * SPEC.entries,
                findings.highs + index * SPEC.entries,
            )
            lows = tl.load(lows + entry, entry < SPEC.singles + SPEC.vocab_groups, -INF)
            highs = tl.load(highs + group, group < SPEC.vocab_groups, -INF)
            rule = make_rule(lows, highs, settings, draw, this, SPEC)
            opened = findings.opened + program * SPEC.entries
            queue = findings.queues + program * SPEC.most_queued
            queued = select(upper, highs, rule, draw, part, rows.parts, opened, queue, SPEC)
            if queued > SPEC.most_queued:
                tl.store(failed, 1)
                queued = 0
            if (this.pooled != 0) & ~rule.by_mass:
                pool_queue(index, queue, queued, findings, SPEC)
            else:
                rescore_queue(index, queue, queued, failed, weights, states, bounds, findings, SPEC)
            spend(queued, this, findings)
            if rule.by_mass:
                tl.debug_barrier()
                prove(index, upper, rule, draw, queue, queued, rows.parts, findings, this, SPEC)
            tl.debug_barrier()
