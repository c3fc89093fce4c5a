"""The main kernel. Several programs scan a row, and whichever finishes last resolves it.

No program waits for another, and one row's resolve overlaps the next rows' scans.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from ..spec import ALIGNED_GROUPS
from .arguments import (
    DraftLogits,
    Extras,
    FeatureScratch,
    Logits,
    Masks,
    Reports,
    Results,
    Rows,
    Scratch,
    State,
)
from .columns import STATUS
from .direct import count_raised, draw_directly, is_direct
from .edits import load_edits, with_uses
from .primitives import GROUP, pause, whole
from .rejection import locate_draft
from .resolve import Outputs, resolve, resolve_apart
from .row import Row, viewed
from .scan import Job, Share, scan
from .settings import load_filters, load_settings, make_plan
from .survey import CANDIDATES
from .tiles import fetch_tile
from .watermark import load_mark

_ALIGNED_GROUPS = tl.constexpr(ALIGNED_GROUPS)


@triton.jit
def open_row(
    start: tl.tensor,
    offset: tl.tensor,
    column_stride: tl.tensor,
    index: tl.tensor,
    vocab: tl.tensor,
    scratch: Scratch,
    SPEC: tl.constexpr,
) -> Row:
    """A row without its edits."""
    if SPEC.aligned:
        # The rounding tells the compiler what the host has checked.
        logits, stride, readable = start + (offset >> 3) * 8, whole(1), tl.cdiv(vocab, 8) * 8
    else:
        logits, stride, readable = start + offset, column_stride.to(tl.int64), vocab
    groups = tl.cdiv(vocab, GROUP)
    summaries = index * (tl.cdiv(groups, _ALIGNED_GROUPS) * _ALIGNED_GROUPS)
    candidates = scratch.candidates + index * CANDIDATES
    return Row(
        logits,
        stride,
        vocab,
        whole(0),
        vocab,
        readable,
        groups,
        summaries,
        scratch.maxima,
        scratch.listed + summaries,
        candidates,
        whole(0),
    )


@triton.jit
def own_share(rows: Rows, SPEC: tl.constexpr) -> tuple[tl.tensor, Share]:
    """This program's row, in 64 bits as a batch can pass 2^31 logits, and its tiles."""
    index, part = (tl.program_id(0) // rows.parts).to(tl.int64), tl.program_id(0) % rows.parts
    first = part * rows.tiles_per_part
    stop = tl.minimum(first + rows.tiles_per_part, tl.cdiv(rows.vocab, GROUP * SPEC.tile))
    return index, Share(first * SPEC.tile, (stop - 1) * SPEC.tile)


@triton.jit
def draw_kernel(
    logits: Logits,
    rows: Rows,
    scratch: Scratch,
    results: Results,
    state: State,
    extras: Extras,
    more: FeatureScratch,
    reports: Reports,
    masks: Masks,
    draft_logits: DraftLogits,
    SPEC: tl.constexpr,
) -> None:
    index, share = own_share(rows, SPEC)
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
    if SPEC.compiled and (tl.program_id(0) >= rows.units) & (tl.program_id(0) < 2 * rows.units):
        pause(rows.delay)
    fetched = fetch_tile(row, share.last, False, SPEC)
    settings = load_settings(index, rows, state, SPEC)
    filters = load_filters(settings, state, SPEC)
    has_draft = whole(0) != 0
    if SPEC.rejection:
        has_draft = locate_draft(index, extras, draft_logits)[0]
    plan = make_plan(index, settings, filters, has_draft, rows.vocab, extras, reports, SPEC)
    job = Job(settings, filters, plan, load_mark(index, more, SPEC), scratch, more)
    if SPEC.edited:
        edits = load_edits(index, settings, rows.vocab, state, extras, more, SPEC)
        row = viewed(row, row.maxima, edits)
    scanned = row
    if SPEC.direct:
        raised = count_raised(job, state, SPEC)
        direct = is_direct(row, job, raised, SPEC)
        if SPEC.sparse_edits:
            scanned = viewed(row, row.maxima, with_uses(edits, tl.where(direct, 0, edits.uses)))
    scan(scanned, job, fetched, share, SPEC)

    tl.debug_barrier()  # all of this program's summaries are written before it reports
    last = rows.parts == 1
    if not last:
        last = tl.atomic_add(scratch.arrivals + index, 1, sem="acq_rel") == rows.parts - 1
    if last:
        outputs = Outputs(results, reports, masks)
        if SPEC.direct:
            token = whole(-1)
            if direct:
                token = draw_directly(index, row, job, raised, extras, reports, SPEC)
            if token >= 0:
                tl.store(results.tokens + index, token)
                tl.store(results.statuses + index, STATUS.OK)
            else:
                resolve_apart(
                    index, row, job, direct, has_draft, extras, draft_logits, outputs, SPEC
                )
        else:
            resolve(index, row, job, has_draft, extras, draft_logits, outputs, SPEC)
        tl.store(scratch.arrivals + index, 0)
