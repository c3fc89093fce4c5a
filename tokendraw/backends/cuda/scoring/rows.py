"""How a program finds its row in a tile, loads its logits, and turns them into levels."""

import inspect
from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl

from ....interface import limits, scoring

INF = tl.constexpr(float("inf"))
FIELDS = tl.constexpr(len(scoring.Summary))
FLOAT32_MAX = tl.constexpr(limits.FLOAT32_MAX)
PICKS = tl.constexpr(32)  # a program takes so many at a time
_LEAST_LEVEL = tl.constexpr(scoring.LEAST_LEVEL)


def kernel(*specialized: str) -> Callable[[Callable[..., None]], Any]:
    """`triton.jit`, which compiles anew for the alignment of only these arguments."""

    def jit(function: Callable[..., None]) -> Any:
        names = inspect.signature(function).parameters
        rest = [name for name in names if name.islower() and name not in specialized]
        return triton.jit(function, do_not_specialize=rest, do_not_specialize_on_alignment=rest)

    return jit


@triton.jit
def locate(
    row: tl.tensor, stride: tl.tensor, columns: tl.tensor, starts: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where a row starts, and how long it is. `starts` is that of a tile's lists, or None."""
    if starts is not None:
        start = tl.load(starts + row)
        columns = (tl.load(starts + row + 1) - start).to(tl.int32)
    else:
        start = row * stride
    return start, columns


@triton.jit
def last_at_most(ascending: tl.tensor, count: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Bisects for the place of the last entry that is at most `value`; 0 if none is."""
    low, span = tl.zeros_like(value), count
    while span > 1:
        middle = low + span // 2
        low = tl.where(tl.load(ascending + middle) <= value, middle, low)
        span -= span // 2
    return low


@triton.jit
def column_of(
    token: tl.tensor, first_id: tl.tensor, columns: tl.tensor, ids: tl.tensor, start: tl.tensor
) -> tl.tensor:
    """Where int64 ids stand in a row. One that it lacks lies outside it."""
    if ids is not None:
        low = last_at_most(ids + start, columns, token)
        column = tl.where(tl.load(ids + start + low, low < columns, -1) == token, low, -1)
    else:
        column = token - first_id
    return column


@triton.jit
def load_lanes(
    logits: tl.tensor,
    stride: tl.tensor,
    kept: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Columns and logits as [LANES, 8]. A lane lies in one thread, and has a byte of the mask."""
    lane, bit = first // 8 + tl.arange(0, LANES)[:, None], tl.arange(0, 8)[None, :]
    column = lane * 8 + bit
    wanted = column < columns
    if kept is not None:
        byte = tl.load(kept + lane, lane * 8 < columns, 0).to(tl.int32)
        wanted &= byte != 0  # so most of a masked row is never read
    x = tl.load(logits + column.to(tl.int64) * stride, wanted, -INF).to(tl.float32)
    if kept is not None:
        x = tl.where((byte >> bit) & 1 != 0, x, -INF)
    return column, x


@triton.jit
def squash(x: tl.tensor, scale: tl.tensor, cap: tl.tensor) -> tl.tensor:
    """`shaped(x)` without its last factor, which is the cap, or else the scale."""
    if cap is not None:
        x *= scale / cap
        decay, square = tl.exp(-2 * tl.abs(x)), x * x
        tanh = (1 - decay) / (1 + decay)
        # Near 0, `1 - decay` cancels, and the cap magnifies that. The series is good to 4e-7 there.
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        x = tl.where(square < 1 / 16, series, tl.where(x < 0, -tanh, tanh))
    return x


@triton.jit
def exact_level(
    x: tl.tensor, peak: tl.tensor, temperature: tl.tensor, scale: tl.tensor, cap: tl.tensor
) -> tl.tensor:
    """NaN gets level 0."""
    gap = squash(x, scale, cap) - squash(tl.where(peak == -INF, 0.0, peak), scale, cap)
    factor = scale if cap is None else cap
    rate = tl.maximum(factor / tl.abs(temperature), 2e-38)  # -inf * 0 would be NaN
    found = tl.where(gap < 0, gap * rate, 0.0)
    if cap is not None:
        found = tl.where(x == -INF, -INF, found)
    return found


@triton.jit
def level_of(
    x: tl.tensor, peak: tl.tensor, temperature: tl.tensor, scale: tl.tensor, cap: tl.tensor
) -> tl.tensor:
    return tl.maximum(exact_level(x, peak, temperature, scale, cap), _LEAST_LEVEL)
