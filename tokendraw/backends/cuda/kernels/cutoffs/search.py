"""Finds exactly where a count or a mass runs out in a window of the order."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.constants import CANDIDATES, LARGEST, NO_ID
from ..base.order import Cut, Window, earlier, is_ahead
from ..base.primitives import f32, from_fixed, i32, noinline, to_fixed, unpack
from ..base.softmax import Scale, level, weight
from ..rows.row import Row, load_maxima
from ..summaries.reduce import (
    GATHER,
    HAS_START,
    RANGE,
    Typical,
    load_candidates,
    reduce_window,
    sort_candidates,
)
from ..summaries.thresholds import top_k_threshold

_MOST_HINTED = tl.constexpr(96)  # a hint that more groups reach would overfill the candidates


class Band(NamedTuple):
    """At most 256 successive tokens, sorted in `row.candidates`, and what is ahead of them."""

    tokens: tl.tensor
    start: Cut
    tokens_ahead: tl.tensor
    mass_ahead: tl.tensor


class Selection(NamedTuple):
    last: Cut  # the last token kept; under `Typical`, its logit is minus its distance
    tokens: tl.tensor
    mass: tl.tensor


@noinline
def find_band(
    row: Row,
    scale: Scale,
    window: Window,
    typical: Typical,
    most_tokens: tl.tensor,
    limit: tl.tensor,
    hint: tl.tensor,
    WORK: tl.constexpr,
    SPEC: tl.constexpr,
) -> Band:
    """The band in which the window's tokens reach `most_tokens`, or their mass `limit`.

    Pivots go down by the groups' maxima until one holds enough, and then bisect: by logit, and
    among equal logits by id. Each bisection halves a range of floats or of ids, or finds its ends.
    The band goes down to the logit `hint` too, if that is cheap.
    """
    tl.debug_barrier()
    maxima = load_maxima(row, SPEC)
    start, stop = window.start, window.stop
    tokens_ahead, mass_ahead = i32(0), f32(0)
    reach = tl.where(most_tokens < row.vocab, most_tokens, 48)
    hinted = tl.sum((maxima >= hint).to(tl.int32), 0)
    left = i32(-1)  # the number of tokens from start to stop, once a pivot has held enough
    least, most = f32(0), f32(0)
    pivot = stop
    searching = True
    while searching:
        if left < 0:
            threshold = hint
            if (hinted < reach) | (hinted > _MOST_HINTED):
                threshold = top_k_threshold(maxima, scale.peak, reach, f32(-LARGEST))
            if typical.active:
                threshold = tl.maximum(
                    tl.minimum(level(threshold, scale) - typical.center, 0.0), -LARGEST
                )
            pivot = stop
            if reach < row.groups:
                pivot = earlier(Cut(threshold, i32(NO_ID)), stop)
            reach = tl.minimum(tl.maximum(reach * 8, _MOST_HINTED + 1), row.groups)
        found = reduce_window(
            row,
            maxima,
            scale,
            Window(start, pivot),
            typical,
            GATHER | RANGE | HAS_START | WORK,
            SPEC,
        )
        enough = (tokens_ahead + found.tokens >= most_tokens) | (mass_ahead + found.mass >= limit)
        at_stop = (pivot.logit == stop.logit) & (pivot.token == stop.token)
        if at_stop | (enough & (found.tokens > 0)):
            stop, left, least, most = pivot, found.tokens, found.least, found.most
            searching = left > CANDIDATES
        else:
            if is_ahead(start.logit, start.token, pivot):
                start = pivot
            tokens_ahead += found.tokens
            mass_ahead += found.mass
            left = tl.where(left < 0, left, left - found.tokens)
            most = tl.minimum(most, pivot.logit)
        pivot = stop
        if (left > CANDIDATES) & (found.tokens > 0):
            pivot = _between(start, stop, least, most, row.vocab)
    sort_candidates(row, left)
    tl.debug_barrier()
    return Band(left, start, tokens_ahead, mass_ahead)


@triton.jit
def _between(start: Cut, stop: Cut, least: tl.tensor, most: tl.tensor, vocab: tl.tensor) -> Cut:
    middle = 0.5 * least + 0.5 * most
    low = tl.where(start.logit == least, start.token, 0)
    high = tl.where(stop.logit == least, tl.minimum(stop.token, vocab), vocab)
    tied = least >= most
    logit = tl.where(tied, least, tl.where(middle > least, middle, most))
    return Cut(logit, tl.where(tied, low + (high - low) // 2, NO_ID))


@triton.jit
def select(
    row: Row, band: Band, scale: Scale, typical: Typical, most_tokens: tl.tensor, limit: tl.tensor
) -> Selection:
    """Keep up to `most_tokens`, while the mass ahead is under `limit`. The first always stays."""
    packed = load_candidates(row, band.tokens)
    keys, tag = unpack(packed)
    place = tl.arange(0, CANDIDATES)
    weights = weight(keys, scale)
    if typical.active:
        weights = tl.exp2(typical.center + tl.where((tag & 1) != 0, -keys, keys))
    mass = to_fixed(tl.where(place < band.tokens, weights, 0.0))
    under = band.mass_ahead + from_fixed(tl.cumsum(mass, 0) - mass) < limit
    kept = (under & (place < tl.minimum(band.tokens, most_tokens - band.tokens_ahead))) | (
        place == 0
    )
    logit, last_tag = unpack(tl.min(tl.where(kept, packed, 2**63 - 1), 0))
    # An empty band means that the window ran out ahead of it.
    empty = band.tokens == 0
    last = Cut(
        tl.where(empty, band.start.logit, logit),
        tl.where(empty, band.start.token - 1, last_tag >> 1),
    )
    tokens = band.tokens_ahead + tl.minimum(tl.sum(kept.to(tl.int32), 0), band.tokens)
    return Selection(last, tokens, band.mass_ahead + from_fixed(tl.sum(tl.where(kept, mass, 0), 0)))
