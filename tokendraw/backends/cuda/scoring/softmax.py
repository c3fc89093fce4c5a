"""One pass over a tile of logits for its summary, and one for its gradient. A program takes a row.

Logits are loaded as [lanes, 8]. A lane lies in one thread, and has one byte of the mask.
"""

import triton
import triton.language as tl

from ....interface import scoring

_LEAST_LEVEL = tl.constexpr(scoring.LEAST_LEVEL)
_FIELDS = tl.constexpr(len(scoring.Summary))
_NO_COLUMN = tl.constexpr(2**31 - 1)
_INF = tl.constexpr(float("inf"))


@triton.jit
def _load(logits, column_stride, kept, start, columns, LANES: tl.constexpr):
    lane, bit = start // 8 + tl.arange(0, LANES)[:, None], tl.arange(0, 8)[None, :]
    column = lane * 8 + bit
    wanted = column < columns
    if kept is not None:
        byte = tl.load(kept + lane, lane * 8 < columns, 0).to(tl.int32)
        wanted &= byte != 0  # so most of a masked row is never read
    x = tl.load(logits + column.to(tl.int64) * column_stride, wanted, -_INF).to(tl.float32)
    if kept is not None:
        x = tl.where((byte >> bit) & 1 != 0, x, -_INF)
    return column, x


@triton.jit
def _squash(x, scale, cap):
    """`shaped(x)` without its last factor, which is the cap, or else the scale."""
    if cap is not None:
        decay = tl.exp(tl.abs(x) * (-2 * scale / cap))
        tanh = (1 - decay) / (1 + decay)
        x = tl.where(x < 0, -tanh, tanh)
    return x


@triton.jit
def _level(x, peak, rate, scale, cap):
    """`rate` is `_squash`'s missing factor over T. NaN gets level 0."""
    gap = _squash(x, scale, cap) - _squash(tl.where(peak == -_INF, 0.0, peak), scale, cap)
    level = tl.where(gap < 0, gap * rate, 0.0)
    if cap is not None:
        level = tl.where(x == -_INF, -_INF, level)
    return tl.maximum(level, _LEAST_LEVEL)


@triton.jit
def _rate(temperature, scale, cap):
    if cap is not None:
        scale = cap
    return tl.maximum(scale / tl.abs(temperature), 2e-38)  # -inf * 0 would be NaN


@triton.jit(do_not_specialize=["kept_stride"])
def summarize_kernel(
    logits,
    row_stride,
    column_stride,
    columns,
    kept,
    kept_stride,
    temperatures,
    scale,
    cap,
    pivots,
    maxima,
    summary,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    if kept is not None:
        kept += row * kept_stride
    if pivots is not None:
        pivot, pivot_column = tl.load(pivots + 2 * row), tl.load(pivots + 2 * row + 1).to(tl.int32)
    temperature = tl.load(temperatures + row)
    rate = _rate(temperature, scale, cap)

    # An online softmax in each lane, so that threads meet only at the end.
    peaks = tl.full((LANES, 1), -_INF, tl.float32)
    masses, moments = tl.zeros((LANES, 1), tl.float32), tl.zeros((LANES, 1), tl.float32)
    ahead = tl.zeros((LANES, 1), tl.int32)
    for start in range(0, columns, LANES * 8):
        column, x = _load(logits, column_stride, kept, start, columns, LANES)
        highest = tl.max(x, 1, keep_dims=True)
        raised = tl.maximum(peaks, highest)
        shift, level = _level(peaks, raised, rate, scale, cap), _level(x, raised, rate, scale, cap)
        weight = tl.where(x == x, tl.exp(level), x)
        decay = tl.exp(shift)
        moments = decay * (moments + shift * masses) + tl.sum(weight * level, 1, keep_dims=True)
        masses = decay * masses + tl.sum(weight, 1, keep_dims=True)
        peaks = raised
        if pivots is not None:
            leads = (x > pivot) | ((x == pivot) & (column < pivot_column))
            ahead += tl.sum(leads.to(tl.int32), 1, keep_dims=True)
        if maxima is not None:
            group, groups = start // 64 + tl.arange(0, LANES // 8), tl.cdiv(columns, 64)
            by_group = tl.max(tl.reshape(highest, (LANES // 8, 8)), 1)
            tl.store(maxima + row * groups + group, by_group, group < groups)

    peak = tl.max(peaks)
    shift = _level(peaks, peak, rate, scale, cap)
    decay = tl.exp(shift)
    first = tl.full((), _NO_COLUMN, tl.int32)
    if temperature == 0:
        for start in range(0, columns, LANES * 8):
            at, again = _load(logits, column_stride, kept, start, columns, LANES)
            first = tl.minimum(first, tl.min(tl.where(again == peak, at, _NO_COLUMN)))
    summary += row * _FIELDS
    tl.store(summary, peak)
    tl.store(summary + 1, tl.sum(decay * masses))
    tl.store(summary + 2, tl.sum(decay * (moments + shift * masses)))
    tl.store(summary + 3, tl.minimum(first, columns - 1).to(tl.float32))
    tl.store(summary + 4, tl.sum(ahead).to(tl.float32))


@triton.jit
def _slope(x, share, peak, a, b, temperature, scale, cap):
    level = _level(x, peak, _rate(temperature, scale, cap), scale, cap)
    slope = share - tl.exp(level) * (a + b * level)
    chain = scale / temperature
    if cap is not None:
        tanh = _squash(x, scale, cap)
        chain = chain * (1 - tanh * tanh)
    return tl.where(slope == 0, 0.0, slope * chain)


@triton.jit(do_not_specialize=["kept_stride", "picks"])
def differentiate_kernel(
    logits,
    row_stride,
    column_stride,
    columns,
    kept,
    kept_stride,
    temperatures,
    scale,
    cap,
    terms,
    picked_columns,
    picked,
    upstream,
    picks,
    out,
    out_stride,
    LANES: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * row_stride
    out += row * out_stride
    if kept is not None:
        kept += row * kept_stride
    temperature = tl.load(temperatures + row)
    peak = tl.load(terms + 3 * row)
    a, b = tl.load(terms + 3 * row + 1), tl.load(terms + 3 * row + 2)
    for start in range(0, columns, LANES * 8):
        column, x = _load(logits, column_stride, kept, start, columns, LANES)
        tl.store(
            out + column, _slope(x, 0.0, peak, a, b, temperature, scale, cap), column < columns
        )

    # The picked columns are written again whole: 1 - p must be taken before it is rounded.
    tl.debug_barrier()
    for start in range(0, picks, 32):
        pick = start + tl.arange(0, 32)
        own = tl.load(picked_columns + row * picks + pick, pick < picks, -1)
        share = tl.zeros((32,), tl.float32)
        for other in range(row * picks, (row + 1) * picks):
            share += tl.where(own == tl.load(picked_columns + other), tl.load(upstream + other), 0)
        logit = tl.load(picked + row * picks + pick, pick < picks, 0)
        slope = _slope(logit, share, peak, a, b, temperature, scale, cap)
        tl.store(out + own, slope, (own >= 0) & (own < columns) & (share != 0))
