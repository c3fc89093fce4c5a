"""The kernel. Several programs scan a row, and whichever finishes last resolves it.

No program waits for another, and one row's resolve overlaps the next rows' scans.
"""

import triton
import triton.language as tl

from .primitives import GROUP
from .resolve import resolve
from .row import Row, fetch, load_settings
from .scan import scan


@triton.jit
def draw_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    vocab: tl.tensor,
    slots: tl.tensor,
    steps: tl.tensor,
    seed: tl.tensor,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    min_p: tl.tensor,
    sample_index: tl.tensor,
    given: tl.tensor,
    slot_count: tl.tensor,
    tokens: tl.tensor,
    statuses: tl.tensor,
    arrivals: tl.tensor,
    summaries: tl.tensor,
    parts: tl.tensor,
    tiles_per_part: tl.tensor,
    ALIGNED: tl.constexpr,
    TILE: tl.constexpr,
    CAPACITY: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    index = (tl.program_id(0) // parts).to(tl.int64)  # a batch can pass 2^31 logits
    part = tl.program_id(0) % parts
    groups = tl.cdiv(vocab, GROUP)
    maxima = summaries + index * 2 * groups
    if ALIGNED:
        start = logits + index * (row_stride // 8) * 8  # tells the compiler what the host checked
        row = Row(
            start,
            tl.full((), 1, tl.int32),
            vocab,
            tl.cdiv(vocab, 8) * 8,
            maxima,
            maxima + groups,
            groups,
        )
    else:
        start = logits + index * row_stride
        row = Row(start, column_stride.to(tl.int64), vocab, vocab, maxima, maxima + groups, groups)

    # The first logits are on their way before the settings, which take two loads in a row.
    first = part * tiles_per_part * TILE
    stop = tl.minimum(first + tiles_per_part * TILE, groups)
    fetched = fetch(row, first + tl.arange(0, TILE))
    by_slot = (seed, temperature, top_k, top_p, min_p, sample_index)
    slot, step = tl.load(slots + index), tl.load(steps + index)
    settings = load_settings(slot, step, by_slot, given, slot_count, vocab)
    scan(row, settings, fetched, first, stop)

    tl.debug_barrier()  # all of this program's summaries are written before it reports
    if tl.atomic_add(arrivals + index, 1, sem="acq_rel") == parts - 1:
        token, status = resolve(row, settings, CAPACITY, LANES)
        tl.store(tokens + index, token)
        tl.store(statuses + index, status)
        tl.store(arrivals + index, 0)
