"""Products with only the kept rows of the head. Both are bound by reading those rows."""

import triton
import triton.language as tl


@triton.jit
def kept_logits_kernel(
    hidden,
    head,
    head_rows,
    ids,
    starts,
    out,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A program takes one hidden state, and PAIRS of its ids at a time."""
    row = tl.program_id(0).to(tl.int64)
    stop = tl.load(starts + row + 1)
    for start in range(tl.load(starts + row), stop, PAIRS):
        at = start + tl.arange(0, PAIRS)
        token = tl.load(ids + at, at < stop, -1).to(tl.int64)
        inside = (token >= 0) & (token < head_rows)
        total = tl.zeros((PAIRS, BLOCK), tl.float32)
        for offset in tl.range(0, WIDTH, BLOCK, loop_unroll_factor=2):
            d = offset + tl.arange(0, BLOCK)[None, :]
            h = tl.load(hidden + row * WIDTH + d, d < WIDTH, 0)
            w = tl.load(head + token[:, None] * WIDTH + d, inside[:, None] & (d < WIDTH), 0)
            total += w.to(h.dtype).to(tl.float32) * h.to(tl.float32)
        tl.store(out + at, tl.where(inside, tl.sum(total, 1), 0), at < stop)


@triton.jit(do_not_specialize=["table_rows", "longest", "count"])
def weighted_sums_kernel(
    table,
    table_rows,
    ids,
    factors,
    starts,
    listed,
    longest,
    count,
    out,
    DTYPE: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
    BY_BLOCK: tl.constexpr,
):
    """A program sums BLOCK columns of one run in order, with PAIRS loads in flight.

    It takes the `listed` rows, or else each row whose run is at most `longest`.
    """
    if BY_BLOCK:  # all rows of one block first, whose part of the table then stays in the cache
        row, block = tl.program_id(0) % count, tl.program_id(0) // count
    else:
        row, block = (
            tl.program_id(0) // tl.cdiv(WIDTH, BLOCK),
            tl.program_id(0) % tl.cdiv(WIDTH, BLOCK),
        )
    row = row.to(tl.int64)
    if listed is not None:
        row = tl.load(listed + row)
    begin, stop = tl.load(starts + row, row >= 0, 0), tl.load(starts + row + 1, row >= 0, 0)
    if (row >= 0) & (stop - begin <= longest) & (stop - begin >= ADD):
        d = block * BLOCK + tl.arange(0, BLOCK)
        total = tl.zeros((BLOCK,), tl.float32)
        for start in range(begin, stop, PAIRS):
            for step in tl.static_range(PAIRS):
                at = start + step
                factor = tl.load(factors + at, at < stop, 0)
                token = tl.where(factor != 0, tl.load(ids + at, at < stop, -1), -1).to(tl.int64)
                used = (token >= 0) & (token < table_rows)
                part = tl.load(table + token * WIDTH + d, d < tl.where(used, WIDTH, 0), 0)
                total += part.to(DTYPE).to(tl.float32) * factor
        if ADD:
            total += tl.load(out + row * WIDTH + d, d < WIDTH, 0).to(tl.float32)
        tl.store(out + row * WIDTH + d, total, d < WIDTH)
