"""The backend's optional `tally`."""

import torch
import triton
import triton.language as tl

from ...interface import tally as definition
from ...interface.tally import Tally

BLOCK = tl.constexpr(1024)
_DIGITS = tl.constexpr(definition.DIGITS)
_PEAK_WEIGHT = tl.constexpr(definition.PEAK_WEIGHT)
_CROWDS = tl.constexpr(8)


@triton.jit(do_not_specialize=["columns", "shift"])
def tally_kernel(
    ranking: tl.tensor,
    levels: tl.tensor,
    prefix: tl.tensor,
    bins: tl.tensor,
    columns: tl.tensor,
    shift: tl.tensor,
    WEIGHED: tl.constexpr,
) -> None:
    blocks = tl.cdiv(columns, BLOCK)
    row, lane = (tl.program_id(0) // blocks).to(tl.int64), tl.arange(0, BLOCK)
    token = tl.program_id(0) % blocks * BLOCK + lane
    value = tl.load(ranking + row * columns + token, token < columns, 0.0)
    bits = value.to(tl.int32, bitcast=True)
    key = tl.where(bits == -(2**31), bits, bits ^ (bits >> 31 | -(2**31)))
    digit = (key >> shift) & (_DIGITS - 1)
    leading = tl.full((), -_DIGITS, tl.int32) << shift
    matching = (token < columns) & ((key & leading) == tl.load(prefix + row))
    if WEIGHED:
        level = tl.load(levels + row * columns + token, matching, float("-inf"))
        weight = (tl.exp(level) * _PEAK_WEIGHT).to(tl.int64)
    else:
        weight = matching.to(tl.int64)

    # Most tokens share a few digits, where their atomics would queue. Sum those here first.
    own = bins + row * _DIGITS
    for _ in range(_CROWDS):
        first = tl.min(tl.where(weight > 0, lane * _DIGITS + digit, BLOCK * _DIGITS), 0)
        if first < BLOCK * _DIGITS:
            crowd = digit == first % _DIGITS
            total = tl.sum(tl.where(crowd, weight, 0), 0)
            tl.atomic_add(own + first % _DIGITS, total, sem="relaxed")
            weight = tl.where(crowd, 0, weight)
    tl.atomic_add(own + digit, weight, weight > 0, sem="relaxed")


def tally(given: Tally) -> None:
    ranking, levels, prefix, shift, bins = given
    rows, columns = ranking.shape
    with torch.cuda.device_of(ranking):
        tally_kernel[(rows * triton.cdiv(columns, BLOCK.value),)](
            ranking,
            ranking if levels is None else levels,
            prefix,
            bins,
            columns,
            shift,
            levels is not None,
        )
