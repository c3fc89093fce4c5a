"""One round of a radix search over logits: what a backend is asked to do, and how torch does it."""

from typing import NamedTuple

import torch
from torch import Tensor

DIGIT_BITS = 8
DIGITS = 2**DIGIT_BITS
PEAK_WEIGHT = 2.0**42  # a row of 2**20 such weights fits in int64
_SIGN = -(2**31)


class Tally(NamedTuple):
    """Add each token's weight to the bin of its key's digit, if the digits before that match.

    A key is the 32 bits that `to_keys` gives. Weights are integers, so that their sums do not
    depend on the order of addition, or on how a row is split. All tensors are contiguous.
    """

    ranking: Tensor  # float32 [rows, n], whose keys are binned; never NaN
    levels: Tensor | None  # float32 [rows, n]: a weight is floor(exp(level) * PEAK_WEIGHT), or 1
    prefix: Tensor  # int32 [rows, 1], the digits before this one, and then zeros
    shift: int  # the digit's lowest bit: 24, 16, 8 or 0
    bins: Tensor  # int64 [rows, DIGITS]


def to_keys(values: Tensor) -> Tensor:
    """int32 bits whose order, read as unsigned, is that of the floats. -0.0 counts as 0.0."""
    bits = (values + 0.0).view(torch.int32)
    return bits ^ (bits >> 31 | _SIGN)


def from_keys(keys: Tensor) -> Tensor:
    return (keys ^ (~keys >> 31 | _SIGN)).view(torch.float32)


def tally_with_torch(tally: Tally) -> None:
    keys = to_keys(tally.ranking)
    digits = (keys >> tally.shift) & (DIGITS - 1)
    leading = -DIGITS << tally.shift if tally.shift + DIGIT_BITS < 32 else 0
    matching = keys & leading == tally.prefix
    weights = matching if tally.levels is None else tally.levels.exp() * PEAK_WEIGHT * matching
    tally.bins.scatter_add_(1, digits.long(), weights.long())
