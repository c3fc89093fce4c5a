"""The main kernel. Several programs scan a row, and whichever finishes last resolves it.

No program waits for another, and one row's resolve overlaps the next rows' scans.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from .base.arguments import (
    DraftLogits,
    FeatureBuffers,
    Logits,
    Masks,
    OptionalInputs,
    Reports,
    Results,
    Rows,
    Scratch,
    State,
)
from .base.constants import STATUS
from .base.primitives import false, i32, pause
from .routes.late_edits import can_edit_late, count_raised, draw_with_late_edits
from .routes.rejection import locate_draft
from .routes.resolve import Outputs, resolve, resolve_noinline
from .rows.edits import load_edits, with_uses
from .rows.row import open_row, row_view
from .rows.settings import load_filters, load_settings, make_plan
from .rows.tiles import fetch_tile
from .rows.watermark import load_watermark
from .summaries.scan import Job, own_tiles, scan


@triton.jit
def draw_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    results: Results,
    state: State,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    reports: Reports,
    masks: Masks,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> None:
    index, tiles = own_tiles(rows, SPEC)
    row = open_row(
        logits.start,
        index * logits.row_stride,
        logits.column_stride,
        index,
        rows.vocab,
        scratch,
        SPEC,
    )
    if SPEC.hopper:
        gdc_wait()
    if SPEC.ptx and (tl.program_id(0) >= rows.units) & (tl.program_id(0) < 2 * rows.units):
        pause(rows.delay)
    fetched = fetch_tile(row, tiles.last, False, SPEC)
    settings = load_settings(index, rows, state, SPEC)
    filters = load_filters(settings, state, SPEC)
    has_draft = false()
    if SPEC.rejection:
        has_draft = locate_draft(index, optional, draft_logits)[0]
    plan = make_plan(index, settings, filters, has_draft, rows.vocab, optional, reports, SPEC)
    job = Job(settings, filters, plan, load_watermark(index, buffers, SPEC), scratch, buffers)
    if SPEC.edited:
        edits = load_edits(index, settings, rows.vocab, state, optional, buffers, SPEC)
        row = row_view(row, row.maxima, edits)
    scanned = row
    if SPEC.late_edits:
        raised = count_raised(job, state, SPEC)
        late_edits = can_edit_late(row, job, raised, SPEC)
        if SPEC.sparse_edits:
            scanned = row_view(
                row, row.maxima, with_uses(edits, tl.where(late_edits, 0, edits.uses))
            )
    scan(scanned, job, fetched, tiles, SPEC)

    tl.debug_barrier()  # all of this program's summaries are written before it reports
    last = rows.parts == 1
    if not last:
        last = tl.atomic_add(scratch.arrivals + index, 1, sem="acq_rel") == rows.parts - 1
    if last:
        outputs = Outputs(results, reports, masks)
        if SPEC.late_edits:
            token = i32(-1)
            if late_edits:
                token = draw_with_late_edits(index, row, job, raised, optional, reports, SPEC)
            if (token >= 0) & (token < rows.vocab):
                tl.store(results.tokens + index, token)
                tl.store(results.statuses + index, STATUS.OK)
            else:
                resolve_noinline(
                    index, row, job, late_edits, has_draft, optional, draft_logits, outputs, SPEC
                )
        else:
            resolve(index, row, job, has_draft, optional, draft_logits, outputs, SPEC)
        tl.store(scratch.arrivals + index, 0)
