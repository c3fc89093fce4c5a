"""Finds a stale copy: by a few weights of every token, and by all weights of a few, in turn."""

import numpy as np

from ....interface.quantised import WITNESSES
from ..simd.native import inlined, pointer
from .records import Job


@inlined
def witnesses_differ(job: Job, token: int, column: int) -> bool:
    size, width = job.item_bytes, job.reader.vocab_size
    row, copy = job.weight + token * job.row_bytes, job.witnesses + token * WITNESSES * size
    if column + WITNESSES <= width:  # they make one or two int64s
        live, kept = pointer(row + column * size, np.int64), pointer(copy, np.int64)
        return (live[0] != kept[0]) | (live[size // 4] != kept[size // 4])
    for byte in range(WITNESSES * size):
        place = (column * size + byte) % (width * size)
        if pointer(row, np.uint8)[place] != pointer(copy, np.uint8)[byte]:
            return True
    return False


@inlined
def checksum_differs(job: Job, token: int) -> bool:
    row, rest = job.weight + token * job.row_bytes, np.int64(job.checksums[token])
    if job.item_bytes == 4:
        for column in range(job.reader.vocab_size):
            rest -= pointer(row, np.int32)[column] * (2 * column + 1)
    else:
        for column in range(job.reader.vocab_size):
            rest -= pointer(row, np.int16)[column] * (2 * column + 1)
    return bool(rest % 2**32)
