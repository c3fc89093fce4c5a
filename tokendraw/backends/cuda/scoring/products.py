"""Products with only the kept rows of the head. Both are bound by reading those rows."""

import triton
import triton.language as tl

from .rows import kernel, last_at_most


@kernel("hidden", "head")
def kept_logits_kernel(
    hidden: tl.tensor,
    head: tl.tensor,
    head_rows: tl.tensor,
    bias: tl.tensor,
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
        logits = tl.sum(total, 1)
        if bias is not None:
            logits += tl.load(bias + token, inside, 0).to(tl.float32)
        tl.store(out + at, tl.where(inside, logits, 0), at < stop)


@kernel()
def transpose_kernel(
    ascending: tl.tensor,
    order: tl.tensor,
    pairs: tl.tensor,
    starts: tl.tensor,
    rows: tl.tensor,
    factors: tl.tensor,
    ids: tl.tensor,
    out_rows: tl.tensor,
    out_starts: tl.tensor,
    out_factors: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """What follows a stable sort of the ids. A lane takes one pair, and one id."""
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    source = tl.load(order + at, at < pairs, 0)
    tl.store(out_rows + at, last_at_most(starts, rows, source), at < pairs)
    tl.store(out_factors + at, tl.load(factors + source), at < pairs)
    before = last_at_most(ascending, pairs, at - 1)
    tl.store(out_starts + at, before + (tl.load(ascending + before) < at).to(tl.int32), at <= ids)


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
    long_programs: tl.tensor,
    DTYPE: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    LONG_PAIRS: tl.constexpr,
    LONG_BLOCK: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program sums a block of columns over one list, in order.

    A common token's list is thousands long, so it starts first, with narrower blocks and more loads
    in flight. The first programs stand for every `longest`-th id: each longer list holds one of
    those, and its first does the work. The other programs stand for the rows, and do the rest.
    """
    program = tl.program_id(0).to(tl.int64)
    if program < long_programs:
        blocks = (WIDTH + LONG_BLOCK - 1) // LONG_BLOCK
        mark, first = program // blocks * longest, program % blocks * LONG_BLOCK
        row = last_at_most(starts, rows, mark)
        begin, stop = tl.load(starts + row), tl.load(starts + row + 1)
        if (stop - begin > longest) & (begin <= mark) & (mark < tl.minimum(begin + longest, stop)):
            lists = table, table_rows, ids, factors, begin, stop
            _sum(lists, out + row * WIDTH, first, DTYPE, ADD, WIDTH, LONG_PAIRS, LONG_BLOCK)
    else:
        blocks, program = (WIDTH + BLOCK - 1) // BLOCK, program - long_programs
        row, first = program // blocks, program % blocks * BLOCK
        begin, stop = tl.load(starts + row), tl.load(starts + row + 1)
        if (stop - begin <= longest) & (stop - begin >= ADD):
            lists = table, table_rows, ids, factors, begin, stop
            _sum(lists, out + row * WIDTH, first, DTYPE, ADD, WIDTH, PAIRS, BLOCK)


@triton.jit
def _sum(
    lists: tl.tuple,
    out: tl.tensor,
    first: tl.tensor,
    DTYPE: tl.constexpr,
    ADD: tl.constexpr,
    WIDTH: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    table, table_rows, ids, factors, begin, stop = lists
    d = first.to(tl.int32) + tl.arange(0, BLOCK)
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
        total += tl.load(out + d, d < WIDTH, 0).to(tl.float32)
    tl.store(out + d, total, d < WIDTH)
