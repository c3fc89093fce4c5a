"""Finds a row's cut-off one byte at a time, from histograms of integer weights."""

import torch
from torch import Tensor

from .masses import to_float

_BITS = 8
BINS = 2**_BITS


def radix_search(logits: Tensor, weights: Tensor, limit: Tensor) -> Tensor:
    """A `filters.Search` in four passes."""
    keys = _reflect(logits.view(torch.int32))
    found = torch.full_like(limit, -BINS // 2, dtype=torch.int32)
    for shift in range(32 - _BITS, -1, -_BITS):
        # Keys outside the range in question fall in its end bins, where they count correctly.
        digits = ((keys >> shift).clamp(found, found + (BINS - 1)) - found).long()
        histogram = weights.new_zeros(*weights.shape[:2], BINS)
        histogram.scatter_add_(2, digits.expand_as(weights), weights)
        from_top = to_float(histogram[..., 1:].flip(2).cumsum(2, dtype=torch.int32))
        found = found + (from_top >= limit).sum(1, keepdim=True, dtype=torch.int32)
        if shift:
            found = found * BINS
    return _reflect(found).view(torch.float32)


def _reflect(bits: Tensor) -> Tensor:
    """Swap a float's bits for an integer in the same order, or back. Both zeros give 0."""
    return torch.where(bits < 0, -(2**31) - bits, bits)
