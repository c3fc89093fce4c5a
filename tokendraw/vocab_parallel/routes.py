"""The two ways to learn about a whole row: from a shortlist, or by asking every rank."""

import math
from collections.abc import Sequence
from typing import Protocol, cast

import torch
from torch import Tensor

from ..interface.keys import IS_INVALID, NOTHING, ids_of, is_inside, levels_of, weigh_keys
from ..interface.limits import TOP_P_MARGIN
from ..interface.orders import Stage
from ..interface.slices import (
    DIGIT_BITS,
    DIGITS,
    KeyedSlice,
    Search,
    SliceOperations,
    Support,
    Total,
)
from .ranks import Ranks


class Route(Protocol):
    support: Support

    def narrow(self, stages: Sequence[Stage]) -> None:
        """Apply min-p, top-k and top-p to the window."""
        ...

    def weigh(
        self, window: Tensor, temperature: Tensor, thorough: bool
    ) -> tuple[Sequence[Tensor], Tensor]:
        """The sums of `Total` over the whole row, and the last key. Each is [rows, 1]."""
        ...

    def most_typical(self, typical: Tensor, temperature: Tensor) -> Tensor:
        """The window that typical-p leaves. `typical` is as in `Search`."""
        ...

    def keys_of(self, ids: Tensor) -> Tensor:
        """The key of each id that may be in the window, and `NOTHING` for -1."""
        ...


class ByShortlist:
    """Top-k leaves only tokens that every rank has in its list, so nothing more is exchanged."""

    def __init__(self, operations: SliceOperations, support: Support) -> None:
        self._operations, self.support = operations, support

    def narrow(self, stages: Sequence[Stage]) -> None:
        self._operations.narrow(self.support, stages)

    def weigh(
        self, window: Tensor, temperature: Tensor, thorough: bool
    ) -> tuple[Sequence[Tensor], Tensor]:
        return _summed(weigh_keys(self.support.listed, window, temperature)[None])

    def most_typical(self, typical: Tensor, temperature: Tensor) -> Tensor:
        (window, keys, *_), (center, share) = self.support, typical.split(1, 1)
        levels = levels_of(keys, window[:, :1], temperature)
        levels = levels.where(is_inside(keys, window), -math.inf)
        distances = (levels - center).abs()
        nearest, order = distances.sort()
        masses = levels.double().exp().gather(1, order)
        through = masses.cumsum(1)
        under = through - masses < through[:, -1:] * share * TOP_P_MARGIN
        kept = distances <= nearest.gather(1, (under.sum(1, keepdim=True) - 1).clamp(min=0))
        return torch.stack(
            [keys.where(kept, NOTHING).amax(1), keys.where(kept, IS_INVALID).amin(1)], 1
        )

    def keys_of(self, ids: Tensor) -> Tensor:
        keys = self.support.listed[:, None]
        return keys.where(ids_of(keys) == ids[:, :, None], NOTHING).amax(2)


class BySearch:
    """Finds each cut-off in a number of rounds that follows from the logits' `bits` alone."""

    def __init__(
        self, operations: SliceOperations, support: Support, ranks: Ranks, bits: int
    ) -> None:
        self._operations, self.support, self._ranks, self._bits = operations, support, ranks, bits

    def narrow(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if stage == Stage.MIN_P:
                self._operations.narrow(self.support, [stage])
            else:
                search, edges = self._search(stage, self._bits, None)
                self._operations.cut_ties(search, edges[: self._ranks.own])

    def weigh(
        self, window: Tensor, temperature: Tensor, thorough: bool
    ) -> tuple[Sequence[Tensor], Tensor]:
        return _summed(self._ranks.gather(self._operations.weigh(window, temperature, thorough)))

    def most_typical(self, typical: Tensor, temperature: Tensor) -> Tensor:
        _, edges = self._search(Stage.TYPICAL_P, 32, typical)
        return torch.stack([edges[:, :, 0].amax(0), edges[:, :, 1].amin(0)], 1)

    def keys_of(self, ids: Tensor) -> Tensor:
        keys = cast(KeyedSlice, self._operations).keys_of(ids)
        self._ranks.keep_highest(keys)
        return keys

    def _search(self, stage: Stage, bits: int, typical: Tensor | None) -> tuple[Search, Tensor]:
        window, rounds = self.support.window, -(-bits // DIGIT_BITS)
        dtype = torch.int32 if stage == Stage.TOP_K else torch.int64
        bins = window.new_empty(len(window), DIGITS, dtype=dtype)
        progress, edges = torch.empty_like(window), torch.empty_like(window)
        search = Search(stage, rounds, window, typical, bins, progress, edges)
        for done in range(rounds):
            self._operations.tally(search, done)
            self._ranks.add(bins)
        self._operations.tally(search, rounds)
        return search, self._ranks.gather(edges)


def _summed(totals: Tensor) -> tuple[Sequence[Tensor], Tensor]:
    sums = totals.view(torch.float64)[:, :, : Total.LAST].sum(0)
    return sums.split(1, 1), totals[:, :, Total.LAST :].amin(0)
