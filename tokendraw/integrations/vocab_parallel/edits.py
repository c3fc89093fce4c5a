"""A slice's logits after the edits, written out for the work that no backend's sampler does."""

import math

import torch
from torch import Tensor

from ...backends.portable.history import latest_first, repeat_lengths, uses
from ...backends.portable.penalties import subtract_dry
from ...interface.limits import MAX_MATCH
from ...interface.masks import SamplingMasks
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from ...interface.state import COUNT_MASK, Integer, Real, RequestState, Uses
from .slices import Slice


def shifted(
    raw: Tensor, start: int, state: RequestState | None, settings: RowSettings, options: RowOptions
) -> Tensor:
    """Bias, penalties and DRY on the ids from `start` on, rounded as the contract rounds them."""
    values, own = raw.float(), slice(start, start + raw.shape[1])
    if state is None or options.integers is None:
        return values
    if state.bias is not None:
        bias = state.bias[:, own].index_select(0, options.slots)
        values = torch.where(uses(options.integers, Uses.BIAS), values + bias, values)
    if state.counts is not None:
        values = _penalised(values, own, state, options)
    if state.dry_penalties is not None and state.history is not None:
        history = latest_first(state.history, settings, options, state.config.max_history)
        zeros = values.new_zeros(len(values), state.config.vocab_size)
        repeats = repeat_lengths(history, MAX_MATCH)
        values = values + subtract_dry(zeros, state, options, history, repeats)[:, own]
    return values


def masked(values: Tensor, own: Slice, masks: SamplingMasks) -> Tensor:
    """`values` with -inf outside `masks`. A forced token is in them whatever its logit."""
    ids = torch.arange(own.start, own.start + values.shape[1], device=values.device)
    inside = (masks.packed.index_select(1, ids // 8) >> (ids % 8).to(torch.uint8)) & 1 != 0
    possible = values.nan_to_num(nan=0, posinf=math.inf, neginf=0)
    return possible.masked_fill_(~(inside & own.holds(ids)), -math.inf)


def _penalised(values: Tensor, own: slice, state: RequestState, options: RowOptions) -> Tensor:
    reals, integers = options.reals, options.integers
    assert state.counts is not None and state.spills is not None
    assert reals is not None and integers is not None
    entries = state.counts[:, own].index_select(0, options.slots)
    tokens, amounts = state.spills.index_select(0, options.slots).unbind(2)
    filled = torch.arange(tokens.shape[1], device=tokens.device) < integers[:, Integer.SPILLS, None]
    amounts = amounts * (filled & (tokens >= own.start) & (tokens < own.stop))
    places = (tokens - own.start).clamp(0, values.shape[1] - 1).long()
    counts = (entries & COUNT_MASK).float().scatter_add_(1, places, amounts.float())
    factor = torch.where(
        values > 0, reals[:, Real.INVERSE_REPETITION, None], reals[:, Real.REPETITION, None]
    )
    edited = torch.where((counts > 0) | (entries < 0), values * factor, values)
    edited = edited - reals[:, Real.FREQUENCY, None] * counts
    edited = edited - reals[:, Real.PRESENCE, None] * (counts > 0)
    return torch.where(uses(integers, Uses.PENALTIES), edited, values)
