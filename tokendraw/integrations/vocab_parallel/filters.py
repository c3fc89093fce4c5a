"""The contract's filters over rows that are split across the ranks."""

import math

import torch
from torch import Tensor

from ...interface.config import SamplerConfig
from ...interface.features import ORDERS
from ...interface.noise import Purpose, coin
from ...interface.rows import RowSettings
from ...interface.state import Real
from .search import Search

_CORE = ("min_p", "top_k", "top_p")


class Support:
    """Each filter sets `values` to -inf at the tokens that it drops.

    Every row goes through every filter of the config, so that the collectives never vary.
    """

    def __init__(
        self,
        search: Search,
        config: SamplerConfig,
        settings: RowSettings,
        reals: Tensor | None,
        values: Tensor,
        peak: Tensor,
    ) -> None:
        """`values` hold no NaN and are left unchanged. `peak` is their maximum over all ranks."""
        self._search, self._ranks, self._config = search, search.ranks, config
        self._settings, self._reals, temperature = settings, reals, settings.temperature
        if ORDERS[config.order][0] != "temperature":
            temperature = torch.ones_like(temperature)
        self._greedy = temperature == 0
        self._temperature = temperature.masked_fill(self._greedy, 1)
        infinite = peak == math.inf
        ceiling = torch.where(infinite, 0, math.inf)
        self._values = values.minimum(ceiling).masked_fill_(infinite & (values < peak), -math.inf)
        self._peak = peak.nan_to_num(posinf=0, neginf=0)

    def find(self) -> Tensor:
        """What all the filters leave. The draw itself picks out a greedy row's first token."""
        config = self._config
        for stage in ORDERS[config.order]:
            if stage in _CORE or (stage != "temperature" and "filters" in config.features):
                getattr(self, f"_{stage}")()
        return self._values

    def _top_n_sigma(self) -> None:
        finite, n = self._values > -math.inf, self._setting(Real.TOP_N_SIGMA)
        depths = (self._peak.double() - self._values).masked_fill_(~finite, 0)
        count, total, squares = self._sums(finite, depths, depths.square())
        deviation = (squares / count - (total / count).square()).clamp(min=0).sqrt()
        self._values.masked_fill_((depths > n * deviation) & (n > 0), -math.inf)

    def _min_p(self) -> None:
        lowest = self._value_at(self._settings.min_p.double().log())
        self._values.masked_fill_(self._values < lowest, -math.inf)

    def _top_k(self) -> None:
        cutoff, share = self._search.by_count(self._values, self._settings.top_k)
        self._values = self._search.keep_prefix(self._values, cutoff, share)

    def _top_p(self) -> None:
        top_p = self._settings.top_p
        cutoff, share = self._search.by_mass(self._values, self._levels(), top_p)
        cutoff = cutoff.masked_fill(top_p == 1, -math.inf)
        self._values = self._search.keep_prefix(self._values, cutoff, share)

    def _typical_p(self) -> None:
        share, levels = self._setting(Real.TYPICAL_P), self._levels()
        log_mass, entropy = self._moments(levels)
        nearness = -(levels + (entropy - log_mass)).abs().float().nan_to_num(nan=math.inf)
        cutoff, _ = self._search.by_mass(nearness, levels, share)
        self._values.masked_fill_((nearness < cutoff) & (share < 1) & ~self._greedy, -math.inf)
        peaks = self._ranks.gather(self._values.amax(1, keepdim=True))[0]
        self._peak = peaks.amax(1).nan_to_num(neginf=0)

    def _epsilon_cutoff(self) -> None:
        log_mass, _ = self._moments(self._levels())
        self._keep_from(log_mass + self._setting(Real.EPSILON_CUTOFF).log())

    def _eta_cutoff(self) -> None:
        log_mass, entropy = self._moments(self._levels())
        eta = self._setting(Real.ETA_CUTOFF).log()
        self._keep_from(log_mass + torch.minimum(eta, eta / 2 - entropy))

    def _xtc(self) -> None:
        rows, values = self._settings, self._values
        level = self._moments(self._levels())[0] + self._setting(Real.XTC_THRESHOLD).log()
        toss = coin(rows.seed_low, rows.seed_high, rows.step, rows.sample_index, Purpose.XTC_COIN)
        hit = (toss < self._setting(Real.XTC_PROBABILITY)) & (level <= 0) & ~self._greedy
        likely = hit & (values >= self._value_at(level)) & (values > -math.inf)
        # Of equal minima `min` takes the first, so read backwards it finds the last in the order.
        lowest, from_end = values.masked_fill(~likely, math.inf).flip(1).min(1, keepdim=True)
        holder = self._ranks.count - 1 - self._ranks.gather(lowest)[0].flip(1).argmin(1)
        places = torch.arange(values.shape[1] - 1, -1, -1, device=values.device)
        spared = (places == from_end) & (holder == self._ranks.own)
        values.masked_fill_(likely & ~spared, -math.inf)

    def _keep_from(self, level: Tensor) -> None:
        """The first token stays even if it is under `level`."""
        cutoff = self._value_at(level.clamp(max=0))
        self._values = self._search.keep_prefix(self._values, cutoff, (level <= 0).double())

    def _value_at(self, level: Tensor) -> Tensor:
        """The lowest float32 logit that reaches a level."""
        exact = self._peak + self._temperature * level
        near = exact.float()
        return torch.where(near < exact, near.nextafter(torch.full_like(near, math.inf)), near)

    def _levels(self) -> Tensor:
        # Halves cannot overflow when subtracted.
        return (self._values * 0.5).sub_(self._peak * 0.5).div_(self._temperature).mul_(2)

    def _moments(self, levels: Tensor) -> tuple[Tensor, Tensor]:
        """The logarithm of the mass that is left, and its entropy."""
        weights = levels.exp()
        mass, surprise = self._sums(weights, torch.special.entr(weights))
        return mass.log(), mass.log() + surprise / mass

    def _sums(self, *terms: Tensor) -> tuple[Tensor, ...]:
        own = torch.stack([term.sum(1, dtype=torch.float64) for term in terms], 1)
        return self._ranks.gather(own)[0].sum(1).split(1, 1)

    def _setting(self, column: Real) -> Tensor:
        assert self._reals is not None
        return self._reals[:, column, None].double()
