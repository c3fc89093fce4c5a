"""One call's arguments, and how a thread reads a row of any dtype and writes one back."""

import numpy as np

from ....interface.limits import GROUP
from ..kernels.records import Row
from ..simd.native import Pointer, address_of, compiled, invoke, pointer
from ..simd.structs import Bytes, Float32s, Int32s, Int64s, caster, struct


@struct
class Matrix:
    address: int
    rows: int
    columns: int
    row_bytes: int
    stride: int
    item_bytes: int
    read: int  # the sampler's reader for its dtype


@struct
class Work:
    """Each kernel uses the fields that are named after its operation's arguments."""

    next_row: Int64s
    scratch: int
    thread_bytes: int  # a `Row`, and then two padded vectors of float32
    vector_bytes: int
    source: Matrix
    other: Matrix  # the hidden states, or `out`
    kept: Bytes
    kept_stride: int
    temperatures: Float32s
    scale: float
    pivots: Float32s
    maxima: Float32s
    terms: Float32s
    columns: Int64s
    upstream: Float32s
    picks: int
    ids: Int32s
    factors: Float32s
    starts: Int64s
    rounds: bool  # whether the source is rounded to bfloat16 as it is read
    add: bool
    results: Float32s


as_work = caster(Work)


@compiled
def vector(work: Work, thread: int, which: int) -> Pointer:
    end = work.scratch + (thread + 1) * work.thread_bytes
    return pointer(end - (which + 1) * work.vector_bytes, np.float32)


@compiled
def read_row(matrix: Matrix, index: int, row: Row, into: Pointer) -> None:
    """Widen a row to float32, padded to whole groups with -inf."""
    row.logits, row.opened = matrix.address + index * matrix.row_bytes, into
    row.stride, row.vocab_size = matrix.stride, matrix.columns
    invoke(matrix.read, row, 0, (matrix.columns + GROUP - 1) // GROUP)


@compiled
def read_factors(matrix: Matrix, index: int, rounds: bool, row: Row, into: Pointer) -> Pointer:
    """Where a row stands in float32, padded with zeros. It is copied only if it has to be."""
    if matrix.item_bytes == 4 and matrix.columns % GROUP == 0 and not rounds:
        return pointer(matrix.address + index * matrix.row_bytes, np.float32)
    read_row(matrix, index, row, into)
    for column in range(matrix.columns, matrix.columns + -matrix.columns % GROUP):
        into[column] = 0
    if rounds:
        words = pointer(address_of(into), np.uint32)
        for column in range(matrix.columns):
            words[column] = _bfloat16(words[column]) << np.uint32(16)
    return into


@compiled
def write_row(values: Pointer, matrix: Matrix, index: int) -> None:
    """In float32 or bfloat16."""
    words, start = pointer(address_of(values), np.uint32), matrix.address + index * matrix.row_bytes
    if matrix.item_bytes == 4:
        wide = pointer(start, np.uint32)
        for column in range(matrix.columns):
            wide[column] = words[column]
    else:
        narrow = pointer(start, np.uint16)
        for column in range(matrix.columns):
            narrow[column] = _bfloat16(words[column])


@compiled
def _bfloat16(word: np.uint32) -> np.uint32:
    """To the nearest, and to even. A NaN stays one."""
    nearest = np.uint32(word + np.uint32(0x7FFF) + (word >> np.uint32(16) & np.uint32(1)))
    is_nan = np.uint32(word << np.uint32(1)) > np.uint32(0xFF000000)
    return np.uint32(0x7FC0) if is_nan else np.uint32(nearest >> np.uint32(16))
