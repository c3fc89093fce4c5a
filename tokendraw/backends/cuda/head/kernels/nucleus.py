"""Whether top-p's winner is the same for every mass that the tail may have.

A row has listed and rescored each token whose upper bound reaches a threshold. The rest is tail.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...kernels.base.constants import ABSENT, GROUP, INF, LOG2E, NO_ID
from ...kernels.base.order import Cut, is_ahead
from ...kernels.base.primitives import f32, false, i32, log2, pack, unpack
from ...kernels.rows.noise import Keys, token_noise
from ...kernels.rows.row import Row, logits_of
from ...kernels.rows.settings import Settings
from .arguments import MOST_LISTED

MARGIN = tl.constexpr(2.0**-12)  # on a level or a score: far more than the sampler's rounding
_MASS_MARGIN = tl.constexpr(2.0**-14)
_CHUNK = tl.constexpr(1024)
_MOST_PIVOTS = tl.constexpr(32)


class Draw(NamedTuple):
    """A row's settings, as the screen uses them."""

    keys: Keys
    factor: tl.tensor  # from a difference of logits to a level
    filter_factor: tl.tensor  # the same at the temperature that the filters see
    top_p: tl.tensor
    least_drop: tl.tensor  # min-p keeps all that is less far under the peak than this,
    most_drop: tl.tensor  # and nothing that is further than this


@triton.jit
def make_draw(settings: Settings, keys: Keys, SPEC: tl.constexpr) -> Draw:
    factor = LOG2E / settings.temperature
    filter_factor = f32(LOG2E) if SPEC.temperature_late else factor
    drop = -tl.log2(settings.min_p)
    least, most = (drop - MARGIN) / filter_factor, (drop + MARGIN) / filter_factor
    return Draw(keys, factor, filter_factor, settings.top_p, least, most)


@triton.jit
def is_settled(
    row: Row,
    draw: Draw,
    top: tl.tensor,
    threshold: tl.tensor,
    listed: tl.tensor,
    count: tl.tensor,
    tails: tl.tensor,
    parts: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Walks from pivot to pivot, as the sampler does. The tail's levels are from `top`."""
    part = tl.arange(0, GROUP)
    tail = tl.sum(tl.load(tails + part, part < parts, 0.0), 0)
    rival = tl.max(tl.load(tails + GROUP + part, part < parts, -INF), 0)
    cut, stop = Cut(threshold, i32(NO_ID)), Cut(f32(-INF), i32(0))
    fits, count = count <= MOST_LISTED, tl.where(count <= MOST_LISTED, count, 0)
    peaks = tl.full((_CHUNK,), -INF, tl.float32)
    for start in range(0, count, _CHUNK):
        peaks = tl.maximum(peaks, _load(row, listed, start, count, SPEC)[1])
    peak = tl.max(peaks, 0)
    tail *= tl.exp2((top - peak) * draw.filter_factor)
    rival += (top - peak) * draw.factor

    # The first cut is the threshold, and each later one the best token ahead of the last.
    score, settled, walking, pivots = f32(-INF), false(), fits & (peak < INF), i32(0)
    while walking:
        masses_ahead, masses = tl.zeros((_CHUNK,), tl.float32), tl.zeros((_CHUNK,), tl.float32)
        best, behind = tl.full((_CHUNK,), -(2**63), tl.int64), tl.full((_CHUNK,), -INF, tl.float32)
        for start in range(0, count, _CHUNK):
            token, x = _load(row, listed, start, count, SPEC)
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
    return settled


@triton.jit
def _load(
    row: Row, listed: tl.tensor, start: tl.tensor, count: tl.tensor, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    place = start + tl.arange(0, _CHUNK)
    token = tl.load(listed + place, place < count, ABSENT)
    return token, logits_of(row, token, SPEC)
