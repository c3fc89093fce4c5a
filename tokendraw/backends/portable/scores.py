"""From logits to scores to tokens, in float32 and int32. Each row stands on its own."""

import math

import torch
from torch import Tensor

from ...interface.result import Status
from ...interface.rows import RowSettings

_SMALLEST_NORMAL = 2.0**-126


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
    chosen = torch.where(void, _ids(logits) == 0, logits == math.inf)
    return logits.masked_fill(void | (peak == math.inf), -math.inf).masked_fill(chosen, 0), status


def levels(logits: Tensor, settings: RowSettings) -> Tensor:
    """`(logit - max) / T`: 0 at the maxima and below 0 elsewhere. Greedy rows take T as 1."""
    peak = logits.amax(1, keepdim=True)
    temperature = settings.temperature.masked_fill(settings.temperature == 0, 1)
    # Halves cannot overflow when subtracted, but would cost subnormal logits their last bit.
    shrink = torch.ones_like(peak).masked_fill(peak > 1, 0.5)
    level = (logits * shrink - peak * shrink) / temperature / shrink
    return level.clamp(max=-_SMALLEST_NORMAL).masked_fill(logits == peak, 0)


def race(logits: Tensor, noise: Tensor, settings: RowSettings) -> Tensor:
    """The scores of the draw. Those of a greedy row are its logits."""
    return torch.where(is_greedy(settings), logits, levels(logits, settings) - noise.log())


def first_highest(scores: Tensor) -> Tensor:
    """int32 [rows]: the lowest id of a row's highest score, which `argmax` does not promise."""
    lower = scores < scores.amax(1, keepdim=True)
    return _ids(scores).expand_as(scores).masked_fill(lower, scores.shape[1] - 1).amin(1)


def _ids(values: Tensor) -> Tensor:
    return torch.arange(values.shape[1], dtype=torch.int32, device=values.device)
