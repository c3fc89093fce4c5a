"""A token's place in the order as one int64, which is larger for an earlier token.

The high half ranks the float32 logit, and the low half is the id with 31 bits flipped.
A window is int64 [rows, 2], the keys of the first and the last token of a run of the order.
"""

import math

import torch
from torch import Tensor

from .limits import FLOAT32_MAX, MAX_VOCAB_SIZE

ID_BITS = 2**31 - 1
ALL_TIES = MAX_VOCAB_SIZE  # the id of a last key that takes in every equal logit

NOTHING = -0x7F800001 << 32 | ID_BITS  # -inf at id 0; a window that begins with it is empty
LAST_FINITE = -0x7F800000 << 32 | ALL_TIES ^ ID_BITS
# These stand for a row that failed. They rank as the statuses do, above every token.
HAS_NAN, IS_INVALID = 2**63 - 2, 2**63 - 1


def to_keys(logits: Tensor, ids: Tensor | int) -> Tensor:
    bits = (logits.float() + 0.0).view(torch.int32)  # -0.0 + 0.0 is 0.0
    return (bits ^ (bits >> 31 & ID_BITS)).long() << 32 | ids ^ ID_BITS


def logits_of(keys: Tensor) -> Tensor:
    rank = (keys >> 32).int()
    return (rank ^ (rank >> 31 & ID_BITS)).view(torch.float32)


def ids_of(keys: Tensor) -> Tensor:
    return ~keys & ID_BITS


def is_inside(keys: Tensor, window: Tensor) -> Tensor:
    return (keys <= window[:, :1]) & (keys >= window[:, 1:])


def levels_of(keys: Tensor, first: Tensor, temperature: Tensor) -> Tensor:
    """`(logit - peak) / T`, where the key `first` has the peak. That may be +inf."""
    logits, peak = logits_of(keys), logits_of(first)
    # Halves cannot overflow when subtracted, but would cost subnormal logits their last bit.
    shrink = torch.where(peak > 1, 0.5, 1.0)
    return ((logits * shrink - peak * shrink) / temperature / shrink).masked_fill(logits == peak, 0)


def last_within(first: Tensor, depth: Tensor) -> Tensor:
    """The last key whose logit is at most `depth` under that of `first`."""
    peak = logits_of(first)
    near = (peak - depth).float()
    too_low = peak.to(depth.dtype) - near > depth
    floor = torch.where(too_low, near.nextafter(peak), near).clamp(min=-FLOAT32_MAX)
    return to_keys(floor.masked_fill(peak == math.inf, math.inf), ALL_TIES)


def weigh_keys(keys: Tensor, window: Tensor, temperature: Tensor) -> Tensor:
    """`SliceOperations.weigh` for rows of keys."""
    inside, first = is_inside(keys, window), window[:, :1]
    levels = levels_of(keys, first, temperature).clamp(min=-FLOAT32_MAX)
    weights, depths = levels.exp(), logits_of(first).double() - logits_of(keys)
    terms = inside, weights, weights * levels, depths, depths.square()
    sums = [term.masked_fill(~inside, 0).sum(1, dtype=torch.float64) for term in terms]
    last = keys.masked_fill(~inside, IS_INVALID).amin(1)
    return torch.stack([*(part.view(torch.int64) for part in sums), last], 1)
