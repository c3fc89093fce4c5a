"""From one row's group summaries to its token."""

import triton
import triton.language as tl

from ....interface.result import Status
from .filters import Bracket, first_bracket, judge, min_p_floor, top_k_floor
from .noise import draw_keys
from .primitives import INF, NO_ID, level_factors, max_or_nan, widen
from .race import first_in_order, race
from .row import Cut, Row, Scale, Settings, weight

_OK = tl.constexpr(int(Status.OK))
_NAN = tl.constexpr(int(Status.NAN))
_EMPTY = tl.constexpr(int(Status.EMPTY))
_INVALID = tl.constexpr(int(Status.INVALID))


@triton.jit
def resolve(
    row: Row, settings: Settings, CAPACITY: tl.constexpr, LANES: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The row's token and status."""
    group = tl.arange(0, triton.next_power_of_2(CAPACITY))
    # Other programs wrote the summaries, so the loads go past this multiprocessor's cache.
    scanned = tl.where(settings.valid, row.groups, 0)
    weighed = tl.where(settings.filtered, scanned, 0)
    maxima = tl.load(row.maxima + group, group < scanned, -INF, cache_modifier=".cg")
    masses = tl.load(row.masses + group, group < weighed, 0.0, cache_modifier=".cg")
    # A bound known at compile time lets the compiler drop the work on most of the unused groups.
    maxima = tl.where(group < CAPACITY, maxima, -INF)
    masses = tl.where(group < CAPACITY, masses, 0.0)
    peak = max_or_nan(maxima, 0)

    status = tl.where(peak != peak, _NAN, tl.where(peak == -INF, _EMPTY, _OK))
    status = tl.where(settings.valid, status, tl.where(settings.padding, _OK, _INVALID))
    token = tl.zeros((), tl.int32)
    if peak > -INF:
        if settings.greedy:
            token = first_in_order(row, maxima, peak)
        else:
            token = _draw(row, settings, maxima, masses, peak, CAPACITY, LANES)
    return token, status


@triton.jit
def _draw(
    row: Row,
    settings: Settings,
    maxima: tl.tensor,
    masses: tl.tensor,
    peak: tl.tensor,
    CAPACITY: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    """Race without top-k and top-p. While they turn the winner down, race those ahead of it.

    The noise stays the same, so the last winner is the support's own. The field shrinks each
    time, by half its mass on average, and the first token is always kept.
    """
    keys = draw_keys(settings.seed, settings.step, settings.sample_index)
    unit, factor = level_factors(settings.temperature, peak)
    scale = Scale(peak, unit, factor)
    floor = min_p_floor(settings, peak)
    bracket = Bracket(tl.zeros((), tl.float32), tl.zeros((), tl.float32))
    if settings.filtered:
        if settings.top_k < row.vocab:
            floor = top_k_floor(maxima, peak, settings.top_k, floor)
        masses *= weight(maxima, scale)
        bracket = first_bracket(settings, maxima, masses, scale, floor, row.vocab)

    cut = Cut(floor, tl.full((), NO_ID, tl.int32))
    kept = False
    while not kept:
        token = race(row, maxima, scale, keys, cut, CAPACITY, LANES)
        kept = settings.filtered == 0
        cut = Cut(cut.logit, token)
        if settings.filtered:
            cut = Cut(widen(tl.load(row.logits + token * row.stride)), token)
            kept, bracket = judge(row, settings, maxima, masses, scale, floor, bracket, cut)
    return cut.token
