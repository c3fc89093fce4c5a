"""Opens a slice as a `Row` under global ids, scans it, and reads single logits from it."""

import triton
import triton.language as tl

from ..base.arguments import FeatureBuffers, Logits, OptionalInputs, Rows, Scratch, State
from ..base.constants import GROUP, NO_ID, PREPARED
from ..base.order import Cut, Window
from ..base.primitives import false, i32, unpack
from ..base.softmax import Scale, make_scale
from ..rows.edits import load_edits
from ..rows.row import Row, open_row, row_view, sliced
from ..rows.settings import Plan, Settings, load_filters, load_settings
from ..rows.tiles import fetch_tile
from ..rows.watermark import load_watermark
from ..summaries.scan import Job, TileRange, scan
from .arguments import Part, Task


@triton.jit
def open_slice(
    index: tl.tensor,
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    part: Part,
    SPEC: tl.constexpr,
) -> tuple[Row, Settings]:
    offset = index * logits.row_stride
    row = open_row(logits.start, offset, logits.column_stride, index, rows.vocab, scratch, SPEC)
    row = sliced(row, part.start, part.stop, SPEC)
    settings = load_settings(index, rows, state, SPEC)
    if SPEC.edited:
        edits = load_edits(index, settings, rows.vocab, state, optional, buffers, SPEC)
        row = row_view(row, row.maxima, edits)
    return row, settings


@triton.jit
def make_job(
    index: tl.tensor,
    settings: Settings,
    scratch: Scratch,
    state: State,
    buffers: FeatureBuffers,
    SPEC: tl.constexpr,
) -> Job:
    """Under this plan a scan stores the exact maxima and nothing else, and a race needs no more."""
    no = false()
    plan = Plan(
        valid=settings.valid,
        greedy=no,
        exact=no,
        shortlisted=i32(1) != 0,
        top_k_or_p=no,
        needs_support=no,
        weighed=no,
        moments=no,
        logprobs=i32(-1),
        reported=no,
    )
    filters, watermark = (load_filters(settings, state, SPEC), load_watermark(index, buffers, SPEC))
    return Job(settings, filters, plan, watermark, scratch, buffers)


@triton.jit
def load_window(task: Task, index: tl.tensor) -> Window:
    """It is empty unless its start has a logit above -inf."""
    first, first_token = unpack(tl.load(task.window + 2 * index))
    last, last_token = unpack(tl.load(task.window + 2 * index + 1))
    return Window(Cut(first, first_token), Cut(last, last_token + 1))


@triton.jit
def filter_scale(peak: tl.tensor, settings: Settings, part: Part) -> Scale:
    with_temperature = (part.with_temperature != 0) & (settings.temperature > 0)
    return make_scale(peak, tl.where(with_temperature, settings.temperature, 1.0))


@triton.jit
def scan_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    part: Part,
    task: Task,
    SPEC: tl.constexpr,
) -> None:
    index = (tl.program_id(0) // rows.parts).to(tl.int64)
    first = tl.program_id(0) % rows.parts * rows.tiles_per_part
    tile_count = tl.maximum(tl.cdiv(tl.cdiv(part.stop, GROUP) - (part.start >> 6), SPEC.tile), 1)
    last = tl.minimum(first + rows.tiles_per_part, tile_count) - 1
    tiles = TileRange((part.start >> 6) + first * SPEC.tile, (part.start >> 6) + last * SPEC.tile)
    if SPEC.bans:
        # Two ranks can share a forced token's group, and only one may have the token.
        column = buffers.prepared + index * PREPARED.COUNT + PREPARED.FORCED
        forced = tl.load(column)
        tl.store(column, NO_ID, (forced >= 0) & ((forced < part.start) | (forced >= part.stop)))
        tl.debug_barrier()
    row, settings = open_slice(index, logits, rows, scratch, state, optional, buffers, part, SPEC)
    fetched = fetch_tile(row, tiles.last, False, SPEC)
    scan(row, make_job(index, settings, scratch, state, buffers, SPEC), fetched, tiles, SPEC)
