"""Advancing requests past their tokens: what a backend is asked to do, and how torch ops do it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .limits import GROUP
from .result import Status
from .state import COUNT_MASK, SPILL, Integer, RequestState, Uses

_FLAT_ENTRIES = 2**31  # some devices index in 32 bits, so a larger tensor goes by whole rows


class Commit(NamedTuple):
    """One `RequestTable.commit`. All tensors are contiguous, and none has been read on the host.

    An entry is a row of a sample, or a request of a verification. It is skipped if its ticket is
    not its slot's, which covers padding, repeats of a slot and requests that were removed.
    """

    steps: Tensor  # int64 [slots + 1], to advance
    tickets: Tensor  # int64 [slots + 1]
    state: RequestState | None  # its history and counts advance too
    entry_slots: Tensor  # int64 [entries], in range; the last slot is spare
    entry_tickets: Tensor  # int64 [entries]
    tokens: Tensor  # int64 [entries] or [entries, width], clamped to the vocabulary
    status: Tensor  # int32 [entries]; without `counts`, OK stands for one token and all else none
    counts: Tensor | None  # int32 [entries]
    mask: Tensor | None  # bool [entries]
    row_slots: Tensor  # int64 [rows], in range
    row_depths: Tensor | None  # int64 [rows]
    row_steps: Tensor  # int64 [rows], to set to the slot's new step plus the row's depth


class GuardedCommit(Commit):
    """What the built-in backends are given. Others may unpack a `Commit`, so it gains no field.

    Attributes:
        entry_steps: int64 [entries], the step that each entry was drawn at. It is skipped if that
            is no longer its slot's. All are then set to their slots' new steps.
    """

    entry_steps: Tensor


_Undo = list[Callable[[], object]]  # each puts back what one write is about to replace


def commit_with_torch(commit: Commit) -> None:
    """Works on any device, with static shapes and no read back to the host."""
    commit_or_undo(commit, lambda: None)


def commit_or_undo(commit: Commit, finish: Callable[[], object]) -> None:
    """Commit, and then call `finish`. If either is cut short, nothing has changed."""
    undo: _Undo = []
    try:
        _advance(commit, undo)
        finish()
    except BaseException:
        _roll_back(undo)
        raise


@torch.inference_mode()  # the table's tensors may have been made under it
def _roll_back(undo: _Undo) -> None:
    for step in reversed(undo):
        step()


@torch.inference_mode()
def _advance(commit: Commit, undo: _Undo) -> None:
    spare, before = commit.steps.shape[0] - 1, commit.steps.index_select(0, commit.entry_slots)
    taken = commit.tickets.index_select(0, commit.entry_slots) == commit.entry_tickets
    if isinstance(commit, GuardedCommit):
        taken &= before == commit.entry_steps
    if commit.mask is not None:
        taken &= commit.mask
    undo.append(partial(commit.steps.index_copy_, 0, commit.entry_slots, before))
    columns = commit.tokens[:, None] if commit.tokens.ndim == 1 else commit.tokens
    for depth in range(columns.shape[1]):
        drawn = commit.status == Status.OK if commit.counts is None else commit.counts > depth
        slots = commit.entry_slots.masked_fill(~(taken & drawn), spare)
        steps = commit.steps.index_select(0, slots)
        if commit.state is not None:
            _append(commit.state, slots, steps, columns[:, depth], undo)
        commit.steps.index_copy_(0, slots, steps + (slots != spare).long())
    undo.append(partial(commit.row_steps.copy_, commit.row_steps.clone()))
    torch.index_select(commit.steps, 0, commit.row_slots, out=commit.row_steps)
    if commit.row_depths is not None:
        commit.row_steps.add_(commit.row_depths)
    if isinstance(commit, GuardedCommit):
        undo.append(partial(commit.entry_steps.copy_, commit.entry_steps.clone()))
        torch.index_select(commit.steps, 0, commit.entry_slots, out=commit.entry_steps)


def _append(state: RequestState, slots: Tensor, steps: Tensor, tokens: Tensor, undo: _Undo) -> None:
    if state.history is None:
        return
    config = state.config
    tokens = tokens.clamp(0, config.vocab_size - 1)
    _change(state.history, slots, steps.clamp(max=config.max_history), tokens, undo)
    if state.counts is None or state.last_in_prompt is None:
        return
    integers = state.integers.index_select(0, slots)
    counting = (integers[:, Integer.USES] & Uses.PENALTIES != 0) & (steps < config.max_history)
    spare = state.integers.shape[0] - 1
    _count(state, slots.masked_fill(~counting, spare), tokens, counting.int(), ~counting, undo)

    leaving = steps - integers[:, Integer.PENALTY_WINDOW]
    slots = slots.masked_fill(~counting | (leaving < 0), spare)
    leaving = leaving.clamp(0, config.max_history)
    in_prompt = leaving < integers[:, Integer.PROMPT_LENGTH]
    forgotten = in_prompt & (_get(state.last_in_prompt, slots, leaving) != 0)
    oldest = _get(state.history, slots, leaving).long()
    slots = slots.masked_fill(oldest < 0, spare)  # a placeholder was never counted
    _count(state, slots, oldest.clamp(min=0), in_prompt.int() - 1, forgotten, undo)


def _count(
    state: RequestState,
    slots: Tensor,
    tokens: Tensor,
    change: Tensor,
    forgotten: Tensor,
    undo: _Undo,
) -> None:
    assert state.counts is not None and state.counted is not None and state.spills is not None
    entry = _get(state.counts, slots, tokens).int()
    count = (entry & COUNT_MASK) + change
    spilled = ((count > COUNT_MASK).int() - (count < 0).int()) * SPILL
    prompt_bit = (entry & ~COUNT_MASK).masked_fill(forgotten, 0)
    _change(state.counts, slots, tokens, prompt_bit | (count - spilled), undo)
    _change(state.counted, slots, tokens // GROUP, torch.ones_like(count), undo)

    # The next free pair is always written, and only kept by counting it.
    column = torch.full_like(slots, Integer.SPILLS)
    used = _get(state.integers, slots, column).clamp(max=state.spills.shape[1] - 1)
    _change(state.spills.flatten(1), slots, 2 * used, tokens, undo)
    _change(state.spills.flatten(1), slots, 2 * used + 1, spilled, undo)
    _change(state.integers, slots, column, used + (spilled != 0).int(), undo)


def _change(by_slot: Tensor, slots: Tensor, columns: Tensor, values: Tensor, undo: _Undo) -> None:
    undo.append(partial(_put, by_slot, slots, columns, _get(by_slot, slots, columns)))
    _put(by_slot, slots, columns, values)


def _get(by_slot: Tensor, slots: Tensor, columns: Tensor) -> Tensor:
    if by_slot.numel() > _FLAT_ENTRIES:
        return by_slot.index_select(0, slots).gather(1, columns[:, None])[:, 0]
    return by_slot.view(-1).index_select(0, slots * by_slot.shape[1] + columns)


def _put(by_slot: Tensor, slots: Tensor, columns: Tensor, values: Tensor) -> None:
    values = values.to(by_slot.dtype)
    if by_slot.numel() > _FLAT_ENTRIES:
        rows = by_slot.index_select(0, slots).scatter_(1, columns[:, None], values[:, None])
        by_slot.index_copy_(0, slots, rows)
    else:
        by_slot.view(-1).index_copy_(0, slots * by_slot.shape[1] + columns, values)
