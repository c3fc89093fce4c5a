"""Logits under which a filter keeps nothing, found from the summaries alone."""

import triton
import triton.language as tl

from ..base.constants import INF, NO_ID, THREADS
from ..base.primitives import highest, i32, rounded_up
from ..base.softmax import least_logit, least_possible
from ..rows.row import Row, load_summaries
from .scan import Job

_MOST_STEPS = tl.constexpr(6)  # to 1/4096 of the range; a loose threshold only adds candidates


@triton.jit
def sigma_threshold(
    row: Row, job: Job, maxima: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Top-n-sigma's `peak - n * std`. If it is off, this drops only -inf, or all but +inf."""
    threshold = least_possible(peak)
    if SPEC.filters and not SPEC.sigma_late and (job.filters.top_n_sigma > 0) & (peak < INF):
        stored = job.plan.valid
        finite = load_summaries(job.buffers.finite, row, stored, 0.0, SPEC).to(tl.float64)
        sums = load_summaries(job.buffers.sums, row, stored, 0.0, SPEC).to(tl.float64)
        squares = load_summaries(job.buffers.squares, row, stored, 0.0, SPEC).to(tl.float64)
        shift = tl.where(finite > 0, maxima.to(tl.float64) - peak.to(tl.float64), 0.0)
        count = tl.sum(finite, 0)
        mean = tl.sum(sums + finite * shift, 0) / count
        variance = tl.sum(squares + shift * (2 * sums + finite * shift), 0) / count - mean * mean
        if variance < INF:  # or else logits near float32's limit have overflowed: nothing is cut
            reach = job.filters.top_n_sigma.to(tl.float64) * tl.sqrt(tl.maximum(variance, 0.0))
            threshold = rounded_up(peak.to(tl.float64) - reach)
    return threshold


@triton.jit
def min_p_threshold(job: Job, peak: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """`peak + T * ln(min_p)`, or `threshold` if that is higher."""
    if job.settings.min_p > 0:
        least = least_logit(peak, job.filters.temperature, tl.log2(job.settings.min_p))
        threshold = tl.maximum(threshold, least)
    return threshold


@triton.jit
def top_k_threshold(
    maxima: tl.tensor, peak: tl.tensor, k: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Raise `threshold` to a logit that k groups reach, and not many more, if there is one."""
    if k <= THREADS // 2:
        threshold = small_top_k_threshold(maxima, peak, k, threshold)
    else:
        threshold = search_threshold(maxima, peak, k, threshold, tl.int64)
    return threshold


@triton.jit
def small_top_k_threshold(
    maxima: tl.tensor, peak: tl.tensor, k: tl.tensor, threshold: tl.tensor
) -> tl.tensor:
    """Each thread's highest is enough to go by: few of the highest groups share a thread."""
    folded = tl.max(tl.reshape(maxima, (maxima.shape[0] // THREADS, THREADS)), 0)
    return search_threshold(folded, peak, k, threshold, tl.int32)


@triton.jit
def search_threshold(
    maxima: tl.tensor, peak: tl.tensor, k: tl.tensor, threshold: tl.tensor, WORD: tl.constexpr
) -> tl.tensor:
    """Each step quarters a range, with the counts at its three inner points summed in one word."""
    BITS: tl.constexpr = WORD.primitive_bitwidth // 3
    low, high = -highest(-tl.where(maxima >= threshold, maxima, peak)), peak
    enough = tl.maximum(k + k // 8, 20)
    reaching, steps = i32(NO_ID), i32(0)
    while (reaching > enough) & (steps < _MOST_STEPS):
        middle = 0.5 * low + 0.5 * high
        lower, upper = 0.5 * low + 0.5 * middle, 0.5 * middle + 0.5 * high
        votes = (maxima >= lower).to(WORD) + ((maxima >= middle).to(WORD) << BITS)
        counts = tl.sum(votes + ((maxima >= upper).to(WORD) << 2 * BITS), 0)
        at_lower = (counts & (2**BITS - 1)).to(tl.int32)
        at_middle = (counts >> BITS & (2**BITS - 1)).to(tl.int32)
        at_upper = (counts >> 2 * BITS).to(tl.int32)
        high = tl.where(
            at_lower < k,
            lower,
            tl.where(at_middle < k, middle, tl.where(at_upper < k, upper, high)),
        )
        low = tl.where(
            at_upper >= k,
            upper,
            tl.where(at_middle >= k, middle, tl.where(at_lower >= k, lower, low)),
        )
        reaching = tl.where(
            at_upper >= k,
            at_upper,
            tl.where(at_middle >= k, at_middle, tl.where(at_lower >= k, at_lower, reaching)),
        )
        steps += 1
    return tl.where(reaching < NO_ID, tl.maximum(low, threshold), threshold)
