"""What several of the screen's kernels need: a logit from its dot product, and a row's edits."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ...kernels.base.constants import GROUP, INF, LOG2E
from ...kernels.base.primitives import widen
from ...kernels.rows.edits import load_edits
from ...kernels.rows.row import Row, fetch, open_row, row_view, values
from .arguments import Bounds, Weights

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
_TANH_ERROR = tl.constexpr(2.0**-20)


@triton.jit
def let_next_start(SPEC: tl.constexpr) -> None:
    """The next kernel may load the batch's settings: only this call's kernels are still running."""
    if SPEC.hopper:
        gdc_launch_dependents()


@triton.jit
def wait_for_last(SPEC: tl.constexpr) -> None:
    """Every program must, or the next kernel's wait would not cover the one before this."""
    if SPEC.hopper:
        gdc_wait()


@triton.jit
def as_logits(pointer: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return pointer.to(tl.pointer_type(tl.float32)) if SPEC.wide else pointer


@triton.jit
def row_start(index: tl.tensor, bounds: Bounds) -> tl.tensor:
    return index * (bounds.stride >> 6) * GROUP  # tells the compiler that it is aligned


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """To the nearest, ties to even. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        nearest = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        x = nearest.to(tl.uint16).to(DTYPE, bitcast=True)
    else:
        x = x.to(DTYPE)
    return x


@triton.jit
def with_bias(dot: tl.tensor, token: tl.tensor, weights: Weights, SPEC: tl.constexpr) -> tl.tensor:
    if SPEC.has_bias:
        dot += widen(tl.load(weights.bias + token, token < SPEC.vocab, 0.0))
    return dot


@triton.jit
def finish(
    biased: tl.tensor, SIDE: tl.constexpr, DTYPE: tl.constexpr, SPEC: tl.constexpr
) -> tl.tensor:
    """The last steps of a `Projection`. SIDE is -1 for a lower bound, 1 for an upper one, or 0.

    No step lowers a logit as its input rises, but for tanh's error.
    """
    x = narrow(biased, DTYPE)
    if SPEC.scale != 1:
        x = narrow(widen(x) * SPEC.scale, DTYPE)
    if SPEC.cap > 0:
        x = widen(narrow(widen(x) * (1 / SPEC.cap), DTYPE))
        fall = tl.exp2(tl.abs(x) * (-2 * LOG2E))
        tanh = (1 - fall) / (1 + fall)
        tanh = widen(narrow(tl.where(x < 0, -tanh, tanh) + SIDE * _TANH_ERROR, DTYPE))
        x = narrow(tl.where(biased * SIDE == INF, biased, tanh * SPEC.cap), DTYPE)
    return x


@triton.jit
def with_lane(low: tl.tensor, lane: tl.tensor) -> tl.tensor:
    """Put a token's lane in its bound's last bits, so that a maximum tells whose it is.

    An infinite bound may turn into NaN, which a maximum passes over.
    """
    return (low.to(tl.int32, bitcast=True) & -GROUP | lane).to(tl.float32, bitcast=True)


@triton.jit
def lane_of(low: tl.tensor) -> tl.tensor:
    return low.to(tl.int32, bitcast=True) & (GROUP - 1)


@triton.jit
def without_lane(low: tl.tensor) -> tl.tensor:
    """A lower bound again: the lane may have raised it by 63 in its last place."""
    low -= tl.abs(low) * 2.0**-16 + 2.0**-120
    return tl.where(low == low, low, -INF)


@triton.jit
def open_bounds(
    index: tl.tensor,
    bounds: Bounds,
    settings: tl.tensor,
    scratch: tl.tensor,
    state: tl.tensor,
    optional: tl.tensor,
    buffers: tl.tensor,
    SPEC: tl.constexpr,
) -> tuple[Row, Row]:
    """A row's lower and upper bounds, each with the edits that the sampler will make."""
    start, vocab = row_start(index, bounds), tl.full((), SPEC.vocab, tl.int32)
    lower = open_row(as_logits(bounds.lower, SPEC), start, 1, index, vocab, scratch, SPEC)
    upper = open_row(as_logits(bounds.upper, SPEC), start, 1, index, vocab, scratch, SPEC)
    if SPEC.edited:
        edits = load_edits(index, settings, vocab, state, optional, buffers, SPEC)
        lower, upper = row_view(lower, lower.maxima, edits), row_view(upper, upper.maxima, edits)
    return lower, upper


@triton.jit
def edited(row: Row, group: tl.tensor, SPEC: tl.constexpr) -> tl.tensor:
    return values(row, group, fetch(row, group, SPEC), SPEC)
