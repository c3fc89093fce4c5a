"""Finds a cut-off across the ranks, in four rounds whatever the logits are."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...interface.limits import TOP_P_MARGIN
from ...interface.tally import DIGIT_BITS, DIGITS, Tally, from_keys
from .ranks import Ranks


class Search:
    """A token stays while the weight strictly ahead of it is under a limit."""

    def __init__(self, ranks: Ranks, tally: Callable[[Tally], None]) -> None:
        self.ranks, self._tally = ranks, tally

    def by_count(self, ranking: Tensor, count: Tensor) -> tuple[Tensor, Tensor]:
        """The last value that stays, and what share of the tokens that equal it stay."""
        return self._run(ranking, None, count.long())

    def by_mass(self, ranking: Tensor, levels: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
        """As `by_count`, for a share of the sum of `exp(levels)`. The highest level must be 0."""
        return self._run(ranking, levels, share.double() * TOP_P_MARGIN)

    def keep_prefix(self, values: Tensor, cutoff: Tensor, share: Tensor) -> Tensor:
        """Drop all under `cutoff`, and all but the first `share` (at least one) of its equals."""
        tied = values == cutoff
        places = tied.cumsum(1, dtype=torch.int32)
        counts = self.ranks.gather(places[:, -1:])[0]
        # The slack undoes the rounding of a share that stands for a whole number of tokens.
        staying = (share * counts.sum(1) * (1 - 2.0**-48)).ceil().clamp(min=1).int()
        mine = staying - counts[:, : self.ranks.own].sum(1, dtype=torch.int32)
        return values.masked_fill((values < cutoff) | tied & (places > mine), -math.inf)

    def _run(self, ranking: Tensor, levels: Tensor | None, limit: Tensor) -> tuple[Tensor, Tensor]:
        prefix = torch.zeros_like(limit, dtype=torch.int32)
        for shift in range(32 - DIGIT_BITS, -1, -DIGIT_BITS):
            bins = ranking.new_zeros(len(ranking), DIGITS, dtype=torch.int64)
            self._tally(Tally(ranking, levels, prefix, shift, bins))
            bins = self.ranks.add(bins.int() if levels is None else bins).long().flip(1)
            through = bins.cumsum(1)
            if limit.is_floating_point():
                limit = (through[:, -1:] * limit).ceil().clamp(min=1).long()
            passed = (through[:, :-1] < limit).sum(1, keepdim=True)
            limit = limit - (through - bins).gather(1, passed)
            prefix = prefix | ((DIGITS - 1 - passed) << shift).int()
        return from_keys(prefix), limit.double() / bins.gather(1, passed).clamp(min=1)
