"""Opens a slice as a `Row` under global ids, scans it, and reads single logits from it."""

import triton
import triton.language as tl

from ..kernels.arguments import Extras, FeatureScratch, Logits, Rows, Scratch, State
from ..kernels.columns import FACT
from ..kernels.draw import open_row
from ..kernels.edits import load_edits
from ..kernels.primitives import GROUP, NO_ID, unpack, whole
from ..kernels.row import Cut, Row, Scale, Window, make_scale, sliced, viewed
from ..kernels.scan import Job, Share, scan
from ..kernels.settings import Plan, Settings, load_filters, load_settings
from ..kernels.tiles import fetch_tile
from ..kernels.watermark import load_mark
from .arguments import Part, Task


@triton.jit
def open_slice(
    index: tl.tensor,
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    extras: Extras,
    more: FeatureScratch,
    part: Part,
    SPEC: tl.constexpr,
) -> tuple[Row, Settings]:
    offset = index * logits.row_stride
    row = open_row(logits.start, offset, logits.column_stride, index, rows.vocab, scratch, SPEC)
    row = sliced(row, part.start, part.stop, SPEC)
    settings = load_settings(index, rows, state, SPEC)
    if SPEC.edited:
        edits = load_edits(index, settings, rows.vocab, state, extras, more, SPEC)
        row = viewed(row, row.maxima, edits)
    return row, settings


@triton.jit
def make_job(
    index: tl.tensor,
    settings: Settings,
    scratch: Scratch,
    state: State,
    more: FeatureScratch,
    SPEC: tl.constexpr,
) -> Job:
    """Under this plan a scan stores the exact maxima and nothing else, and a race needs no more."""
    no = whole(0) != 0
    plan = Plan(
        valid=settings.valid,
        greedy=no,
        exact=no,
        shortlisted=whole(1) != 0,
        judged=no,
        supported=no,
        weighed=no,
        moments=no,
        logprobs=whole(-1),
        reported=no,
    )
    filters, mark = load_filters(settings, state, SPEC), load_mark(index, more, SPEC)
    return Job(settings, filters, plan, mark, scratch, more)


@triton.jit
def load_window(task: Task, index: tl.tensor) -> Window:
    """It is empty unless its start has a logit above -inf."""
    first, first_token = unpack(tl.load(task.window + 2 * index))
    last, last_token = unpack(tl.load(task.window + 2 * index + 1))
    return Window(Cut(first, first_token), Cut(last, last_token + 1))


@triton.jit
def filter_scale(peak: tl.tensor, settings: Settings, part: Part) -> Scale:
    heated = (part.heated != 0) & (settings.temperature > 0)
    return make_scale(peak, tl.where(heated, settings.temperature, 1.0))


@triton.jit
def scan_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    extras: Extras,
    more: FeatureScratch,
    part: Part,
    task: Task,
    SPEC: tl.constexpr,
) -> None:
    index = (tl.program_id(0) // rows.parts).to(tl.int64)
    first = tl.program_id(0) % rows.parts * rows.tiles_per_part
    tiles = tl.maximum(tl.cdiv(tl.cdiv(part.stop, GROUP) - (part.start >> 6), SPEC.tile), 1)
    last = tl.minimum(first + rows.tiles_per_part, tiles) - 1
    share = Share((part.start >> 6) + first * SPEC.tile, (part.start >> 6) + last * SPEC.tile)
    if SPEC.bans:
        # Two ranks can share a forced token's group, and only one may have the token.
        fact = more.facts + index * FACT.COUNT + FACT.FORCED
        forced = tl.load(fact)
        tl.store(fact, NO_ID, (forced >= 0) & ((forced < part.start) | (forced >= part.stop)))
        tl.debug_barrier()
    row, settings = open_slice(index, logits, rows, scratch, state, extras, more, part, SPEC)
    fetched = fetch_tile(row, share.last, False, SPEC)
    scan(row, make_job(index, settings, scratch, state, more, SPEC), fetched, share, SPEC)
