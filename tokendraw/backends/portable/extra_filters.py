"""The filters of the "filters" feature. Each gives back its logits, with -inf at what it drops."""

import math

import torch
from torch import Tensor

from ...interface.limits import TOP_P_MARGIN
from ...interface.options import RowOptions
from ...interface.rows import RowSettings
from ...interface.state import Real, RequestState, Uses
from .distribution import entropy, normalise, row_sum
from .filters import Search
from .history import uses
from .masses import LEAST_WEIGHT, fixed_masses, total
from .scores import first_highest, ids_of, levels


def keep_top_n_sigma(logits: Tensor, settings: RowSettings, reals: Tensor) -> Tensor:
    """Temperature cancels out. Depths are shares of the row's span, so that no square overflows."""
    n, dropped = reals[:, Real.TOP_N_SIGMA, None], logits == -math.inf
    halves = logits * 0.5
    depths = (halves.amax(1, keepdim=True) - halves).masked_fill(dropped, 0)
    span = depths.amax(1, keepdim=True)
    depths = depths / span.masked_fill(span == 0, 1)
    count = (~dropped).sum(1, keepdim=True, dtype=torch.int32).float()
    offsets = (depths - row_sum(depths) / count).masked_fill(dropped, 0)
    deviation = (row_sum(offsets * offsets) / count).sqrt()
    return logits.masked_fill((depths > n * deviation) & (n > 0), -math.inf)


def keep_typical_p(logits: Tensor, settings: RowSettings, reals: Tensor, search: Search) -> Tensor:
    share, level = reals[:, Real.TYPICAL_P, None], levels(logits, settings)
    # A token's surprise is as far from the entropy as its level is from the mean level. Levels
    # keep the small differences that adding the logarithm of the total would round away.
    masses, weights = level.exp(), fixed_masses(level)
    mean = row_sum((masses * level).masked_fill(masses == 0, 0)) / row_sum(masses)
    nearness = -(level - mean).abs()
    limit = (total(weights) * share * TOP_P_MARGIN).clamp(min=LEAST_WEIGHT)
    nearest = nearness.amax(1, keepdim=True)
    cutoff = torch.where(share == 0, nearest, search(nearness, weights, limit))
    return logits.masked_fill((nearness < cutoff) & (share < 1), -math.inf)


def keep_epsilon(logits: Tensor, settings: RowSettings, reals: Tensor) -> Tensor:
    logprobs = normalise(levels(logits, settings))
    return _drop_unless_first(logits, logprobs < reals[:, Real.EPSILON_CUTOFF, None].log())


def keep_eta(logits: Tensor, settings: RowSettings, reals: Tensor) -> Tensor:
    logprobs, eta = normalise(levels(logits, settings)), reals[:, Real.ETA_CUTOFF, None].log()
    return _drop_unless_first(logits, logprobs < torch.minimum(eta, eta * 0.5 - entropy(logprobs)))


def keep_xtc(logits: Tensor, settings: RowSettings, reals: Tensor, toss: Tensor) -> Tensor:
    logprobs, ids = normalise(levels(logits, settings)), ids_of(logits).expand_as(logits)
    likely = (logprobs >= reals[:, Real.XTC_THRESHOLD, None].log()) & (logits > -math.inf)
    lowest = logits.masked_fill(~likely, math.inf).amin(1, keepdim=True)
    last = ids.masked_fill(logits != lowest, -1).amax(1, keepdim=True)
    hit = toss < reals[:, Real.XTC_PROBABILITY, None]
    return logits.masked_fill(hit & likely & (ids != last), -math.inf)


def spare(before: Tensor, after: Tensor, state: RequestState, options: RowOptions) -> Tensor:
    """Undo XTC in the rows where it has dropped a spared token."""
    assert state.spared is not None and options.integers is not None
    ids = state.spared.index_select(0, options.slots)
    index = ids.clamp(min=0).long()
    dropped = (before.gather(1, index) > after.gather(1, index)) & (ids >= 0)
    undone = uses(options.integers, Uses.SPARED) & dropped.any(1, keepdim=True)
    return torch.where(undone, before, after)


def _drop_unless_first(logits: Tensor, dropped: Tensor) -> Tensor:
    later = ids_of(logits) != first_highest(logits)[:, None]
    return logits.masked_fill(dropped & later, -math.inf)


# Those that take nothing but the logits, the settings and the rows of `reals`.
PLAIN_FILTERS = {
    "top_n_sigma": keep_top_n_sigma,
    "epsilon_cutoff": keep_epsilon,
    "eta_cutoff": keep_eta,
}
