"""The definition of a draw. Every other backend is tested against these functions."""

import math

import torch
from torch import Tensor

from ...interface.limits import TOP_P_MARGIN
from ...interface.noise import noise_keys, token_noise
from ...interface.result import Status
from ...interface.rows import RowSettings


def draw(logits: Tensor, rows: RowSettings) -> tuple[Tensor, Tensor]:
    """The token and the status of each row of `logits`, which have no padding columns."""
    levels, order = ranked_levels(logits, rows)
    kept = support(levels, rows)
    scores = (levels - noise(rows, logits.shape[1]).gather(1, order).log()).where(kept, -math.inf)
    best = scores == scores.amax(1, keepdim=True)
    tokens = order.masked_fill(~best, logits.shape[1]).amin(1)

    status = torch.zeros_like(tokens)
    status.masked_fill_((logits == -math.inf).all(1), Status.EMPTY)
    status.masked_fill_(logits.isnan().any(1), Status.NAN)
    status.masked_fill_(rows.invalid[:, 0], Status.INVALID)
    status.masked_fill_(rows.padding[:, 0], Status.OK)
    return tokens.masked_fill((status != Status.OK) | rows.padding[:, 0], 0), status


def ranked_levels(logits: Tensor, rows: RowSettings) -> tuple[Tensor, Tensor]:
    """`(logit - max) / T`, highest first and lower id first among equals, and the ids."""
    values, order = (logits.float() + 0.0).sort(descending=True, stable=True)  # -0.0 + 0.0 is 0.0
    values, peak = values.double(), values[:, :1].double()
    return ((values - peak) / rows.temperature).masked_fill(values == peak, 0), order


def support(levels: Tensor, rows: RowSettings) -> Tensor:
    """Which of the ranked tokens pass min-p, top-k and top-p: always a prefix."""
    rank = torch.arange(levels.shape[1], device=levels.device)
    kept = (levels >= rows.min_p.double().log()) & (rank < rows.top_k) & (rows.temperature > 0)
    mass = levels.exp() * kept
    ahead = (mass.cumsum(1) - mass) / mass.sum(1, keepdim=True)
    kept &= (ahead < rows.top_p.double() * TOP_P_MARGIN) | (rows.top_p == 1)
    return kept & (levels > -math.inf) | (rank == 0)


def noise(rows: RowSettings, vocab_size: int) -> Tensor:
    """E(token), by id."""
    keys = noise_keys(rows.seed_low, rows.seed_high, rows.step, rows.sample_index)
    return token_noise(keys, vocab_size, torch.float64)
