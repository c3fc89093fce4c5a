"""From logits to scores to tokens, in float32 and int32. Each row stands on its own."""

import math

import torch
from torch import Tensor

from ...interface.result import Status
from ...interface.rows import RowSettings

SMALLEST_NORMAL = 2.0**-126


def is_greedy(settings: RowSettings) -> Tensor:
    """bool [rows, 1]: whether the settings leave only the first token."""
    return (settings.temperature == 0) | (settings.top_k == 1) | (settings.top_p == 0)


def screen(logits: Tensor, settings: RowSettings) -> tuple[Tensor, Tensor]:
    """Logits with no NaN and a finite maximum in each row, and each row's status, [rows, 1].

    A failed or padding row becomes one from which only token 0 can be drawn.
    """
    peak = logits.amax(1, keepdim=True)
    status = (
        torch.zeros_like(settings.top_k)
        .masked_fill(peak == -math.inf, int(Status.EMPTY))
        .masked_fill(logits.isnan().any(1, keepdim=True), int(Status.NAN))
        .masked_fill(settings.invalid, int(Status.INVALID))
        .masked_fill(settings.padding, int(Status.OK))
    )
    void = (status != int(Status.OK)) | settings.padding
    return _made_finite(logits, peak, void), status


def settle(logits: Tensor) -> tuple[Tensor, Tensor]:
    """As `screen`, for logits that have no say in the status: it only flags the faulty rows."""
    peak = logits.amax(1, keepdim=True)
    faulty = (peak == -math.inf) | logits.isnan().any(1, keepdim=True)
    return _made_finite(logits, peak, faulty), faulty


def is_drawn(status: Tensor, settings: RowSettings) -> Tensor:
    return (status == int(Status.OK)) & ~settings.padding


def at_unit_temperature(settings: RowSettings) -> RowSettings:
    return settings._replace(temperature=torch.ones_like(settings.temperature))


def keep_first(logits: Tensor, rows: Tensor) -> Tensor:
    """Drop all but the first token in the rows that are True in `rows`, [rows, 1]."""
    return logits.masked_fill(rows & (ids_of(logits) != first_highest(logits)[:, None]), -math.inf)


def certain(logits: Tensor, tokens: Tensor) -> Tensor:
    """Logits of the same shape from which only `tokens`, [rows, 1], can be drawn."""
    return torch.full_like(logits, -math.inf).masked_fill(ids_of(logits) == tokens, 0)


def levels(logits: Tensor, settings: RowSettings) -> Tensor:
    """`(logit - max) / T`: 0 at the maxima and below 0 elsewhere. Greedy rows take T as 1."""
    peak = logits.amax(1, keepdim=True)
    temperature = settings.temperature.masked_fill(settings.temperature == 0, 1)
    # Halves cannot overflow when subtracted, but would cost subnormal logits their last bit.
    shrink = torch.ones_like(peak).masked_fill(peak > 1, 0.5)
    level = (logits * shrink - peak * shrink) / temperature / shrink
    return level.clamp(max=-SMALLEST_NORMAL).masked_fill(logits == peak, 0)


def race(logits: Tensor, noise: Tensor, settings: RowSettings) -> Tensor:
    """The scores of the draw. Those of a greedy row are its logits."""
    return torch.where(is_greedy(settings), logits, levels(logits, settings) - noise.log())


def first_highest(scores: Tensor) -> Tensor:
    """int32 [rows]: the lowest id of a row's highest score, which `argmax` does not promise."""
    lower = scores < scores.amax(1, keepdim=True)
    return ids_of(scores).expand_as(scores).masked_fill(lower, scores.shape[1] - 1).amin(1)


def ids_of(values: Tensor) -> Tensor:
    """int32 [columns]."""
    return torch.arange(values.shape[1], dtype=torch.int32, device=values.device)


def _made_finite(logits: Tensor, peak: Tensor, void: Tensor) -> Tensor:
    chosen = torch.where(void, ids_of(logits) == 0, logits == math.inf)
    return logits.masked_fill(void | (peak == math.inf), -math.inf).masked_fill(chosen, 0)
