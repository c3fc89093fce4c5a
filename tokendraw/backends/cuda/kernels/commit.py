"""The kernel behind `RequestTable.commit`: `interface.commit`, with a thread for each request."""

from typing import NamedTuple

import triton
import triton.language as tl

from .base.arguments import Bytes, Int, Ints, Longs, State
from .base.constants import COUNT_MASK, GROUP, INTEGER, SPILL, STATUS, USES

_BLOCK = tl.constexpr(256)


class Entries(NamedTuple):
    steps: Longs
    tickets: Longs
    entry_slots: Longs
    entry_tickets: Longs
    tokens: Longs
    status: Ints
    counts: Ints
    mask: Bytes
    row_slots: Longs
    row_depths: Longs
    row_steps: Longs
    entry_steps: Longs
    entries: Int
    width: Int
    rows: Int
    vocab: Int
    verified: Int  # `counts` and `row_depths` are given
    masked: Int
    guarded: Int  # `entry_steps` is given


@triton.jit
def commit_kernel(given: Entries, state: State, SPEC: tl.constexpr) -> None:
    """One program, so that the rows' steps can be read back after all slots have advanced."""
    for start in range(0, given.entries, _BLOCK):
        entry = start + tl.arange(0, _BLOCK)
        exists = entry < given.entries
        slot = tl.load(given.entry_slots + entry, exists, 0)
        ticket = tl.load(given.entry_tickets + entry, exists, -1)
        allowed = tl.load(given.mask + entry, entry < given.entries * given.masked, 1) != 0
        if given.verified != 0:
            count = tl.minimum(tl.load(given.counts + entry, exists, 0), given.width)
        else:
            count = (tl.load(given.status + entry, exists, 0) == STATUS.OK).to(tl.int32)
        step, guarded = tl.load(given.steps + slot), entry < given.entries * given.guarded
        late = guarded & (tl.load(given.entry_steps + entry, guarded, 0) != step)
        taken = (tl.load(given.tickets + slot) == ticket) & allowed & (count > 0) & ~late
        if SPEC.history:
            for depth in range(given.width):
                drawn = taken & (count > depth)
                token = tl.load(given.tokens + entry * given.width + depth, drawn, 0)
                token = tl.maximum(tl.minimum(token, given.vocab - 1), 0).to(tl.int32)
                _append(state, tl.cdiv(given.vocab, GROUP), slot, step + depth, token, drawn, SPEC)
        tl.debug_barrier()
        tl.store(given.steps + slot, step + count, taken)
    tl.debug_barrier()
    for start in range(0, given.entries * given.guarded, _BLOCK):
        entry = start + tl.arange(0, _BLOCK)
        slot = tl.load(given.entry_slots + entry, entry < given.entries, 0)
        tl.store(given.entry_steps + entry, tl.load(given.steps + slot), entry < given.entries)
    for start in range(0, given.rows, _BLOCK):
        row = start + tl.arange(0, _BLOCK)
        ahead = tl.load(given.row_depths + row, row < given.rows * given.verified, 0)
        advanced = tl.load(given.steps + tl.load(given.row_slots + row, row < given.rows, 0))
        tl.store(given.row_steps + row, advanced + ahead, row < given.rows)


@triton.jit
def _append(
    state: State,
    groups: tl.tensor,
    slot: tl.tensor,
    step: tl.tensor,
    token: tl.tensor,
    drawn: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    positions = slot * (state.max_history + 1)
    fits = drawn & (step < state.max_history)
    tl.store(state.history + positions + step, token, fits)
    if SPEC.penalties:
        integers = state.integers + slot * INTEGER.COUNT
        counting = fits & ((tl.load(integers + INTEGER.USES) & USES.PENALTIES) != 0)
        leaving = step - tl.load(integers + INTEGER.PENALTY_WINDOW)
        in_prompt = leaving < tl.load(integers + INTEGER.PROMPT_LENGTH)
        evicts = counting & (leaving >= 0)
        _count(state, groups, slot, token, 1, slot < 0, counting)
        old = tl.load(state.history + positions + leaving, evicts, 0)
        forgotten = tl.load(state.last_in_prompt + positions + leaving, evicts & in_prompt, 0) != 0
        _count(state, groups, slot, old, tl.where(in_prompt, 0, -1), forgotten, evicts & (old >= 0))


@triton.jit
def _count(
    state: State,
    groups: tl.tensor,
    slot: tl.tensor,
    token: tl.tensor,
    change: tl.tensor,
    forgotten: tl.tensor,
    active: tl.tensor,
) -> None:
    place = state.counts + slot * groups * GROUP + token
    used = state.integers + slot * INTEGER.COUNT + INTEGER.SPILLS
    entry, spills = tl.load(place, active, 0).to(tl.int32), tl.load(used)
    count = (entry & COUNT_MASK) + change
    spilled = tl.where(count > COUNT_MASK, SPILL, tl.where(count < 0, -SPILL, 0))
    prompt_bit = tl.where(forgotten, 0, entry & ~COUNT_MASK)
    tl.store(place, (prompt_bit | (count - spilled)).to(tl.int16), active)
    tl.store(state.counted + slot * groups + (token >> 6), 1, active)
    spilling = active & (spilled != 0) & (spills < state.max_spills)
    pair = state.spills + (slot * state.max_spills + spills) * 2
    tl.store(pair, token, spilling)
    tl.store(pair + 1, spilled, spilling)
    tl.store(used, spills + 1, spilling)
    tl.debug_barrier()
