"""`differentiate`. A program takes a row. `TorchScoring` derives the formula."""

import triton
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
    squash,
)


@triton.jit
def _slope(
    x: tl.tensor,
    share: tl.tensor,
    peak: tl.tensor,
    a: tl.tensor,
    b: tl.tensor,
    temperature: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
) -> tl.tensor:
    level = level_of(x, peak, temperature, scale, cap)
    slope = share - tl.exp(level) * (a + b * level)
    chain = scale / temperature
    if cap is not None:
        tanh = squash(x, scale, cap)
        chain = chain * (1 - tanh * tanh)
    return tl.where(slope == 0, 0.0, slope * chain)


@kernel("logits", "row_stride", "stride", "columns", "out", "out_stride")
def differentiate_kernel(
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
    summary: tl.tensor,
    picks: tl.tensor,
    picked: tl.tensor,
    count: tl.tensor,
    to_logprobs: tl.tensor,
    to_entropy: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    LANES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    out += locate(row, out_stride, columns, starts)[0]
    start, columns = locate(row, row_stride, columns, starts)
    if kept is not None:
        kept += row * kept_stride
    summary += row * FIELDS
    picks, picked, to_logprobs = (
        picks + row * count,
        picked + row * count,
        to_logprobs + row * count,
    )
    peak, mass, temperature = tl.load(summary), tl.load(summary + 1), tl.load(temperatures + row)
    live = (tl.load(picks) >= 0) & (temperature > 0) & (temperature <= FLOAT32_MAX) & (mass != 0)
    count, temperature = tl.where(live, count, 0), tl.where(live, temperature, 1.0)

    shares = tl.zeros((PICKS,), tl.float32)
    for offset in range(0, count, PICKS):
        pick = offset + tl.arange(0, PICKS)
        logit = tl.load(picked + pick, pick < count, -INF)
        level = tl.where(mass == mass, exact_level(logit, peak, temperature, scale, cap), 0.0)
        shares += tl.where(level == -INF, 0.0, tl.load(to_logprobs + pick, pick < count, 0))
    a, b = tl.sum(shares), 0.0
    if to_entropy is not None:
        b = tl.where(live, tl.load(to_entropy + row), 0.0)
        a -= tl.where(b == 0, 0.0, b * tl.load(summary + 2) / mass)
        b = tl.where(b == 0, 0.0, b / mass)
    a = tl.where(a == 0, 0.0, a / mass)

    for offset in range(0, columns, LANES * 8):
        column, x = load_lanes(logits + start, stride, kept, offset, columns, LANES)
        slopes = _slope(x, 0.0, peak, a, b, temperature, scale, cap)
        tl.store(out + column, slopes, column < columns)

    # The picked columns are written again whole: 1 - p must be taken before it is rounded.
    tl.debug_barrier()
    for offset in range(0, count, PICKS):
        pick = offset + tl.arange(0, PICKS)
        token = tl.load(picks + pick, pick < count, -1)
        share = tl.zeros((PICKS,), tl.float32)
        for other in range(count):
            share += tl.where(token == tl.load(picks + other), tl.load(to_logprobs + other), 0.0)
        logit = tl.load(picked + pick, pick < count, -INF)
        at = column_of(token, first_id, columns, ids, start)
        at = tl.where(exact_level(logit, peak, temperature, scale, cap) == -INF, -1, at)
        slope = _slope(logit, share, peak, a, b, temperature, scale, cap)
        tl.store(out + at, slope, (at >= 0) & (at < columns))
