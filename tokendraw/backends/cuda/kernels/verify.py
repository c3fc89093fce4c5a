"""Speculative decoding: one kernel takes the draft logits' logsumexp, and one counts accepts."""

from typing import NamedTuple

import triton
import triton.language as tl

from .base.arguments import (
    DraftLogits,
    FeatureBuffers,
    Int,
    Ints,
    Longs,
    OptionalInputs,
    Results,
    Rows,
    Scratch,
)
from .base.constants import LARGEST, LOG2E, STATUS
from .base.primitives import group_sums
from .routes.rejection import locate_draft
from .rows.row import open_row
from .rows.tiles import fetch_tile, read_tile
from .summaries.scan import own_tiles

REQUESTS_AT_A_TIME = tl.constexpr(256)


class Verdicts(NamedTuple):
    slots: Longs
    first_rows: Longs
    tokens: Longs
    counts: Ints
    statuses: Ints
    rows: Int


@triton.jit
def weigh_drafts_kernel(
    logits: DraftLogits,
    rows: Rows,
    scratch: Scratch,
    optional: OptionalInputs,
    buffers: FeatureBuffers,
    SPEC: tl.constexpr,
) -> None:
    index, tiles = own_tiles(rows, SPEC)
    has_draft, _, offset = locate_draft(index, optional, logits)
    row = open_row(logits.start, offset, logits.column_stride, index, rows.vocab, scratch, SPEC)
    for first in range(tiles.first, tl.where(has_draft, tiles.last + 1, 0), SPEC.tile):
        group = first + tl.arange(0, SPEC.tile)
        x, maximum = read_tile(row, group, fetch_tile(row, first, False, SPEC), SPEC)
        finite = tl.maximum(tl.minimum(maximum, LARGEST), -LARGEST)
        mass = group_sums(tl.exp2(tl.minimum((x - finite[:, None]) * LOG2E, 0.0)))
        tl.store(buffers.draft_maxima + row.summaries + group, maximum, group < row.groups)
        tl.store(buffers.draft_masses + row.summaries + group, mass, group < row.groups)


@triton.jit
def accept_kernel(
    optional: OptionalInputs, results: Results, verdicts: Verdicts, SPEC: tl.constexpr
) -> None:
    """`interface.verification.accept_drafts`, with a thread for each request."""
    request = tl.program_id(0).to(tl.int64) * REQUESTS_AT_A_TIME + tl.arange(0, REQUESTS_AT_A_TIME)
    exists = request < optional.requests
    first = tl.load(verdicts.first_rows + request, exists, -1)
    drafts = tl.load(optional.draft_counts + request, exists, 0)
    reached = (
        (drafts >= 0) & (drafts <= optional.width) & (first >= 0) & (first < verdicts.rows - drafts)
    )
    status = tl.where(reached, STATUS.OK, STATUS.INVALID)
    inside, count = reached, tl.zeros((REQUESTS_AT_A_TIME,), tl.int32)
    for depth in range(optional.width + 1):
        own = inside & (drafts >= depth)  # so that no load waits for the one before it
        token = tl.load(results.tokens + first + depth, own, 0)
        row_status = tl.load(results.statuses + first + depth, own, 0)
        slot = tl.load(verdicts.slots + first + depth, own, -1)
        draft = tl.load(
            optional.drafts + request * optional.width + depth, own & (drafts > depth), -1
        )
        status = tl.where(reached, row_status, status)
        drawn = reached & (row_status == STATUS.OK) & (slot != -1)
        tl.store(
            verdicts.tokens + request * (optional.width + 1) + depth,
            tl.where(drawn, token, -1),
            exists,
        )
        count += drawn.to(tl.int32)
        reached = drawn & (token == draft)
    tl.store(verdicts.counts + request, count, exists)
    tl.store(verdicts.statuses + request, status, exists)
