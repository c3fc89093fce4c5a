"""Logprobs and ranks, with no reliance on how `topk` orders ties."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...interface.features import LOGPROBS_MODES
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from .distribution import entropy, normalise
from .scores import at_unit_temperature, ids_of, is_drawn, keep_first, levels, settle


class Report(NamedTuple):
    """The fields of `Logprobs`, for a chunk."""

    chosen: Tensor
    rank: Tensor
    top_ids: Tensor
    top: Tensor
    named: Tensor
    entropy: Tensor | None


def unfilter_greedy(kept: Tensor, edited: Tensor, settings: RowSettings) -> Tensor:
    """The logits that vLLM's processed modes report on."""
    return torch.where(settings.temperature == 0, edited, kept)


def report_logprobs(
    logits: Tensor,
    tokens: Tensor,
    status: Tensor,
    settings: RowSettings,
    options: RowOptions,
    mode_name: str,
    width: int,
    with_entropy: bool,
) -> Report:
    """`logits` are those that the mode names. Unless they are raw, they have been screened."""
    mode, wanted, named = LOGPROBS_MODES[mode_name], options.logprobs, options.named
    assert wanted is not None and named is not None
    blank = (wanted < 0) | ~is_drawn(status, settings)
    if mode.source == "raw":
        logits, faulty = settle(logits)
        settings, blank = at_unit_temperature(settings), blank | faulty
    elif not mode.as_vllm:
        logits = keep_first(logits, settings.temperature == 0)
    logprobs = scores = normalise(levels(logits, settings))
    if mode.logits:
        scores = logits / settings.temperature.masked_fill(settings.temperature == 0, 1)
    # 0 / 0 in the blank rows: a NaN literal would split a graph on some devices.
    nan_if_blank = torch.zeros_like(settings.temperature) / (~blank).float()

    token = tokens.long()[:, None]
    own = logits.gather(1, token)
    tied = ids_of(logits) != token if mode.as_vllm else ids_of(logits) < token
    ahead = (logits > own) | ((logits == own) & tied)
    rank = ahead.sum(1, keepdim=True, dtype=torch.int32) + 1
    top_ids, top = _likeliest(logits, scores, wanted.masked_fill(blank, 0), width)
    inside = named.clamp(0, logits.shape[1] - 1)
    return Report(
        chosen=(scores.gather(1, token) + nan_if_blank).view(-1),
        rank=rank.masked_fill(blank | (own == -math.inf), 0).view(-1),
        top_ids=top_ids,
        top=top,
        named=scores.gather(1, inside.long()).masked_fill(blank | (inside != named), -math.inf),
        entropy=(entropy(logprobs) + nan_if_blank).view(-1) if with_entropy else None,
    )


def _likeliest(
    logits: Tensor, logprobs: Tensor, wanted: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    count = min(width, logits.shape[1])
    ids = _first_in_order(logits, count) if count else wanted[:, :0].long()
    unlisted = (ids_of(ids) >= wanted) | (logits.gather(1, ids) == -math.inf)
    top_ids = ids.int().masked_fill(unlisted, -1)
    top = logprobs.gather(1, ids).masked_fill(unlisted, -math.inf)
    if count == width:
        return top_ids, top
    pad, padding = torch.nn.functional.pad, (0, width - count)
    return pad(top_ids, padding, value=-1), pad(top, padding, value=-math.inf)


def _first_in_order(logits: Tensor, count: int) -> Tensor:
    """int64 [rows, count]: the ids of the highest logits, the lower id first among equals."""
    highest = logits.topk(count).values
    above, tied = logits > highest[:, -1:], logits == highest[:, -1:]
    room = count - above.sum(1, keepdim=True, dtype=torch.int32)
    taken = above | (tied & (tied.int().cumsum(1, dtype=torch.int32) <= room))
    places = ids_of(highest).repeat(len(logits), 1)
    ascending = torch.searchsorted(taken.int().cumsum(1, dtype=torch.int32), places + 1)
    # No two of these keys are equal, and float32 holds them all.
    higher = torch.searchsorted(0 - highest, 0 - logits.gather(1, ascending), out_int32=True)
    return ascending.gather(1, (-(higher * count + places).float()).topk(count).indices)
