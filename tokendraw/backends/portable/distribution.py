"""Sums over a row in float32, and the probabilities that follow from them."""

import torch
from torch import Tensor


def row_sum(values: Tensor) -> Tensor:
    """[rows, 1]. It adds halves, since `sum` may choose its order by the number of rows."""
    width = 1 << (values.shape[1] - 1).bit_length()
    values = torch.nn.functional.pad(values, (0, width - values.shape[1]))
    while width > 1:
        width //= 2
        left, right = values.split(width, 1)
        values = left + right
    return values


def normalise(levels: Tensor) -> Tensor:
    """Logprobs, from levels whose highest is 0."""
    return levels - row_sum(levels.exp()).log()


def probabilities(levels: Tensor) -> Tensor:
    masses = levels.exp()
    return masses / row_sum(masses)


def entropy(logprobs: Tensor) -> Tensor:
    chances = logprobs.exp()
    return row_sum((chances * -logprobs).masked_fill(chances == 0, 0))
