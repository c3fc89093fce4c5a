"""Makes logits exact, from the real weights. A row is read through the sampler's own edits."""

import numpy as np

from ....interface.limits import GROUP
from ..kernels.records import Draw
from ..kernels.row import open_group
from ..simd.lanes import (
    full,
    highest,
    lane_numbers,
    load,
    lowest,
    multiply_add,
    real_total,
    store,
    where,
)
from ..simd.native import advance, inlined, invoke, outlined, prefetch
from ..simd.predicates import count, from_bits, to_bits, true_lanes
from .finishing import finish
from .records import Job

_CACHE_LINE = 64


@inlined
def has_given_up(job: Job) -> bool:
    return job.spent > job.budget


@inlined
def give_up(job: Job) -> None:
    job.spent = job.budget + 1


@outlined
def rescore(job: Job, draw: Draw, group: int, lanes: int) -> bool:
    """Make these lanes of a group exact, and renew its maximum. False if they all were."""
    at = draw.index * job.tokens + group * GROUP
    rough = from_bits(lanes & ~to_bits(load(job.lower, at) == load(job.upper, at)))
    if not count(rough):
        return False
    job.spent, job.rescored = job.spent + count(rough), job.rescored + count(rough)
    for lane in true_lanes(rough):
        job.sums[lane] = _dot(job, draw.index, group * GROUP + lane)
    finish(job, job.sums, group, np.int64(0), to_bits(rough))
    store(job.lower, at, where(rough, load(job.sums, 0), load(job.lower, at)))
    store(job.upper, at, where(rough, load(job.sums, 0), load(job.upper, at)))
    logits = open_group(draw.row, group)
    if count(logits == logits) < GROUP:
        give_up(job)
    else:
        draw.row.maxima[group] = highest(logits)
    return True


@outlined
def rescore_from(job: Job, draw: Draw, threshold: np.float32) -> np.float32:
    """Rescore each token whose upper bound reaches `threshold`. Return their least logit."""
    row, least = draw.row, np.float32(np.inf)
    for block in range(0, row.groups, GROUP):
        for offset in true_lanes(load(row.maxima, block) >= threshold):
            taken = open_group(row, block + offset) >= threshold
            rescore(job, draw, block + offset, to_bits(taken))
            if has_given_up(job):
                return least
            least = min(least, lowest(where(taken, open_group(row, block + offset), np.inf)))
    return least


@inlined
def _dot(job: Job, row: int, token: int) -> float:
    reader, hidden = job.reader, advance(job.hidden, row * job.columns)
    reader.logits, width = job.weight + token * job.row_bytes, reader.vocab_size
    for line in range(0, width * job.item_bytes, _CACHE_LINE):
        prefetch(reader.logits + line)
    invoke(reader.read, reader, 0, job.columns // GROUP)
    sums = full(0, np.float32)
    for at in range(0, job.columns, GROUP):
        weights = where(lane_numbers() < width - at, load(reader.opened, at), 0)
        sums = multiply_add(weights, load(hidden, at), sums)
    return real_total(sums)
