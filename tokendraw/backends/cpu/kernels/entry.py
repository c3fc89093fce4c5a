"""The entry point: each thread claims rows in turn, checks their settings, scans and resolves."""

import numpy as np

from ....interface.batch import PADDING_SLOT
from ....interface.limits import FLOAT32_MAX, GROUP, MAX_COUNTER
from ....interface.noise import Purpose
from ....interface.result import Status
from .native import call, claim_next, inlined, pointer
from .noise import noise_keys
from .resolve import NO_TOKEN, Filters, resolve
from .row import Row

# Scratch holds the row counter, then for each thread one opened group and a row's maxima.
COUNTER_BYTES = 128  # its own cache line
_GROUP_BYTES = 4 * GROUP

_OK, _NAN, _EMPTY, _INVALID = map(int, (Status.OK, Status.NAN, Status.EMPTY, Status.INVALID))
_DRAW = np.int64(Purpose.DRAW)


def thread_scratch_bytes(vocab_size: int) -> int:
    blocks = -(-vocab_size // GROUP**2)
    return (1 + blocks) * _GROUP_BYTES


@inlined
def _real(setting: int, slot: int, default: float) -> float:
    return float(np.float64(pointer(setting, np.float32)[slot])) if setting else default


@inlined
def _integer(setting: int, slot: int) -> int:
    return pointer(setting, np.int32)[slot] if setting else 0


@inlined
def _seed(seeds: int, slot: int) -> int:
    """Both layouts of a seed are the same eight bytes, low half first."""
    halves = pointer(seeds, np.uint32)
    return int(np.int64(halves[2 * slot]) | np.int64(halves[2 * slot + 1]) << 32)


@inlined
def _in_range(filters: Filters) -> bool:
    return (
        0 <= filters.temperature <= FLOAT32_MAX
        and filters.top_k >= -1
        and 0 <= filters.top_p <= 1
        and 0 <= filters.min_p <= 1
    )


def sample_rows(
    thread: int,
    scratch: int,
    thread_bytes: int,
    scan: int,
    read_group: int,
    logits: int,
    rows: int,
    row_bytes: int,
    stride: int,
    vocab_size: int,
    slots: int,
    steps: int,
    slot_count: int,
    seeds: int,
    temperatures: int,
    top_ks: int,
    top_ps: int,
    min_ps: int,
    sample_indices: int,
    tokens: int,
    statuses: int,
) -> None:
    """Tensors and functions arrive as addresses, and an absent setting as 0."""
    opened = scratch + COUNTER_BYTES + thread * thread_bytes
    maxima, groups = opened + _GROUP_BYTES, (vocab_size + GROUP - 1) // GROUP
    by_group = pointer(maxima, np.float32)
    for _ in range(rows):
        index = claim_next(pointer(scratch, np.int64))
        if index >= rows:
            break
        slot, step = pointer(slots, np.int64)[index], pointer(steps, np.int64)[index]
        token, status = 0, _OK if slot == PADDING_SLOT else _INVALID
        if 0 <= slot < slot_count and 0 <= step <= MAX_COUNTER:
            filters = Filters(
                _real(temperatures, slot, 1.0),
                _integer(top_ks, slot),
                _real(top_ps, slot, 1.0),
                _real(min_ps, slot, 0.0),
            )
            sample_index = _integer(sample_indices, slot)
            if _in_range(filters) and sample_index >= 0:
                start = logits + index * row_bytes
                row = Row(read_group, start, stride, vocab_size, opened, by_group, groups)
                keys = noise_keys(_seed(seeds, slot), step, sample_index, _DRAW)
                if call(scan, (start, stride, vocab_size, opened, maxima)):
                    status = _NAN
                else:
                    token = resolve(row, filters, keys)
                    status = _EMPTY if token == NO_TOKEN else _OK
        pointer(tokens, np.int64)[index] = max(token, 0)
        pointer(statuses, np.int32)[index] = status
