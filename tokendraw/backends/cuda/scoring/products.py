"""Products with only the kept rows of the head. Both are bound by reading those rows."""

import triton.language as tl

from .rows import kernel


@kernel("hidden", "head")
def kept_logits_kernel(
    hidden: tl.tensor,
    head: tl.tensor,
    head_rows: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes one hidden state, and PAIRS of its ids at a time.

    The grid's second axis shares out a long list, which would otherwise finish last.
    """
    row = tl.program_id(0).to(tl.int64)
    begin, stop = tl.load(starts + row), tl.load(starts + row + 1)
    for start in range(begin + tl.program_id(1) * PAIRS, stop, tl.num_programs(1) * PAIRS):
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


@kernel("table", "out")
def weighted_sums_kernel(
    table: tl.tensor,
    table_rows: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    factors: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    longest: tl.tensor,
    DTYPE: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    LONG: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums BLOCK columns of one list in order, with PAIRS loads in flight.

    The grid has every row, and takes the lists of up to `longest` ids. Or it is for the LONG lists,
    and has every `longest`-th id: each such list holds one of those, and its first does the work.
    """
    blocks = (WIDTH + BLOCK - 1) // BLOCK
    row, block = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks
    if LONG:
        mark, row, span = row * longest, tl.zeros((), tl.int64), rows
        while span > 1:
            row = tl.where(tl.load(starts + row + span // 2) <= mark, row + span // 2, row)
            span -= span // 2
    begin, stop = tl.load(starts + row), tl.load(starts + row + 1)
    if LONG:
        mine = (
            (stop - begin > longest) & (begin <= mark) & (mark < tl.minimum(begin + longest, stop))
        )
    else:
        mine = (stop - begin <= longest) & (stop - begin >= ADD)
    if mine:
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
