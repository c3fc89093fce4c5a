"""The one pass over the logits: each group's maximum, and whatever else the row's plan needs.

A group's mass is the sum of exp((x - maximum) / T). With the maximum, that is its logsumexp.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ..base.arguments import FeatureBuffers, Rows, Scratch
from ..base.compact import compact_groups, listed_groups
from ..base.constants import GROUP, INF, LARGEST, NO_GROUP, ROUTE
from ..base.prefetch import prefetch_lines
from ..base.primitives import (
    f32,
    group_sums,
    i32,
    log2,
    max_or_nan,
    noinline,
    opaque_copy,
    scatter,
    tokens_of,
)
from ..base.softmax import level_factors
from ..rows.edits import SPARSE, apply_bans, prefetch_edits, touched_groups
from ..rows.row import Row, fetch, note, values
from ..rows.settings import Filters, Plan, Settings, reported_temperature
from ..rows.tiles import fetch_tile, read_tile
from ..rows.watermark import LARGEST_GUMBEL, WatermarkKeys, group_words, least_watermark_noise

_PREFETCHED_GROUPS = tl.constexpr(512)


class Job(NamedTuple):
    """All that there is to know about a row before its logits are read."""

    settings: Settings
    filters: Filters
    plan: Plan
    watermark: WatermarkKeys
    scratch: Scratch
    buffers: FeatureBuffers


class TileRange(NamedTuple):
    """The tiles of a row that one program scans, by their first groups."""

    first: tl.tensor
    last: tl.tensor


@triton.jit
def own_tiles(rows: Rows, SPEC: tl.constexpr) -> tuple[tl.tensor, TileRange]:
    """This program's row, in 64 bits as a batch can pass 2^31 logits, and its tiles."""
    index, part = (tl.program_id(0) // rows.parts).to(tl.int64), tl.program_id(0) % rows.parts
    first = part * rows.tiles_per_part
    stop = tl.minimum(first + rows.tiles_per_part, tl.cdiv(rows.vocab, GROUP * SPEC.tile))
    return index, TileRange(first * SPEC.tile, (stop - 1) * SPEC.tile)


@triton.jit
def scan(row: Row, job: Job, fetched: tl.tensor, tiles: TileRange, SPEC: tl.constexpr) -> None:
    """Summarise these tiles, the last of which comes `fetched`.

    It goes backwards. Likely tokens have low ids, and so are still in the cache when reopened.
    """
    touched = i32(0)
    if SPEC.sparse_edits and job.plan.valid & ((row.edits.uses & SPARSE) != 0):
        touched = _list_touched(row, tiles, SPEC)
    for done in range(0, tl.where(job.plan.valid, tiles.last - tiles.first + 1, 0), SPEC.tile):
        first = tiles.last - done
        group = first + tl.arange(0, SPEC.tile)
        current = fetched
        if first > tiles.first:
            fetched = fetch_tile(row, first - SPEC.tile, not SPEC.sliced, SPEC)
        x, maximum = read_tile(row, group, current, SPEC)
        if SPEC.raw and job.plan.reported:
            if SPEC.edited:
                _store(job.buffers.raw_maxima, row, group, maximum)
            # Unpacked anew: one `x` for both uses would take a register for each logit.
            raw = (
                read_tile(row, group, opaque_copy(current), SPEC)[0]
                if current.dtype == tl.int32
                else x
            )
            _report(row, job, group, raw, maximum, f32(1), SPEC)
        if SPEC.bans and (row.edits.has_bans != 0) | (row.edits.forced >= 0):
            note(row, ROUTE.SCANNED_EDITS, SPEC)
            x = apply_bans(row.edits, group, tokens_of(group), x)
            maximum = max_or_nan(x, 1)
        _summarise(row, job, group, x, maximum, SPEC)
    if SPEC.sparse_edits and touched > 0:
        _rescan(row, job, row.listed + tiles.first, touched, SPEC)


@triton.jit
def rescan_row(row: Row, job: Job, SPEC: tl.constexpr) -> None:
    """For a row that was scanned without its bias and penalties."""
    touched = _list_touched(row, TileRange(i32(0), row.groups), SPEC)
    _rescan(row, job, row.listed, touched, SPEC)


@triton.jit
def _list_touched(row: Row, tiles: TileRange, SPEC: tl.constexpr) -> tl.tensor:
    every = tl.arange(0, SPEC.groups)
    own = (every >= tiles.first) & (every < tiles.last + SPEC.tile) & (every < SPEC.capacity)
    touched = touched_groups(row.edits, tl.where(own, every, NO_GROUP), SPEC)
    return compact_groups(row.listed + tiles.first, touched & (every < SPEC.capacity))


@noinline
def _rescan(row: Row, job: Job, listed: tl.tensor, count: tl.tensor, SPEC: tl.constexpr) -> None:
    """Summarise again, edited, the few groups that a bias or a penalty touches."""
    tl.debug_barrier()
    note(row, ROUTE.SCANNED_EDITS, SPEC)
    soon = listed_groups(listed, 0, count, _PREFETCHED_GROUPS)
    prefetch_lines(row.logits + soon * GROUP * row.stride, soon < row.groups, SPEC)
    prefetch_edits(row.edits, soon, SPEC)
    group = listed_groups(listed, 0, count, SPEC.span)
    fetched = fetch(row, group, SPEC)
    for done in range(0, count, SPEC.span):
        next_group = listed_groups(listed, done + SPEC.span, count, SPEC.span)
        following = fetch(row, next_group, SPEC)
        x = values(row, group, fetched, SPEC)
        _summarise(row, job, group, x, max_or_nan(x, 1), SPEC)
        group, fetched = next_group, following
    tl.debug_barrier()


@triton.jit
def _summarise(
    row: Row, job: Job, group: tl.tensor, x: tl.tensor, maximum: tl.tensor, SPEC: tl.constexpr
) -> None:
    plan, buffers = job.plan, job.buffers
    _store(job.scratch.maxima, row, group, maximum)
    if plan.weighed:
        levels = _levels(x, maximum, job.filters.temperature)
        weights = tl.exp2(levels)
        _store(job.scratch.masses, row, group, _masses(weights, maximum))
        if SPEC.filters and plan.moments:
            _store(buffers.moments, row, group, _moments(weights, levels, maximum))
    if SPEC.logprobs and not SPEC.raw and plan.reported:
        _report(row, job, group, x, maximum, reported_temperature(job.settings, SPEC), SPEC)
    if SPEC.filters and job.filters.top_n_sigma > 0:
        distance = tl.where(x > -INF, x - maximum[:, None], 0.0)
        _store(buffers.finite, row, group, tl.sum((x > -INF).to(tl.float32), 1))
        _store(buffers.sums, row, group, group_sums(distance))
        _store(buffers.squares, row, group, group_sums(distance * distance))
    if SPEC.watermark and job.watermark.active & ~plan.shortlisted & ~plan.greedy:
        # No one hash bounds a group's watermark noise, so the scan has to hash every token.
        note(row, ROUTE.WATERMARK, SPEC)
        log_noise = log2(least_watermark_noise(group_words(job.watermark, group)))
        max_gumbel = tl.max(_levels(x, maximum, job.settings.temperature) - log_noise, 1)
        _store(
            buffers.max_gumbels,
            row,
            group,
            tl.where(tl.abs(maximum) < INF, max_gumbel, LARGEST_GUMBEL),
        )


@triton.jit
def _report(
    row: Row,
    job: Job,
    group: tl.tensor,
    x: tl.tensor,
    maximum: tl.tensor,
    temperature: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    levels = _levels(x, maximum, temperature)
    weights = tl.exp2(levels)
    _store(job.buffers.report_masses, row, group, _masses(weights, maximum))
    if SPEC.entropy:
        _store(job.buffers.report_moments, row, group, _moments(weights, levels, maximum))


@triton.jit
def _levels(x: tl.tensor, maximum: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    unit, factor = level_factors(temperature, f32(INF))
    # Spread by way of three axes, or Triton may shuffle all of `x` into the maxima's layout.
    offset = tl.broadcast_to((-maximum * unit)[:, None, None], (x.shape[0], GROUP // 2, 2))
    return tl.fma(x, unit, tl.reshape(offset, x.shape)) * factor


@triton.jit
def _masses(weights: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    """Exact under a finite maximum and a normal temperature, and otherwise bounds from above."""
    return tl.where(tl.abs(maximum) < INF, group_sums(weights), GROUP)


@triton.jit
def _moments(weights: tl.tensor, levels: tl.tensor, maximum: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(maximum) < INF, group_sums(weights * tl.maximum(levels, -LARGEST)), 0.0)


@triton.jit
def _store(part: tl.tensor, row: Row, group: tl.tensor, summary: tl.tensor) -> None:
    scatter(part + row.summaries, group, summary, row.groups)
