"""Whether top-p's winner is the same for every mass that the tail may have.

A row has rescored and listed the tokens that its `Rule` wants. The rest is the tail.
"""

import triton
import triton.language as tl

from ...kernels.base.constants import ABSENT, GROUP, INF, NO_ID, THREADS
from ...kernels.base.order import Cut, is_ahead
from ...kernels.base.primitives import f32, false, i32, log2, pack, unpack, widen
from ...kernels.rows.noise import token_noise
from ...kernels.rows.row import Row, logits_of
from .arguments import MOST_LISTED, Findings, Round
from .common import edited, narrow
from .selection import MARGIN, Draw, Rule

_MASS_MARGIN = tl.constexpr(2.0**-14)
_TILE = tl.constexpr(128)  # groups
_CHUNK = tl.constexpr(512)
_MOST_PIVOTS = tl.constexpr(32)
_LEAD = tl.constexpr(64.0)  # levels


@triton.jit
def prove(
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
    """Add this program's share to the list and the tail. The last to do so settles the row."""
    part, shares = tl.program_id(0) % parts, findings.shares + index * 2 * GROUP
    listed = findings.listed + index * MOST_LISTED
    first = tl.atomic_add(findings.counts + index, queued, sem="relaxed")
    peaks = tl.full((THREADS,), -INF, tl.float32)
    for start in range(0, queued, THREADS):
        place = start + tl.arange(0, THREADS)
        token = tl.load(queue + place, place < queued, ABSENT)
        x = logits_of(upper, token, SPEC)
        peaks = tl.maximum(peaks, x)
        fits = (place < queued) & (first + place < MOST_LISTED)
        tl.store(listed + first + place, pack(x, token), fits)
    tl.store(shares + part, _weigh_tail(upper, rule, draw, part, parts, SPEC))
    tl.store(shares + GROUP + part, tl.max(peaks, 0))
    tl.debug_barrier()
    if tl.atomic_add(findings.arrivals + index, 1, sem="acq_rel") == parts - 1:
        count, each = tl.load(findings.counts + index), tl.arange(0, GROUP)
        tail = tl.sum(tl.load(shares + each, each < parts, 0.0), 0)
        peak = tl.max(tl.load(shares + GROUP + each, each < parts, -INF), 0)
        winner = _sure_winner(upper, rule, draw, peak, tail, listed, count, SPEC)
        if winner >= 0:
            _give_lead(upper.logits + winner, draw)
        elif this.second != 0:
            tl.store(findings.dense + 2, 1)
        else:
            turn = tl.atomic_add(findings.pending, 1, sem="relaxed")
            tl.store(findings.pending + 1 + turn, index)
        tl.debug_barrier()
        tl.store(findings.arrivals + index, 0)
        tl.store(findings.counts + index, 0)


@triton.jit
def _give_lead(logit: tl.tensor, draw: Draw) -> None:
    """A winner that is raised still wins, and the sampler then need not seek the cut-off again."""
    tl.debug_barrier()
    raised = widen(tl.load(logit)) + _LEAD / draw.factor
    tl.store(logit, narrow(raised, logit.dtype.element_ty))


@triton.jit
def _weigh_tail(
    upper: Row, rule: Rule, draw: Draw, part: tl.tensor, parts: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """The most mass under the threshold. A listed token may count again, which is safe."""
    masses = tl.zeros((_TILE,), tl.float32)
    for start in range(part * _TILE, SPEC.vocab_groups, parts * _TILE):
        x = edited(upper, start + tl.arange(0, _TILE), SPEC)
        drop = tl.where(x < rule.threshold, x - rule.top, -INF)
        masses += tl.sum(tl.exp2(drop * draw.filter_factor), 1)
    return tl.sum(masses, 0)


@triton.jit
def _sure_winner(
    row: Row,
    rule: Rule,
    draw: Draw,
    peak: tl.tensor,
    tail: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The token that wins whatever the tail weighs, or -1.

    It walks from pivot to pivot, as the sampler does. No token in the tail scores over the bar.
    """
    tail *= tl.exp2((rule.top - peak) * draw.filter_factor)
    rival = rule.bar + (rule.top - peak) * draw.factor

    # The first cut is the threshold, and each later one the best token ahead of the last.
    cut, stop = Cut(rule.threshold, i32(NO_ID)), Cut(f32(-INF), i32(0))
    score, settled, pivots = f32(-INF), false(), i32(0)
    walking = (count <= MOST_LISTED) & (peak < INF)
    while walking:
        masses_ahead, masses = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
        best, behind = tl.full((_CHUNK,), -(2**63), tl.int64), tl.full((_CHUNK,), -INF, tl.float32)
        for start in range(0, count, _CHUNK):
            place = start + tl.arange(0, _CHUNK)
            x, token = unpack(tl.load(listed + place, place < count, 0))
            x = tl.where(place < count, x, -INF)
            weight, first = tl.exp2((x - peak) * draw.filter_factor), is_ahead(x, token, cut)
            noise = token_noise(draw.keys, token >> 6, token & (GROUP - 1))
            scores = (x - peak) * draw.factor - log2(noise)
            masses_ahead, masses = masses_ahead + tl.where(first, weight, 0.0), masses + weight
            best = tl.maximum(best, pack(tl.where(first, scores, -INF), token))
            between = ~first & is_ahead(x, token, stop) & (token != cut.token)
            behind = tl.maximum(behind, tl.where(between, scores, -INF))
        ahead, mass = tl.sum(masses_ahead, 0), tl.sum(masses, 0)
        cut_off = ahead > draw.top_p * (mass + tail) * (1 + _MASS_MARGIN)
        if cut_off | (cut.logit < peak - draw.most_drop):
            stop, rival = cut, f32(-INF)
        elif pivots > 0:
            kept = ahead < draw.top_p * mass * (1 - _MASS_MARGIN)
            kept = kept & (cut.logit > peak - draw.least_drop) | (cut.logit == peak) & (ahead == 0)
            settled = kept & (score > tl.maximum(tl.max(behind, 0), rival) + MARGIN)
            walking = false()
        if walking:
            score, winner = unpack(tl.max(best, 0))
            cut, pivots = Cut(logits_of(row, winner, SPEC), winner), pivots + 1
            walking = (score > -INF) & (pivots < _MOST_PIVOTS)
    return tl.where(settled, cut.token, -1)
