"""Products with only the kept rows of the head. A thread sums a whole run, in order."""

import numpy as np

from ....interface.limits import GROUP
from ..kernels.records import as_row
from ..simd.lanes import full, load, multiply_add, real_total, store
from ..simd.native import claim_next
from .vectors import as_work, read_factors, vector, write_row


def kept_logits(thread: int, address: int) -> None:
    work = as_work(address)
    head, row = work.source, as_row(work.scratch + thread * work.thread_bytes)
    while True:
        index = claim_next(work.next_row)
        if index >= work.other.rows:
            break
        hidden = read_factors(work.other, index, False, row, vector(work, thread, 0))
        for pair in range(work.starts[index], work.starts[index + 1]):
            token, total = np.int64(work.ids[pair]), full(0, np.float32)
            if 0 <= token < head.rows:
                part = read_factors(head, token, work.rounds, row, vector(work, thread, 1))
                for at in range(0, head.columns, GROUP):
                    total = multiply_add(load(part, at), load(hidden, at), total)
            work.results[pair] = real_total(total)


def weighted_sums(thread: int, address: int) -> None:
    work = as_work(address)
    table, row = work.source, as_row(work.scratch + thread * work.thread_bytes)
    totals, spare = vector(work, thread, 0), vector(work, thread, 1)
    while True:
        index = claim_next(work.next_row)
        if index >= work.other.rows:
            break
        if work.add and work.starts[index] == work.starts[index + 1]:
            continue
        earlier = read_factors(work.other, index, False, row, spare) if work.add else spare
        for at in range(0, table.columns, GROUP):
            store(totals, at, load(earlier, at) if work.add else full(0, np.float32))
        for pair in range(work.starts[index], work.starts[index + 1]):
            token, factor = np.int64(work.ids[pair]), work.factors[pair]
            if 0 <= token < table.rows and factor != 0:
                part = read_factors(table, token, work.rounds, row, spare)
                for at in range(0, table.columns, GROUP):
                    store(totals, at, multiply_add(load(part, at), factor, load(totals, at)))
        write_row(totals, work.other, index)
