"""min-p, top-k and top-p with no sort. Each gives back its logits, with -inf at what it drops."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...interface.limits import TOP_P_MARGIN
from ...interface.rows import RowSettings
from .masses import fixed_masses, to_float, total
from .scores import levels

# (logits, weights, limit) -> the highest value v, [rows, 1], for which the tokens at or above v
# weigh at least the limit. If the finite tokens weigh less, any value at or below them all.
Search = Callable[[Tensor, Tensor, Tensor], Tensor]


def keep_min_p(logits: Tensor, settings: RowSettings) -> Tensor:
    return logits.masked_fill(levels(logits, settings) < settings.min_p.log(), -math.inf)


def keep_top_k(logits: Tensor, settings: RowSettings, search: Search) -> Tensor:
    ones = torch.ones(1, 1, 1, dtype=torch.int32, device=logits.device).expand(1, *logits.shape)
    limit = settings.top_k.float()
    cutoff = search(logits, ones, limit)
    return keep_prefix(logits, cutoff, limit - total(ones, logits > cutoff))


def keep_top_p(logits: Tensor, settings: RowSettings, search: Search) -> Tensor:
    weights = fixed_masses(levels(logits, settings))
    # The first token weighs far more than 1, so a limit of 1 keeps it alone.
    limit = (total(weights) * settings.top_p * TOP_P_MARGIN).clamp(min=1)
    cutoff = search(logits, weights, limit)
    each = to_float(weights).masked_fill(logits != cutoff, 0).amax(1, keepdim=True)
    ties = ((limit - total(weights, logits > cutoff)) / each).ceil()
    return keep_prefix(logits, cutoff.masked_fill(settings.top_p == 1, -math.inf), ties)


def keep_prefix(logits: Tensor, cutoff: Tensor, ties: Tensor) -> Tensor:
    """Keep the logits above `cutoff` and, of those equal to it, the `ties` with the lowest ids."""
    tied = logits == cutoff
    surplus = tied & (tied.int().cumsum(1, dtype=torch.int32).float() > ties)
    return logits.masked_fill((logits < cutoff) | surplus, -math.inf)
