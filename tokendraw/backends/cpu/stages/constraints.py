"""A request's bans, and the token that its thinking budget forces."""

import numpy as np

from ....interface.limits import GROUP, MAX_CLOSING, MAX_SEQUENCE
from ....interface.state import Integer, Uses
from ..kernels.records import NO_TOKEN, Call, Draw, History, as_call, as_draw
from ..simd.native import Pointer, address_of, advance, compiled, inlined, pointer
from .history import next_echo, next_place, precedes, repeat_length, stored_length, token_at


def constrain(call_address: int, draw_address: int) -> int:
    call, draw = as_call(call_address), as_draw(draw_address)
    state, integers, history, banned = call.state, draw.integers, draw.history, draw.edits.banned
    output_length = max(draw.step - integers[Integer.PROMPT_LENGTH.value], 0)
    if draw.uses & Uses.BANNED.value:
        _ban_all(banned, advance(state.banned, draw.slot * state.groups), state.groups)
    for index in range(integers[Integer.SEQUENCES.value]):
        sequence = advance(
            state.sequences, (draw.slot * state.max_sequences + index) * MAX_SEQUENCE
        )
        if precedes(
            history, advance(sequence, 1), stored_length(sequence, MAX_SEQUENCE) - 1, history.length
        ):
            _ban(banned, int(np.int64(sequence[0])))
    if integers[Integer.NGRAM_SIZE.value]:
        _ban_ngrams(draw)
    if output_length < integers[Integer.MIN_TOKENS.value]:
        stops = advance(state.stops, draw.slot * state.groups)
        if not (address_of(call.grammar) and _grammar_must_stop(call, draw, stops)):
            _ban_all(banned, stops, state.groups)
    if draw.uses & Uses.THINKING.value and draw.edits.forced == NO_TOKEN:
        draw.edits.forced = _forced_by_budget(call, draw)
    return 0


@inlined
def _grammar_must_stop(call: Call, draw: Draw, stops: Pointer) -> bool:
    """Whether the row has a grammar that, with the other bans, leaves nothing but stop ids."""
    allowed, vocab_size = (
        advance(call.grammar, draw.index * call.grammar_width),
        call.state.vocab_size,
    )
    banned = pointer(address_of(draw.edits.banned), np.int32)
    held, restricted = pointer(address_of(stops), np.int32), False
    for word in range((vocab_size + 31) // 32):
        inside = (1 << min(vocab_size - 32 * word, 32)) - 1
        if allowed[word] & ~banned[word] & ~held[word] & inside:
            return False
        restricted |= ~allowed[word] & inside != 0
    return restricted


@inlined
def _ban(banned: Pointer, token: int) -> None:
    banned[token // GROUP] |= 1 << token % GROUP


@compiled
def _ban_all(banned: Pointer, bitmask: Pointer, groups: int) -> None:
    for group in range(groups):
        banned[group] |= bitmask[group]


@inlined
def _ban_ngrams(draw: Draw) -> None:
    history, start = draw.history, int(np.int64(0))
    opening = draw.integers[Integer.NGRAM_SIZE.value] - 1
    position = next_echo(history, start) if opening else start
    while position < history.length:
        token = token_at(history, position)
        if token >= 0 and repeat_length(history, position, start, opening) == opening:
            _ban(draw.edits.banned, token)
        position = next_echo(history, position) if opening else position + 1


@compiled
def _last_place(history: History, marker: Pointer) -> int:
    """Where the marker last begins, or -1."""
    length, found, last_token = stored_length(marker, MAX_SEQUENCE), -1, int(np.int64(marker[0]))
    end = next_place(history, last_token, length - 1) + 1
    while end <= history.length:
        if precedes(history, marker, length, end):
            found = end - length
        end = next_place(history, last_token, end) + 1
    return found


@inlined
def _forced_by_budget(call: Call, draw: Draw) -> int:
    start = advance(call.state.markers, draw.slot * 2 * MAX_SEQUENCE)
    end = advance(start, MAX_SEQUENCE)
    history, opened = draw.history, _last_place(draw.history, start)
    thought = history.length - opened - stored_length(start, MAX_SEQUENCE)
    if thought < draw.integers[Integer.THINKING_BUDGET.value] or opened <= _last_place(
        history, end
    ):
        return NO_TOKEN
    closing, length = end, stored_length(end, MAX_SEQUENCE)
    if draw.uses & Uses.CLOSING.value:
        closing = advance(call.state.closing, draw.slot * MAX_CLOSING)
        length = stored_length(closing, MAX_CLOSING)
    for left in range(1, length):
        if precedes(history, advance(closing, left), length - left, history.length):
            return closing[left - 1]
    return closing[length - 1]
