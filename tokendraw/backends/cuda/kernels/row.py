"""One row's logits as the stages see them, and places in its order."""

from typing import NamedTuple

import triton
import triton.language as tl

from .edits import Edits, apply_bans, apply_sparse_edits, fetch_counts
from .primitives import (
    GROUP,
    INF,
    LARGEST,
    LN2,
    THREADS,
    level_factors,
    pinned,
    real,
    rounded_up,
    tokens_of,
    whole,
    widen,
)


class Row(NamedTuple):
    logits: tl.tensor
    stride: tl.tensor
    vocab: tl.tensor
    start: tl.tensor  # the ids that it has logits for: all, unless SPEC.sliced
    stop: tl.tensor
    readable: tl.tensor  # `stop`, rounded up to whole vectors where those are loaded
    groups: tl.tensor
    summaries: tl.tensor  # where its run starts in each part of the scratch that goes by group
    maxima: tl.tensor  # that part of the scratch
    listed: tl.tensor
    candidates: tl.tensor
    edits: Edits


class Fetched(NamedTuple):
    logits: tl.tensor
    counts: tl.tensor


class Scale(NamedTuple):
    peak: tl.tensor
    temperature: tl.tensor
    unit: tl.tensor
    factor: tl.tensor


class Cut(NamedTuple):
    """Stands for the tokens ahead of it: a higher logit, or the same and a lower id."""

    logit: tl.tensor
    token: tl.tensor


class Window(NamedTuple):
    """A run of the order: the tokens that are ahead of `stop` and not of `start`."""

    start: Cut
    stop: Cut


@triton.jit
def viewed(row: Row, maxima: tl.tensor, edits: Edits) -> Row:
    return Row(
        row.logits,
        row.stride,
        row.vocab,
        row.start,
        row.stop,
        row.readable,
        row.groups,
        row.summaries,
        maxima,
        row.listed,
        row.candidates,
        edits,
    )


@triton.jit
def sliced(row: Row, start: tl.tensor, stop: tl.tensor, SPEC: tl.constexpr) -> Row:
    """A row whose first column is the id `start`, and that is -inf outside `start` to `stop`.

    If it is aligned, `start` is a multiple of 8, and so is `stop` unless it is ragged.
    """
    readable = stop
    if SPEC.aligned:
        start, readable = (start >> 3) * 8, tl.cdiv(stop, 8) * 8
    return Row(
        row.logits - (start if SPEC.aligned else start * row.stride),
        row.stride,
        row.vocab,
        start,
        stop,
        readable,
        row.groups,
        row.summaries,
        row.maxima,
        row.listed,
        row.candidates,
        row.edits,
    )


@triton.jit
def held(place: tl.tensor, start: tl.tensor, stop: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return (place >= start) & (place < stop) if SPEC.sliced else place < stop


@triton.jit
def fetch_logits(row: Row, group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    token = tokens_of(group)
    place = row.logits + (token if SPEC.aligned else token * row.stride)
    return tl.load(place, held(token, row.start, row.readable, SPEC), -INF)


@triton.jit
def fetch(row: Row, group: tl.tensor, SPEC: tl.constexpr) -> Fetched:
    """Start loading these groups, [groups, 64], for `values`. NO_GROUP loads nothing."""
    logits = fetch_logits(row, group, SPEC)
    return Fetched(
        logits, fetch_counts(row.edits, group, tokens_of(group)) if SPEC.penalties else logits
    )


@triton.jit
def unedited_values(
    row: Row, group: tl.tensor, fetched: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    x = widen(fetched)
    if SPEC.aligned and SPEC.ragged:
        left = row.stop - group * GROUP
        x = tl.where(tl.arange(0, GROUP)[None, :] < left[:, None], x, -INF)
    return x


@triton.jit
def values(row: Row, group: tl.tensor, fetched: Fetched, SPEC: tl.constexpr) -> tl.tensor:
    """Fetched logits in float32 and edited, with -inf past the vocabulary."""
    x = unedited_values(row, group, fetched.logits, SPEC)
    return _edited(row, group, tokens_of(group), x, fetched.counts, SPEC)


@triton.jit
def _edited(
    row: Row,
    group: tl.tensor,
    token: tl.tensor,
    x: tl.tensor,
    counts: tl.tensor,
    SPEC: tl.constexpr,
) -> tl.tensor:
    if SPEC.sparse_edits:
        x = apply_sparse_edits(row.edits, group, token, x, counts, SPEC)
    if SPEC.bans:
        x = apply_bans(row.edits, group, token, x)
    return x


@triton.jit
def logits_of(row: Row, token: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    """The edited logits of a list of tokens, or of one. An id past the vocabulary gets -inf."""
    inside = held(token, row.start, row.stop, SPEC)
    fetched = tl.load(row.logits + token * row.stride, inside, -INF)
    counts = fetch_counts(row.edits, token >> 6, token) if SPEC.penalties else fetched
    return _edited(row, token >> 6, token, widen(fetched), counts, SPEC)


@triton.jit
def is_ahead(x: tl.tensor, token: tl.tensor, cut: Cut) -> tl.tensor:
    return (x > cut.logit) | ((x == cut.logit) & (token < cut.token))


@triton.jit
def is_inside(x: tl.tensor, token: tl.tensor, window: Window) -> tl.tensor:
    return is_ahead(x, token, window.stop) & ~is_ahead(x, token, window.start)


@triton.jit
def earlier(a: Cut, b: Cut) -> Cut:
    """Whichever cut has fewer tokens ahead of it."""
    first = is_ahead(a.logit, a.token, b)
    return Cut(tl.where(first, a.logit, b.logit), tl.where(first, a.token, b.token))


@triton.jit
def from_top(stop: Cut) -> Window:
    return Window(Cut(real(INF), whole(0)), stop)


@triton.jit
def in_window(x: tl.tensor, group: tl.tensor, window: Window, HAS_START: tl.constexpr) -> tl.tensor:
    """For [groups, 64]. Without HAS_START, the window is known to begin at the top."""
    lane, first = tl.arange(0, GROUP)[None, :], group[:, None] * GROUP
    inside = is_ahead(x, lane, Cut(window.stop.logit, window.stop.token - first))
    if HAS_START:
        inside &= ~is_ahead(x, lane, Cut(window.start.logit, window.start.token - first))
    return inside


@triton.jit
def reaches(maxima: tl.tensor, cut: Cut) -> tl.tensor:
    """Which groups may hold a token ahead of the cut."""
    return groups_reach(maxima, tl.arange(0, maxima.shape[0]), cut)


@triton.jit
def groups_reach(maxima: tl.tensor, group: tl.tensor, cut: Cut) -> tl.tensor:
    return is_ahead(maxima, group, Cut(cut.logit, ((cut.token - 1) >> 6) + 1))


@triton.jit
def load_summaries(
    part: tl.tensor, row: Row, stored: tl.tensor, other: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The row's run in a part of the scratch, or `other` throughout if it was not `stored`."""
    return summaries_of(part, row, tl.arange(0, SPEC.groups), stored, other, SPEC)


@triton.jit
def summaries_of(
    part: tl.tensor,
    row: Row,
    group: tl.tensor,
    stored: tl.tensor,
    other: tl.constexpr,
    SPEC: tl.constexpr,
) -> tl.tensor:
    """The same in another order, which moves groups only within runs of 256."""
    # Bounds that are known at compile time spare most runs a test, and the unused ones all work.
    place = tl.arange(0, SPEC.groups)
    inside = held(group, row.start >> 6, tl.cdiv(row.stop, GROUP), SPEC)
    if not SPEC.sliced:
        inside |= place < SPEC.capacity - THREADS
    inside &= tl.zeros_like(place) + stored != 0
    loaded = tl.load(part + row.summaries + group, inside, other)
    return tl.where(place < SPEC.capacity, loaded, other)


@triton.jit
def load_maxima(row: Row, SPEC: tl.constexpr) -> tl.tensor:
    return load_summaries(row.maxima, row, True, -INF, SPEC)


@triton.jit
def make_scale(peak: tl.tensor, temperature: tl.tensor) -> Scale:
    unit, factor = level_factors(temperature, peak)
    return Scale(peak, temperature, unit, factor)


@triton.jit
def level(x: tl.tensor, scale: Scale) -> tl.tensor:
    """(x - peak) / T in powers of two, and at most 0. So the peak's is 0 even when it is +inf."""
    offset = pinned(-tl.minimum(scale.peak, LARGEST) * scale.unit)
    return tl.minimum(tl.fma(x, scale.unit, offset) * scale.factor, 0.0)


@triton.jit
def weight(x: tl.tensor, scale: Scale) -> tl.tensor:
    """A token's mass, where the peak's is 1."""
    return tl.exp2(level(x, scale))


@triton.jit
def least_possible(peak: tl.tensor) -> tl.tensor:
    """The lowest logit that can be drawn: beside +inf, no finite one can."""
    return tl.where(peak == INF, INF, -LARGEST)


@triton.jit
def least_logit(peak: tl.tensor, temperature: tl.tensor, least_level: tl.tensor) -> tl.tensor:
    """The lowest float32 logit with at least this level."""
    drop = temperature.to(tl.float64) * (least_level * LN2).to(tl.float64)
    return rounded_up(peak.to(tl.float64) + drop)
