"""Skips the screen for a while where it keeps failing: such a call costs more than the matmul."""

import triton
import triton.language as tl

from .....interface import quantised
from ...kernels.base.arguments import Rows
from ...kernels.rows.settings import MIN_P, TEMPERATURE, TOP_K, TOP_P
from .arguments import MOST_ROWS, Findings, Round
from .staleness import SWEEP

MOST_STRIKES, SKIPS = tl.constexpr(quantised.MOST_STRIKES), tl.constexpr(quantised.SKIPS)
_ODD = tl.constexpr(0x21F0AAAD)


@triton.jit
def start_call(rows: Rows, count: tl.tensor, findings: Findings, SPEC: tl.constexpr) -> None:
    """Count the last call's outcome, and decide on this one. Other settings get a fresh start."""
    kind = _hash_settings(rows, count)
    failed = is_dense(findings, 3) | (tl.load(findings.backoff + 3) > SPEC.budget)
    strikes, skips = tl.load(findings.backoff), tl.load(findings.backoff + 1)
    stale, turn = tl.load(findings.dense + 3), tl.load(findings.sweep)
    if kind != tl.load(findings.backoff + 2):
        strikes, skips = strikes * 0, skips * 0
    elif skips > 0:
        skips -= 1
    else:
        strikes = tl.minimum(tl.maximum(strikes + tl.where(failed, 2, -1), 0), MOST_STRIKES)
        skips = tl.where(strikes == MOST_STRIKES, SKIPS, 0)
    tl.debug_barrier()
    tl.store(findings.backoff, strikes)
    tl.store(findings.backoff + 1, skips)
    tl.store(findings.backoff + 2, kind)
    tl.store(findings.backoff + 3, 0)
    stage = tl.arange(0, 4)
    tl.store(findings.dense + stage, tl.where(stage == 0, skips | stale, 0), stage < 3)
    tl.store(findings.sweep, (turn + 1) % SWEEP, skips == 0)
    tl.store(findings.pending, 0)
    tl.store(findings.pool, 0)


@triton.jit
def spend(tokens: tl.tensor, this: Round, findings: Findings) -> None:
    """The second round has few programs at work, so its tokens take longer."""
    tl.atomic_add(findings.backoff + 3, tokens * (1 + 3 * this.second), sem="relaxed")


@triton.jit
def _hash_settings(rows: Rows, count: tl.tensor) -> tl.tensor:
    """It stays the same as like requests come and go, until the batch halves or doubles."""
    index = tl.arange(0, MOST_ROWS)
    slot = tl.load(rows.slots + index, index < count, -1)
    given = tl.where((slot >= 0) & (slot < rows.slot_count), rows.given, 0)
    temperature = tl.load(rows.temperature + slot, (given & TEMPERATURE) != 0, 0)
    top_p = tl.load(rows.top_p + slot, (given & TOP_P) != 0, 0)
    min_p = tl.load(rows.min_p + slot, (given & MIN_P) != 0, 0)
    mixed = tl.load(rows.top_k + slot, (given & TOP_K) != 0, 0).to(tl.uint32)
    mixed = mixed * _ODD + temperature.to(tl.uint32, bitcast=True)
    mixed = mixed * _ODD + top_p.to(tl.uint32, bitcast=True)
    mixed = mixed * _ODD + min_p.to(tl.uint32, bitcast=True)
    return tl.max(mixed, 0).to(tl.int32) ^ rows.parts


@triton.jit
def is_dense(findings: Findings, STAGES: tl.constexpr) -> tl.tensor:
    """Whether one of the first stages has asked for every logit.

    A kernel must not read its own stage's flag: its warps could disagree, and hang at a barrier.
    """
    asked = tl.load(findings.dense)
    for stage in tl.static_range(1, STAGES):
        asked |= tl.load(findings.dense + stage)
    return asked != 0
