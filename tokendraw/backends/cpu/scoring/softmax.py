"""A row's summary, and its gradient. Each works on a float32 copy, in the thread's cache."""

import math

import numpy as np

from ....interface.limits import GROUP
from ....interface.scoring import Summary
from ..kernels.mass import exponents, softmax_at, weights
from ..kernels.records import as_row
from ..simd.lanes import full, highest, lane_numbers, load, multiply_add, real_total, store, where
from ..simd.native import Pointer, address_of, claim_next, compiled
from ..simd.predicates import count, from_bits
from .vectors import Work, as_work, read_row, vector, write_row

_FIELDS = len(Summary)
_LN_2 = math.log(2)
_WEIGHTLESS = -64.0  # `exponents` go no lower, even for -inf


def summarize(thread: int, address: int) -> None:
    work = as_work(address)
    columns, groups = work.source.columns, (work.source.columns + GROUP - 1) // GROUP
    while True:
        index = claim_next(work.next_row)
        if index >= work.source.rows:
            break
        values = _open(work, thread, index)
        peaks, numbers = full(-np.inf, np.float32), 0
        for at in range(0, columns, GROUP):
            logits = load(values, at)
            peaks = where(logits > peaks, logits, peaks)
            numbers += count(logits == logits)
        peak = highest(peaks)
        softmax = softmax_at(peak, work.temperatures[index] / work.scale)
        masses, moments = full(0, np.float32), full(0, np.float32)
        for at in range(0, columns, GROUP):
            logits = load(values, at)
            if count(logits > -np.inf):
                exponent = exponents(softmax, logits)
                weight = where(exponent > _WEIGHTLESS, weights(softmax, logits), 0)
                masses, moments = masses + weight, multiply_add(weight, exponent, moments)
        first, ahead = 0, 0
        while work.temperatures[index] == 0 and values[first] != peak and first < columns - 1:
            first += 1
        if address_of(work.pivots):
            pivot, place = work.pivots[2 * index], np.int64(work.pivots[2 * index + 1])
            for at in range(0, columns, GROUP):
                logits = load(values, at)
                tied = where(lane_numbers() < place - at, logits, np.nan)
                ahead += count(logits > pivot) + count(tied == pivot)
        if address_of(work.maxima):
            for group in range(groups):
                logits = load(values, group * GROUP)
                work.maxima[index * groups + group] = highest(where(logits == logits, logits, 0))
        at = index * _FIELDS
        work.results[at] = peak
        work.results[at + 1] = real_total(masses) if numbers == groups * GROUP else np.nan
        work.results[at + 2] = real_total(moments) * _LN_2
        work.results[at + 3], work.results[at + 4] = first, ahead


def differentiate(thread: int, address: int) -> None:
    work = as_work(address)
    columns = work.source.columns
    while True:
        index = claim_next(work.next_row)
        if index >= work.source.rows:
            break
        values, temperature = _open(work, thread, index), work.temperatures[index] / work.scale
        softmax = softmax_at(work.terms[3 * index], temperature)
        a, b = work.terms[3 * index + 1], work.terms[3 * index + 2] * _LN_2
        for at in range(0, columns, GROUP):
            logits = load(values, at)
            exponent = exponents(softmax, logits)
            weight = where(exponent > _WEIGHTLESS, weights(softmax, logits), 0)
            store(values, at, weight * multiply_add(exponent, -b, -a))
        for pick in range(index * work.picks, (index + 1) * work.picks):
            if 0 <= work.columns[pick] < columns:
                values[work.columns[pick]] += work.upstream[pick]
        for at in range(0, columns, GROUP):
            slopes = load(values, at)
            store(values, at, where(slopes == 0, 0, slopes * (1 / temperature)))
        write_row(values, work.other, index)


@compiled
def _open(work: Work, thread: int, index: int) -> Pointer:
    values, size = vector(work, thread, 0), (work.source.columns + 7) // 8
    read_row(work.source, index, as_row(work.scratch + thread * work.thread_bytes), values)
    if address_of(work.kept):
        for first in range(0, size, 8):
            bits = np.int64(0)
            for byte in range(min(8, size - first)):
                bits |= np.int64(work.kept[index * work.kept_stride + first + byte]) << 8 * byte
            store(values, first * 8, where(from_bits(bits), load(values, first * 8), -np.inf))
    return values
