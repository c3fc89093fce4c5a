"""`pack`, `pick`, `summarize` and `finish`. A program takes a row."""

import triton.language as tl

from .rows import (
    FIELDS,
    FLOAT32_MAX,
    INF,
    PICKS,
    column_of,
    exact_level,
    kernel,
    level_of,
    load_lanes,
    locate,
)

_NAN = tl.constexpr(0x7FC00000)  # as bits: Triton checks that a global still equals itself


@kernel()
def pack_kernel(
    ids: tl.tensor,
    starts: tl.tensor,
    first_id: tl.tensor,
    columns: tl.tensor,
    out: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """A byte's first id collects the bits of the seven that may follow, so that no atomic does."""
    row = tl.program_id(0).to(tl.int64)
    begin, stop = tl.load(starts + row), tl.load(starts + row + 1)
    for start in range(begin, stop, BLOCK):
        at = start + tl.arange(0, BLOCK)
        column = tl.load(ids + at, at < stop, -1) - first_id
        before = tl.load(ids + at - 1, (at > begin) & (at < stop), -1) - first_id
        byte = tl.zeros((BLOCK,), tl.int32)
        for step in tl.static_range(8):
            other = tl.load(ids + at + step, at + step < stop, -1) - first_id
            byte |= ((other >> 3 == column >> 3) & (other < columns)).to(tl.int32) << (other & 7)
        leads = (column >= 0) & (column < columns) & (before >> 3 != column >> 3)
        tl.store(out + row * tl.cdiv(columns, 8) + (column >> 3), byte.to(tl.uint8), leads)


@kernel("logits", "row_stride", "stride", "columns")
def pick_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    first_id: tl.tensor,
    kept: tl.tensor,
    kept_stride: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    picks: tl.tensor,
    count: tl.tensor,
    picked: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start, columns = locate(row, row_stride, columns, starts)
    pick = tl.program_id(1) * PICKS + tl.arange(0, PICKS)
    token = tl.load(picks + row * count + pick, pick < count, -1)
    column = column_of(token, first_id, columns, ids, start)
    present = (column >= 0) & (column < columns)
    if kept is not None:
        byte = tl.load(kept + row * kept_stride + column // 8, present, 0).to(tl.int64)
        present &= (byte >> (column & 7)) & 1 != 0
    logit = tl.load(logits + start + column * stride, present, -INF)
    tl.store(picked + row * count + pick, logit.to(tl.float32), pick < count)


@kernel("logits", "row_stride", "stride", "columns")
def summarize_kernel(
    logits: tl.tensor,
    row_stride: tl.tensor,
    stride: tl.tensor,
    columns: tl.tensor,
    first_id: tl.tensor,
    kept: tl.tensor,
    kept_stride: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    temperatures: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    pivots: tl.tensor,
    maxima: tl.tensor,
    summary: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    start, columns = locate(row, row_stride, columns, starts)
    logits += start
    if kept is not None:
        kept += row * kept_stride
    if pivots is not None:
        pivot, pivot_id = tl.load(pivots + 2 * row), tl.load(pivots + 2 * row + 1).to(tl.int64)
        pivot_column = column_of(pivot_id, first_id, columns, ids, start).to(tl.int32)
    temperature = tl.load(temperatures + row)

    # An online softmax in each lane, so that threads meet only at the end.
    peaks = tl.full((LANES, 1), -INF, tl.float32)
    masses, moments = tl.zeros((LANES, 1), tl.float32), tl.zeros((LANES, 1), tl.float32)
    ahead = tl.zeros((LANES, 1), tl.int32)
    for offset in range(0, columns, LANES * 8):
        column, x = load_lanes(logits, stride, kept, offset, columns, LANES)
        highest = tl.max(x, 1, keep_dims=True)
        raised = tl.maximum(peaks, highest)
        shift = level_of(peaks, raised, temperature, scale, cap)
        level = level_of(x, raised, temperature, scale, cap)
        weight, decay = tl.where(x == x, tl.exp(level), x), tl.exp(shift)
        moments = decay * (moments + shift * masses) + tl.sum(weight * level, 1, keep_dims=True)
        masses = decay * masses + tl.sum(weight, 1, keep_dims=True)
        peaks = raised
        if pivots is not None:
            leads = (x > pivot) | ((x == pivot) & (column < pivot_column))
            ahead += tl.sum(leads.to(tl.int32), 1, keep_dims=True)
        if maxima is not None:
            group, groups = offset // 64 + tl.arange(0, LANES // 8), tl.cdiv(columns, 64)
            by_group = tl.max(tl.reshape(highest, (LANES // 8, 8)), 1)
            tl.store(maxima + row * groups + group, by_group, group < groups)

    peak = tl.max(peaks)
    shift = level_of(peaks, peak, temperature, scale, cap)
    decay = tl.exp(shift)
    first = tl.zeros((), tl.int32) + columns
    if temperature == 0:
        for offset in range(0, columns, LANES * 8):
            at, again = load_lanes(logits, stride, kept, offset, columns, LANES)
            first = tl.minimum(first, tl.min(tl.where(again == peak, at, columns)))
    first = first + first_id if ids is None else tl.load(ids + start + first, first < columns, -1)
    summary += row * FIELDS
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(decay * masses))
    tl.store(summary + 2, tl.sum(decay * (moments + shift * masses)))
    tl.store(summary + 3, first.to(tl.float32))
    tl.store(summary + 4, tl.sum(ahead).to(tl.float32))


@kernel()
def finish_kernel(
    summary: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    count: tl.tensor,
    temperatures: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    vocab_size: tl.tensor,
    logprobs: tl.tensor,
    entropies: tl.tensor,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    summary += row * FIELDS
    peak, mass, moment = tl.load(summary), tl.load(summary + 1), tl.load(summary + 2)
    temperature, padding = tl.load(temperatures + row), tl.load(picks + row * count) < 0
    nan = tl.full((), _NAN, tl.int32).to(tl.float32, bitcast=True)
    certain = (temperature == 0) | (mass == 0)
    valid = (temperature >= 0) & (temperature <= FLOAT32_MAX) & (mass == mass)
    log_mass = tl.where(valid, tl.where(certain, 0.0, tl.log(mass)), nan)
    entropy = log_mass - tl.where(certain, 0.0, moment / mass)
    tl.store(entropies + row, tl.where(padding, 0.0, entropy))
    for offset in range(0, count, PICKS):
        pick = offset + tl.arange(0, PICKS)
        token = tl.load(picks + row * count + pick, pick < count, 0)
        logit = tl.load(picked + row * count + pick, pick < count, 0)
        level = exact_level(logit, peak, temperature, scale, cap)
        if temperature == 0:
            level = tl.where(token == tl.load(summary + 3).to(tl.int64), level, -INF)
        logprob = tl.where(token < vocab_size, level - log_mass, nan)
        logprob = tl.where(padding, 0.0, tl.where(token < 0, 0.0, logprob))
        tl.store(logprobs + row * count + pick, logprob, pick < count)
