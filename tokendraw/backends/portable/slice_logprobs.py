"""Logprobs over the whole vocabulary, from a few keys and sums of each slice."""

import math

import torch
from torch import Tensor

from ...interface.keys import (
    HAS_NAN,
    LAST_FINITE,
    NOTHING,
    ids_of,
    is_inside,
    last_within,
    levels_of,
    weigh_keys,
)
from ...interface.logprobs import Logprobs
from ...interface.slices import Total


def describe(keys: Tensor, top: Tensor, asked: Tensor, temperature: Tensor) -> Tensor:
    """No rank knows the row's peak yet, so each weighs its `keys` against its own first."""
    window = torch.stack([top[:, 0], torch.full_like(top[:, 0], LAST_FINITE)], 1)
    sums = weigh_keys(keys, window, temperature.masked_fill(temperature == 0, 1))
    return torch.cat([top, asked, sums[:, Total.MASS : Total.MOMENT + 1]], 1)


def report(
    keys: Tensor, descriptions: Tensor, temperature: Tensor, wanted: Tensor, out: Logprobs
) -> None:
    width, greedy = out.top.shape[1], temperature == 0
    temperature = temperature.masked_fill(greedy, 1)
    tops, asked, sums = descriptions.split([max(width, 1), out.named.shape[1] + 1, 2], 2)
    top, asked = tops.transpose(0, 1).flatten(1).topk(tops.shape[2]).values, asked.amax(0)
    reported = (top[:, :1] > NOTHING) & (top[:, :1] < HAS_NAN)
    first = top[:, :1].where(reported, NOTHING)
    last = last_within(first, torch.full_like(temperature, math.inf))
    window = torch.cat([first, last.maximum(first.where(greedy, NOTHING))], 1)
    shifts = levels_of(tops[:, :, 0].T, first, temperature).double().clamp(min=-1000)
    masses, moments = sums.view(torch.float64).permute(2, 1, 0)
    mass = (shifts.exp() * masses).sum(1, keepdim=True).masked_fill(greedy, 1)

    def logprobs(listed: Tensor, among: Tensor) -> Tensor:
        return (levels_of(listed, first, temperature) - mass.log()).where(among, -math.inf)

    top = top[:, :width]
    listed = is_inside(top, window) & (torch.arange(width, device=top.device) < wanted)
    out.top.copy_(logprobs(top, listed))
    out.top_ids.copy_(ids_of(top).where(listed, -1))
    possible = is_inside(asked, window)
    found = logprobs(asked, possible)
    out.named.copy_(found[:, 1:])
    out.chosen.copy_(found[:, 0].where(reported[:, 0], math.nan))
    out.rank.copy_(((keys <= first) & (keys >= asked[:, :1]) & possible[:, :1]).sum(1))
    if out.entropy is not None:
        moment = (shifts.exp() * (moments + shifts * masses)).sum(1, keepdim=True)
        entropy = (mass.log() - moment / mass).masked_fill(greedy, 0)
        out.entropy.copy_(entropy.where(reported, math.nan)[:, 0])
