"""Finds, for DRY, the longest repeat that each token would extend."""

import numpy as np

from ....interface.limits import GROUP, MAX_BREAKER_SEQUENCES, MAX_MATCH, MAX_SEQUENCE
from ....interface.state import Integer, Uses
from ..kernels.records import History, as_call, as_draw
from ..simd.lanes import full, store
from ..simd.native import Pointer, advance, inlined
from .edits import REPEATED
from .history import next_echo, precedes, repeat_length, stored_length, token_at


def find_repeats(call_address: int, draw_address: int) -> int:
    state, draw = as_call(call_address).state, as_draw(draw_address)
    history, edits = draw.history, draw.edits
    breakers = advance(state.breakers, draw.slot * state.groups)
    edits.dry_penalties = advance(state.dry_penalties, draw.slot * (MAX_MATCH + 1))
    most = min(MAX_MATCH, history.length)
    for since_breaker in range(most):
        if _breaks(breakers, token_at(history, history.length - 1 - since_breaker)):
            most = since_breaker
            break
    if draw.uses & Uses.BREAKER_SEQUENCES.value:
        first = draw.slot * MAX_BREAKER_SEQUENCES * MAX_SEQUENCE
        most = _since_sequences(history, advance(state.breaker_sequences, first), most)
    start = max(0, history.length - draw.integers[Integer.DRY_WINDOW.value])
    position = next_echo(history, start)
    while most and position < history.length:
        token, length = token_at(history, position), repeat_length(history, position, start, most)
        if edits.dry_penalties[length] and not _breaks(breakers, token):
            group = token // GROUP
            if not edits.kinds[group] & REPEATED:  # it still holds an earlier row's lengths
                edits.kinds[group] |= REPEATED
                store(edits.repeats, group * GROUP, full(0, np.uint8))
            edits.repeats[token] = max(edits.repeats[token], length)
        position = next_echo(history, position)
    return 0


@inlined
def _since_sequences(history: History, sequences: Pointer, most: int) -> int:
    """How many tokens follow the latest of these breakers, up to `most`."""
    for index in range(MAX_BREAKER_SEQUENCES):
        sequence = advance(sequences, index * MAX_SEQUENCE)
        length = stored_length(sequence, MAX_SEQUENCE)
        if not length:
            break
        for since in range(most):
            if precedes(history, sequence, length, history.length - since):
                most = since
                break
    return most


@inlined
def _breaks(breakers: Pointer, token: int) -> bool:
    """A placeholder is a breaker too."""
    return token < 0 or breakers[token // GROUP] >> token % GROUP & 1 != 0
