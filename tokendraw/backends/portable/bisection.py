"""Finds a row's cut-off among all float32 values by comparing and summing: 32 passes, no sort."""

import math

import torch
from torch import Tensor

from ...interface.limits import FLOAT32_MAX
from .masses import total

_RANGE_BITS = 9
_MANTISSA_BITS = 23


def _evenly_spaced_ranges() -> tuple[list[float], list[float]]:
    powers = [2.0**exponent for exponent in range(-126, 128)]
    starts = [-FLOAT32_MAX, *(-power for power in reversed(powers)), 0.0, *powers]
    widths = [*reversed(powers), powers[0], powers[0], *powers]
    unused = [math.inf] * (2**_RANGE_BITS - len(starts))
    return starts + unused, widths + unused


_RANGES = _evenly_spaced_ranges()


def float_ranges(device: torch.device) -> Tensor:
    """[2, 512]: the start and the width of each run of 2**23 evenly spaced floats, in order.

    With it the search needs no bitcast, which not every device has.
    """
    return torch.tensor(_RANGES, dtype=torch.float32, device=device)


def bisect(ranges: Tensor, logits: Tensor, weights: Tensor, limit: Tensor) -> Tensor:
    """A `filters.Search`, once it is given `float_ranges`."""

    def reaches(value: Tensor) -> Tensor:
        return total(weights, logits >= value) >= limit

    def look_up(table: Tensor, index: Tensor) -> Tensor:
        return table.index_select(0, index.view(-1)).view(-1, 1)

    starts, widths = ranges[0], ranges[1]
    index = torch.zeros_like(limit, dtype=torch.int32)
    for bit in reversed(range(_RANGE_BITS)):
        trial = index + 2**bit
        index = torch.where(reaches(look_up(starts, trial)), trial, index)
    value, width = look_up(starts, index), look_up(widths, index)
    for _ in range(_MANTISSA_BITS):
        width = width * 0.5
        trial = value + width
        value = torch.where(reaches(trial), trial, value)
    return value
