"""The edits that ban or force tokens."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...interface.limits import MAX_CLOSING, MAX_MATCH, MAX_SEQUENCE
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from ...interface.state import Integer, RequestState, Uses
from . import token_sets
from .history import NO_TOKEN, lowest_index, uses
from .scores import certain


def ban_ids(
    logits: Tensor, state: RequestState, settings: RowSettings, options: RowOptions, stops: bool
) -> Tensor:
    """Those that are banned or not allowed, and with `stops` those that `min_tokens` holds back."""
    integers, slots = options.integers, options.slots
    assert state.banned is not None and integers is not None
    words = state.banned.index_select(0, slots).masked_fill(~uses(integers, Uses.BANNED), 0)
    if stops:
        words = words | _held_stops(state, settings, options)
    return logits.masked_fill(token_sets.from_bitmask(words, logits.shape[1]), -math.inf)


def nothing_banned(logits: Tensor) -> Tensor:
    return torch.full_like(logits, 0)


def ban_with_grammar(
    logits: Tensor,
    bans: Tensor,
    grammar_mask: Tensor,
    state: RequestState,
    settings: RowSettings,
    options: RowOptions,
) -> Tensor:
    """`bans` is -inf at the other bans. A grammar that leaves nothing but stop ids wins."""
    refused = ~token_sets.from_bitmask(grammar_mask, logits.shape[1])
    held = token_sets.from_bitmask(_held_stops(state, settings, options), logits.shape[1])
    banned = refused | (bans < 0)
    must_stop = (banned | held).all(1, keepdim=True) & refused.any(1, keepdim=True)
    return logits.masked_fill(banned | held & ~must_stop, -math.inf)


def _held_stops(state: RequestState, settings: RowSettings, options: RowOptions) -> Tensor:
    assert state.stops is not None and options.integers is not None
    written = (settings.step - options.integers[:, Integer.PROMPT_LENGTH, None]).clamp(min=0)
    may_stop = written >= options.integers[:, Integer.MIN_TOKENS, None]
    return state.stops.index_select(0, options.slots).masked_fill(may_stop, 0)


def ban_sequences(
    logits: Tensor, state: RequestState, options: RowOptions, history: Tensor, most: int
) -> Tensor:
    assert state.sequences is not None and options.integers is not None
    sequences = state.sequences[:, :most].index_select(0, options.slots)
    filled = torch.arange(most, device=logits.device) < options.integers[:, Integer.SEQUENCES, None]
    due = filled & _ends_with(history, sequences[:, :, 1:])
    banned = token_sets.from_list(sequences[:, :, 0], due, logits.shape[1])
    return logits.masked_fill(banned, -math.inf)


def ban_ngrams(logits: Tensor, options: RowOptions, history: Tensor, repeats: Tensor) -> Tensor:
    assert options.integers is not None
    size, tokens = options.integers[:, Integer.NGRAM_SIZE, None], history[:, : repeats.shape[1]]
    repeating = (size > 0) & (repeats >= size - 1) & (tokens >= 0)
    return logits.masked_fill(token_sets.from_list(tokens, repeating, logits.shape[1]), -math.inf)


def apply_grammar(logits: Tensor, grammar_mask: Tensor) -> Tensor:
    return logits.masked_fill(~token_sets.from_bitmask(grammar_mask, logits.shape[1]), -math.inf)


def force(logits: Tensor, tokens: Tensor) -> Tensor:
    """`tokens` [rows, 1] is -1 for a row to leave alone."""
    return torch.where(tokens < 0, logits, certain(logits, tokens))


def forced_by_budget(state: RequestState, options: RowOptions, history: Tensor) -> Tensor:
    """The next token of the message and the end marker, once the budget is spent; or else -1."""
    integers, width = options.integers, history.shape[1] - MAX_MATCH
    assert state.markers is not None and integers is not None
    markers = state.markers.index_select(0, options.slots)
    lengths = (markers >= 0).sum(2, keepdim=True, dtype=torch.int32)
    hits = torch.zeros_like(lengths)
    for offset, tokens in enumerate(markers[..., None].unbind(2)):
        hits = hits + (history[:, None, offset : offset + width] == tokens)
    found = hits == lengths
    thought, since_end = lowest_index(found[:, 0]), lowest_index(found[:, 1])
    opened_last = (since_end == width) | (thought + lengths[:, 0] < since_end + lengths[:, 1])
    spent = (thought < width) & (thought >= integers[:, Integer.THINKING_BUDGET, None])

    closing = markers[:, 1]
    if state.closing is not None:
        closing = torch.where(
            uses(integers, Uses.CLOSING),
            state.closing.index_select(0, options.slots),
            pad(closing, (0, MAX_CLOSING - MAX_SEQUENCE), value=-1),
        )
        history = pad(history[:, :MAX_CLOSING], (0, MAX_CLOSING), value=NO_TOKEN)

    # It is stored backwards, so the tokens that are due before each one lie after it.
    size = closing.shape[1]
    offsets, padded = torch.arange(size, device=history.device), pad(closing, (0, size), value=-1)
    openings = padded.index_select(1, (offsets[:, None] + offsets + 1).flatten())
    furthest = lowest_index(_ends_with(history, openings.view(-1, size, size)))
    due = uses(integers, Uses.THINKING) & opened_last & spent
    return closing.gather(1, furthest.long()).masked_fill(~due, -1)


def _ends_with(history: Tensor, backwards: Tensor) -> Tensor:
    """bool [rows, n], for sequences [rows, n, length] that are filled up with -1."""
    return ((backwards < 0) | (backwards == history[:, None, : backwards.shape[2]])).all(2)
