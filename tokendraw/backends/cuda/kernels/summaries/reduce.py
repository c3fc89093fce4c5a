"""Masked reductions over a window of the order, which open only the groups that reach it."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.bits import count_greater
from ..base.compact import compact_groups, listed_groups
from ..base.constants import CANDIDATES, INF, LARGEST
from ..base.order import Window, in_window, reaches
from ..base.primitives import (
    f32,
    false,
    from_fixed,
    group_sums,
    i32,
    noinline,
    opaque,
    pack,
    scatter,
    to_fixed,
    tokens_of,
)
from ..base.softmax import Scale, level
from ..rows.row import Row, fetch, load_maxima, values

_UNDER_ALL = tl.constexpr(-(2**63))

# What `reduce_window` does, beside counting. NARROW says that it expects few groups.
WEIGH, MOMENT, RANGE, GATHER, HAS_START, TYPICAL, NARROW = (
    tl.constexpr(1 << bit) for bit in range(7)
)


class Reduction(NamedTuple):
    tokens: tl.tensor
    mass: tl.tensor
    moment: tl.tensor  # the sum of weight * level
    least: tl.tensor
    most: tl.tensor


class Typical(NamedTuple):
    """Typical-p's order: if active, `window` goes by rising `|level - center|`, not by logit."""

    active: tl.tensor
    center: tl.tensor
    window: Window


@triton.jit
def reduce_window(
    row: Row,
    maxima: tl.tensor,
    scale: Scale,
    window: Window,
    typical: Typical,
    WORK: tl.constexpr,
    SPEC: tl.constexpr,
) -> Reduction:
    """GATHER stores as many tokens as fit in `row.candidates`, packed with twice their id.

    Under `typical`, the spare bit says that a token lies above the center.
    """
    SPAN: tl.constexpr = SPEC.span // 2 if NARROW & WORK else SPEC.span
    wanted = reaches(maxima, window.stop)
    if TYPICAL & WORK and typical.active:
        near = level(maxima, scale) - typical.center >= window.stop.logit
        wanted = near & reaches(maxima, typical.window.stop)
    listed = compact_groups(row.listed, wanted)

    counts = tl.zeros((SPAN,), tl.int32)
    mass, moment = tl.zeros((SPAN,), tl.int64), tl.zeros((SPAN,), tl.int64)
    least, most = tl.full((SPAN,), INF, tl.float32), tl.full((SPAN,), -INF, tl.float32)
    gathered = i32(0)
    group = listed_groups(row.listed, 0, listed, SPAN)
    next_group = listed_groups(row.listed, SPAN, listed, SPAN)
    fetched = fetch(row, group, SPEC)
    for done in range(0, listed, SPAN):
        following = fetch(row, next_group, SPEC)
        after_next = listed_groups(row.listed, done + 2 * SPAN, listed, SPAN)
        keys = values(row, group, fetched, SPEC)
        levels, tags = level(keys, scale), tokens_of(group) * 2
        if TYPICAL & WORK and typical.active:
            eligible = in_window(keys, group, typical.window, True)
            keys = tl.where(eligible, -tl.abs(levels - typical.center), -INF)
            tags += (levels > typical.center).to(tl.int32)
        # Held as numbers: there are too few predicate registers for a tile of flags.
        inside = opaque(in_window(keys, group, window, HAS_START & WORK).to(tl.int32))
        found = tl.sum(inside, 1)
        counts += found
        if WEIGH & WORK:
            weights = (tl.exp2(levels).to(tl.int32, bitcast=True) * inside).to(
                tl.float32, bitcast=True
            )
            mass += to_fixed(group_sums(weights))
            if MOMENT & WORK:
                moment += to_fixed(group_sums(weights * tl.maximum(levels, -LARGEST)))
        if RANGE & WORK:
            least = tl.minimum(least, tl.min(tl.where(inside != 0, keys, INF), 1))
            most = tl.maximum(most, tl.max(tl.where(inside != 0, keys, -INF), 1))
        if GATHER & WORK and gathered < CANDIDATES:
            before = gathered + tl.cumsum(found, 0) - found + CANDIDATES
            place = before[:, None] + tl.cumsum(inside, 1) - inside * (CANDIDATES + 1)
            scatter(row.candidates, place, pack(keys, tags), CANDIDATES)
            gathered += tl.sum(found, 0)
        group, next_group, fetched = next_group, after_next, following
    return Reduction(
        tl.sum(counts, 0),
        from_fixed(tl.sum(mass, 0)) if WEIGH & WORK else f32(0),
        from_fixed(tl.sum(moment, 0)) if MOMENT & WORK else f32(0),
        tl.min(least, 0) if RANGE & WORK else f32(0),
        tl.max(most, 0) if RANGE & WORK else f32(0),
    )


@noinline
def weigh_window(
    row: Row, scale: Scale, window: Window, SPEC: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A window's count, its mass, and its moment if the config has a use for that."""
    tl.debug_barrier()
    WORK: tl.constexpr = WEIGH | HAS_START * SPEC.filters | MOMENT * SPEC.moments
    found = reduce_window(row, load_maxima(row, SPEC), scale, window, by_logit(window), WORK, SPEC)
    tl.debug_barrier()
    return found.tokens, found.mass, found.moment


@triton.jit
def by_logit(window: Window) -> Typical:
    return Typical(false(), f32(0), window)


@triton.jit
def sort_candidates(row: Row, count: tl.tensor, INLINE: tl.constexpr = False) -> None:
    """Put the gathered tokens in order, by ranking each against all.

    INLINE saves 0.2 us, and adds about a second to the compile.
    """
    # Whole runs of 32 are compared, so the last is filled up with values under every token's.
    filler = count + tl.arange(0, 32)
    tl.store(row.candidates + filler, _UNDER_ALL, filler < CANDIDATES)
    if INLINE:
        tl.debug_barrier()
        _sort(row.candidates, count)
        tl.debug_barrier()
    else:
        _sort_noinline(row.candidates, count)


@noinline
def _sort_noinline(candidates: tl.tensor, count: tl.tensor) -> None:
    tl.debug_barrier()
    _sort(candidates, count)
    tl.debug_barrier()


@triton.jit
def _sort(candidates: tl.tensor, count: tl.tensor) -> None:
    if count <= CANDIDATES // 4:
        _rank(candidates, count, CANDIDATES // 4)
    elif count <= CANDIDATES // 2:
        _rank(candidates, count, CANDIDATES // 2)
    else:
        _rank(candidates, count, CANDIDATES)


@triton.jit
def _rank(candidates: tl.tensor, count: tl.tensor, SIZE: tl.constexpr) -> None:
    """Four threads share each one's comparisons."""
    place = tl.arange(0, SIZE)
    own = tl.load(candidates + place, place < count, _UNDER_ALL)
    ahead = tl.zeros((SIZE, 4), tl.int32)
    for start in range(0, count, 32):
        for part in tl.static_range(0, 32, 4):
            others = tl.load(candidates + start + (part + tl.arange(0, 4)))
            ahead = count_greater(ahead, others[None, :], own[:, None])
    rank = tl.sum(ahead, 1)
    tl.debug_barrier()
    scatter(candidates, tl.where(place < count, rank, count), own, count)


@triton.jit
def load_candidates(row: Row, count: tl.tensor) -> tl.tensor:
    place = tl.arange(0, CANDIDATES)
    return tl.load(row.candidates + place, place < count, 0)
