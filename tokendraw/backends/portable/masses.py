"""Weights in fixed point, whose sums come out the same in any order of addition.

A weight tensor is int32 [limbs, rows, tokens]. Limb 0 is the whole part, and limb 1, if there is
one, counts 1024ths. No sum over a row of up to 2**20 tokens leaves int32.
"""

import torch
from torch import Tensor

_FRACTIONS = 2.0**10
_ROW_TOTAL = 2.0**30
LEAST_WEIGHT = 1 / _FRACTIONS


def fixed_masses(levels: Tensor) -> Tensor:
    """Weights in proportion to `exp(levels)`, each within 2**-39 of its row's total."""
    mass = levels.exp()
    # Rounded up, so never below the true total, and at most twice it since the highest mass is 1.
    bound = total(_split((mass * _FRACTIONS**2).ceil() * (1 / _FRACTIONS))) * (1 / _FRACTIONS)
    return _split(mass * (_ROW_TOTAL / bound))


def total(weights: Tensor, among: Tensor | None = None) -> Tensor:
    """float32 [rows, 1]: the weight of each row, or of the tokens that are True in `among`."""
    if among is not None:
        weights = weights * among.int()
    return to_float(weights.sum(2, keepdim=True, dtype=torch.int32))


def to_float(weights: Tensor) -> Tensor:
    """Join the limbs."""
    limbs = weights.float().unbind()
    return limbs[0] if len(limbs) == 1 else limbs[0].add(limbs[1], alpha=LEAST_WEIGHT)


def _split(values: Tensor) -> Tensor:
    whole = values.floor()
    return torch.stack([whole.int(), ((values - whole) * _FRACTIONS).round().int()])
