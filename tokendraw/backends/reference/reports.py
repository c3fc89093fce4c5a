"""Logprobs, from the levels of whichever distribution the config's mode names."""

import math

import torch
from torch import Tensor

from ...interface.features import LogprobsMode
from ...interface.logprobs import Logprobs
from .contract import levels_of, ranked
from .filters import entropy, first_of


def write_logprobs(
    out: Logprobs,
    rows: slice,
    mode: LogprobsMode,
    logits: Tensor,
    temperature: Tensor | float,
    tokens: Tensor,
    wanted: Tensor,
    named: Tensor,
) -> None:
    """`logits` go by id, with -inf outside the distribution. `wanted` is -1 for a row to blank.

    So is a row of raw logits that has a NaN under its mask, or nothing but -inf.
    """
    vocab_size = logits.shape[1]
    values, order = ranked(logits)
    peak = logits.amax(1, keepdim=True)
    reported = (wanted >= 0) & (peak > -math.inf)
    possible = reported & (levels_of(values, 1.0) > -math.inf)
    possible &= first_of(possible) | (temperature > 0)
    logprobs = levels_of(values, temperature).where(possible, -math.inf)
    logprobs = logprobs.log_softmax(1).where(possible, -math.inf)
    place = order.argsort(1)  # of each id in the order
    scores = logprobs
    if mode.logits:
        scores = (values.where(peak < math.inf, 0) / temperature).where(possible, -math.inf)

    own = place.gather(1, tokens)
    out.chosen[rows] = scores.gather(1, own).where(reported, math.nan)[:, 0]
    rank = (values >= values.gather(1, own)).sum(1, keepdim=True) if mode.as_vllm else own + 1
    out.rank[rows] = (rank * possible.gather(1, own))[:, 0]
    width = min(out.top.shape[1], vocab_size)
    listed = possible[:, :width] & (torch.arange(width, device=logits.device) < wanted)
    out.top_ids[rows], out.top[rows] = -1, -math.inf
    out.top_ids[rows, :width] = order[:, :width].where(listed, -1)
    out.top[rows, :width] = scores[:, :width].where(listed, -math.inf)
    inside = named.long().clamp(0, vocab_size - 1)
    out.named[rows] = scores.gather(1, place.gather(1, inside)).where(inside == named, -math.inf)
    if out.entropy is not None:
        out.entropy[rows] = entropy(logprobs).where(reported, math.nan)[:, 0]
