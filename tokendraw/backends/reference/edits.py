"""The edits to one row of float32 logits. Each step rounds to float32, on every backend.

Everything here follows from the ids in the history, and not from the counts that others keep.
"""

import numpy as np

from ...interface.limits import MAX_MATCH
from ...interface.state import Integer, Real, Uses
from .request import Request


def edit(logits: np.ndarray, request: Request, grammar: np.ndarray | None = None) -> np.ndarray:
    """Bias, then the penalties, then DRY. Banned tokens end as -inf, whatever they held.

    `grammar` has the tokens that the row's grammar allows. The caller bans the others.
    """
    if request.uses(Uses.BIAS):
        bias = request.stored("bias")[: len(logits)]
        logits = np.where(bias == -np.inf, bias, logits + bias)
    if request.uses(Uses.PENALTIES):
        logits = _penalise(logits, request)
    if request.uses(Uses.DRY):
        logits = logits - _dry_penalties(len(logits), request)
    return np.where(_banned(len(logits), request, grammar), np.float32("-inf"), logits)


def _penalise(logits: np.ndarray, request: Request) -> np.ndarray:
    history, reals = np.array(request.history, np.int64), request.reals
    start = max(0, len(history) - request.integers[Integer.PENALTY_WINDOW])
    output = history[max(start, request.integers[Integer.PROMPT_LENGTH]) :]
    seen = np.isin(np.arange(len(logits)), history[start:])
    counts = np.bincount(output, minlength=len(logits)).astype(np.float32)
    factor = np.where(logits > 0, reals[Real.INVERSE_REPETITION], reals[Real.REPETITION])
    logits = np.where(seen, logits * factor, logits)
    return logits - reals[Real.FREQUENCY] * counts - reals[Real.PRESENCE] * (counts > 0)


def _dry_penalties(vocab_size: int, request: Request) -> np.ndarray:
    """By the longest repeat that each token would extend. No repeat reaches across a breaker."""
    history, breakers = request.history, request.flags("breakers")
    since_breaker, sequences = 0, _breaker_sequences(request)
    for token in reversed(history[-MAX_MATCH:]):
        ended = (request.ends_with(ids, ignoring=since_breaker) for ids in sequences)
        if token < 0 or breakers[token] or any(ended):
            break
        since_breaker += 1
    start = max(0, len(history) - request.integers[Integer.DRY_WINDOW])
    longest = np.zeros(vocab_size, np.int64)
    for position in range(start + 1, len(history)):
        if (token := history[position]) >= 0:
            length = request.repeat_length(position, start, since_breaker)
            longest[token] = max(longest[token], length)
    return request.stored("dry_penalties")[np.where(breakers, 0, longest)]


def _breaker_sequences(request: Request) -> list[list[int]]:
    if not request.uses(Uses.BREAKER_SEQUENCES):
        return []
    count = [*request.stored("breaker_sequences")[:, 0], -1].index(-1)
    return request.sequences("breaker_sequences", count)


def _banned(vocab_size: int, request: Request, grammar: np.ndarray | None) -> np.ndarray:
    history, integers = request.history, request.integers
    banned = request.flags("banned") if request.uses(Uses.BANNED) else np.zeros(vocab_size, bool)
    if count := integers[Integer.SEQUENCES]:
        for *opening, last in request.sequences("sequences", count):
            banned[last] |= request.ends_with(opening)
    if size := integers[Integer.NGRAM_SIZE]:
        for position, token in enumerate(history):
            if token >= 0 and request.repeat_length(position, 0, size - 1) == size - 1:
                banned[token] = True
    if max(request.step - integers[Integer.PROMPT_LENGTH], 0) < integers[Integer.MIN_TOKENS]:
        with_stops = banned | request.flags("stops")
        # A grammar that leaves nothing but stop ids wins. One that allows every token is none.
        if grammar is None or grammar.all() or (grammar & ~with_stops).any():
            return with_stops
    return banned


def forced_by_budget(request: Request) -> int:
    """The next token of the message and the end marker, once the budget is spent; or else -1."""
    if not request.uses(Uses.THINKING):
        return -1
    history = request.history
    start, end = request.sequences("markers", 2)

    def last_place(marker: list[int]) -> int:
        places = reversed(range(len(history)))
        return next((i for i in places if history[i : i + len(marker)] == marker), -1)

    opened = last_place(start)
    thought = len(history) - opened - len(start)
    if opened <= last_place(end) or thought < request.integers[Integer.THINKING_BUDGET]:
        return -1
    closing = request.ids("closing")[::-1] if request.uses(Uses.CLOSING) else end
    return closing[max(done for done in range(len(closing)) if request.ends_with(closing[:done]))]
