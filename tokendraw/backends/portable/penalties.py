"""The edits that shift logits. Each product and each sum is rounded to float32 on its own."""

import math

import torch
from torch import Tensor

from ...interface.limits import MAX_MATCH, MAX_SEQUENCE
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from ...interface.state import COUNT_MASK, Integer, Real, RequestState, Uses
from . import token_sets
from .history import NO_TOKEN, lowest_index, uses
from .scores import ids_of


def add_bias(logits: Tensor, state: RequestState, options: RowOptions) -> Tensor:
    assert state.bias is not None and options.integers is not None
    bias = state.bias.index_select(0, options.slots)[:, : logits.shape[1]]
    biased = torch.where(bias == -math.inf, bias, logits + bias)  # a ban holds for +inf and NaN too
    return torch.where(uses(options.integers, Uses.BIAS), biased, logits)


def penalise(
    logits: Tensor,
    state: RequestState,
    settings: RowSettings,
    options: RowOptions,
    history: Tensor | None,
) -> Tensor:
    """Repetition, frequency and presence. `history` is given only if there are drafts."""
    reals, integers = options.reals, options.integers
    assert reals is not None and integers is not None
    counts, in_prompt = _committed_counts(state, options, logits.shape[1])
    if history is not None:
        counts, in_prompt = _after_drafts(counts, in_prompt, state, settings, options, history)
    in_output = counts > 0
    factor = torch.where(
        logits > 0, reals[:, Real.INVERSE_REPETITION, None], reals[:, Real.REPETITION, None]
    )
    edited = torch.where(in_output | in_prompt, logits * factor, logits)
    edited = edited - reals[:, Real.FREQUENCY, None] * counts
    edited = edited - reals[:, Real.PRESENCE, None] * in_output.float()
    return torch.where(uses(integers, Uses.PENALTIES), edited, logits)


def end_at_breaker_sequences(
    state: RequestState, options: RowOptions, history: Tensor, repeats: Tensor
) -> Tensor:
    """`repeats`, cut to the tokens that follow the latest of DRY's longer breakers."""
    assert state.breaker_sequences is not None and options.integers is not None
    sequences = state.breaker_sequences.index_select(0, options.slots)
    lasts = sequences[:, :, 0]
    filled = uses(options.integers, Uses.BREAKER_SEQUENCES) & (
        ids_of(lasts) < lowest_index(lasts < 0)
    )
    latest = history[:, : MAX_MATCH + MAX_SEQUENCE]
    latest = torch.nn.functional.pad(latest, (0, MAX_SEQUENCE), value=NO_TOKEN)
    ends = filled[:, :, None]  # by sequence and age
    for back, tokens in enumerate(sequences[..., None].unbind(2)):
        ends = ends & ((tokens < 0) | (tokens == latest[:, None, back : back + MAX_MATCH]))
    return torch.minimum(repeats, lowest_index(ends.any(1)))


def subtract_dry(
    logits: Tensor, state: RequestState, options: RowOptions, history: Tensor, repeats: Tensor
) -> Tensor:
    integers, slots = options.integers, options.slots
    assert state.breakers is not None and state.dry_penalties is not None and integers is not None
    breakers = token_sets.from_bitmask(state.breakers.index_select(0, slots), logits.shape[1])
    tokens = history.clamp(min=0).long()
    since_breaker = lowest_index(breakers.gather(1, tokens[:, :MAX_MATCH]))
    in_window = integers[:, Integer.DRY_WINDOW, None] - 1 - ids_of(repeats)
    lengths = torch.minimum(repeats, torch.minimum(since_breaker, in_window))
    lengths = lengths.masked_fill(history[:, : repeats.shape[1]] < 0, 0)
    longest = torch.zeros_like(logits).scatter_reduce(
        1, tokens[:, : repeats.shape[1]], lengths.float(), "amax"
    )
    by_length = state.dry_penalties.index_select(0, slots)
    penalties = by_length.gather(1, longest.masked_fill(breakers, 0).long())
    return torch.where(uses(integers, Uses.DRY), logits - penalties, logits)


def _committed_counts(
    state: RequestState, options: RowOptions, vocab_size: int
) -> tuple[Tensor, Tensor]:
    """Counts are float32, in which no history is long enough to round them."""
    assert state.counts is not None and state.spills is not None and options.integers is not None
    entries = state.counts.index_select(0, options.slots)[:, :vocab_size].int()
    tokens, amounts = state.spills.index_select(0, options.slots).unbind(2)
    unused = ids_of(tokens) >= options.integers[:, Integer.SPILLS, None]
    counts = (entries & COUNT_MASK).float()
    return counts.scatter_add(1, tokens.long(), amounts.masked_fill(unused, 0).float()), entries < 0


def _after_drafts(
    counts: Tensor,
    in_prompt: Tensor,
    state: RequestState,
    settings: RowSettings,
    options: RowOptions,
    history: Tensor,
) -> tuple[Tensor, Tensor]:
    """Each draft enters the window, and pushes the oldest token out of a full one."""
    integers, drafts, depths = options.integers, options.drafts, options.depths
    assert integers is not None and drafts is not None and depths is not None
    assert state.last_in_prompt is not None
    width, entering = history.shape[1] - MAX_MATCH, ids_of(drafts) < depths
    ages = integers[:, Integer.PENALTY_WINDOW, None].clamp(max=width) + ids_of(drafts)
    oldest = history.gather(1, ages.long())
    leaving = entering & (oldest >= 0)
    positions = (settings.step - 1 - ages).clamp(0, width - 1)
    from_prompt = positions < integers[:, Integer.PROMPT_LENGTH, None]
    counts = counts.scatter_add(1, drafts, entering.float())
    counts = counts.scatter_add(1, oldest.clamp(min=0).long(), -(leaving & ~from_prompt).float())
    last = state.last_in_prompt[:, :width].index_select(0, options.slots)
    forgotten = leaving & from_prompt & (last.gather(1, positions.long()) != 0)
    return counts, in_prompt & ~token_sets.from_list(oldest, forgotten, counts.shape[1])
