"""Summarises a row's bounds again, with its edits."""

import triton
import triton.language as tl

from ...kernels.base.arguments import FeatureBuffers, OptionalInputs, Rows, Scratch, State
from ...kernels.base.constants import GROUP, INF
from ...kernels.base.primitives import tokens_of
from ...kernels.rows.edits import SPARSE
from ...kernels.rows.settings import load_settings
from .arguments import Bounds, Findings
from .backoff import is_dense
from .common import edited, let_next_start, open_bounds, wait_for_last, with_lane

TILE = tl.constexpr(64)  # groups


@triton.jit
def survey_kernel(
    bounds: Bounds,
    findings: Findings,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    SPEC: tl.constexpr,
) -> None:
    let_next_start(SPEC)
    index, first = (tl.program_id(0) % bounds.rows).to(tl.int64), tl.program_id(0) // bounds.rows
    settings = load_settings(index, rows, state, SPEC)
    lower, upper = open_bounds(index, bounds, settings, scratch, state, optional, buffers, SPEC)
    wait_for_last(SPEC)
    if is_dense(findings, 1):
        return
    edits = upper.edits
    if ((edits.uses & SPARSE) != 0) | (edits.has_bans != 0) | (edits.forced >= 0):
        group = first * TILE + tl.arange(0, TILE)
        low, high = edited(lower, group, SPEC), edited(upper, group, SPEC)
        lows, inside = findings.lows + index * SPEC.entries, group < SPEC.vocab_groups
        if first == 0:
            tl.store(lows + tokens_of(group), low, tokens_of(group) < SPEC.singles)
        best = tl.max(with_lane(low, tl.arange(0, GROUP)[None, :]), 1)
        tl.store(lows + SPEC.singles + group, best, inside & (group >= SPEC.singles // GROUP))
        highest = tl.max(tl.where(high == high, high, INF), 1)
        tl.store(findings.highs + index * SPEC.entries + group, highest, inside)
