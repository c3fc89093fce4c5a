"""Logprobs over the whole vocabulary, from a few totals and keys of each slice."""

import math

import torch
from torch import Tensor

from ...interface.batch import Batch
from ...interface.config import SamplerConfig
from ...interface.keys import (
    HAS_NAN,
    LAST_FINITE,
    NOTHING,
    ids_of,
    is_inside,
    last_within,
    levels_of,
)
from ...interface.result import SampleResult, Status
from ...interface.slices import SliceOperations, Total
from .ranks import Ranks


def write_logprobs(
    result: SampleResult,
    operations: SliceOperations,
    window: Tensor | None,
    ranks: Ranks,
    config: SamplerConfig,
    batch: Batch,
) -> None:
    """`operations` have scanned the logits of the config's mode, and `window` is their support.

    Ranks exchange logits and not logprobs, whose rounding would break ties between slices.
    """
    out, width = result.logprobs, config.max_logprobs
    assert out is not None
    slots = batch.slots.clamp(0, len(batch.seed) - 1)

    def by_row(by_slot: Tensor | None, default: float, columns: int = 1) -> Tensor:
        if by_slot is None:
            return torch.full((len(slots), columns), default, device=slots.device)
        return by_slot.index_select(0, slots).view(len(slots), columns)

    wanted = by_row(batch.logprobs, width)
    reported = (wanted >= 0) & ((result.status == Status.OK) & (batch.slots >= 0))[:, None]
    temperature = by_row(None if config.logprobs_mode == "raw" else batch.temperature, 1.0)
    greedy = temperature == 0
    temperature = temperature.float().masked_fill(greedy, 1)
    named = by_row(batch.logprob_token_ids, -1, config.max_logprob_token_ids)

    # No rank knows the row's peak yet, so each weighs its slice against its own.
    own_top = operations.likeliest(max(width, 1), window)[:, 1:]
    own_first = own_top[:, :1].where(reported & (own_top[:, :1] < HAS_NAN), NOTHING)
    own_last = torch.full_like(own_first, LAST_FINITE) if window is None else window[:, 1:]
    sums = operations.weigh(torch.cat([own_first, own_last], 1), temperature)
    asked = operations.read(torch.cat([result.tokens[:, None], named], 1))
    if window is not None:
        asked = asked.where(is_inside(asked, window), NOTHING)
    parts = own_top, asked, sums[:, Total.MASS : Total.MOMENT + 1]
    tops, asked, sums = ranks.gather(torch.cat(parts, 1)).split([p.shape[1] for p in parts], 2)

    top, asked = tops.transpose(0, 1).flatten(1).topk(tops.shape[2]).values, asked.amax(0)
    reported &= (top[:, :1] > NOTHING) & (top[:, :1] < HAS_NAN)
    first = top[:, :1].where(reported, NOTHING)
    last = last_within(first, torch.full_like(temperature, math.inf))
    whole = torch.cat([first, last.maximum(first.where(greedy, NOTHING))], 1)
    shifts = levels_of(tops[:, :, 0].T, first, temperature).double().clamp(min=-1000)
    masses, moments = sums.view(torch.float64).permute(2, 1, 0)
    mass = (shifts.exp() * masses).sum(1, keepdim=True).masked_fill(greedy, 1)

    def logprobs(keys: Tensor, among: Tensor) -> Tensor:
        return (levels_of(keys, first, temperature) - mass.log()).where(among, -math.inf)

    top = top[:, :width]
    listed = is_inside(top, whole) & (torch.arange(width, device=top.device) < wanted)
    out.top.copy_(logprobs(top, listed))
    out.top_ids.copy_(ids_of(top).where(listed, -1))
    possible = is_inside(asked, whole)
    found = logprobs(asked, possible)
    out.named.copy_(found[:, 1:])
    out.chosen.copy_(found[:, 0].where(reported[:, 0], math.nan))
    through_chosen = torch.cat([first, asked[:, :1]], 1).where(possible[:, :1], NOTHING)
    through_chosen[:, 1].clamp_(min=LAST_FINITE)
    counts = operations.weigh(through_chosen, temperature).view(torch.float64)[:, Total.COUNT]
    ranks.add(out.rank.copy_(counts))
    if out.entropy is not None:
        moment = (shifts.exp() * (moments + shifts * masses)).sum(1, keepdim=True)
        entropy = (mass.log() - moment / mass).masked_fill(greedy, 0)
        out.entropy.copy_(entropy.where(reported, math.nan)[:, 0])
