"""From dot products to logits. No step lowers its result as its input rises."""

import math

import numpy as np

from ....interface.limits import GROUP
from ..kernels.mass import softmax_at, weights
from ..simd.lanes import Lanes, full, load, store, view, where
from ..simd.native import Pointer, address_of, inlined, outlined
from ..simd.predicates import from_bits, true_lanes
from .records import Job

_TANH_ERROR = 2.0**-18  # over five times what `_rough_tanh` and a library's tanh can differ by
_FLOAT16_LOST_BITS = 13


@outlined
def finish(job: Job, sums: Pointer, group: int, side: int, exact: int) -> None:
    """In place, for one group. `side` is -1 or 1 for bounds, or 0 for the lanes in `exact`."""
    if address_of(job.bias):
        store(sums, 0, load(sums, 0) + load(job.bias, group * GROUP))
    _multiply(job, sums, np.float32(1))
    if job.scale != 1:
        _multiply(job, sums, job.scale)
    if job.cap:
        _multiply(job, sums, job.inverse_cap)
        if side:
            store(sums, 0, _rough_tanh(load(sums, 0)) + side * _TANH_ERROR)
        for lane in true_lanes(from_bits(exact)):
            sums[lane] = math.tanh(np.float64(sums[lane]))
        _multiply(job, sums, np.float32(1))
        _multiply(job, sums, job.cap)


@outlined
def _multiply(job: Job, values: Pointer, factor: np.float32) -> None:
    """And round to the logits' dtype: to the nearest, and to even."""
    wide, lost = load(values, 0) * factor, job.lost_bits
    store(values, 0, wide)
    if not lost:
        return
    bits = view(wide, np.int32)
    near = view((bits + ((1 << lost - 1) - 1) + (bits >> lost & 1)) >> lost << lost, np.float32)
    if lost == _FLOAT16_LOST_BITS:
        size = view(bits & 0x7FFFFFFF, np.float32)
        near = where(size < 2.0**-14, (wide + 0.75) - 0.75, near)  # there floats are 2^-24 apart
        near = where(size >= 65520, wide * np.inf, near)
    store(values, 0, where(wide == wide, near, wide))


@inlined
def _rough_tanh(x: Lanes) -> Lanes:
    """(1 - e) / (1 + e), with e = exp(-2 |x|). Newton's method does the division."""
    one = full(1, np.float32)
    e = weights(softmax_at(np.float32(0), 0.5), where(x > 0, x * -1, x))
    inverse = (e + 1) * (-8 / 17) + 24 / 17
    for _ in range(3):
        inverse = inverse + inverse * (one - inverse * (e + 1))
    size = (one - e) * inverse
    return where(x < 0, size * -1, where(x > 0, size, x))
