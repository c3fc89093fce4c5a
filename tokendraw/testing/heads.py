"""Heads that are built to break a screen, each with hidden states for it.

All values are small integers times a power of two. So they fit every dtype, and float32 sums of
their products are exact in any order: there is one right token. An int8 copy still loses bits.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Recipe = Callable[[int, int, int], tuple[Tensor, Tensor]]  # from tokens, width and rows


def _integers(most: int, *shape: int, salt: int) -> Tensor:
    dice = torch.Generator().manual_seed(salt + sum(shape))
    return torch.randint(-most, most + 1, shape, generator=dice, device="cpu").float()


def ordinary(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """Logits with a spread of 3 to 6."""
    unit = 2.0 ** -round(math.log2(150 * math.sqrt(width)))
    return _integers(255, tokens, width, salt=1) / 256, _integers(
        7, rows, width, salt=2
    ) * unit * 256


def nearly_equal(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """Copies of a few rows, which differ by less than an int8's step."""
    weight, hidden = ordinary(tokens, width, rows)
    copies = weight[torch.arange(tokens) % 7].clamp(-254 / 256, 254 / 256)
    return copies + _integers(1, tokens, width, salt=3) / 256, hidden


def cancelling(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """Near-ties of large terms that cancel, whose errors come close to their bound.

    Three runs of equal columns sum to zero, and within a run the errors add up. A spike, in a
    column that the hidden states ignore, coarsens each token's steps. The last column decides.
    """
    weight, hidden, run = torch.zeros(tokens, width), torch.zeros(rows, width), width * 2 // 9
    ids, large = torch.arange(tokens), _integers(124, tokens, 2, salt=4)
    terms = torch.cat([large, -large.sum(1, keepdim=True)], 1)
    weight[:, : 3 * run], hidden[:, : 3 * run] = terms.repeat_interleave(run, 1), 0.5
    weight[ids, 3 * run + ids % max(width - 3 * run - 1, 1)] = 1
    weight[:, -1], hidden[:, -1] = ids * 37 % 251 - 125, (_integers(7, rows, salt=5) + 0.5) / 1024
    return weight, hidden


def outliers(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """A loud channel in the hidden states, one in the weights, a constant one and a loud token."""
    weight, hidden = ordinary(tokens, width, rows)
    hidden[:, 0] *= 64
    weight[:, width // 2] *= 32
    weight[:, -1] = 16
    weight[tokens // 2] = weight[tokens // 2].sign() * 4
    return weight, hidden


def zero_rows(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """They tie, and in every other row of the batch they are the likeliest."""
    weight, hidden = ordinary(tokens, width, rows)
    weight[::5], hidden[::2] = 0, -hidden[::2].abs()
    return weight.abs(), hidden


def tied(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    weight, hidden = ordinary(1, width, rows)
    return weight.repeat(tokens, 1), hidden


def wild_states(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """Beside ordinary ones. In float16, the huge ones are infinite and the tiny ones zero."""
    weight, hidden = ordinary(tokens, width, rows)
    factors = torch.tensor([1, math.nan, 2.0**100, 0, 2.0**-100, 2.0**12, 1, 2.0**40])
    hidden *= factors[torch.arange(rows) % len(factors), None]
    hidden[6::8, 0] = math.inf
    return weight, hidden


def wild_weights(tokens: int, width: int, rows: int) -> tuple[Tensor, Tensor]:
    """By the signs of a hidden state, some logits are -inf, +inf or NaN."""
    weight, hidden = ordinary(tokens, width, rows)
    weight[tokens // 3, 0], weight[tokens // 2, 0] = math.inf, math.inf
    weight[-1] *= 2.0**-20
    return weight, hidden


RECIPES: dict[str, Recipe] = {
    recipe.__name__: recipe
    for recipe in (
        *(cancelling, ordinary, nearly_equal, outliers),
        *(zero_rows, tied, wild_states, wild_weights),
    )
}
