"""The filters. Each takes ranked levels and which are still kept, and keeps a run of those."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...interface.limits import TOP_P_MARGIN
from ...interface.noise import Purpose, coin
from ...interface.rows import RowSettings
from ...interface.state import Real


def first_of(kept: Tensor) -> Tensor:
    return kept & (kept.cumsum(1) == 1)


def _logprobs(levels: Tensor, kept: Tensor) -> Tensor:
    return levels.where(kept, -math.inf).log_softmax(1)


def _below_highest(levels: Tensor, kept: Tensor) -> Tensor:
    return levels - levels.where(kept, -math.inf).amax(1, keepdim=True)


def entropy(logprobs: Tensor) -> Tensor:
    return torch.special.entr(logprobs.exp()).sum(1, keepdim=True)


def _top_n_sigma(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    n, finite = reals[:, Real.TOP_N_SIGMA, None], levels.where(kept, math.nan)
    deviation = (finite - finite.nanmean(1, keepdim=True)).square().nanmean(1, keepdim=True).sqrt()
    return (_below_highest(levels, kept) >= -n * deviation) | (n == 0)


def _min_p(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    return _below_highest(levels, kept) >= rows.min_p.double().log()


def _top_k(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    return kept.cumsum(1) <= rows.top_k


def _top_p(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    mass = _logprobs(levels, kept).exp()
    under = mass.cumsum(1) - mass < rows.top_p.double() * TOP_P_MARGIN
    return under | first_of(kept) | (rows.top_p == 1)


def _typical_p(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    """Top-p by nearness of a token's surprise to the entropy. Equally near tokens stay together."""
    share, logprobs = reals[:, Real.TYPICAL_P, None], _logprobs(levels, kept)
    distance = (logprobs + entropy(logprobs)).abs()
    nearest, order = distance.sort()
    mass = logprobs.exp().gather(1, order)
    under = (mass.cumsum(1) - mass < share * TOP_P_MARGIN).sum(1, keepdim=True)
    return (distance <= nearest.gather(1, (under - 1).clamp(min=0))) | (share == 1)


def _epsilon_cutoff(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    return (_logprobs(levels, kept) >= reals[:, Real.EPSILON_CUTOFF, None].log()) | first_of(kept)


def _eta_cutoff(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    eta, logprobs = reals[:, Real.ETA_CUTOFF, None].log(), _logprobs(levels, kept)
    return (logprobs >= torch.minimum(eta, eta / 2 - entropy(logprobs))) | first_of(kept)


def _xtc(levels: Tensor, kept: Tensor, rows: RowSettings, reals: Tensor) -> Tensor:
    """When the coin says so, of the tokens that reach the threshold only the last one stays."""
    toss = coin(rows.seed_low, rows.seed_high, rows.step, rows.sample_index, Purpose.XTC_COIN)
    likely = kept & (_logprobs(levels, kept) >= reals[:, Real.XTC_THRESHOLD, None].log())
    dropped = likely & (likely.cumsum(1) < likely.sum(1, keepdim=True))
    return ~(dropped & (toss < reals[:, Real.XTC_PROBABILITY, None]))


def spare(passed: Tensor, spared: Tensor) -> Tensor:
    """What XTC passes, or every token in a row where it would drop one that is `spared`."""
    return passed | (spared & ~passed).any(1, keepdim=True)


Filter = Callable[[Tensor, Tensor, RowSettings, Tensor], Tensor]

FILTERS: dict[str, Filter] = {
    "min_p": _min_p,
    "top_k": _top_k,
    "top_p": _top_p,
    "top_n_sigma": _top_n_sigma,
    "typical_p": _typical_p,
    "epsilon_cutoff": _epsilon_cutoff,
    "eta_cutoff": _eta_cutoff,
    "xtc": _xtc,
}
