"""Small top-k: gather the candidates, sort them, apply top-p, and take the Gumbel-max of those."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.constants import CANDIDATES, INF, ROUTE
from ..base.order import Cut
from ..base.primitives import i32, pack, unpack
from ..base.softmax import Scale, level, make_scale, weight
from ..cutoffs.acceptance import top_p_share
from ..rows.row import Row, logits_of, note
from ..rows.scores import Noise, best_of, score
from ..rows.settings import Settings
from ..summaries.gather import gather_from
from ..summaries.reduce import load_candidates, sort_candidates
from ..summaries.scan import Job
from ..summaries.thresholds import min_p_threshold

_UNIT = tl.constexpr(2.0**24)  # the peak's mass, so that 255 candidates sum to under 2^32
_MOST_GROUPS = tl.constexpr(100)  # on a model's logits, their tokens fit the list


class Scales(NamedTuple):
    """What follows from a row's peak."""

    filters: Scale
    draw: Scale
    min_p_logit: tl.tensor  # the least that min-p keeps; some orders apply it after top-p


@triton.jit
def make_scales(job: Job, peak: tl.tensor, threshold: tl.tensor) -> Scales:
    return Scales(
        make_scale(peak, job.filters.temperature),
        make_scale(peak, job.settings.temperature),
        min_p_threshold(job, peak, threshold),
    )


@triton.jit
def draw_from_shortlist(
    row: Row,
    settings: Settings,
    maxima: tl.tensor,
    scales: Scales,
    threshold: tl.tensor,
    mass: tl.tensor | None,
    noise: Noise,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Returns -1 if ties or crowded groups bring too many tokens to the threshold."""
    token, count = gather_from(row, maxima, threshold, SPEC)
    drawn = i32(-1)
    if count <= CANDIDATES:
        note(row, ROUTE.SHORTLIST, SPEC)
        x, token = in_order(row, logits_of(row, token, SPEC), token, count)
        drawn = draw_in_order(x, token, settings, scales, mass, noise, SPEC)
    return drawn


@triton.jit
def draw_from_nucleus(
    row: Row,
    settings: Settings,
    maxima: tl.tensor,
    scales: Scales,
    winner: Cut,
    mass: tl.tensor,
    noise: Noise,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Top-p alone, given the row's `mass`: sort all down to a race's winner, and draw.

    If top-p keeps the winner, it wins there again; and if not, the whole nucleus is in the list.
    Returns -1 if they are too many to sort.
    """
    drawn = i32(-1)
    if tl.sum((maxima >= winner.logit).to(tl.int32), 0) <= _MOST_GROUPS:
        token, count = gather_from(row, maxima, winner.logit, SPEC)
        if count <= CANDIDATES:
            note(row, ROUTE.NUCLEUS, SPEC)
            x, token = in_order(row, logits_of(row, token, SPEC), token, count)
            drawn = draw_in_order(x, token, settings, scales, mass, noise, SPEC)
    return drawn


@triton.jit
def in_order(
    row: Row, x: tl.tensor, token: tl.tensor, count: tl.tensor, INLINE: tl.constexpr = False
) -> tuple[tl.tensor, tl.tensor]:
    """Sort the first `count` of these logits and their distinct ids. The rest become -inf."""
    place = tl.arange(0, CANDIDATES)
    tl.debug_barrier()  # what was there has been read
    tl.store(row.candidates + place, pack(x, token), place < count)
    sort_candidates(row, count, INLINE)
    x, token = unpack(load_candidates(row, count))
    return tl.where(place < count, x, -INF), token


@triton.jit
def draw_in_order(
    x: tl.tensor,
    token: tl.tensor,
    settings: Settings,
    scales: Scales,
    mass: tl.tensor | None,
    noise: Noise,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """Top-p takes its share of `mass`, or of what top-k keeps if that is None."""
    rank = tl.arange(0, CANDIDATES)
    kept = rank < settings.top_k
    if settings.top_p < 1:
        weights = tl.fma(tl.where(kept, weight(x, scales.filters), 0.0), _UNIT, 0.5).to(tl.uint32)
        total = tl.sum(weights, 0).to(tl.float32) if mass is None else mass * _UNIT
        ahead = (tl.cumsum(weights, 0) - weights).to(tl.float32)
        kept &= (ahead < top_p_share(settings.top_p) * total) | (rank == 0)
    x = tl.where(kept & (x >= scales.min_p_logit), x, -INF)
    scores = score(x, level(x, scales.draw), token, scales.draw, noise, SPEC)
    return best_of(scores, token, SPEC)[1]
