"""The contract's filters, in the config's order, over rows that are split across the ranks."""

import math
from itertools import groupby

import torch
from torch import Tensor

from ..interface.batch import Batch
from ..interface.config import SamplerConfig
from ..interface.keys import NOTHING, last_within
from ..interface.orders import (
    CORE_FILTERS,
    Order,
    Stage,
    check_handled,
    names_of,
    temperature_first,
)
from ..interface.result import Status
from ..interface.slices import Total
from ..interface.state import Integer, Real, Uses
from .routes import ByShortlist, Route


def check_order(order: Order) -> None:
    handled = ("temperature", *CORE_FILTERS, *vars(_ExtraFilters))
    check_handled("vocabulary-parallel sampling", order, handled)


def apply_filters(route: Route, config: SamplerConfig, batch: Batch) -> None:
    """Every row goes through every filter of the config, so that the collectives never vary."""
    extra = _ExtraFilters(route, config, batch) if "filters" in config.features else None
    names = [
        n for n in names_of(config.order) if n in CORE_FILTERS or (extra and n != "temperature")
    ]
    for core, run in groupby(names, CORE_FILTERS.__contains__):
        if core:
            route.narrow([Stage[name.upper()] for name in run])
        else:
            for name in run:
                getattr(extra, name)()


class _ExtraFilters:
    """Each works out a cut-off from a few totals a row, and narrows the route's window."""

    def __init__(self, route: Route, config: SamplerConfig, batch: Batch) -> None:
        assert batch.state is not None
        self._route, self._batch = route, batch
        self._window = route.support.window
        self._first, self._last = self._window.split(1, 1)
        self._slots = batch.slots.clamp(0, len(batch.seed) - 1)
        self._reals = batch.state.reals.index_select(0, self._slots).double()
        self._temperature = torch.ones_like(self._first, dtype=torch.float32)
        greedy = torch.zeros_like(self._first, dtype=torch.bool)
        if temperature_first(config.order) and batch.temperature is not None:
            given = batch.temperature.index_select(0, self._slots)[:, None]
            greedy = given == 0
            self._temperature = given.masked_fill(greedy, 1)
        if isinstance(route, ByShortlist):
            self._refuse_unlisted((batch.slots >= 0)[:, None] & ~greedy)

    def _refuse_unlisted(self, rows: Tensor) -> None:
        """Top-n-sigma needs the whole row, and the others a top-k that the list holds."""
        support, top_k = self._route.support, self._batch.top_k
        unfit = (self._reals[:, Real.EPSILON_CUTOFF : Real.XTC_PROBABILITY + 1] > 0).any(1)
        unfit |= self._reals[:, Real.TYPICAL_P] < 1
        if top_k is not None:
            top_k = top_k.index_select(0, self._slots)
            unfit &= (top_k <= 0) | (top_k > support.listed.shape[1])
        unfit = (unfit[:, None] | (self._setting(Real.TOP_N_SIGMA) > 0)) & rows
        support.status.masked_fill_(unfit[:, 0], Status.INVALID)
        self._first.masked_fill_(unfit, NOTHING)

    def top_n_sigma(self) -> None:
        n = self._setting(Real.TOP_N_SIGMA)
        sums, _ = self._route.weigh(self._only(n > 0), self._temperature, thorough=True)
        count, depth, squared = (sums[c] for c in (Total.COUNT, Total.DEPTH, Total.SQUARED_DEPTH))
        deviation = (squared / count - (depth / count).square()).clamp(min=0).sqrt()
        self._last.clamp_(min=last_within(self._first, n * deviation).where(n > 0, NOTHING))

    def typical_p(self) -> None:
        share = self._setting(Real.TYPICAL_P)
        log_mass, entropy = self._moments(share < 1)
        typical = torch.cat([log_mass - entropy, share], 1).float()
        used = (share < 1) & (self._first > NOTHING)
        kept = self._route.most_typical(typical, self._temperature)
        self._window.copy_(kept.where(used, self._window))

    def epsilon_cutoff(self) -> None:
        epsilon = self._setting(Real.EPSILON_CUTOFF)
        self._keep_from(self._moments(epsilon > 0)[0] + epsilon.log(), epsilon > 0)

    def eta_cutoff(self) -> None:
        eta = self._setting(Real.ETA_CUTOFF)
        log_mass, entropy = self._moments(eta > 0)
        self._keep_from(log_mass + torch.minimum(eta.log(), eta.log() / 2 - entropy), eta > 0)

    def xtc(self) -> None:
        chance = self._setting(Real.XTC_PROBABILITY)
        level = self._moments(chance > 0)[0] + self._setting(Real.XTC_THRESHOLD).log()
        hit = (self._route.support.toss < chance) & (level <= 0) & (self._first > NOTHING)
        likely = self._only(hit)
        likely[:, 1:].clamp_(min=self._last_at(level))
        _, least_likely = self._route.weigh(likely, self._temperature, thorough=True)
        state = self._batch.state
        if state is not None and state.spared is not None:
            uses = state.integers[:, Integer.USES, None].index_select(0, self._slots)
            ids = state.spared.index_select(0, self._slots)
            keys = self._route.keys_of(ids.masked_fill(uses & int(Uses.SPARED) == 0, -1))
            hit &= ~((keys <= self._first) & (keys > least_likely)).any(1, keepdim=True)
        self._first.copy_(least_likely.where(hit, self._first))

    def _moments(self, used: Tensor) -> tuple[Tensor, Tensor]:
        """The logarithm of the mass that is left, and its entropy, in the rows that need them."""
        sums, _ = self._route.weigh(self._only(used), self._temperature, thorough=False)
        log_mass = sums[Total.MASS].log()
        return log_mass, log_mass - sums[Total.MOMENT] / sums[Total.MASS]

    def _keep_from(self, level: Tensor, used: Tensor) -> None:
        """The first token stays even if it is under `level`."""
        cut = torch.where(level <= 0, self._last_at(level), self._first)
        self._last.clamp_(min=cut.where(used, NOTHING))

    def _last_at(self, level: Tensor) -> Tensor:
        depth = (self._temperature * -level).nan_to_num(math.inf, math.inf)
        return last_within(self._first, depth)

    def _only(self, used: Tensor) -> Tensor:
        """The window, emptied in the other rows so that they cost nothing."""
        return torch.cat([self._first.where(used, NOTHING), self._last], 1)

    def _setting(self, column: Real) -> Tensor:
        return self._reals[:, column, None]
