"""Advances requests past their tokens, as `commit_with_torch` does."""

from ....interface.limits import GROUP
from ....interface.result import Status
from ....interface.state import COUNT_MASK, SPILL, Integer, Uses
from ..kernels.records import State
from ..simd.native import address_of, advance, compiled, invoke
from ..simd.structs import Bytes, Int32s, Int64s, caster, struct

_INTEGERS = len(Integer)


@struct
class CommitCall:
    """A `Commit`, and its sizes."""

    steps: Int64s
    tickets: Int64s
    entry_slots: Int64s
    entry_tickets: Int64s
    tokens: Int64s
    status: Int32s
    counts: Int32s
    mask: Bytes
    row_slots: Int64s
    row_depths: Int64s
    row_steps: Int64s
    entry_steps: Int64s  # of a `GuardedCommit`
    entries: int
    width: int
    rows: int
    append: int  # address of `append_token`, or 0 if no history is kept
    state: State


_as_commit, _as_state = caster(CommitCall), caster(State)


def commit_entries(commit_address: int) -> None:
    commit = _as_commit(commit_address)
    for entry in range(commit.entries):
        slot, drawn = commit.entry_slots[entry], int(commit.status[entry] == Status.OK.value)
        if address_of(commit.counts):
            drawn = min(max(commit.counts[entry], 0), commit.width)
        masked = address_of(commit.mask) != 0 and commit.mask[entry] == 0
        late = (
            address_of(commit.entry_steps) != 0 and commit.entry_steps[entry] != commit.steps[slot]
        )
        if masked or late or commit.tickets[slot] != commit.entry_tickets[entry]:
            drawn = 0
        for place in range(entry * commit.width, entry * commit.width + drawn):
            if commit.append:
                invoke(commit.append, commit.state, slot, commit.steps[slot], commit.tokens[place])
            commit.steps[slot] += 1
    for entry in range(commit.entries if address_of(commit.entry_steps) else 0):
        commit.entry_steps[entry] = commit.steps[commit.entry_slots[entry]]
    for row in range(commit.rows):
        depth = commit.row_depths[row] if address_of(commit.row_depths) else 0
        commit.row_steps[row] = commit.steps[commit.row_slots[row]] + depth


def append_token(state_address: int, slot: int, step: int, token: int) -> int:
    state = _as_state(state_address)
    token, start = min(max(token, 0), state.vocab_size - 1), slot * (state.max_history + 1)
    state.history[start + min(step, state.max_history)] = token
    integers = advance(state.integers, slot * _INTEGERS)
    if not integers[Integer.USES.value] & Uses.PENALTIES.value or step >= state.max_history:
        return 0
    _count(state, slot, token, 1)
    leaving = step - integers[Integer.PENALTY_WINDOW.value]
    if leaving >= integers[Integer.PROMPT_LENGTH.value]:
        _count(state, slot, state.history[start + leaving], -1)
    elif leaving >= 0 and state.last_in_prompt[start + leaving]:
        state.counts[slot * state.groups * GROUP + state.history[start + leaving]] &= COUNT_MASK
    return 0


@compiled
def _count(state: State, slot: int, token: int, change: int) -> None:
    counts = advance(state.counts, slot * state.groups * GROUP)
    count = (counts[token] & COUNT_MASK) + change
    spilled = SPILL if count > COUNT_MASK else -SPILL if count < 0 else 0
    counts[token] = counts[token] & ~COUNT_MASK | count - spilled
    state.counted[slot * state.groups + token // GROUP] = 1
    if spilled:
        column = slot * _INTEGERS + Integer.SPILLS.value
        used = min(state.integers[column], state.max_spills - 1)
        pair = advance(state.spills, 2 * (slot * state.max_spills + used))
        pair[0], pair[1], state.integers[column] = token, spilled, used + 1
