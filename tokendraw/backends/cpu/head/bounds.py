"""The pass over the int8 copy, which bounds every logit. `QuantisedHead.intervals` is its twin."""

import math

import numpy as np

from ....interface.limits import GROUP
from ....interface.quantised import HUGE, SIZE_RATIO, STEPS, SWEEP, TINY, WITNESSES
from ..simd.lanes import load, store, where
from ..simd.native import advance, claim_next, inlined, pointer, prefetch
from .finishing import finish
from .products import TOKENS, dot_products
from .records import Job, as_job
from .staleness import checksum_differs, witnesses_differ

_CHUNK = 8 * GROUP  # tokens that a thread claims at a time
_RUN = 1024  # products that an int32 can sum: 1024 * 127 * STEPS < 2^31
_LOOKAHEAD = 2048  # bytes of codes; the CPU's own prefetcher stops at the end of each page
_WITNESS_LOOKAHEAD = 16  # tokens
_NEXT_CHUNK = Job.next_chunk.offset  # type: ignore[attr-defined]


@inlined
def round_hidden(job: Job, row: int) -> None:
    hidden, whole = advance(job.hidden, row * job.columns), advance(job.whole, row * job.columns)
    peak = np.float32(TINY)
    for column in range(job.columns):
        peak = max(peak, abs(hidden[column] * job.column_scales[column]))
    step, norm, rest, shift = peak / np.float32(STEPS), 0.0, 0.0, 0.0
    for column in range(job.columns):
        steps = np.float64(hidden[column] * job.column_scales[column] / step)
        whole[column] = nearest = math.floor(steps + 0.5) if steps == steps else 0
        norm, rest = norm + steps * steps, rest + (steps - nearest) * (steps - nearest)
        shift += np.float64(hidden[column]) * job.mean[column]
    job.steps[row], job.shifts[row] = step, shift
    job.reaches[row] = step * (math.sqrt(norm) + SIZE_RATIO * math.sqrt(rest) + 1)


def bound_logits(address: int) -> None:
    job = as_job(address)
    while True:
        start = claim_next(pointer(address + _NEXT_CHUNK, np.int64)) * _CHUNK
        if start >= job.tokens:
            break
        for first in range(start, min(start + _CHUNK, job.tokens), GROUP):
            _multiply_group(job, first)
            token = first + (job.sweep - first) % SWEEP
            if token < min(first + GROUP, job.vocab_size) and checksum_differs(job, token):
                job.stale = True
            for row in range(job.call.rows):
                _bound_group(job, row, first)


@inlined
def _multiply_group(job: Job, first: int) -> None:
    """Leaves the products in `upper`. The witnesses are checked here, while memory is awaited."""
    columns, rows, width = job.columns, job.call.rows, job.reader.vocab_size
    turn, lead = WITNESSES % width, max(_LOOKAHEAD, TOKENS * columns)
    column, later = WITNESSES * first % width, WITNESSES * (first + _WITNESS_LOOKAHEAD) % width
    for token in range(first, first + GROUP, TOKENS):
        for one in range(token, min(token + TOKENS, job.vocab_size)):
            prefetch(
                job.weight + (one + _WITNESS_LOOKAHEAD) * job.row_bytes + later * job.item_bytes
            )
            if witnesses_differ(job, one, column):
                job.stale = True
            column, later = _wrapped(column + turn, width), _wrapped(later + turn, width)
        block = job.codes + token * columns
        for row in range(rows):
            a = b = c = d = 0
            for start in range(0, columns, _RUN):
                codes, whole = (
                    pointer(block + start, np.int8),
                    advance(job.whole, row * columns + start),
                )
                count, ahead = min(_RUN, columns - start), block + lead + TOKENS * start
                sums = dot_products(codes, columns, whole, count, ahead)
                a, b, c, d = a + sums[0], b + sums[1], c + sums[2], d + sums[3]
            products = advance(job.upper, row * job.tokens + token)
            products[0], products[1], products[2], products[3] = a, b, c, d


@inlined
def _wrapped(column: int, width: int) -> int:
    return column - width if column >= width else column


@inlined
def _bound_group(job: Job, row: int, first: int) -> None:
    at = row * job.tokens + first
    guess = load(job.upper, at) * load(job.scales, first) * job.steps[row] + job.shifts[row]
    slack = load(job.radii, first) * job.reaches[row]
    for side in range(-1, 2, 2):
        bounds = advance(job.lower if side < 0 else job.upper, at)
        store(bounds, 0, guess + slack * side)
        finish(job, bounds, first // GROUP, side, np.int64(0))
        store(bounds, 0, where(slack < HUGE, load(bounds, 0), side * np.inf))
