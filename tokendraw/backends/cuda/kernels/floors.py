"""Logits under which a filter keeps nothing, found from the summaries alone."""

import triton
import triton.language as tl

from .primitives import INF, LARGEST, rounded_up
from .row import Row, least_logit, load_summaries
from .scan import Job

_MOST_STEPS = tl.constexpr(12)


@triton.jit
def sigma_floor(
    row: Row, job: Job, maxima: tl.tensor, peak: tl.tensor, SPEC: tl.constexpr
) -> tl.tensor:
    """Top-n-sigma's floor. Without it, the floor drops only -inf, or all but +inf."""
    floor = tl.where(peak == INF, INF, -LARGEST)
    if SPEC.filters and (job.filters.top_n_sigma > 0) & (peak < INF):
        stored = job.plan.valid
        finite = load_summaries(job.more.finite, row, stored, 0.0, SPEC).to(tl.float64)
        sums = load_summaries(job.more.sums, row, stored, 0.0, SPEC).to(tl.float64)
        squares = load_summaries(job.more.squares, row, stored, 0.0, SPEC).to(tl.float64)
        shift = tl.where(finite > 0, maxima.to(tl.float64) - peak.to(tl.float64), 0.0)
        count = tl.sum(finite, 0)
        mean = tl.sum(sums + finite * shift, 0) / count
        variance = tl.sum(squares + shift * (2 * sums + finite * shift), 0) / count - mean * mean
        if variance < INF:  # or else logits near float32's limit have overflowed: nothing is cut
            reach = job.filters.top_n_sigma.to(tl.float64) * tl.sqrt(tl.maximum(variance, 0.0))
            floor = rounded_up(peak.to(tl.float64) - reach)
    return floor


@triton.jit
def min_p_floor(job: Job, highest: tl.tensor, floor: tl.tensor) -> tl.tensor:
    if job.settings.min_p > 0:
        least = least_logit(highest, job.filters.temperature, tl.log2(job.settings.min_p))
        floor = tl.maximum(floor, least)
    return floor


@triton.jit
def top_k_floor(maxima: tl.tensor, peak: tl.tensor, k: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """Raise `floor` to a logit that k groups reach, and not many more, if there is one."""
    reaching = tl.sum((maxima >= floor).to(tl.int32), 0)
    if reaching > k:
        floor, ceiling = tl.min(tl.where(maxima >= floor, maxima, INF), 0), peak
        enough = tl.maximum(k + k // 4, 32)
        steps = 0
        while (reaching > enough) & (steps < _MOST_STEPS):
            middle = 0.5 * floor + 0.5 * ceiling
            count = tl.sum((maxima >= middle).to(tl.int32), 0)
            floor = tl.where(count >= k, middle, floor)
            ceiling = tl.where(count >= k, ceiling, middle)
            reaching = tl.where(count >= k, count, reaching)
            steps += 1
    return floor
