"""The edits that ban or force tokens."""

import math

import torch
from torch import Tensor

from ...interface.limits import MAX_MATCH, MAX_SEQUENCE
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from ...interface.state import Integer, RequestState, Uses
from . import token_sets
from .history import lowest_index, uses
from .scores import certain


def ban_ids(
    logits: Tensor, state: RequestState, settings: RowSettings, options: RowOptions
) -> Tensor:
    """Those that are banned or not allowed, and the stop ids of an output that is too short."""
    integers, slots = options.integers, options.slots
    assert state.banned is not None and state.stops is not None and integers is not None
    written = (settings.step - integers[:, Integer.PROMPT_LENGTH, None]).clamp(min=0)
    may_stop = written >= integers[:, Integer.MIN_TOKENS, None]
    banned = state.banned.index_select(0, slots).masked_fill(~uses(integers, Uses.BANNED), 0)
    words = banned | state.stops.index_select(0, slots).masked_fill(may_stop, 0)
    return logits.masked_fill(token_sets.from_bitmask(words, logits.shape[1]), -math.inf)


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
    """The next token of the end marker, once open thinking has used its budget; or else -1."""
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

    # Markers are stored backwards, so the tokens that are due before each one lie after it.
    end, offsets = markers[:, 1], torch.arange(MAX_SEQUENCE, device=history.device)
    padded = torch.nn.functional.pad(end, (0, MAX_SEQUENCE), value=-1)
    openings = padded.index_select(1, (offsets[:, None] + offsets + 1).flatten())
    furthest = lowest_index(_ends_with(history, openings.view(-1, MAX_SEQUENCE, MAX_SEQUENCE)))
    due = uses(integers, Uses.THINKING) & opened_last & spent
    return end.gather(1, furthest.long()).masked_fill(~due, -1)


def _ends_with(history: Tensor, backwards: Tensor) -> Tensor:
    """bool [rows, n], for sequences [rows, n, length] that are filled up with -1."""
    return ((backwards < 0) | (backwards == history[:, None, : backwards.shape[2]])).all(2)
