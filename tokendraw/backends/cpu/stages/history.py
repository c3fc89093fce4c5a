"""Searches in a row's history."""

from ....interface.limits import GROUP
from ..kernels.records import History
from ..simd.lanes import load
from ..simd.native import Pointer, compiled
from ..simd.predicates import true_lanes


@compiled
def token_at(history: History, position: int) -> int:
    if position < history.committed:
        return history.tokens[position]
    return min(max(history.tentative[position - history.committed], 0), history.vocab_size - 1)


@compiled
def next_place(history: History, token: int, start: int) -> int:
    """The first position from `start` on that holds `token`, or the history's length."""
    while start + GROUP <= history.committed:
        for lane in true_lanes(load(history.tokens, start) == token):
            return start + lane
        start += GROUP
    while start < history.length and token_at(history, start) != token:
        start += 1
    return min(start, history.length)


@compiled
def next_echo(history: History, start: int) -> int:
    """The first position past `start` that follows a copy of the last token, or the length."""
    if start + 1 >= history.length:
        return history.length
    return next_place(history, token_at(history, history.length - 1), start) + 1


@compiled
def repeat_length(history: History, position: int, start: int, most: int) -> int:
    """How far the tokens from `start` to `position` end as the history does, placeholders aside."""
    most = min(most, position - start)
    for length in range(most):
        latest = token_at(history, history.length - 1 - length)
        if token_at(history, position - 1 - length) != latest or latest < 0:
            return length
    return most


@compiled
def stored_length(backwards: Pointer, width: int) -> int:
    length = 0
    while length < width and backwards[length] >= 0:
        length += 1
    return length


@compiled
def precedes(history: History, backwards: Pointer, length: int, position: int) -> bool:
    """Whether the first `length` tokens of `backwards` lead back from `position`."""
    matched = 0
    while matched < min(length, position):
        if token_at(history, position - 1 - matched) != backwards[matched]:
            break
        matched += 1
    return matched == length
